"""Each group's GPU memory: the sampler's last answer, and a guess at what has changed since."""

import contextlib
import os

from spark_agent.guard.groups import Group, Groups
from spark_agent.guard.sampler import EVERY_S
from spark_agent.host import processes
from spark_agent.host.nvml import GpuAnswer, read_answer
from spark_agent.host.paths import Paths
from spark_agent.policy.hidden import GpuLedger

_LATE_S = 0.5


class Gpu:
    def __init__(self, paths: Paths, groups: Groups, ask_sampler: int) -> None:
        self._paths, self._groups, self._ask_sampler = paths, groups, ask_sampler
        self._ledger = GpuLedger()
        self._answer = GpuAnswer("absent", 0.0)
        self._asked_at_s: float | None = None  # and not answered since
        self._holders: set[int] = set()
        self._probed_system_s: dict[int, float] = {}
        self._is_known = self._must_reread = False
        self.has_just_appeared = False
        self.state = "absent"

    def reread(self) -> None:
        """Processes may have changed groups."""
        self._must_reread = self.state == "ok"

    def usage_mib(self, group: Group) -> float:
        return self._ledger.measured_mib.get(group.key, 0.0) + self._ledger.guessed_mib.get(group.key, 0.0)

    def doubt_mib(self, group: Group) -> float:
        return max(0.0, self._ledger.guessed_mib.get(group.key, 0.0)) if self.state == "ok" else 0.0

    def is_known(self, group: Group) -> bool:
        return self._is_known or group.key in self._ledger.guessed_mib

    def update(self, at_s: float, hidden_mib: float, noise_mib: float) -> None:
        self._take_answer(at_s)
        unexplained_mib = self._ledger.unexplained_mib(hidden_mib)
        has_moved = abs(unexplained_mib) >= noise_mib
        if has_moved:
            self._find_holders(noise_mib)
        self._ledger.update(at_s, hidden_mib, self._system_time_s(), noise_mib)
        # The search for holders passes over some processes, so a rise alone must wake NVML.
        must_wake = self.state == "idle" and (self._holders or unexplained_mib >= noise_mib)
        if must_wake or (self._holders and has_moved):
            self._asked_at_s = self._asked_at_s or at_s
            with contextlib.suppress(OSError):
                os.write(self._ask_sampler, b"?")

    def _take_answer(self, at_s: float) -> None:
        answer = read_answer(self._paths) or self._answer
        is_new = answer.at_monotonic_s != self._answer.at_monotonic_s
        is_fresh = 0 <= at_s + _LATE_S - answer.at_monotonic_s < 2 * EVERY_S
        self.has_just_appeared = False
        if is_new:
            self._asked_at_s = None
        if answer.state == "ok" and (is_new or self._must_reread) and (is_fresh or self._is_known):
            measured_mib: dict[str, float] = {}
            for pid, mib in answer.usage_mib:
                if group := self._groups.of(pid):
                    self._holders.add(pid)
                    measured_mib[group.key] = measured_mib.get(group.key, 0.0) + mib
            self._ledger.answer(measured_mib, answer.hidden_mib)
            self.has_just_appeared, self._is_known = not self._is_known, True
        elif answer.state == "idle":
            self._is_known = True
        is_late = not is_fresh or at_s - (self._asked_at_s or at_s) > _LATE_S
        self._answer, self._must_reread = answer, False
        self.state = "stale" if answer.state == "ok" and is_late else answer.state

    def _find_holders(self, noise_mib: float) -> None:
        """Those NVML has not named yet. Only one that has been in the kernel can have opened the device."""
        before, self._probed_system_s = self._probed_system_s, {}
        for group in self._groups:
            # A box has hundreds of small processes, and nvidia-persistenced among them only holds the device.
            if group.is_vital or (group.host_mib < noise_mib and not group.entry and not group.container_id):
                continue
            for pid in group.members.keys() - self._holders:
                if process := processes.read_process(pid):
                    self._probed_system_s[pid] = process.system_s
                    if process.system_s != before.get(pid) and processes.holds_gpu(pid):
                        self._holders.add(pid)

    def _system_time_s(self) -> dict[str, float]:
        system_s: dict[str, float] = {}
        for pid in tuple(self._holders):
            group = self._groups.of(pid)
            if group and (process := processes.read_process(pid)):
                system_s[group.key] = system_s.get(group.key, 0.0) + process.system_s
            else:
                self._holders.remove(pid)
        return system_s
