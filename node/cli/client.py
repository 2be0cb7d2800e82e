"""The HTTP client with which commands call a node, and how they find that node."""

import json
import ssl
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from node.base.config import UsageError, parse_api_key, usable_addresses
from node.base.home import local_url, running_nodes, stored_key
from node.base.named_keys import is_named_key
from node.cli.channels import Channel, open_channel

GET_TIMEOUT_SECONDS = 30  # A POST has no limit: it may be waiting for a download.
# By error code, for the API's messages that would not help on the command line.
_MESSAGE_OVERRIDES = {
    "model_required": "There is no default model. Name one with --model: `node models` lists them."
}


class NodeNotFound(UsageError):
    """No node is running in the home, or none answers at the address."""


class NodeRefused(UsageError):
    """A node answered with an error."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@dataclass
class Client:
    """A blocking client for one node's HTTP API. It raises a failed request as a UsageError."""

    url: str
    api_key: str | None = field(default=None, repr=False)
    home: Path | None = None  # Its cluster key verifies the node, and gives the API key.
    _channel: Channel | None = field(default=None, init=False, repr=False)

    def request_json(self, path: str, body: object = None) -> Any:
        """GET `path`, or POST `body` to it, and return the decoded JSON response."""
        with self._open(path, body) as response:
            return json.load(response)

    def stream(self, path: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """POST `body` and yield the OpenAI-style chunks. The last has `usage` and `timings`."""
        options = {"stream": True, "stream_options": {"include_usage": True}}
        with self._open(path, body | options) as response:
            for line in response:
                if line.startswith(b"data: [DONE]"):
                    return
                if line.startswith(b"data: "):
                    chunk = json.loads(line.removeprefix(b"data: "))
                    if "error" in chunk:
                        raise UsageError(chunk["error"]["message"])
                    yield chunk
        raise UsageError(f"The node at {self.url} stopped in the middle of its reply.")

    def channel(self) -> Channel:
        """The channel to the node. It is chosen once, and again after the cluster key changes."""
        key = self._channel and self._channel.cluster_key
        if not self._channel or (key and self.home and key != stored_key(self.home)):
            self._channel = open_channel(self.url, self.home)
        return self._channel

    @contextmanager
    def _open(self, path: str, body: object) -> Iterator[HTTPResponse]:
        try:
            with ExitStack() as stack:
                response = stack.enter_context(self._send(channel := self.channel(), path, body))
                has_key = self.api_key or channel.api_key
                if response.status == 401 and not has_key and self.home and stored_key(self.home):
                    with suppress(UsageError):  # It is not of this home's cluster.
                        self._channel = open_channel(self.url, self.home, by_cluster_key=True)
                        response = stack.enter_context(self._send(self._channel, path, body))
                if response.status >= 300:
                    raise NodeRefused(self._error_message(response), response.status)
                yield response
        except ssl.SSLCertVerificationError as error:
            raise UsageError(f"The node at {self.url} has changed its key.") from error
        except OSError as error:
            raise NodeNotFound(f"No node answers at {self.url}: {error}.") from error
        except (HTTPException, ValueError) as error:
            raise UsageError(f"{self.url} did not answer as a ringlet node does.") from error

    @contextmanager
    def _send(self, channel: Channel, path: str, body: object) -> Iterator[HTTPResponse]:
        data = None if body is None else json.dumps(body).encode()
        key = self.api_key or channel.api_key
        headers = {"Authorization": f"Bearer {key}".encode()} if key else {}
        with closing(channel.connect(None if data else GET_TIMEOUT_SECONDS)) as connection:
            target = urlsplit(self.url).path + path
            connection.request("POST" if data else "GET", target, data, headers)
            with connection.getresponse() as response:
                yield response

    def _error_message(self, response: HTTPResponse) -> str:
        if response.status == 401:
            if self.api_key and is_named_key(self.api_key):
                return "This node does not know that API key, or it has been revoked."
            return "This node wants its API key. Give it with --api-key or RINGLET_API_KEY."
        try:
            details = json.load(response)["error"]
            return _MESSAGE_OVERRIDES.get(details.get("code"), str(details["message"]))
        except (ValueError, KeyError, TypeError, AttributeError):
            return f"{self.url} answered {response.status}, and not as a ringlet node does."


def find_node(
    home: Path,
    url: str | None = None,
    port: int | None = None,
    interface: str | None = None,
    api_key: str | None = None,
) -> Client:
    """A client for the node at `url`, else on this machine's `port`, else running in `home`."""
    api_key = api_key and parse_api_key(api_key)
    if url:
        return Client(_parse_url(url), api_key, home)
    if interface:
        usable_addresses(interface)
    for node in running_nodes(home):
        if port in (None, 0, node.port) and (not interface or node.interface in (None, interface)):
            return Client(node.url, api_key, home)
    if port:
        return Client(local_url(None, interface, port), api_key, home)
    raise NodeNotFound(
        f"No node is running in {home}. Start one with `node start`, "
        "or say where one is with --home or --url."
    )


def _parse_url(text: str) -> str:
    """Normalize --url to a base URL. The scheme may be left out, and a final `/v1` is dropped."""
    url = text.strip().rstrip("/").removesuffix("/v1")
    url = url if "://" in url else f"http://{url}"
    with suppress(ValueError):  # For a port out of range, or a host name with an empty label.
        parts = urlsplit(url)
        host = (parts.hostname or "").encode("idna")
        if parts.scheme in ("http", "https") and host and parts.port != 0:
            return url
    raise UsageError(f"--url takes an address like http://studio.local:5280, not {text!r}.")
