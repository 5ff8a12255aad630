"""The guard's loop. It does not fork, import, call Docker or NVML, or write where a write can wait."""

import os
import sys
import time

from spark_agent.guard.census import Census
from spark_agent.guard.footing import Systemd
from spark_agent.guard.hands import Hands
from spark_agent.guard.reports import Reports
from spark_agent.host import guard_files
from spark_agent.host.meminfo import Gauge, read_paged_mib, read_pressure
from spark_agent.host.paths import Paths
from spark_agent.model.memory import Action, Memory
from spark_agent.policy.judge import Judge

_CHORES_EVERY_S = 0.2
_WATCHDOG_EVERY_S = 2.0
_STALL_EVERY_S = 1.0
_SETTLE_S = 0.002  # for a freeze to take hold


class Guard:
    def __init__(self, paths: Paths, meminfo: str, ask_sampler: int, parent: int, recorder: int) -> None:
        self._paths, self._parent, self._recorder = paths, parent, recorder
        self._gauge = Gauge(meminfo)
        self._judge = Judge(guard_files.saved_settings(paths), self._gauge.total_mib)
        self._census = Census(paths, self._gauge.total_mib, ask_sampler)
        self._census.follow(self._judge.settings.protect, ())
        self._hands = Hands(paths)
        self._reports = Reports(paths)
        self._systemd = Systemd()
        self._roster_path, self._roster_stamp = guard_files.roster_path(paths), (0, 0)
        self._stall = _StallGauge()
        self._chores_at_s = self._watchdog_at_s = float("-inf")
        self._is_stopping = self._has_recorder_died = False

    def stop(self) -> None:
        self._is_stopping = True

    def run(self) -> None:
        try:
            self._step()
            self._systemd.notify(b"READY=1")
            while not self._is_stopping:
                self._step()
        finally:
            self._hands.release_all_but(())
        if self._has_recorder_died:
            sys.exit("The guard's recorder died, so the guard exits to be started again.")

    def _step(self) -> None:
        judge = self._judge
        memory = self._sample()
        is_due = judge.sense(memory)
        if memory.at_s - self._chores_at_s >= _CHORES_EVERY_S:
            is_due |= self._do_chores(memory)
        self._reports.note(memory)
        slice_s = self._decide(memory) if is_due else 0.0
        if slice_s:
            time.sleep(slice_s)
            self._hands.end_slices()
        time.sleep(_SETTLE_S if judge.pauses else judge.sleep_s(memory))

    def _sample(self) -> Memory:
        at_s = time.monotonic()
        available_mib, swap_used_mib = self._gauge.read()
        if available_mib >= self._judge.limits.thrash_floor_mib:
            return Memory(at_s, available_mib, swap_used_mib)
        return Memory(at_s, available_mib, swap_used_mib, *self._stall.read(at_s))

    def _decide(self, memory: Memory) -> float:
        """Returns the length of the slice that it has begun, if any."""
        judge, census = self._judge, self._census
        candidates = census.take(memory, self._gauge.hidden_mib(), judge.limits, self._hands.in_flight)
        if census.gpu.has_just_appeared:  # what it shows was there before, and is nobody's growth
            judge.history.clear()
        actions = judge.decide(memory, candidates)
        slices = [action for action in actions if action.kind == "slice"]
        for action in actions:
            if action.kind != "slice":
                self._carry_out(action, memory)
        self._hands.release_all_but(judge.pauses)
        self._reports.status(memory, judge, census)
        if judge.settings.mode == "enforce":
            self._hands.begin_slices([census.groups[a.candidate.key] for a in slices if a.candidate])
        return slices[0].slice_s if slices else 0.0

    def _carry_out(self, action: Action, memory: Memory) -> None:
        group = self._census.groups.get(action.candidate.key) if action.candidate else None
        is_enforcing = self._judge.settings.mode == "enforce"
        self._reports.event(action, group, memory, is_enforcing)
        if group and is_enforcing and action.kind == "pause":
            self._hands.pause(group)
        elif group and is_enforcing and action.kind == "kill":
            self._hands.kill(group, self._census.groups.discover)

    def _do_chores(self, memory: Memory) -> bool:
        """True if the roster has changed."""
        self._chores_at_s = memory.at_s
        if self._parent and os.getppid() != self._parent:
            self.stop()
        if memory.at_s - self._watchdog_at_s >= _WATCHDOG_EVERY_S:
            self._watchdog_at_s = memory.at_s
            self._systemd.notify(b"WATCHDOG=1")
            # The loop may not fork another, so the guard has itself restarted, at a calm moment.
            if self._judge.is_calm(memory) and os.waitpid(self._recorder, os.WNOHANG)[0]:
                self._is_stopping = self._has_recorder_died = True
        try:
            stat = os.stat(self._roster_path)
        except OSError:
            return False
        if (stat.st_ino, stat.st_mtime_ns) == self._roster_stamp:
            return False
        self._roster_stamp = (stat.st_ino, stat.st_mtime_ns)
        if roster := guard_files.read_roster(self._paths):
            self._judge.configure(roster.settings)
            self._census.follow(roster.settings.protect, roster.workers)
        return True


class _StallGauge:
    """Pressure, or the rate of paging where the kernel keeps none."""

    def __init__(self) -> None:
        self._at_s, self._paged_mib = float("-inf"), 0.0
        self._reading: tuple[float | None, float] = (0.0, 0.0)

    def read(self, at_s: float) -> tuple[float | None, float]:
        if at_s - self._at_s >= _STALL_EVERY_S:
            pressure = read_pressure()
            paged_mib = read_paged_mib() if pressure is None else 0.0
            self._reading = (pressure, (paged_mib - self._paged_mib) / (at_s - self._at_s))
            self._at_s, self._paged_mib = at_s, paged_mib
        return self._reading
