"""Processes, from /proc. None of this needs a process's memory map, whose lock a GPU allocation may hold."""

import contextlib
import os
from typing import NamedTuple

from spark_agent.host import descriptors
from spark_agent.host.meminfo import kib, read_small
from spark_agent.policy.grouping import Process

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_PF_FORKNOEXEC, _PF_KTHREAD = 0x40, 0x200000
_FIRST_USER_ID = 1000
_MOST_DESCRIPTORS = 256  # a program opens the GPU early, so it is among the first


class Usage(NamedTuple):
    private_mib: float  # anonymous memory and swap
    shared_mib: float


def list_pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name[0] <= "9"}


def newest_pid() -> bytes:
    """Changes whenever a process or thread is made."""
    return read_small("/proc/loadavg").rpartition(b" ")[2]


def read_process(pid: int) -> Process | None:
    try:
        head, _, tail = read_small(f"/proc/{pid}/stat").rpartition(b") ")
        fields = tail.split(b" ", 20)
        flags = int(fields[6])
        return Process(
            pid=pid,
            program=head.partition(b"(")[2].decode(errors="replace"),
            state=fields[0].decode(),
            parent=int(fields[1]),
            group=int(fields[2]),
            session=int(fields[3]),
            is_kernel=bool(flags & _PF_KTHREAD),
            is_fork=bool(flags & _PF_FORKNOEXEC),
            system_s=int(fields[12]) / _TICKS_PER_S,
            started_s=int(fields[19]) / _TICKS_PER_S,
        )
    except (OSError, IndexError):
        return None


def read_cgroup(pid: int) -> str:
    """Its place in the unified hierarchy, or nothing."""
    try:
        return os.fsdecode(read_small(f"/proc/{pid}/cgroup").partition(b"\n0::")[2].rstrip())
    except OSError:
        return ""


def read_usage(pid: int) -> Usage | None:
    """None once it is dead."""
    try:
        text = read_small(f"/proc/{pid}/status")
    except OSError:
        return None
    if b"\nState:\tZ" in text and b"\nThreads:\t1\n" in text:
        return None
    return Usage((kib(text, b"RssAnon") + kib(text, b"VmSwap")) / 1024, kib(text, b"RssShmem") / 1024)


def read_private_mib(pid: int) -> float:
    usage = read_usage(pid)
    return usage.private_mib if usage else 0.0


def is_oom_immune(pid: int) -> bool:
    try:
        return int(read_small(f"/proc/{pid}/oom_score_adj")) == -1000
    except (OSError, ValueError):
        return False


def is_a_users(pid: int) -> bool:
    """As opposed to root's or a system account's."""
    try:
        return int(read_small(f"/proc/{pid}/status").partition(b"\nUid:")[2].split()[0]) >= _FIRST_USER_ID
    except (OSError, ValueError, IndexError):
        return False


def holds_gpu(pid: int) -> bool:
    with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as links:
        for _, link in zip(range(_MOST_DESCRIPTORS), links, strict=False):
            with contextlib.suppress(OSError):
                if os.readlink(link.path).startswith("/dev/nvidia"):
                    return True
    return False


def send(pid: int, started_s: float, number: int) -> None:
    """Signal that very process, and never another that has taken its pid."""
    try:
        descriptor = descriptors.pidfd_open(pid)
    except OSError:
        descriptor = None  # it is gone, or a sandbox has no pidfds
    try:
        process = read_process(pid)
        if process and process.started_s == started_s:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if descriptor is None:
                    os.kill(pid, number)
                else:
                    descriptors.pidfd_send_signal(descriptor, number)
    finally:
        if descriptor is not None:
            os.close(descriptor)
