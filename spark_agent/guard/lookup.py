"""Names and plans of candidates that are not workers. These reads can wait, so threads make them."""

import _thread
import contextlib
import json
import os
from collections.abc import Callable
from queue import SimpleQueue

from spark_agent.guard.groups import Group
from spark_agent.host import processes
from spark_agent.policy.plan import planned_mib

_MOST_PROCESSES = 16
_MOST_WAITING = 256
_STACK_BYTES = 512 << 10


class Lookup:
    def __init__(self, total_mib: int) -> None:
        self._total_mib = total_mib
        _thread.stack_size(_STACK_BYTES)
        # Two, so that a process stuck in the driver does not hold up the name of a protected container.
        self._containers = _errands(_name_container)
        self._commands = _errands(self._read_commands)

    def describe(self, group: Group) -> None:
        for queue in (self._commands, self._containers) if group.container_id else (self._commands,):
            if queue.qsize() < _MOST_WAITING:
                queue.put(group)

    def _read_commands(self, group: Group) -> None:
        """The engine is the largest process or above it, so the first few and the largest will do."""
        members = list(group.members.values())
        largest = max(members, key=lambda member: processes.read_private_mib(member.pid))
        plans_mib, aliases = [], []
        for member in dict.fromkeys((largest, *members[:_MOST_PROCESSES])):
            with contextlib.suppress(OSError):
                argv = _read_argv(member.pid)
                plans_mib.append(planned_mib(argv, self._total_mib, _sizer(member.pid)) or 0)
                # The program, and the script if it is an interpreter. Never more: arguments hold secrets.
                aliases += [os.path.basename(word) for word in argv[:2]]
        group.plan_mib, group.aliases = max(plans_mib, default=0) or None, tuple(aliases)
        root = processes.read_process(members[0].pid)
        if group.kind == "process" and root:
            group.name = f"{root.program} (pid {root.pid})"


def _errands(work: Callable[[Group], None]) -> SimpleQueue[Group]:
    queue: SimpleQueue[Group] = SimpleQueue()

    def serve() -> None:
        while True:
            with contextlib.suppress(OSError, ValueError, KeyError, AttributeError):
                work(queue.get())

    _thread.start_new_thread(serve, ())
    return queue


def _read_argv(pid: int) -> list[str]:
    with open(f"/proc/{pid}/cmdline", "rb") as file:
        return os.fsdecode(file.read(65536)).rstrip("\0").split("\0")


def _sizer(pid: int) -> Callable[[str], int | None]:
    def file_mib(path: str) -> int | None:
        """As that process sees the path, which may be inside a container."""
        try:
            return os.stat(f"/proc/{pid}/{'root' if path.startswith('/') else 'cwd'}/{path}").st_size >> 20
        except OSError:
            return None

    return file_mib


def _name_container(group: Group) -> None:
    """From Docker's files, since its daemon is among the first to stall."""
    data_root = "/var/lib/docker"
    with contextlib.suppress(OSError, ValueError), open("/etc/docker/daemon.json", "rb") as file:
        data_root = json.load(file).get("data-root") or data_root
    with open(f"{data_root}/containers/{group.container_id}/config.v2.json", "rb") as file:
        name = json.load(file)["Name"].lstrip("/")
    if not group.entry:
        group.name = name
