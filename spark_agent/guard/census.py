"""Measuring the candidates."""

from collections.abc import Callable, Sequence

from spark_agent.guard.gpu import Gpu
from spark_agent.guard.groups import Group, Groups
from spark_agent.guard.lookup import Lookup
from spark_agent.host import cgroups, processes
from spark_agent.host.paths import Paths
from spark_agent.model.memory import Candidate, Memory
from spark_agent.model.roster import Entry
from spark_agent.policy.grouping import is_named
from spark_agent.policy.thresholds import Thresholds

_EVERYONE_EVERY_S = 10.0  # while memory is still; workers are measured each time
_VITAL_EVERY_S = 1.0  # while it moves. They are measured only to be named in a report.


class Census:
    def __init__(self, paths: Paths, total_mib: int, ask_sampler: int) -> None:
        self.groups = Groups(paths.confined)
        self.gpu = Gpu(paths, self.groups, ask_sampler)
        self.candidates: list[Candidate] = []
        self._lookup = Lookup(total_mib)
        self._protect: tuple[str, ...] = ()
        self._everyone = Memory(float("-inf"), 0.0, 0.0)
        self._vital_at_s = float("-inf")

    def follow(self, protect: tuple[str, ...], entries: Sequence[Entry]) -> None:
        self._protect = protect
        self.groups.follow(entries)
        self.gpu.reread()

    def take(
        self, memory: Memory, hidden_mib: float, limits: Thresholds, in_flight: Callable[[Group], bool]
    ) -> list[Candidate]:
        has_moved = abs(memory.headroom_mib - self._everyone.headroom_mib) > limits.noise_mib
        is_everyones_turn = has_moved or memory.at_s - self._everyone.at_s >= _EVERYONE_EVERY_S
        is_vital_turn = is_everyones_turn and memory.at_s - self._vital_at_s >= _VITAL_EVERY_S
        if is_everyones_turn:
            self._everyone = memory
            self.groups.discover()
        else:
            self.groups.discover_if_any_are_new()
        if is_vital_turn:
            self._vital_at_s = memory.at_s
        for group in self.groups:
            if group.entry or (is_vital_turn if group.is_vital else is_everyones_turn):
                self._measure(group)
            if group.is_vital_only_by_name and self._usage_mib(group) > limits.largest_way_in_mib:
                group.is_vital = group.is_vital_only_by_name = False
        self.gpu.update(memory.at_s, hidden_mib, limits.noise_mib)
        self.candidates = [
            self._candidate(group, usage_mib, in_flight(group))
            for group in self.groups
            if (usage_mib := self._usage_mib(group)) >= limits.noise_mib or group.entry
        ]
        return self.candidates

    def _usage_mib(self, group: Group) -> float:
        return group.host_mib + self.gpu.usage_mib(group)

    def _measure(self, group: Group) -> None:
        if group.cgroup:
            usage_mib = cgroups.read_usage_mib(group.cgroup)
            group.host_mib = usage_mib or 0.0
            if usage_mib is None:
                for pid in tuple(group.members):
                    self.groups.forget(pid)
            return
        private_mib = shared_mib = 0.0
        for pid in tuple(group.members):
            if usage := processes.read_usage(pid):
                private_mib += max(0.0, usage.private_mib - group.inherited_mib.get(pid, 0.0))
                shared_mib = max(shared_mib, usage.shared_mib)  # they mostly map the same segments
            else:
                self.groups.leave(pid)
        group.host_mib = private_mib + shared_mib

    def _candidate(self, group: Group, usage_mib: float, in_flight: bool) -> Candidate:
        # Again as it grows, since a wrapper script execs the engine late.
        if not group.entry and not group.is_vital and usage_mib > 2 * group.described_at_mib:
            group.described_at_mib = usage_mib
            self._lookup.describe(group)
        is_protected = group.is_vital or bool(self._protect and is_named(_names(group), self._protect))
        doubt_mib = self.gpu.doubt_mib(group)
        return Candidate(
            group.key,
            group.name,
            group.kind,
            usage_mib,
            group.entry,
            group.plan_mib,
            is_protected,
            doubt_mib,
            in_flight,
        )


def _names(group: Group) -> set[str]:
    unit = (group.cgroup or "").rpartition("/")[2]
    programs = (member.program for member in group.members.values())
    return {group.name, unit, group.container_id, group.container_id[:12], *group.aliases, *programs} - {""}
