"""This boot's kernel log, as far as the checks care."""

import contextlib
import re
import time
from typing import NamedTuple

from spark_agent.doctor.evidence.journal import journal
from spark_agent.doctor.machine import Machine, NeedsRoot, TooSlow, Unknown, evidence
from spark_agent.host.kernel_log import KernelLog

KMSG = "/dev/kmsg"
DRIVER_LOADED = "NVRM: loading NVIDIA"
_OF_INTEREST = re.compile(
    rf"{DRIVER_LOADED}|NVRM: Xid \([^)]*\): \d+|fallen off the bus|NVRM: API mismatch|RmInitAdapter failed"
    r"|NV_ERR_NO_MEMORY|Out of memory: Killed process|soft lockup"
    r"|\S+ AER: (?:Multiple )?Uncorrect\w+ \(Fatal\)|\S+ AER: device recovery \w+"
)
# The kernel also quotes names that users choose: of cgroups and files, and of a process at a line's start.
_SPEAKER = re.compile(
    r"(?!.{0,15}(?:\[\d+\]: | invoked oom-killer))(?:NVRM: |Out of memory: |watchdog: BUG: |\S+ \S+ AER: )"
)


class KernelLine(NamedTuple):
    at_boot_s: float
    text: str


def kind_of(text: str) -> str | None:
    """None for a line that no check cares about."""
    found = _SPEAKER.match(text) and _OF_INTEREST.search(text)
    return found[0] if found else None


@evidence
def kernel_log(machine: Machine) -> list[KernelLine]:
    """Oldest first. The journal stands in where the ring is closed to this user, or has wrapped."""
    ring = None
    with contextlib.suppress(OSError), contextlib.closing(KernelLog(machine.root + KMSG)) as kmsg:
        lines = list(map(KernelLine._make, kmsg.read()))
        ring = [line for line in lines if kind_of(line.text)]
        if lines and lines[0].at_boot_s < 0.01:
            return ring
    try:
        entries = journal(machine, "--dmesg", "--boot", f"--grep={_OF_INTEREST.pattern}")
    except Unknown as why:
        if ring is not None:
            return ring
        raise why if isinstance(why, TooSlow) else NeedsRoot("the kernel log") from None
    in_ring = {line.text for line in ring or ()}
    older = [KernelLine(entry.at_boot_s, entry.message) for entry in entries if entry.message not in in_ring]
    return [line for line in older if kind_of(line.text)] + (ring or [])


def recent(machine: Machine, text: str, within_s: float) -> list[KernelLine]:
    since_s = machine.uptime_s - within_s
    return [line for line in kernel_log(machine) if text in line.text and line.at_boot_s >= since_s]


def since_driver_load(machine: Machine) -> list[KernelLine]:
    lines = kernel_log(machine)
    loads = [number for number, line in enumerate(lines) if DRIVER_LOADED in line.text]
    return lines[max(loads, default=0) :]


def when(machine: Machine, line: KernelLine) -> str:
    """By the clock, since a finding is also kept in an incident."""
    at_unix_s = time.time() - (machine.uptime_s - line.at_boot_s)
    return time.strftime("at %H:%M on %Y-%m-%d", time.localtime(at_unix_s))
