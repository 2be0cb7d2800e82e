"""What `node start` prints once it serves."""

import json
import shlex
from collections.abc import Sequence

from networking.discovery import Announcement
from node.config import DEFAULT_HOME, SMALL_MODEL, Config


def banner(config: Config, own: Announcement, host: str, port: int, models: Sequence[str]) -> str:
    home = "" if config.home == DEFAULT_HOME.expanduser() else f" --home {_quoted(config.home)}"
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    header = ""
    if config.api_key:
        header = ' -H "Authorization: Bearer $RINGLET_API_KEY"'
    elif host not in ("127.0.0.1", "::1"):
        header = f' -H "Authorization: Bearer $(node key --api{home})"'
    body = {
        "model": config.model or next(iter(models), SMALL_MODEL),
        "messages": [{"role": "user", "content": "Hello"}],
        "max_tokens": 32,
    }
    joining = "--open" if config.open else "--key KEY"
    if not config.mdns:
        joining += f" --peer {own.addresses[0]}"
    key_hint = "" if config.open else f", with the KEY that `node key{home}` prints here"
    return (
        f"{config.name} is serving at {url} (peers: port {own.port})\n\n"
        f"Try it:\n  curl {url}/v1/chat/completions{header} -d {_quoted(json.dumps(body))}\n\n"
        f"Add a second machine{key_hint}:\n  node start {joining}\n"
    )


def _quoted(value: object) -> str:
    return shlex.quote(str(value))
