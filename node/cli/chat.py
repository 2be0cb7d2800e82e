"""`node chat`: one question, or a conversation on a terminal."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from node.base.config import UsageError
from node.cli.common import complete_model_ids, echo, env_option, with_client

if TYPE_CHECKING:
    from node.cli.client import Client

ModelOption = Annotated[
    str | None,
    env_option(
        "--model", "Default: the loaded one.", metavar="ID", autocompletion=complete_model_ids
    ),
]


@with_client
def chat(
    node: "Client",
    prompt: Annotated[
        list[str] | None, typer.Argument(help="Ask this and exit. `-` stands for standard input.")
    ] = None,
    model: ModelOption = None,
    system: Annotated[str | None, typer.Option(help="A system message.", metavar="TEXT")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, metavar="N")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, metavar="T")] = None,
) -> None:
    """Talk to a model."""
    model_id = model or default_model(node)
    body = {"model": model_id, "max_tokens": max_tokens, "temperature": temperature}
    initial_messages = [{"role": "system", "content": system}] if system else []
    if not prompt and sys.stdin.isatty():
        return _interactive_chat(node, body, initial_messages)
    words = (_read_stdin() if word == "-" else word for word in prompt or ["-"])
    if not (question := " ".join(words).strip()):
        raise UsageError('There is nothing to ask. Try: node chat "Why is the sky blue?"')
    messages = [*initial_messages, {"role": "user", "content": question}]
    for _ in _stream_reply(node, body | {"messages": messages}):
        pass
    return None


def default_model(node: "Client") -> str | None:
    """The only loaded model or, if none is loaded, the only one that may chat.

    Otherwise None, which leaves the node to use its default model or to report an error.
    """
    loaded = {placement["model"] for placement in node.request_json("/v1/cluster")["placements"]}
    choices = loaded or {
        entry["id"]
        for entry in node.request_json("/v1/models")["data"]
        if not entry.get("alias_of") and entry["chat"] is not False
    }
    return str(choices.pop()) if len(choices) == 1 else None


def _read_stdin() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError("Standard input is not UTF-8 text.") from error


def _interactive_chat(
    node: "Client", body: dict[str, Any], initial_messages: list[dict[str, str]]
) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401 (gives `input` editing and history)
    echo("Ctrl-C stops a reply, /clear starts over, Ctrl-D or /bye leaves.", err=True)
    history = initial_messages
    while (line := _read_line()) != "/bye":
        if line == "/clear":
            history = initial_messages
        elif line:
            messages, pieces = [*history, {"role": "user", "content": line}], []
            try:
                for piece in _stream_reply(node, body | {"messages": messages}):
                    pieces.append(piece)
            except KeyboardInterrupt:
                echo()
            except UsageError as error:
                echo(f"Error: {error}", err=True)
            if pieces:
                history = [*messages, {"role": "assistant", "content": "".join(pieces)}]


def _read_line() -> str:
    """Prompt for a line. Ctrl-C and Ctrl-D count as `/bye`."""
    try:
        return input("\n> ").strip()
    except (EOFError, KeyboardInterrupt):
        echo()
        return "/bye"


def _stream_reply(node: "Client", body: dict[str, Any]) -> Iterator[str]:
    """Print the reply as it streams, with reasoning on stderr, and yield its pieces of content."""
    from node.cli.display import progress, prompt_bar

    with ExitStack() as spinner:
        show = spinner.enter_context(progress(node, "Waiting for the first token"))
        last_detail = ""
        for chunk in node.stream("/v1/chat/completions", body | {"return_progress": True}):
            if reading := chunk.get("prompt_progress"):
                show(prompt_bar("Reading the prompt", reading))
            if (detail := chunk.get("request", {}).get("detail", "")) and detail != last_detail:
                echo(f"\n[The reply {detail}.]", err=True)
            last_detail = detail
            for delta in (choice["delta"] for choice in chunk["choices"]):
                reasoning, text = delta.get("reasoning_content", ""), delta.get("content", "")
                if reasoning or text:
                    spinner.close()
                    yield text
                    echo(reasoning, end="", err=True)
                    echo(text, end="")
            if timings := chunk.get("timings"):
                spinner.close()
                echo()
                speed = "the first after {first_token_ms:.0f} ms, {tokens_per_second:.1f} a second"
                count = chunk["usage"]["completion_tokens"]
                echo(f"[{count} tokens, {speed.format(**timings)}]", err=True)
