"""The commands that talk to a running node."""

import os
import pty
import re
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress

import psutil
import pytest

from node.base.home import running_nodes
from node.base.process import wait_for
from node.cli.display import Bar, bars
from tests.e2e.cli.test_cli import run
from tests.support.commands import command, command_line, home_of, report
from tests.support.nodes import Nodes, endless

KEY = "sésame-钥匙"
NAME = "[red]a\x1b[2Jb"


@pytest.fixture(scope="module")
def two_nodes(tmp_path_factory, model_dir):
    """Two nodes, of which only the first has the models' files.

    They are not the shared `pair`, since these tests pin and unload models.
    """
    with Nodes(tmp_path_factory.mktemp("commands")) as nodes:
        first = nodes.start("--model-dir", model_dir, name="first")
        second = nodes.start(name=NAME)
        for node in (first, second):
            node.wait_for_members(2)
        wait_for(lambda: second.ask("/v1/models")["data"], "the models")
        yield first, second


@pytest.fixture
def home(two_nodes):
    return home_of(two_nodes[0])


def test_status_shows_names_as_text(home):
    shown = command("status", home=home).stdout
    assert "first" in shown and "[red]a\ufffd[2Jb" in shown and "\x1b" not in shown
    assert {node["name"] for node in report("status", home=home)["nodes"]} == {"first", NAME}


def test_a_node_is_found_by_url_or_port_without_its_home(two_nodes, tmp_path):
    address = two_nodes[1].url.removeprefix("http://")
    for where in (["--url", f"{address}/v1/"], ["--port", address.partition(":")[2]]):
        found = report("status", *where, home=tmp_path)
        assert found["self"] == two_nodes[1].ask("/v1/cluster")["self"]


def test_load_models_and_unload(two_nodes, home):
    loaded = command("load", "long", "--min-nodes", 2, "--pin", home=home).stdout
    assert "long is ready, pinned" in loaded and "first " in loaded and "[red]" in loaded
    lines = command("models", home=home).stdout.splitlines()
    row, files = (line for line in lines if line.startswith("long"))
    assert "whole" in files and "in a --model-dir" in files
    assert "100,000" in row and "ready, pinned" in row and "first" in row
    assert "on 2 of the 3 nodes" in command("load", "long", "--min-nodes", 3, home=home).stderr
    changed = report("load", "long", "--no-pin", "--ttl", 900, home=home)
    assert (changed["pinned"], changed["ttl"], len(changed["stages"])) == (False, 900, 2)
    with endless(two_nodes[0]):
        assert command("unload", "long", "--force", home=home).stdout == "long is unloaded.\n"
    assert command("unload", "long", home=home).stdout == "long was not loaded.\n"
    assert command("clear-cache", home=home).stdout == "Cleared the prefix cache on 2 nodes.\n"


def test_pull_and_rm(two_nodes, home, model_dir):
    pulled = report("pull", "long", "--url", two_nodes[1].url, home=home)
    assert pulled["size"] >= (model_dir / "long/model.safetensors").stat().st_size * 0.9
    assert (
        "Nothing to fetch" in command("pull", "long", "--url", two_nodes[1].url, home=home).stdout
    )
    removed = command("rm", "long", home=home).stdout
    assert "Removed long, freeing" in removed and "--model-dir" in removed
    assert (model_dir / "long/model.safetensors").exists()


def test_chat_prints_only_the_reply_however_it_is_asked(two_nodes, home):
    options = ("--model", "tiny", "--max-tokens", 8, "--temperature", 0)
    typed = command("chat", "Hi", "you", *options, home=home)
    piped = command("chat", *options, home=home, stdin="\ufeffHi you\r\n".encode())
    assert typed.stdout == piped.stdout and typed.stdout.strip()
    assert "tokens, the first after" in typed.stderr and "first after" not in typed.stdout


@contextmanager
def terminal(arguments):
    """Run a process on a pty. Yields it, a function that types, and one that waits for output."""
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = subprocess.Popen(arguments, env=os.environ | {"TERM": "xterm"}, **streams)
    seen = bytearray()

    def read():
        with suppress(BlockingIOError):
            seen.extend(os.read(ours, 2**16))
        return seen

    def expect(text):
        wait_for(lambda: text.encode() in read(), repr(text))
        del seen[: seen.index(text.encode()) + len(text)]

    try:
        yield process, lambda keys: os.write(ours, keys.encode()), expect
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


