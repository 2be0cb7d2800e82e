"""Check that a trained speech model can be understood: Whisper transcribes what two nodes stream.

    python -m scripts.check.speech mlx-community/Kokoro-82M-bf16 --voice af_heart --save heard.wav

It fails if the word error rate is over the bound, or if the audio is not streamed. MODEL is a hub
id or a folder, and must speak English.
"""

import argparse
import re
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import openai

from inference.backend.multimodal.audio_files import PCM_RATE, wav_header
from node.base.process import NodeProcess

# No numbers or names, which have several right spellings.
TEXT = (
    "The morning train was late again. Please bring a warm coat with you. "
    "Did the children finish their homework? We can walk home along the river."
)
MAX_ERROR_RATE = 0.15


def words_of(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower().replace("'", ""))


def word_errors(said: Sequence[str], heard: Sequence[str]) -> int:
    """The fewest words to replace, drop or add, to turn `said` into `heard`."""
    row = list(range(len(heard) + 1))
    for count, word in enumerate(said, 1):
        above, row = row, [count]
        for at, other in enumerate(heard):
            row.append(min(above[at] + (word != other), above[at + 1] + 1, row[at] + 1))
    return row[-1]


def client(node: NodeProcess) -> openai.OpenAI:
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=f"{node.url}/v1", api_key="none", http_client=direct, max_retries=0, timeout=3600
    )


def speak(node: NodeProcess, model: str, voice: str, text: str) -> tuple[bytes, bool]:
    """The speech as a WAV file, and whether it came as a stream."""
    began, pcm, first_seconds = time.monotonic(), b"", 0.0
    with client(node).audio.speech.with_streaming_response.create(
        model=model, voice=voice, input=text, response_format="pcm"
    ) as response:
        for piece in response.iter_bytes():
            first_seconds = first_seconds or time.monotonic() - began
            pcm += piece
    print(
        f"Spoke {len(pcm) / 2 / PCM_RATE:.1f} s of audio. With loading, the first of it came after "
        f"{first_seconds:.1f} s, and the last after {time.monotonic() - began:.1f} s.",
        flush=True,
    )
    return wav_header(PCM_RATE, len(pcm)) + pcm, "content-length" not in response.headers


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--voice", default="alloy", help="default: the model's own")
    parser.add_argument("--text", default=TEXT, help="two sentences or more")
    parser.add_argument("--transcriber", default="openai/whisper-base")
    parser.add_argument("--max-error-rate", type=float, default=MAX_ERROR_RATE)
    parser.add_argument("--save", type=Path, metavar="FILE", help="keep the audio, as WAV")
    arguments = parser.parse_args()
    model, options = arguments.model, ["--dtype", "float32"]
    if (folder := Path(model).resolve()).is_dir():
        model, options = folder.name, [*options, "--model-dir", str(folder.parent)]
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        first, second = (
            stack.enter_context(NodeProcess(name, scratch / "home", scratch / name, options))
            for name in ("first", "second")
        )
        first.wait_for_members(2)
        try:
            file, is_streamed = speak(first, model, arguments.voice, arguments.text)
            if arguments.save:
                arguments.save.write_bytes(file)
            heard = client(second).audio.transcriptions.create(
                model=arguments.transcriber, file=("speech.wav", file), language="en"
            )
        except openai.APIError as error:
            print("FAILED", error.message)
            return 1
    said = words_of(arguments.text)
    errors = word_errors(said, words_of(heard.text))
    passed = is_streamed and errors <= arguments.max_error_rate * len(said)
    print(f"Said:  {arguments.text}\nHeard: {heard.text}")
    print(
        "ok" if passed else "FAILED",
        f"{errors} errors in {len(said)} words, a rate of {errors / len(said):.2f}",
        f"(at most {arguments.max_error_rate}), {'streamed' if is_streamed else 'not streamed'}",
    )
    return not passed


if __name__ == "__main__":
    sys.exit(main())
