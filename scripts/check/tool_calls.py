"""Check that a trained model, on two nodes, calls a tool and uses its result in each dialect.

    python -m scripts.check.tool_calls [DIALECT ...]

It downloads the model on first use. The prompts are the same in every dialect, so only the first
dialect waits for them to be read.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anthropic
import ollama
import openai
from huggingface_hub import snapshot_download

from scripts.dev.servers import ringlet_cluster

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Asked a plain question, this model writes the arguments before the name, and so nothing streams.
ASKED: list[Any] = [{"role": "user", "content": "Call get_weather for the city Paris."}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL: Any = {"name": "get_weather", "description": "Get the weather", "parameters": SCHEMA}
RESULT = '{"celsius": 17}'
TOKENS = 40

# The pieces in which a call's arguments came, and the answer that followed its result.
RoundTrip = tuple[list[str], str]


def by_chat(url: str, model: str) -> RoundTrip:
    create = _openai(url).chat.completions.create
    options: Any = {"model": model, "temperature": 0, "max_tokens": TOKENS}
    options["tools"] = [{"type": "function", "function": TOOL}]
    chunks = create(messages=ASKED, stream=True, **options)
    first, *rest = (call for c in chunks for call in c.choices[0].delta.tool_calls or [])
    pieces = [call.function.arguments for call in rest]
    function = {"name": first.function.name, "arguments": "".join(pieces)}
    turns = [
        {"role": "assistant", "tool_calls": [{"id": first.id, "function": function}]},
        {"role": "tool", "tool_call_id": first.id, "content": RESULT},
    ]
    return pieces, create(messages=ASKED + turns, **options).choices[0].message.content


def by_responses(url: str, model: str) -> RoundTrip:
    responses = _openai(url).responses
    options: Any = {"model": model, "temperature": 0, "max_output_tokens": TOKENS}
    options["tools"] = [{"type": "function", **TOOL}]
    with responses.stream(input=ASKED, **options) as stream:
        pieces = [e.delta for e in stream if e.type == "response.function_call_arguments.delta"]
        first = stream.get_final_response()
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": RESULT}
    last = responses.create(input=[result], previous_response_id=first.id, **options)
    return pieces, last.output_text


def by_messages(url: str, model: str) -> RoundTrip:
    http = anthropic.DefaultHttpxClient(trust_env=False)
    messages: Any = anthropic.Anthropic(base_url=url, api_key="none", http_client=http).messages
    options: Any = {"model": model, "max_tokens": TOKENS, "extra_body": {"temperature": 0}}
    options["tools"] = [{"name": TOOL["name"], "description": TOOL["description"]}]
    options["tools"][0]["input_schema"] = SCHEMA
    with messages.stream(messages=ASKED, **options) as stream:
        pieces = [event.partial_json for event in stream if event.type == "input_json"]
        blocks = stream.get_final_message().content
    result = {"type": "tool_result", "tool_use_id": blocks[-1].id, "content": RESULT}
    turns = [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    return pieces, messages.create(messages=ASKED + turns, **options).content[0].text


def by_ollama(url: str, model: str) -> RoundTrip:
    chat: Any = ollama.Client(url, trust_env=False).chat
    options: Any = {"options": {"temperature": 0, "num_predict": TOKENS}}
    options["tools"] = [{"type": "function", "function": TOOL}]
    parts = chat(model, ASKED, stream=True, **options)
    (call,) = (call for part in parts for call in part.message.tool_calls or [])
    turns = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_name": call.function.name, "content": RESULT},
    ]
    answer = chat(model, ASKED + turns, **options).message.content
    return [json.dumps(call.function.arguments)], answer


def _openai(url: str) -> Any:
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", http_client=http)


DIALECTS: dict[str, Callable[[str, str], RoundTrip]] = {
    "chat": by_chat,
    "responses": by_responses,
    "messages": by_messages,
    "ollama": by_ollama,
}


def check(name: str, url: str, model: str) -> bool:
    pieces, answer = DIALECTS[name](url, model)
    print(f"{name}: {''.join(pieces)} in {len(pieces)} deltas, then {answer!r}", flush=True)
    has_streamed = len(pieces) > 1 or name == "ollama"
    return has_streamed and json.loads("".join(pieces)) == {"city": "Paris"} and "17" in answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dialects", nargs="*", help=f"any of {', '.join(DIALECTS)}")
    names = parser.parse_args().dialects or list(DIALECTS)
    if unknown := set(names) - DIALECTS.keys():
        parser.error(f"there is no dialect {min(unknown)!r}")
    folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    with (
        tempfile.TemporaryDirectory() as scratch,
        ringlet_cluster(folder, Path(scratch), 2, name="granite") as cluster,
    ):
        passed = [check(name, cluster.nodes[0].url, cluster.model) for name in names]
        (placement,) = cluster.nodes[0].ask("/v1/cluster")["placements"]
        assert len(placement["stages"]) == 2
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
