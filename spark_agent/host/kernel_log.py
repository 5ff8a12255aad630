"""The GPU errors (Xids) and OOM kills that the kernel has logged lately."""

import os
import re
import time
from collections.abc import Iterator
from typing import NamedTuple

_XID = re.compile(r"NVRM: Xid \([^)]*\): (\d+),(?: pid=(\d+))?")
_OOM_KILL = re.compile(r"[Oo]ut of memory.*: Killed process (\d+)")
_LONGEST_RECORD = 8192


class KernelEvent(NamedTuple):
    line: str
    pid: int | None
    xid: int | None  # None for an OOM kill


def parse_event(line: str) -> KernelEvent | None:
    if match := _XID.search(line):
        return KernelEvent(line, int(match[2]) if match[2] else None, int(match[1]))
    if match := _OOM_KILL.search(line):
        return KernelEvent(line, int(match[1]), None)
    return None


def recent_events(within_s: float, device: str = "/dev/kmsg") -> list[KernelEvent]:
    """Empty where the log may not be read."""
    since_us = (time.monotonic() - within_s) * 1e6
    events = []
    for record in _records(device):
        header, _, message = record.partition(";")
        if (event := parse_event(message)) and int(header.split(",")[2]) >= since_us:
            events.append(event)
    return events


def _records(device: str) -> Iterator[str]:
    try:
        descriptor = os.open(device, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return
    try:
        while True:
            try:
                data = os.read(descriptor, _LONGEST_RECORD)
            except BrokenPipeError:  # overwritten while we read; the next read goes on
                continue
            except OSError:
                return
            if not data:
                return
            yield from (line for line in data.decode(errors="replace").splitlines() if line[:1].isdigit())
    finally:
        os.close(descriptor)
