"""Two nodes on loopback, one model split between them, one streamed answer."""

import json
import tempfile
from contextlib import ExitStack
from pathlib import Path
from urllib.error import HTTPError

from node.config import UsageError, format_size
from node.process import NodeProcess


def run_demo(model: str, prompt: str, max_tokens: int) -> None:
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        print("Starting two nodes on loopback...", flush=True)
        first, second = (
            stack.enter_context(NodeProcess(name, home, home / f"{name}.log"))
            for name in ("alpha", "beta")
        )
        for node in (first, second):
            node.wait_for_members(2)
        print(f"They found each other over mDNS. Loading {model} (downloaded once)...", flush=True)
        try:
            first.ask("/v1/cluster/load", {"model": model, "min_nodes": 2})
            _show_stages(second)
            _stream(second, model, prompt, max_tokens)
        except HTTPError as error:
            raise UsageError(json.load(error)["error"]["message"]) from error


def _show_stages(node: NodeProcess) -> None:
    cluster = node.ask("/v1/cluster")
    nodes = {member["id"]: member for member in cluster["nodes"]}
    print()
    for stage in cluster["placements"][0]["stages"]:
        holder, (start, stop) = nodes[stage["node"]], stage["layers"]
        size = format_size(holder["memory"]["used"])
        also = ", the embedding and the output head" if start == 0 else ""
        print(f"  {holder['name']:<6}holds layers {start} to {stop - 1}{also} ({size})")


def _stream(node: NodeProcess, model: str, prompt: str, max_tokens: int) -> None:
    body = {
        "model": model,
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": max_tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    print(f"\n> {prompt}\n", flush=True)
    with node.open("/v1/chat/completions", body) as response:
        for line in (line for line in response if line.startswith(b"data: {")):
            chunk = json.loads(line.removeprefix(b"data: "))
            if "error" in chunk:
                raise UsageError(chunk["error"]["message"])
            for choice in chunk["choices"]:
                print(choice["delta"].get("content", ""), end="", flush=True)
            if timings := chunk.get("timings"):
                print(f"\n\n{timings['tokens_per_second']} tokens a second, across both nodes.")
