"""The status and the events, as the supervisor and the recorder read them."""

import os
import time

from spark_agent.guard.census import Census
from spark_agent.guard.groups import Group
from spark_agent.host.guard_files import Reporter
from spark_agent.host.paths import Paths
from spark_agent.model.guard_report import Consumer, GuardEvent, GuardStatus
from spark_agent.model.memory import Action, Candidate, Memory
from spark_agent.policy.judge import Judge
from spark_agent.policy.wording import sentence

_OTHERS_SHOWN = 6
_STATUS_AT_MOST_EVERY_S = 0.2


class Reports:
    def __init__(self, paths: Paths) -> None:
        self._reporter = Reporter(paths)
        self._pid = os.getpid()
        self._lowest_mib = float("inf")  # since the last status
        self._runs: dict[str, tuple[int, int]] = {}  # the start's peak, and the lowest MemAvailable
        self._status_at_s = float("-inf")

    def note(self, memory: Memory) -> None:
        if memory.available_mib < self._lowest_mib:
            self._lowest_mib = memory.available_mib

    def event(self, action: Action, group: Group | None, memory: Memory, is_enforcing: bool) -> None:
        if not is_enforcing and action.kind in ("pause", "thaw"):
            return
        if not is_enforcing and action.kind == "kill":
            action = action._replace(kind="would-kill")
        subject = action.candidate
        event = GuardEvent(
            sequence=0,
            at_unix_s=time.time(),
            kind=action.kind,
            rule=action.rule,
            name=subject.name if subject else "",
            run_id=subject.entry.run_id if subject and subject.entry else "",
            message=sentence(action),
            available_mib=round(memory.available_mib),
            container_id=group.container_id if group else "",
        )
        self._reporter.event(event)

    def status(self, memory: Memory, judge: Judge, census: Census) -> None:
        if judge.pauses and memory.at_s - self._status_at_s < _STATUS_AT_MOST_EVERY_S:
            return
        self._status_at_s = memory.at_s
        others = sorted((c for c in census.candidates if not c.entry), key=lambda c: -c.usage_mib)
        shown = [c for c in census.candidates if c.entry] + others[:_OTHERS_SHOWN]
        consumers = [
            self._consumer(c, group, judge, census) for c in shown if (group := census.groups.get(c.key))
        ]
        self._runs = {c.run_id: (c.start_peak_mib, c.lowest_available_mib) for c in consumers if c.run_id}
        self._lowest_mib = memory.available_mib
        floor_mib = round(judge.limits.last_floor_mib)
        self._reporter.status(
            GuardStatus(
                self._pid, memory.at_s, judge.settings.mode, census.gpu.state, floor_mib, tuple(consumers)
            )
        )

    def _consumer(self, candidate: Candidate, group: Group, judge: Judge, census: Census) -> Consumer:
        entry, usage_mib = candidate.entry, round(candidate.usage_mib - candidate.doubt_mib)
        peak_mib = lowest_mib = 0
        if entry:
            peak_mib, lowest_mib = self._runs.get(entry.run_id, (usage_mib, round(self._lowest_mib)))
            peak_mib = max(peak_mib, usage_mib) if entry.phase == "starting" else peak_mib
            lowest_mib = min(lowest_mib, round(self._lowest_mib))
        return Consumer(
            name=candidate.name,
            kind=candidate.kind,
            usage_mib=usage_mib,
            gpu_mib=round(census.gpu.usage_mib(group) - candidate.doubt_mib)
            if census.gpu.is_known(group)
            else None,
            run_id=entry.run_id if entry else "",
            start_peak_mib=peak_mib,
            lowest_available_mib=lowest_mib,
            paused=candidate.key in judge.pauses and judge.settings.mode == "enforce",
            restart_wanted=candidate.key == judge.restart_wanted,
            plan_mib=candidate.plan_mib,
            protected=candidate.protected,
        )
