"""What compat/audio_models.py assumes of mlx-audio."""

import inspect
from functools import partial
from importlib import import_module

import pytest

from inference.backend.compat import audio_models
from inference.backend.compat.dialogue_models import generate_options
from inference.backend.compat.families import DIALOGUE_ARCHITECTURES
from scripts.dev.media_checkpoints import write_stt_model
from tests.integration.inference.compat.assumptions import assuming

assumes = partial(assuming, "audio_models.py")


def test_a_model_is_loaded_by_its_config_whatever_its_folder_is_called(on_mlx, tmp_path):
    folder = on_mlx(write_stt_model, tmp_path / "whisper")
    with assumes("load_model takes model_name_parts, and then does not guess from the path"):
        model = on_mlx(audio_models.load_audio_model, "stt", folder)
        assert "moonshine" in type(model).__module__ and not audio_models.is_whisper(model)


def test_an_architecture_is_imported_without_its_weights(on_mlx):
    def enhancer(model_type):
        module = audio_models.import_audio_architecture("sts", {"model_type": model_type})
        return audio_models.enhance_method(module.Model).__name__

    with assumes("get_model_class finds a module, whose enhancer has enhance_array or enhance"):
        assert on_mlx(enhancer, "deepfilternet") == "enhance_array"
        assert on_mlx(enhancer, "mossformer2_se") == "enhance"


def test_whisper_is_recognised_and_can_run_in_float32(on_mlx):
    with assumes("Whisper has is_multilingual, and its tokenizer module LANGUAGES"):
        whisper = on_mlx(audio_models.import_audio_architecture, "stt", {"model_type": "whisper"})
        assert audio_models.is_whisper(whisper.Model)
        assert "en" in audio_models.whisper_languages()
    with assumes("Whisper computes in self.dtype, and its decoding takes the option fp16"):
        assert "astype(self.dtype)" in inspect.getsource(whisper.Model)
        decoding = on_mlx(import_module, "mlx_audio.stt.models.whisper.decoding")
        assert "fp16" in inspect.signature(decoding.DecodingOptions).parameters


@pytest.mark.parametrize("name", sorted({*DIALOGUE_ARCHITECTURES.values()} - {"lfm_audio"}))
def test_a_dialogue_model_takes_the_options_that_it_is_given(on_mlx, name):
    module = on_mlx(audio_models.import_audio_architecture, "sts", {"model_type": name})
    options, generate = generate_options(name, "Be brief."), module.Model.generate
    if name == "nemotron_voicechat":  # It passes them on.
        generate = import_module(f"{module.__name__}.session").VoiceChatSession.generate
    with assuming("dialogue_models.py", f"{name}'s generate has these options, and this task"):
        assert options.keys() <= inspect.signature(generate).parameters.keys()
        assert "task" not in options or f'"{options["task"]}"' in inspect.getsource(generate)
