"""What points each coding agent at a cluster: its environment and arguments, and no file.

The key goes only into the environment, since every user of a machine can see arguments.
"""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

MAX_REPLY_TOKENS = 32_000


@dataclass(frozen=True)
class Endpoint:
    """What an agent must be told. `url` has no `/v1`."""

    url: str
    key: str = field(repr=False)
    model: str
    context: int

    @property
    def reply_tokens(self) -> int:
        """Agents keep this much of the context free, so a small one must not lose most of it."""
        return min(MAX_REPLY_TOKENS, self.context // 4)


@dataclass(frozen=True)
class Invocation:
    """An agent's first arguments, and its whole environment."""

    arguments: list[str]
    variables: dict[str, str]


def _claude(endpoint: Endpoint, inherited: Mapping[str, str]) -> Invocation:
    providers = ("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "ANTHROPIC_AWS")
    elsewhere = {"ANTHROPIC_API_KEY", *(f"CLAUDE_CODE_USE_{name}" for name in providers)}
    tiers = (f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("OPUS", "SONNET", "HAIKU", "FABLE"))
    model_variables = ("ANTHROPIC_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL", *tiers)
    variables = {
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(endpoint.reply_tokens),
        **{name: value for name, value in inherited.items() if name not in elsewhere},
        **dict.fromkeys(model_variables, endpoint.model),
        "ANTHROPIC_BASE_URL": endpoint.url,
        "ANTHROPIC_AUTH_TOKEN": endpoint.key,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(endpoint.context),
        "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",  # Or settings.json could name another address.
    }
    return Invocation([], variables)


def _codex(endpoint: Endpoint, inherited: Mapping[str, str]) -> Invocation:
    settings = {
        "model": endpoint.model,
        "model_context_window": endpoint.context,
        "model_provider": "ringlet",
        "model_providers.ringlet.name": "ringlet",
        "model_providers.ringlet.base_url": f"{endpoint.url}/v1",
        "model_providers.ringlet.env_key": "RINGLET_CLIENT_KEY",
    }
    # JSON's strings and numbers are TOML's too, unless they hold escaped surrogates.
    pairs = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in settings.items())
    arguments = [word for pair in pairs for word in ("-c", pair)]
    return Invocation(arguments, {**inherited, "RINGLET_CLIENT_KEY": endpoint.key})


def _opencode(endpoint: Endpoint, inherited: Mapping[str, str]) -> Invocation:
    limit = {"context": endpoint.context, "output": endpoint.reply_tokens}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{endpoint.url}/v1", "apiKey": endpoint.key},
        "models": {endpoint.model: {"limit": limit}},
    }
    model = f"ringlet/{endpoint.model}"
    config = {"model": model, "small_model": model, "provider": {"ringlet": provider}}
    with suppress(KeyError, ValueError, TypeError):
        config = json.loads(inherited["OPENCODE_CONFIG_CONTENT"]) | config
    return Invocation([], {**inherited, "OPENCODE_CONFIG_CONTENT": json.dumps(config)})


@dataclass(frozen=True)
class Agent:
    """A coding agent: the npm package that installs it, and how it is configured."""

    package: str
    configure: Callable[[Endpoint, Mapping[str, str]], Invocation]

    def invocation(self, endpoint: Endpoint, inherited: Mapping[str, str]) -> Invocation:
        """As `configure`, and the agent reaches the node as commands do: past any proxy."""
        variables, host = dict(inherited), urlsplit(endpoint.url).hostname
        bypassed = inherited.get("no_proxy") or inherited.get("NO_PROXY")
        if bypassed != "*":
            bypassed = ",".join(filter(None, (bypassed, host)))
        variables["no_proxy"] = variables["NO_PROXY"] = bypassed
        if trusted := inherited.get("SSL_CERT_FILE"):
            variables.setdefault("NODE_EXTRA_CA_CERTS", trusted)
        return self.configure(endpoint, variables)


# By the name of the program.
AGENTS = {
    "claude": Agent("@anthropic-ai/claude-code", _claude),
    "codex": Agent("@openai/codex", _codex),
    "opencode": Agent("opencode-ai", _opencode),
}
