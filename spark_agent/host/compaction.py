"""Proactive compaction: its sysctl, and the kernel threads that do it."""

import os

SYSCTL = "/proc/sys/vm/compaction_proactiveness"


def read_proactiveness() -> int | None:
    """None on a kernel without it."""
    try:
        with open(SYSCTL) as file:
            return int(file.read())
    except OSError:
        return None


def write_proactiveness(value: int) -> None:
    with open(SYSCTL, "w") as file:
        file.write(str(value))


def kcompactd_pids() -> list[int]:
    return [pid for pid in map(int, filter(str.isdigit, os.listdir("/proc"))) if _ticks(pid) is not None]


def kcompactd_cpu_s(pids: list[int]) -> float:
    return sum(_ticks(pid) or 0 for pid in pids) / os.sysconf("SC_CLK_TCK")


def _ticks(pid: int) -> int | None:
    """CPU ticks if it is a kcompactd: a child of kthreadd, since any process can take the name."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            head, _, tail = file.read().rpartition(b") ")
    except OSError:
        return None
    fields = tail.split()
    return int(fields[11]) + int(fields[12]) if b"(kcompactd" in head and fields[1] == b"2" else None
