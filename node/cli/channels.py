"""How a command reaches a node: in clear, or by TLS, and what it then knows of who answers.

The API key that comes from the cluster key goes only to a node that proves it has that key too.
"""

import json
import socket
import ssl
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from ipaddress import ip_address
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from node.base.config import TLS_REQUIRED, UsageError
from node.base.home import stored_key

CONNECT_SECONDS = 30

# `cluster` is TLS that the cluster key verifies, and `public` is TLS that the system's CAs do.
Security = Literal["clear", "cluster", "public"]


def allowed_security(url: str, *, has_cluster_key: bool) -> list[Security]:
    """The ways in which a command may reach `url`, best first."""
    parts = urlsplit(url)
    by_tls: list[Security] = ["cluster", "public"] if has_cluster_key else ["public"]
    if parts.scheme == "https" or (has_cluster_key and not _is_loopback(parts.hostname or "")):
        return by_tls
    return ["clear", *by_tls]


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"


@dataclass(frozen=True)
class Channel:
    """One way to connect to a node."""

    host: str
    port: int
    tls: ssl.SSLContext | None = None
    server_name: str | None = None  # The name that the node's certificate must have.
    # Both are set only if the cluster key verifies the node.
    cluster_key: str | None = field(default=None, repr=False)
    api_key: str | None = field(default=None, repr=False)

    def connect(self, timeout: float | None = CONNECT_SECONDS) -> HTTPConnection:
        """A connection on which the node has been verified, and nothing sent yet."""
        connection = HTTPConnection(self.host, self.port)
        connection.sock = socket.create_connection((self.host, self.port), CONNECT_SECONDS)
        if self.tls:
            connection.default_port = 443  # The Host header leaves out the default port.
            connection.sock = self.tls.wrap_socket(
                connection.sock, server_hostname=self.server_name
            )
        connection.sock.settimeout(timeout)
        return connection


def open_channel(url: str, home: Path | None, *, by_cluster_key: bool = False) -> Channel:
    """The best channel that the node at `url` accepts. No key is sent to find that out.

    Raises an OSError if nothing answers, and a UsageError if what answers cannot be verified.
    """
    has_key = bool(home and (home / "key.json").exists())
    allowed, reason = allowed_security(url, has_cluster_key=has_key), ""
    for channel in _channels(url, home, ["cluster"] if by_cluster_key else allowed):
        try:
            with closing(channel.connect()) as connection:
                if channel.tls or not _requires_tls(connection):
                    return channel
        except ssl.SSLCertVerificationError as error:
            reason = f"its certificate is not trusted ({error.verify_message.rstrip('.')})"
        except ssl.SSLError:
            reason = reason or "it does not speak TLS"
    if not has_key:
        raise UsageError(
            f"Nothing was sent to {url}: {reason}. Run `node join` to get its cluster's key, "
            "or set SSL_CERT_FILE to the certificate to trust."
        )
    raise UsageError(
        f"Nothing was sent to {url}: it does not have the cluster key of {home}, and {reason}. "
        "Run `node join` to get its cluster's key. To send its --api-key in clear instead, "
        "give a --home that has no key."
    )


def _channels(url: str, home: Path | None, allowed: list[Security]) -> Iterator[Channel]:
    parts = urlsplit(url)
    host, port = parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
    for security in allowed:
        if security == "clear":
            yield Channel(host, port)
        elif security == "public":
            yield Channel(host, port, ssl.create_default_context(), host)
        elif key := home and stored_key(home):
            # Slow to import, and a node on loopback usually needs neither.
            from networking.security.identity import HTTP_TLS_NAME, Identity
            from node.base.tls import cluster_client_context

            identity = Identity(key)
            context = cluster_client_context(identity)
            yield Channel(host, port, context, HTTP_TLS_NAME, key, identity.api_key)


def _requires_tls(connection: HTTPConnection) -> bool:
    """Whether the node refuses plain HTTP, as it does with --tls-cert."""
    connection.request("GET", "/health")
    with suppress(HTTPException, ValueError, KeyError, TypeError), connection.getresponse() as got:
        return got.status == 400 and json.load(got)["error"]["code"] == TLS_REQUIRED
    return False