def test_a_conversation_on_a_terminal_keeps_its_history(two_nodes, home):
    def prompt_tokens():
        """The prompt lengths logged for 7-token chats, which no other test asks for."""
        found = re.findall(r"/chat/completions'.* (\d+) tokens in, 7 out", two_nodes[0].log)
        return list(map(int, found))

    options = ("--model", "tiny", "--max-tokens", 7, "--temperature", 0, "--url", two_nodes[0].url)
    with terminal(command_line("chat", *options, home=home)) as (process, press, expect):
        expect("/bye leaves")
        for line in ("Hi", "Hi", "/clear", "Hi"):
            expect("> ")
            press(line + "\n")
            if line == "Hi":
                expect("Waiting for the first token")
                expect("a second]")
        expect("> ")
        # readline misses a signal that comes between its prompt and its wait for a key.
        wait_for(lambda: psutil.Process(process.pid).status() == "sleeping", "it to read")
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 0
    wait_for(lambda: len(prompt_tokens()) == 3, "the log")
    first, second, third = prompt_tokens()
    assert first == third < second


def test_bench(home):
    options = ("--model", "tiny", "--prompt-tokens", 20, "--max-tokens", 6, "--runs", 2)
    result = report("bench", *options, "--concurrency", 2, home=home)
    assert result["prompt_tokens"] == 20 and 1 <= result["completion_tokens"] <= 6
    wait = result["first_token_ms"]
    assert 0 < wait["min"] <= wait["median"] <= wait["max"]
    assert result["tokens_per_second"]["max"] > 0
    assert "First token, ms" in command("bench", *options, home=home).stdout


def test_bars_follow_downloads_and_loads():
    transfer = {"model": "m", "done": 10**9, "total": 4 * 10**9, "seconds_left": 180}
    loading = {"model": "m", "state": "loading", "progress": {"fraction": 0.5, "seconds_left": 7}}
    cluster = {
        "nodes": [{"name": "studio", "transfers": [transfer]}],
        "placements": [loading, {"model": "other", "state": "ready"}],
    }
    assert bars(cluster) == [
        Bar("Fetching m on studio", 0.25, "1 GB of 4 GB  3 min left"),
        Bar("Loading m", 0.5, "7 s left"),
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["load", "tiyn"], "tiny"),
        (["stop"], "Choose one with --port"),
        (["load", "tiny", "--ttl", "nan"], "--ttl"),
        (["chat", "--model", "tiny"], "nothing to ask"),
        (["bench", "--model", "tiny", "--prompt-tokens", 600], "context"),
        (["load", "/no/such/folder"], "'/no/such/folder'"),
        (["status", "--api-key", "a\nb"], "printable"),
        (["status", "--url", "127.0.0.1:99999"], "--url"),
        (["status", "--url", "a..b"], "--url"),
        (["status", "--url", "ftp://127.0.0.1"], "--url"),
        (["status", "--url", "127.0.0.1:CLOSED"], "No node answers"),
    ],
)
def test_a_usage_error_is_one_line(home, arguments, cause):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        words = [str(word).replace("CLOSED", str(closed.getsockname()[1])) for word in arguments]
        result = command(*words, home=home)
    assert result.exit_code == 1 and cause in result.stderr and result.stderr.count("\n") == 1


def test_a_crashed_node_is_not_taken_for_a_running_one(nodes):
    node = nodes.start("--no-mdns", "--api-key", KEY)
    assert node.url == running_nodes(nodes.home)[0].url
    assert "--api-key" in command("status", home=nodes.home).stderr
    assert "alone" in command("status", home=nodes.home, RINGLET_API_KEY=KEY).stdout
    assert "node pull" in command("models", "--api-key", KEY, home=nodes.home).stdout
    for words in (["chat", "Hi"], ["bench"]):
        assert "with --model" in command(*words, "--api-key", KEY, home=nodes.home).stderr
    node.process.kill()
    node.process.wait()
    assert "node start" in command("status", home=nodes.home).stderr


def test_the_shell_completes_model_ids(home, loopback):
    line = f"node load --home {home} --interface {loopback} ti"
    completion = {"_NODE_COMPLETE": "complete_bash", "COMP_WORDS": line, "COMP_CWORD": "6"}
    assert run(**completion).stdout.split() == ["tiny"]
