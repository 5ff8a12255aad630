"""The Unix socket: one JSON line in, JSON lines out. The kernel says who is asking."""

import asyncio
import contextlib
import json
import os
import socket
import struct
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from typing import Any

import structlog

from spark_agent.host.sockets import short_address
from spark_agent.model.errors import AgentError, BadInput

log = structlog.get_logger()
Answer = Callable[[dict[str, Any], bool], AsyncGenerator[Any, None]]

_LONGEST_REQUEST_BYTES = 64 * 1024
_REQUEST_DEADLINE_S = 10
_CONNECTIONS_PER_USER = 32


class Api:
    def __init__(self, answer: Answer) -> None:
        """`answer` takes a request, and whether its sender may change things."""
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
        privileged = uid in (0, os.geteuid())
        self._open[uid] += 1
        try:
            if privileged or self._open[uid] <= _CONNECTIONS_PER_USER:
                await self._converse(reader, writer, privileged)
        except (OSError, asyncio.CancelledError):
            pass  # the client has left, or the agent is leaving
        finally:
            self._open[uid] -= 1
            writer.close()

    async def _converse(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, privileged: bool
    ) -> None:
        async def send(reply: dict[str, Any]) -> None:
            writer.write(json.dumps(reply).encode() + b"\n")
            await writer.drain()

        hang_up = None
        try:
            request = await _read_request(reader)
            async with contextlib.aclosing(self._answer(request, privileged)) as values:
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
        raise BadInput("A request is one line of JSON, an object of at most 64 KiB.")
    return request
