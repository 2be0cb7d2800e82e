"""`node launch`, with scripts in the agents' place. check_agents.py runs the real ones."""

import json
import sys
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

from networking.security.identity import Identity
from node.base.home import cluster_key
from node.cli import app
from node.cli.agents import AGENTS, Endpoint
from tests.support.commands import home_of, program

ENDPOINT = Endpoint("http://127.0.0.1:1", "s3cret", 'org/"a.1"🎲:cold', 40_000)


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_is_told_everything_and_the_key_is_in_no_argument(name):
    inherited = {"ANTHROPIC_API_KEY": "theirs", "NO_PROXY": "intranet", "TERM": "xterm"}
    invocation = AGENTS[name].invocation(ENDPOINT, inherited)
    arguments, variables = invocation.arguments, invocation.variables
    assert "s3cret" not in str(arguments) and "s3cret" in str(variables)
    assert (variables["no_proxy"], variables["TERM"]) == ("intranet,127.0.0.1", "xterm")
    if name == "claude":
        assert "ANTHROPIC_API_KEY" not in variables
        model, context = variables["ANTHROPIC_MODEL"], variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"]
    elif name == "codex":
        config = tomllib.loads("\n".join(arguments[1::2]))
        model, context = config["model"], config["model_context_window"]
    else:
        provider = json.loads(variables["OPENCODE_CONFIG_CONTENT"])["provider"]["ringlet"]
        ((model, settings),) = provider["models"].items()
        context = settings["limit"]["context"]
    assert (model, int(context)) == (ENDPOINT.model, 40_000)


def test_an_agent_reaches_the_node_through_tls(pair, tmp_path):
    home, seen = Path(home_of(pair[0])), tmp_path / "seen"
    (tmp_path / "agent.py").write_text(
        "import http.client, os, sys\n"
        "node = http.client.HTTPConnection(os.environ['ANTHROPIC_BASE_URL'][7:])\n"
        "node.request('GET', '/v1/cluster')\n"
        "told = map(os.getenv, ['ANTHROPIC_AUTH_TOKEN', 'CLAUDE_CODE_MAX_CONTEXT_TOKENS'])\n"
        "print(node.getresponse().status, *told, *sys.argv[1:])\n"
        "sys.exit(7)\n"
    )
    program(tmp_path / "claude", f'exec {sys.executable} {tmp_path}/agent.py "$@" > {seen}')

    def launch(agent, model):
        where = ["--home", str(home), "--url", pair[0].url.replace("http", "https")]
        words = ["launch", agent, "--model", model, *where, "--", "-p", "--model"]
        return CliRunner().invoke(app, words, env={"PATH": str(tmp_path)}, catch_exceptions=False)

    assert launch("claude", "TINY").exit_code == 7
    key = Identity(cluster_key(home)).api_key
    assert seen.read_text().split() == ["200", key, "512", "-p", "--model"]
    assert "Did you mean 'tiny'" in launch("claude", "tiyn").stderr
    assert "npm install -g @openai/codex" in launch("codex", "tiny").stderr
