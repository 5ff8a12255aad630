"""The Unix socket: one JSON line in, JSON lines out. The kernel says who is asking."""

import asyncio
import contextlib
import json
import os
import pwd
import socket
import struct
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from enum import Enum, auto
from typing import Any

import structlog

from spark_agent.host import peer_account
from spark_agent.host.sockets import short_address
from spark_agent.model.errors import AgentError, BadInput

log = structlog.get_logger()


class Caller(Enum):
    OWNER = auto()  # root, or the user who runs the agent
    HEAD = auto()  # another Spark's agent, through the peer account
    OTHER = auto()


Answer = Callable[[dict[str, Any], Caller], AsyncGenerator[Any, None]]

_LONGEST_REQUEST_BYTES = 2**20
_REQUEST_DEADLINE_S = 10
_CONNECTIONS_PER_USER = 32


class Api:
    def __init__(self, answer: Answer) -> None:
        self._answer = answer
        self._open: Counter[int] = Counter()

    async def listen(self, path: str) -> asyncio.Server:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        listener = socket.socket(socket.AF_UNIX)
        with short_address(path) as address:
            listener.bind(address)
        os.chmod(path, 0o666)
        return await asyncio.start_unix_server(self._serve, sock=listener, limit=_LONGEST_REQUEST_BYTES)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        credentials = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        _, uid, _ = struct.unpack("iII", credentials)
        caller = _caller(uid)
        self._open[uid] += 1
        try:
            if caller is Caller.OWNER or self._open[uid] <= _CONNECTIONS_PER_USER:
                await self._converse(reader, writer, caller)
        except (OSError, asyncio.CancelledError):
            pass  # the client has left, or the agent is leaving
        finally:
            self._open[uid] -= 1
            writer.close()

    async def _converse(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, caller: Caller
    ) -> None:
        async def send(reply: dict[str, Any]) -> None:
            writer.write(json.dumps(reply).encode() + b"\n")
            await writer.drain()

        hang_up = None
        try:
            request = await _read_request(reader)
            async with contextlib.aclosing(self._answer(request, caller)) as values:
                async for value in values:
                    await send({"value": value})
                    # A stream that is silent for long would otherwise outlive its reader.
                    hang_up = hang_up or asyncio.create_task(_cancel_at_end(reader, asyncio.current_task()))
            await send({"done": True})
        except AgentError as error:
            await send({"error": str(error), "exit_code": error.exit_code})
        except ConnectionError:
            raise
        except Exception:
            log.exception("internal error in the API; please report it", kind="bug")
            await send({"error": "Internal error. See: journalctl -u spark-agent", "exit_code": 1})
        finally:
            if hang_up:
                hang_up.cancel()


def _caller(uid: int) -> Caller:
    if uid in (0, os.geteuid()):
        return Caller.OWNER
    with contextlib.suppress(KeyError):
        if pwd.getpwnam(peer_account.ACCOUNT).pw_uid == uid:
            return Caller.HEAD
    return Caller.OTHER


async def _cancel_at_end(reader: asyncio.StreamReader, task: asyncio.Task[Any] | None) -> None:
    with contextlib.suppress(OSError):
        await reader.read(1)
    if task:
        task.cancel()


async def _read_request(reader: asyncio.StreamReader) -> dict[str, Any]:
    try:
        request = json.loads(await asyncio.wait_for(reader.readline(), _REQUEST_DEADLINE_S))
    except (ValueError, RecursionError, TimeoutError):
        request = None
    if not isinstance(request, dict):
        raise BadInput("A request is one line of JSON, an object of at most 1 MiB.")
    return request
