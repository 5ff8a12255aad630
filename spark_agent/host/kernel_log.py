"""The kernel's log, and the GPU errors (Xids) and OOM kills in it."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from typing import NamedTuple

# The kernel quotes names that users choose, of cgroups, files and processes. So each pattern begins with
# its line, and with more than the 15 characters of a process's name, which can begin a line too.
_XID = re.compile(r"NVRM: Xid \(PCI:[^)]*\): (\d+),(?: pid=(\d+))?")
_OOM_KILL = re.compile(r"(?:Memory cgroup o|O)ut of memory(?: \(\w+\))?: Killed process (\d+)")
_RECORD = re.compile(r"^\d+,\d+,(\d+),[^;]*;(.*)", re.MULTILINE)
_LONGEST_RECORD = 8192


class KernelEvent(NamedTuple):
    line: str
    pid: int | None
    xid: int | None  # None for an OOM kill


def parse_event(line: str) -> KernelEvent | None:
    if match := _XID.match(line):
        return KernelEvent(line, int(match[2]) if match[2] else None, int(match[1]))
    if match := _OOM_KILL.match(line):
        return KernelEvent(line, int(match[1]), None)
    return None


class KernelLog:
    """Every line of this boot, then new ones as `fileno()` turns readable. May raise OSError."""

    def __init__(self, device: str = "/dev/kmsg") -> None:
        self._descriptor = os.open(device, os.O_RDONLY | os.O_NONBLOCK)

    def fileno(self) -> int:
        return self._descriptor

    def close(self) -> None:
        os.close(self._descriptor)

    def read(self) -> Iterator[tuple[float, str]]:
        """The unread lines, each with its seconds since boot. It never blocks."""
        while True:
            try:
                data = os.read(self._descriptor, _LONGEST_RECORD)
            except BrokenPipeError:  # overwritten while we read; the next read goes on
                continue
            except OSError:
                return
            if not data:
                return
            for record in _RECORD.finditer(data.decode(errors="replace")):
                yield int(record[1]) / 1e6, record[2]


def recent_events(within_s: float, device: str = "/dev/kmsg") -> list[KernelEvent]:
    """Empty where the log may not be read."""
    since_s = time.monotonic() - within_s
    with contextlib.suppress(OSError), contextlib.closing(KernelLog(device)) as log:
        return [event for at_s, line in log.read() if at_s >= since_s and (event := parse_event(line))]
    return []
