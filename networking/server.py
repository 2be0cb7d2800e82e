"""Answers peers that hold the cluster key."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import Any

import grpc

from networking.identity import Credentials
from networking.options import GRPC_OPTIONS
from networking.proto import peer_pb2 as pb
from networking.proto.peer_pb2_grpc import add_PeerServicer_to_server

Greeter = Callable[[pb.Greeting], pb.Greeting]
Handler = Callable[[str, bytes], AsyncGenerator[bytes]]


class Server:
    def __init__(self, credentials: Credentials, hosts: Sequence[str], port: int) -> None:
        """Binds at once. Port 0 takes any free one."""
        self._server = grpc.aio.server(options=GRPC_OPTIONS)
        tls = grpc.ssl_server_credentials(
            [(credentials.private_key, credentials.certificate)],
            root_certificates=credentials.authority,
            require_client_auth=True,
        )
        try:
            for host in hosts:
                port = self._server.add_secure_port(f"{host}:{port}", tls)
        except RuntimeError as error:
            raise OSError(f"cannot listen on port {port}") from error
        self.hosts, self.port = list(hosts), port

    async def start(self, greeter: Greeter, handler: Handler) -> None:
        add_PeerServicer_to_server(_Servicer(greeter, handler), self._server)
        await self._server.start()

    async def stop(self) -> None:
        await self._server.stop(grace=None)


class _Servicer:
    def __init__(self, greeter: Greeter, handler: Handler) -> None:
        self._greeter, self._handler = greeter, handler

    async def Greet(self, greeting: pb.Greeting, context: Any) -> pb.Greeting:
        return self._greeter(greeting)

    async def Call(self, request: pb.Request, context: Any) -> None:
        async with aclosing(self._handler(request.method, request.body)) as replies:
            async for body in replies:
                await context.write(pb.Reply(body=body))
