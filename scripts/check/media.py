"""Check trained embedding, reranking, speech and vision models through two nodes.

    OPENBLAS_NUM_THREADS=1 python -m scripts.check.media [NAME ...]

The names are embed, rerank, transcribe, see, watch and speed. With none it runs them all. `speed`
compares embedding throughput with mlx-vlm's, which without that variable would use every core,
while a node uses one. `transcribe` needs espeak-ng.
"""

import argparse
import base64
import io
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import inference.backend  # noqa: F401 (loads OpenBLAS, which must come before MLX)

# isort: split
import mlx.core as mx
import numpy as np
import openai
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw

from inference.backend.base.folders import cast
from node.base.process import NodeProcess

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TRANSCRIBER = "openai/whisper-tiny"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
VIDEO_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"

Result = tuple[bool, Any]  # Whether a check passed, and what it found.


def client(node: NodeProcess) -> openai.OpenAI:
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{node.url}/v1", api_key="none", http_client=direct)


def embeddings(node: NodeProcess, texts: list[str]) -> np.ndarray:
    """The node's embeddings of the texts, as `[texts, hidden]`."""
    answer = client(node).embeddings.create(model=EMBEDDER, input=texts)
    return np.array([each.embedding for each in answer.data])


def folder_of(model: str) -> Path:
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def embed(node: NodeProcess) -> Result:
    """Similarities match those in sentence-transformers' README. The model's card gives none."""
    texts = ["The weather is lovely today.", "It's so sunny outside!", "He drove to the stadium."]
    vectors = embeddings(node, texts)
    found = (vectors @ vectors.T)[np.triu_indices(3, 1)]
    return np.allclose(found, [0.6660, 0.1046, 0.1411], rtol=0, atol=0.005), found


def rerank(node: NodeProcess) -> Result:
    """Logits match the example on the model's card."""
    documents = [
        "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square "
        "kilometers.",
        "Berlin is well known for its museums.",
    ]
    body = {"model": RERANKER, "query": "How many people live in Berlin?", "documents": documents}
    found = [result["logit"] for result in node.ask("/v1/rerank", body)["results"]]
    return np.allclose(found, [8.607138, -4.320078], rtol=0, atol=0.005), found


def transcribe(node: NodeProcess) -> Result:
    """A synthesized sentence is transcribed word for word, and translated into subtitles."""
    spoken = "Hello, how are you today? I would like a cup of coffee, please."
    file = "a.wav", subprocess.check_output(["espeak-ng", "-v", "en-us", "--stdout", spoken])
    audio = client(node).audio
    transcript = audio.transcriptions.create(model=TRANSCRIBER, file=file).text
    subtitles = audio.translations.create(model=TRANSCRIBER, file=file, response_format="srt")
    return transcript == spoken and "coffee" in subtitles, (transcript, subtitles)


def see(node: NodeProcess) -> Result:
    """A vision model on two stages describes an image as mlx-vlm does."""
    file = io.BytesIO()
    (picture := circle_at(256, "red", (512, 128))).save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    part = {"type": "image_url", "image_url": {"url": url}}
    return compare_reply(node, VISION_MODEL, part, "Describe this image.", [picture])


def watch(node: NodeProcess) -> Result:
    """A video model on two stages answers as mlx-vlm does, given the frames that it samples."""
    import cv2
    from mlx_vlm.generate.video import sample_video_frames

    with tempfile.NamedTemporaryFile(suffix=".mp4") as file:
        writer = cv2.VideoWriter(file.name, cv2.VideoWriter.fourcc(*"mp4v"), 10, (320, 240))
        for x in range(60, 260, 10):
            writer.write(np.array(circle_at(x, "blue", (320, 240)))[..., ::-1].copy())
        writer.release()
        url = f"data:video/mp4;base64,{base64.b64encode(Path(file.name).read_bytes()).decode()}"
        frames, _ = sample_video_frames([file.name])
    part = {"type": "video_url", "video_url": {"url": url}}
    return compare_reply(node, VIDEO_MODEL, part, "What shape and color is in this video?", frames)


def circle_at(x: int, colour: str, size: tuple[int, int]) -> Image.Image:
    picture = Image.new("RGB", size, "white")
    ImageDraw.Draw(picture).circle((x, size[1] // 2), 50, colour)
    return picture


def compare_reply(
    node: NodeProcess, name: str, part: dict[str, Any], question: str, pictures: list[Image.Image]
) -> Result:
    """Whether two stages answer a question about `part` as mlx-vlm does about `pictures`."""
    from mlx_vlm import apply_chat_template, generate, load

    messages = [{"role": "user", "content": [part, {"type": "text", "text": question}]}]
    greedy = {"max_tokens": 16, "temperature": 0}
    answer = node.ask("/v1/chat/completions", {"model": name, "messages": messages, **greedy})
    ours = answer["choices"][0]["message"]["content"].strip()
    (stages,) = (p["stages"] for p in node.ask("/v1/cluster")["placements"] if p["model"] == name)
    model, processor = load(str(folder_of(name)))
    if "video_url" in part:  # ringlet does not cut a video's frames into tiles.
        processor.image_processor.do_image_splitting = False
    prompt = apply_chat_template(processor, model.config, question, num_images=len(pictures))
    theirs = generate(cast(model, "float32"), processor, prompt, pictures, **greedy)
    same = ours == theirs.text.strip() and answer["usage"]["prompt_tokens"] == theirs.prompt_tokens
    return same and len(stages) == 2, (ours, theirs.text, theirs.prompt_tokens, stages)


def speed(node: NodeProcess) -> Result:
    """Embedding reaches 0.9 of mlx-vlm's speed on batches of 32 texts that need no padding."""
    from mlx_vlm.embedding_loader import load_embedding_model
    from transformers import AutoTokenizer

    words, rng = ["red", "house", "river", "music", "walk", "small", "day"], random.Random(0)
    texts = [" ".join(rng.choices(words, k=46)) for _ in range(128)]
    model = load_embedding_model(folder_of(EMBEDDER))
    tokenizer = AutoTokenizer.from_pretrained(folder_of(EMBEDDER))

    def library() -> None:
        for first in range(0, len(texts), 32):
            batch = tokenizer(texts[first : first + 32], padding=True, return_tensors="np")
            np.array(model(**{name: mx.array(rows) for name, rows in batch.items()}).text_embeds)

    def rate(run: Callable[[], object]) -> float:
        began = time.perf_counter()
        run()
        return round(len(texts) / (time.perf_counter() - began), 1)

    embeddings(node, texts[:1])
    rounds = [(rate(lambda: embeddings(node, texts)), rate(library)) for _ in range(7)]
    ratio = float(np.median([ours / theirs for ours, theirs in rounds]))
    return ratio >= 0.9, f"{ratio:.2f} of the library; texts a second, ours and its: {rounds}"


def main() -> int:
    checks = {check.__name__: check for check in (embed, rerank, transcribe, see, watch, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(checks))
    names, failures = parser.parse_args().names, 0
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        options = ["--min-nodes", "2", "--dtype", "float32"]
        first, _ = (
            stack.enter_context(NodeProcess(name, scratch / "home", scratch / name, options))
            for name in ("first", "second")
        )
        first.wait_for_members(2)
        for name in names:
            passed, found = checks[name](first)
            print("ok" if passed else "FAILED", name, found, flush=True)
            failures += not passed
    return failures


if __name__ == "__main__":
    sys.exit(main())
