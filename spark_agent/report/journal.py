"""The agent's own log: to the journal with priorities and fields, or else to standard error."""

import contextlib
import logging
import socket
import sys
import time
from collections.abc import Callable
from typing import NoReturn

import structlog
from structlog.typing import EventDict

from spark_agent.model.text import printable

_JOURNAL_SOCKET = "/run/systemd/journal/socket"
_PRIORITIES = {"critical": 2, "error": 3, "exception": 3, "warning": 4, "info": 6, "debug": 7}
_LONGEST_VALUE = 16384  # an entry must fit in one datagram


Listener = Callable[[str, EventDict], None]
_listeners: list[Listener] = []


def listen(listener: Listener) -> None:
    """Hear every event, with its level. The listener must neither block nor raise."""
    _listeners.append(listener)


def journal_entry(level: str, event: EventDict) -> bytes:
    """One entry in the journal's native protocol. A value is sent by length, so it cannot forge a field."""
    fields = {"MESSAGE": _message(event), "PRIORITY": _PRIORITIES[level], "SYSLOG_IDENTIFIER": "spark-agent"}
    for key, value in event.items():
        if value is not None and key not in ("event", "exception"):
            fields["SPARK_EVENT" if key == "kind" else f"SPARK_{key.upper()}"] = value
    entry = b""
    for name, value in fields.items():
        data = printable(str(value))[:_LONGEST_VALUE].encode()
        entry += name.encode() + b"\n" + len(data).to_bytes(8, "little") + data + b"\n"
    return entry


def _message(event: EventDict) -> str:
    return "\n".join(str(event[key]) for key in ("event", "exception") if key in event)


def _to_stderr(level: str, event: EventDict) -> None:
    label = "" if level == "info" else f"{level}: "
    with contextlib.suppress(OSError):  # a closed terminal must not stop the agent
        print(f"{time.strftime('%H:%M:%S')} {label}{printable(_message(event))}", file=sys.stderr, flush=True)


def _journal_writer() -> Listener:
    # Unconnected and non-blocking: journald may restart or stall, and the agent goes on.
    journal = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)

    def write(level: str, event: EventDict) -> None:
        with contextlib.suppress(OSError):
            journal.sendto(journal_entry(level, event), _JOURNAL_SOCKET)

    return write


def configure(*, to_journal: bool) -> None:
    write = _journal_writer() if to_journal else _to_stderr

    def emit(_logger: object, level: str, event: EventDict) -> NoReturn:
        for hear in write, *_listeners:
            hear(level, event)
        raise structlog.DropEvent

    structlog.configure(
        processors=[structlog.processors.format_exc_info, emit],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        cache_logger_on_first_use=True,
    )
