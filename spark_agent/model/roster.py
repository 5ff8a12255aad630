"""What the supervisor tells the guard."""

from typing import NamedTuple


class GuardSettings(NamedTuple):
    mode: str = "enforce"
    pause: bool = True
    protect: tuple[str, ...] = ()


class Envelope(NamedTuple):
    """What a configuration took in runs that became ready."""

    start_peak_mib: int
    serving_mib: int
    lowest_available_mib: int


class Entry(NamedTuple):
    name: str
    run_id: str  # new with each start
    phase: str  # starting, serving or stopping
    pid: int  # the main process; with no cgroup, the worker is this process's session and descendants
    cgroup: str | None = None  # as in /proc/PID/cgroup
    priority: int = 0  # the lowest goes first
    limit_mib: int | None = None
    floor_mib: int | None = None
    plan_mib: int | None = None
    envelope: Envelope | None = None
    expendable: bool = False  # the agent's own job: the first victim


class Roster(NamedTuple):
    settings: GuardSettings = GuardSettings()
    workers: tuple[Entry, ...] = ()
