"""Carries connections from other nodes to a shared service, which itself stays on loopback.

A rank on another node listens on its own loopback, and passes each connection to a gate beside the service. The gate
admits it only if the rank proves that it has the job's token, which is never sent. Users' code needs no token, and any
protocol over TCP works.
"""

import asyncio
import contextlib
import hmac
import secrets
import socket
import threading
from collections.abc import Awaitable, Callable

from trainer.core.proxies import LOOPBACK

CHALLENGE_BYTES = PROOF_BYTES = 32
PROOF_SECONDS = 30
BACKLOG = 4096
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Relay:
    """Listens on a free port, in a thread of its own, and joins each connection to the one that `connect` opens."""

    def __init__(self, host: str, connect: Callable[[Streams], Awaitable[Streams]]) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener, self._connect = socket.create_server((host, 0), family=family, backlog=BACKLOG), connect
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=asyncio.run, args=(self._serve(),), daemon=True, name="tunnel").start()

    async def _serve(self) -> None:
        server = await asyncio.start_server(self._join, sock=self._listener, backlog=BACKLOG)
        await server.serve_forever()

    async def _join(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            far_reader, far_writer = await self._connect((reader, writer))
            with contextlib.closing(far_writer):
                requests = asyncio.create_task(_copy(reader, far_writer))
                await _copy(far_reader, writer)
                requests.cancel()


def gate(address: str, port: int, token: bytes) -> Relay:
    """Listen on `address`, and admit those who have the token to the service on this node's `port`."""

    async def admit(visitor: Streams) -> Streams:
        visitor[1].write(challenge := secrets.token_bytes(CHALLENGE_BYTES))
        proof = await asyncio.wait_for(visitor[0].readexactly(PROOF_BYTES), PROOF_SECONDS)
        if not hmac.compare_digest(proof, hmac.digest(token, challenge, "sha256")):
            raise PermissionError
        return await asyncio.open_connection(LOOPBACK, port)

    return Relay(address, admit)


def entrance(address: str, port: int, token: bytes) -> Relay:
    """Listen on loopback, and pass each connection to the gate at `address` and `port`."""

    async def enter(_: Streams) -> Streams:
        reader, writer = await asyncio.open_connection(address, port)
        writer.write(hmac.digest(token, await reader.readexactly(CHALLENGE_BYTES), "sha256"))
        return reader, writer

    return Relay(LOOPBACK, enter)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
        writer.write_eof()
    except OSError:
        writer.transport.abort()
