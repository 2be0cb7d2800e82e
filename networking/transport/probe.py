"""A check that a peer's process is running and can be reached, which needs none of its Python."""

import asyncio
import ssl

PROBE_TIMEOUT_SECONDS = 3.0

# A probe carries no data and admits nobody, so it needs no key, and works while the key changes.
_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
_TLS.check_hostname, _TLS.verify_mode = False, ssl.CERT_NONE
_TLS.set_alpn_protocols(["h2"])


async def answers_handshake(address: str) -> bool:
    """Whether the gRPC server at `HOST:PORT` answers a TLS handshake on a new connection.

    The kernel accepts connections for a frozen process too. The handshake is answered by gRPC's own
    threads, which stop with the process, but do not wait for the GIL.
    """
    host, _, port = address.rpartition(":")
    try:
        async with asyncio.timeout(PROBE_TIMEOUT_SECONDS):
            connect = asyncio.get_running_loop().create_connection
            transport, _ = await connect(asyncio.Protocol, host, int(port), ssl=_TLS)
    except (OSError, ValueError):  # A timeout and a TLS error are both OSErrors.
        return False
    transport.abort()
    return True
