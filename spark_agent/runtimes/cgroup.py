"""A worker's own cgroup."""

import contextlib
import os
from pathlib import Path

_ROOT = "/sys/fs/cgroup"


def members(path: str) -> list[int]:
    pids: list[int] = []
    for folder, _, _ in os.walk(_ROOT + path):
        with contextlib.suppress(OSError):
            pids += map(int, Path(folder, "cgroup.procs").read_text().split())
    return [pid for pid in pids if pid]  # 0 stands for a process in another PID namespace


def kill(path: str) -> bool:
    try:
        Path(_ROOT + path, "cgroup.kill").write_text("1")
    except OSError:
        return False
    return True


def frozen(path: str) -> bool:
    try:
        return "frozen 1" in Path(_ROOT + path, "cgroup.events").read_text()
    except OSError:
        return False


def around(pid: int, marker: str) -> str | None:
    """The cgroup above a process whose name holds `marker`. None without cgroup v2."""
    try:
        lines = Path(f"/proc/{pid}/cgroup").read_text().splitlines()
    except OSError:
        return None
    for line in lines:
        head, found, tail = line.removeprefix("0::").partition(marker)
        path = head + found + tail.partition("/")[0]
        if line.startswith("0::") and found and os.path.isdir(_ROOT + path):
            return path
    return None
