"""Lets another program use a command's channel, though it cannot verify the cluster's certificate.

The tunnel only carries bytes from loopback into TLS. It adds no key, so it admits nobody new.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from urllib.parse import urlsplit

from inference.core.concurrency import race
from node.cli.channels import CONNECT_SECONDS, Channel


@asynccontextmanager
async def url_for_others(url: str, channel: Channel) -> AsyncIterator[str]:
    """A URL by which any program on this machine reaches the node as safely as `channel` does."""
    parts = urlsplit(url)
    if not channel.cluster_key:
        yield parts._replace(scheme="https" if channel.tls else "http").geturl()
        return
    server = await asyncio.start_server(partial(_carry, channel), "127.0.0.1", 0)
    with closing(server):
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}{parts.path}"


async def _carry(
    channel: Channel, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    """Join one connection to the node, until either side hangs up."""
    # asyncio prints a traceback for a handler that is cancelled, as each is at exit.
    with closing(writer), suppress(OSError, asyncio.CancelledError):
        async with asyncio.timeout(CONNECT_SECONDS):
            from_node, to_node = await asyncio.open_connection(
                channel.host, channel.port, ssl=channel.tls, server_hostname=channel.server_name
            )
        with closing(to_node):
            await race(_copy(reader, to_node), _copy(from_node, writer))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(2**16):
        writer.write(data)
        await writer.drain()
