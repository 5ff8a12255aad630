"""The processes, from /proc. Only `stat` is read of all: the other files block while a process is wedged."""

import os
import re
from typing import NamedTuple

from spark_agent.doctor.machine import Machine, evidence

TICKS_PER_S = os.sysconf("SC_CLK_TCK")


class Process(NamedTuple):
    pid: int
    name: str  # its first 15 characters
    parent: int
    cpu_s: float
    started_s: float  # since boot


def read_process(machine: Machine, pid: int) -> Process | None:
    """None once it has exited."""
    head, _, tail = machine.read(f"/proc/{pid}/stat").rpartition(") ")
    fields = tail.split()
    if len(fields) < 20 or fields[0] == "Z":
        return None
    cpu_s = (int(fields[11]) + int(fields[12])) / TICKS_PER_S
    return Process(pid, head.partition("(")[2], int(fields[1]), cpu_s, int(fields[19]) / TICKS_PER_S)


@evidence
def processes(machine: Machine) -> dict[int, Process]:
    found = (read_process(machine, int(path[len("/proc/") :])) for path in machine.glob("/proc/[0-9]*"))
    return {process.pid: process for process in found if process}


def named(machine: Machine, *prefixes: str) -> list[Process]:
    return [process for process in processes(machine).values() if process.name.startswith(prefixes)]


def with_descendants(machine: Machine, pid: int) -> list[int]:
    family = [pid]
    for parent in family:
        family += [p.pid for p in processes(machine).values() if p.parent == parent and p.pid not in family]
    return family


def argv_of(machine: Machine, pid: int) -> list[str]:
    return machine.read(f"/proc/{pid}/cmdline").rstrip("\0").split("\0")


def environment_of(machine: Machine, pid: int) -> dict[str, str]:
    """Empty for another user's process, without root."""
    pairs = (entry.partition("=") for entry in machine.read(f"/proc/{pid}/environ").split("\0"))
    return {name: value for name, equals, value in pairs if equals}


def cgroup_of(machine: Machine, pid: int) -> str:
    return machine.read(f"/proc/{pid}/cgroup").rpartition("0::")[2]


def container_of(machine: Machine, pid: int) -> str | None:
    """Its short id."""
    found = re.search(r"docker[-/]([0-9a-f]{12})", cgroup_of(machine, pid))
    return found[1] if found else None
