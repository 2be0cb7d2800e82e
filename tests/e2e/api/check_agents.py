"""Real coding agents each complete a turn with a tool, started by `node launch`.

    uv run python -m tests.e2e.api.check_agents [--by-hand] [claude] [codex] [opencode]

With --by-hand they are set up from the lines of docs/clients.md instead.

They come from PATH. Each runs on a private LAN of network namespaces, where it needs the key and
can reach only the nodes, so this needs Linux and root. The model is tiny and split, and its
replies are scripted: see scripted_models.py.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache

from networking.security.identity import Identity
from node.base.home import cluster_key
from node.base.process import wait_for
from scripts.dev import namespaces
from scripts.dev.checkpoints import write_weights
from tests.support.models import LLAMA, REAL_MODEL
from tests.support.nodes import Nodes
from tests.support.scripted_models import SCRIPTED, TAGGED, call, say

COMMAND, ANSWER = "echo ran > proof.txt", "The file is written."
AGENTS = {
    "claude": (
        ["--allowedTools=Bash", "--output-format=json", "-p"],
        call("Bash", command=COMMAND),
    ),
    "codex": (
        ["exec", "--skip-git-repo-check", "--sandbox", "workspace-write"],
        call("exec_command", cmd=COMMAND),
    ),
    "opencode": (
        ["run"],
        call("bash", command=COMMAND, description="Write a file"),
    ),
}
# One narrow head, since agents' prompts are long and this runs on a CPU.
CONFIG = LLAMA | {"vocab_size": 49152, "max_position_embeddings": 131072, "eos_token_id": 2}
CONFIG |= {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
CONFIG |= {"num_attention_heads": 1, "num_key_value_heads": 1}


# A user's own files, which name another provider. `node launch` must override them, and leave them.
USER_FILES = {
    ".claude/settings.json": '{"env": {"ANTHROPIC_BASE_URL": "http://127.0.0.1:9"}}',
    ".codex/config.toml": 'model = "mine"\nmodel_provider = "openai"\n',
    ".config/opencode/opencode.json": json.dumps(
        {"$schema": "https://opencode.ai/config.json", "model": "mine/mine"}
    ),
}


def documented(language, url, key):
    """The first code block in `language` of docs/clients.md, with `url` and `key` put in."""
    page = (Path(__file__).parents[3] / "docs/clients.md").read_text()
    block = re.search(f"```{language}\n(.*?)```", page, re.S)[1]
    return block.replace("http://localhost:5280", url).replace("none", key)


def completes_a_turn(name, home, host, url, ringlet_home, by_hand):
    (options, tool_call), work = AGENTS[name], home / "work"
    # As in an active virtual environment, `node` is ringlet before it is Node.js.
    search_path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment, files = {"PATH": search_path, "HOME": str(home)}, USER_FILES
    command = [
        sys.executable,
        "-m",
        "node",
        "launch",
        name,
        "--home",
        ringlet_home,
        "--url",
        url,
        "--",
    ]
    if by_hand:
        command, key = [name], Identity(cluster_key(ringlet_home)).api_key
        files = {
            ".codex/config.toml": documented("toml", url, key),
            ".config/opencode/opencode.json": documented("json", url, key),
        }
        environment |= re.findall(r"export (\w+)=(\S+)", documented("sh", url, key))
        environment["RINGLET_CLIENT_KEY"] = key
    for path, text in files.items():
        (home / path).parent.mkdir(parents=True)
        (home / path).write_text(text)
    work.mkdir()
    prompt, began = say(f"<think>I need the shell.</think>{tool_call}", ANSWER), time.monotonic()
    ran = subprocess.run(
        [*host.prefix, *command, *options, prompt],
        cwd=work,
        env=environment | {"PYTHONPATH": str(Path(__file__).parents[3])},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
    )
    passed = not ran.returncode and (work / "proof.txt").exists() and ANSWER in ran.stdout
    for path, text in files.items():
        if not by_hand and (now := (home / path).read_text()) != text:
            print(f"{name} changed its {path} to:\n{now}")
            passed = passed and text in now and "ringlet" not in now.lower()
    if name == "claude" and not by_hand:  # The only one that reports its context.
        passed = passed and f'"contextWindow":{CONFIG["max_position_embeddings"]}' in ran.stdout
    print(f"{name}: {'passed' if passed else 'FAILED'} in {time.monotonic() - began:.0f} s")
    if not passed:
        print(ran.stdout[-2000:], ran.stderr[-2000:])
    return passed


def main(arguments):
    names = [name for name in arguments if name != "--by-hand"] or AGENTS
    if not try_to_load_from_cache(REAL_MODEL, "tokenizer.json"):
        hf_hub_download(REAL_MODEL, "tokenizer.json")
    with (
        tempfile.TemporaryDirectory() as scratch,
        namespaces.lan(3) as (*hosts, laptop),
        Nodes(Path(scratch)) as nodes,
    ):
        model = write_weights(Path(scratch, "models/agent"), CONFIG)
        shutil.copy(hf_hub_download(REAL_MODEL, "tokenizer.json", local_files_only=True), model)
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TAGGED}
        (model / "tokenizer_config.json").write_text(json.dumps(settings))
        options = ("--interface", namespaces.INTERFACE, "--model-dir", model.parent)
        options += ("--min-nodes", 2, "--model", "agent")
        pair = [nodes.start(*options, environment=SCRIPTED, prefix=host.prefix) for host in hosts]
        wait_for(lambda: any("'n1' [" in n.log and "'n2' [" in n.log for n in pair), "a split")
        shared = laptop, pair[0].url, nodes.home, "--by-hand" in arguments
        results = [completes_a_turn(name, Path(scratch, name), *shared) for name in names]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
