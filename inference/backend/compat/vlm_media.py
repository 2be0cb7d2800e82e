"""How mlx-vlm's processors take video and audio. Each function imports what it needs of mlx-vlm."""

import copy
import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

MAX_STILLS = 16  # As in mlx-vlm, for a processor that takes a video as images.


@dataclass(frozen=True)
class VideoSource:
    """The fields of mlx-vlm's VideoMetadata that describe the whole file."""

    total_num_frames: int
    fps: float
    width: int
    height: int

    def metadata(self, indices: list[int]) -> Any:
        from mlx_vlm.utils import VideoMetadata

        duration = self.total_num_frames / self.fps
        return VideoMetadata(frames_indices=indices, duration=duration, **vars(self))


def takes_video(processor: Any) -> bool:
    from mlx_vlm.generate.video import processor_handles_video

    return bool(processor_handles_video(processor))


def takes_video_as_images(processor: Any) -> bool:
    """Whether the model is meant for video, though its processor has only images' code."""
    return hasattr(processor, "video_token") and not takes_video(processor)


def takes_audio(processor: Any, config: dict[str, Any]) -> bool:
    """Gemma 4's processor takes audio for every size, but the larger ones have no audio encoder."""
    parameters = inspect.signature(getattr(processor, "process", processor)).parameters
    has_encoder = config.get("audio_config") or config.get("sound_config")
    return bool(has_encoder and parameters.keys() & {"audio", "audios"})


def audio_rate(processor: Any) -> int:
    return getattr(getattr(processor, "feature_extractor", None), "sampling_rate", 16_000)


def frame_indices(processor: Any, source: VideoSource, max_frames: int) -> list[int]:
    """The frames that mlx-vlm's `load_video` would read for this processor."""
    from mlx_vlm.utils import resolve_video_sampling

    sampling, total = resolve_video_sampling(processor, {}), source.total_num_frames
    max_frames = min(max_frames, sampling.max_frames)
    component: Any = getattr(processor, "video_processor", None)
    if getattr(component, "sample_frames_in_loader", False):
        every = source.metadata(list(range(total)))
        chosen = component.sample_frames(every, fps=sampling.fps, max_frames=max_frames)
        return [int(index) for index in np.ravel(chosen)]
    count = min(max(total / source.fps * sampling.fps, sampling.min_frames), max_frames, total)
    count = max(1, int(count // sampling.frame_factor * sampling.frame_factor))
    return [int(index) for index in np.linspace(0, total - 1, count).round()]


def process_video_prompt(
    processor: Any, prompt: str, frames: np.ndarray, metadata: Any
) -> dict[str, Any]:
    """The model's inputs for a prompt and one video's `frames` [frames, height, width, 3]."""
    from mlx_vlm.utils import prepare_inputs

    videos = [frames.transpose(0, 3, 1, 2)]
    return dict(
        prepare_inputs(processor, videos=videos, prompts=[prompt], video_metadata=[metadata])
    )


def process_stills_prompt(processor: Any, prompt: str, frames: np.ndarray) -> dict[str, Any]:
    """The same for a processor that takes each frame as an image, with a mark of its own."""
    from mlx_vlm.utils import process_inputs

    # Cut into tiles as an image is, a few frames would fill the context.
    untiled = copy.copy(processor)
    untiled.image_processor = copy.copy(processor.image_processor)
    untiled.image_processor.do_image_splitting = False
    return dict(process_inputs(untiled, [prompt], [Image.fromarray(frame) for frame in frames]))


def process_audio_prompt(processor: Any, prompt: str, samples: np.ndarray) -> dict[str, Any]:
    """The model's inputs for a prompt and mono samples at `audio_rate`."""
    from mlx_vlm.utils import prepare_inputs

    return dict(prepare_inputs(processor, audio=[samples], prompts=[prompt]))
