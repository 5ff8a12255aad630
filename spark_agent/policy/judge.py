"""The memory policy as a whole. The guard, observe mode and replay all drive this one class.

Invariants:
- Steady, unstalled memory above the last floor never kills, but for a worker's own limit.
- After a kill, another needs a further fall that somebody else explains.
- A pause postpones no other rule.
- Rules count seconds and MiB, never samples.
"""

from collections.abc import Sequence

from spark_agent.model.memory import Action, Candidate, Memory
from spark_agent.model.roster import GuardSettings
from spark_agent.model.text import duration_text, size_text
from spark_agent.policy import verdict, victim
from spark_agent.policy.aftermath import Aftermath
from spark_agent.policy.budget import ceiling_mib, is_overshooting, is_within_plan, will_stop_in_time
from spark_agent.policy.creep import find_creep
from spark_agent.policy.history import History, Mark, Rate
from spark_agent.policy.pace import Pace
from spark_agent.policy.pause import Finding, Pause
from spark_agent.policy.thresholds import thresholds_for
from spark_agent.policy.verdict import Scene, SwapMark

_RATE_WINDOW_S = 0.5  # a third of the horizon, and longer than the blip of one request
_CREEP_EVERY_S = 10.0
_REPEAT_AFTER_S = 600.0  # a warning is given again only after so long without its cause


class Judge:
    def __init__(self, settings: GuardSettings, total_mib: int) -> None:
        self._total_mib = total_mib
        self.settings, self.limits = settings, thresholds_for(settings, total_mib)
        self.history = History()
        self.pace = Pace()
        self.pauses: dict[str, Pause] = {}
        self.restart_wanted: str | None = None  # the key of a worker that creeps
        self._rate, self._swapping = Rate(_RATE_WINDOW_S), Rate(verdict.SWAP_WINDOW_S)
        self._thawed: dict[str, Pause] = {}
        self._aftermath = Aftermath()
        self._after_kill = False
        self._starts: dict[str, SwapMark] = {}
        self._stalled_since_s: float | None = None
        self._creep_at_s = self._starting_at_s = float("-inf")
        self._said_at_s: dict[tuple[str, str, str], float] = {}

    def configure(self, settings: GuardSettings) -> None:
        if settings.mode != self.settings.mode:
            self._aftermath, self._after_kill, self.pauses = Aftermath(), False, {}
        self.settings, self.limits = settings, thresholds_for(settings, self._total_mib)

    def sense(self, memory: Memory) -> bool:
        """Take a sample. True when it is time to measure the candidates and decide."""
        self._rate.add(memory.at_s, memory.headroom_mib)
        if not verdict.is_stalled(memory, self.limits):
            self._stalled_since_s = None
        elif self._stalled_since_s is None:
            self._stalled_since_s = memory.at_s
        return bool(self.pauses) or self.pace.is_due(memory, self._rate.mib_per_s, self.limits)

    def sleep_s(self, memory: Memory) -> float:
        return self.pace.sleep_s(memory, self._rate.mib_per_s, self.limits)

    def is_calm(self, memory: Memory) -> bool:
        is_still = self._rate.mib_per_s < self.limits.fast_mib_per_s / 4
        return is_still and memory.available_mib > self.limits.last_floor_mib and not self.pauses

    def decide(self, memory: Memory, candidates: Sequence[Candidate]) -> list[Action]:
        """What to do, in order, about the sample that was last sensed."""
        limits = self.limits
        now = Mark(memory.at_s, memory.headroom_mib, {c.key: c.usage_mib for c in candidates})
        self.history.record(now, limits)
        self._swapping.add(memory.at_s, -memory.swap_used_mib)
        self._follow_starts(memory, candidates, now)
        stuck = self._aftermath.review(candidates, memory, limits)
        if self.settings.mode == "observe" and stuck:  # it was never killed, so it is a candidate again
            self._aftermath, stuck = Aftermath(), []
        if not self._aftermath.awaited and memory.available_mib > limits.thrash_floor_mib:
            self._after_kill = False
        scene = Scene(memory, candidates, limits, self.history, self._aftermath.condemned, self._after_kill)
        stalled_s = 0.0 if self._stalled_since_s is None else memory.at_s - self._stalled_since_s
        found = (
            verdict.limit_rule(scene),
            verdict.start_rule(scene),
            verdict.start_swap_rule(scene, self._starts, now),
            *self._review_pauses(scene),
            self._relapse_rule(scene),
            verdict.last_floor_rule(scene),
            self._fall_rule(scene),
            verdict.thrash_rule(scene, stalled_s),
            verdict.swap_flood_rule(scene, self._swapping.mib_per_s),
            self._start_warning(scene),
            *self._creep_rule(scene),
        )
        actions = self._settle([action for action in found if action], scene)
        swap_alarms_mib = [start.swap_used_mib + limits.start_swap_mib for start in self._starts.values()]
        self.pace.decided(memory, self._rate.mib_per_s, limits, candidates, swap_alarms_mib)
        return actions + self._slices(scene) + stuck

    def _follow_starts(self, memory: Memory, candidates: Sequence[Candidate], now: Mark) -> None:
        here = SwapMark(memory.swap_used_mib, now)
        self._starts = {
            c.key: min(here, self._starts.get(c.key, here), key=lambda start: start.swap_used_mib)
            for c in candidates
            if c.entry and c.entry.phase == "starting"
        }
        if self._starts:
            self._starting_at_s = memory.at_s

    def _fall_rule(self, scene: Scene) -> Action | None:
        memory, limits = scene.memory, scene.limits
        if not verdict.is_falling(memory, self._rate.mib_per_s, limits):
            return None
        grower = scene.culprit(self.pauses)
        if not grower:
            is_known = self.pauses or scene.after_kill
            return None if is_known else Action("warning", "fall", None, scene.unexplained_text())
        if will_stop_in_time(grower, memory, limits):
            return None
        if self.settings.pause:
            return Action("pause", "fall", grower, scene.growth_text(grower))
        if is_within_plan(grower, memory, limits):
            return None
        return Action("kill", "fall", grower, scene.growth_text(grower))

    def _relapse_rule(self, scene: Scene) -> Action | None:
        memory, limits = scene.memory, scene.limits
        self._thawed = {key: old for key, old in self._thawed.items() if old.is_remembered(memory.at_s)}
        grower = scene.culprit() if memory.available_mib < limits.fall_floor_mib else None
        pause = (self.pauses.get(grower.key) or self._thawed.get(grower.key)) if grower else None
        if not grower or not pause or is_within_plan(grower, memory, limits):
            return None
        is_fast = grower.key in self._thawed and self._rate.mib_per_s > limits.fast_mib_per_s
        if is_fast and pause.has_come_far(grower, limits):
            why = Finding.TOO_LOW.value
        elif verdict.is_fed_by_reclaim(scene, grower, self._swapping.mib_per_s):
            why = "it was paused, and still grew by pushing others out of memory"
        else:
            return None
        return Action("kill", "fall", grower, f"{scene.growth_text(grower)}; {why}")

    def _review_pauses(self, scene: Scene) -> list[Action]:
        memory, limits, actions = scene.memory, scene.limits, []
        present = {c.key: c for c in scene.candidates if c.key in self.pauses}
        self.pauses = {key: self.pauses[key] for key in present}
        for key, grower in present.items():
            finding = self.pauses[key].judge(grower, memory, limits)
            if finding is Finding.STOPPED or grower.protected:
                held = f"{finding.value}, at {size_text(grower.usage_mib)}, with {scene.left_text()}"
                actions.append(
                    Action("thaw", "fall", grower, "it is protected" if grower.protected else held)
                )
            elif finding in (Finding.TOO_LOW, Finding.TOO_LARGE) and not is_within_plan(
                grower, memory, limits
            ):
                actions.append(
                    Action("kill", "fall", grower, f"{scene.growth_text(grower)}; {finding.value}")
                )
            elif _has_broken_its_word(grower, scene):
                past = f"far past its plan of {size_text(ceiling_mib(grower) or 0)}"
                actions.append(Action("kill", "fall", grower, f"{scene.growth_text(grower)}, {past}"))
        return actions

    def _start_warning(self, scene: Scene) -> Action | None:
        if scene.memory.available_mib < scene.limits.start_floor_mib:
            for worker, _ in scene.workers():
                if worker.key in self._starts and not ceiling_mib(worker) and scene.culprit() is worker:
                    evidence = (
                        f"{worker.name} is starting with {scene.left_text()}, and has no plan. "
                        "It may go on; set memory.limit or memory.floor to have such a start killed"
                    )
                    return Action("warning", "start", worker, evidence)
        return None

    def _creep_rule(self, scene: Scene) -> list[Action]:
        memory, limits = scene.memory, scene.limits
        if memory.at_s - self._creep_at_s < _CREEP_EVERY_S:
            return []
        self._creep_at_s, self.restart_wanted = memory.at_s, None
        creep = find_creep(self.history, memory, limits, memory.at_s - self._starting_at_s)
        if not creep:
            return []
        leaker = victim.culprit(creep.fall, scene.candidates, scene.condemned, memory, limits)
        if leaker and will_stop_in_time(leaker, memory, limits):
            return []
        lost = f"{leaker.name} grew {size_text(creep.fall.growth_mib(leaker))}" if leaker else ""
        evidence = (
            f"{lost or f'memory fell {size_text(creep.fall.mib)}'} in {duration_text(creep.fall.seconds)}, "
            f"with {scene.left_text()}. At this rate the last floor is {duration_text(creep.floor_in_s)} away"
        )
        actions = [Action("creep", "creep", leaker, evidence)]
        if creep.needs_restart and leaker and leaker.entry and self.settings.mode == "enforce":
            self.restart_wanted = leaker.key
            actions.append(Action("restart-when-idle", "creep", leaker, evidence))
        return actions

    def _settle(self, found: list[Action], scene: Scene) -> list[Action]:
        """At most one kill, and no warning twice."""
        kill = next((action for action in found if action.kind == "kill"), None)
        actions = [self._condemn(kill, scene)] if kill else []
        if kill and self.settings.mode == "observe" and not self._is_news(actions[0], scene.memory.at_s):
            actions = []
        for action in found:
            key = action.candidate.key if action.candidate else ""
            is_moot = key in self._aftermath.condemned or (kill and action.kind == "warning")
            if action.kind == "kill" or is_moot:
                continue
            if action.kind == "pause" and action.candidate:
                begin = self._thawed.pop(key).resume if key in self._thawed else Pause
                self.pauses[key] = begin(action.candidate, scene.memory)
            elif action.kind == "thaw":
                self._thawed[key] = self.pauses.pop(key)
                self._rate.forget()
            elif not self._is_news(action, scene.memory.at_s):
                continue
            actions.append(action)
        return actions

    def _condemn(self, kill: Action, scene: Scene) -> Action:
        job = victim.expendable(scene.candidates, scene.condemned)
        if job and job is not kill.candidate and kill.rule in ("last-floor", "thrash"):
            kill = kill._replace(
                candidate=job, evidence=f"the agent's own job goes first, with {scene.left_text()}"
            )
        assert kill.candidate
        self._aftermath.add(kill, kill.candidate, scene.candidates, scene.memory)
        self.pauses.pop(kill.candidate.key, None)
        if kill.rule != "limit" or scene.memory.available_mib < scene.limits.thrash_floor_mib:
            self._stalled_since_s = None
            # A job that was not to blame leaves the evidence against whoever is.
            if kill.candidate is not job:
                self._after_kill = True
                self.history.forget()
                self._swapping.forget()
        return kill

    def _slices(self, scene: Scene) -> list[Action]:
        """All who are paused and at rest run together, for the shortest of their slices."""
        ready = [c for c in scene.candidates if c.key in self.pauses and self.pauses[c.key].is_at_rest]
        slice_s = min((self.pauses[c.key].slice_s for c in ready), default=0.0)
        for grower in ready:
            self.pauses[grower.key].grant(slice_s)
        return [Action("slice", "fall", grower, slice_s=slice_s) for grower in ready]

    def _is_news(self, action: Action, at_s: float) -> bool:
        topic = (action.kind, action.rule, action.candidate.key if action.candidate else "")
        self._said_at_s = {said: s for said, s in self._said_at_s.items() if at_s - s < _REPEAT_AFTER_S}
        is_news = topic not in self._said_at_s
        self._said_at_s[topic] = at_s
        return is_news


def _has_broken_its_word(grower: Candidate, scene: Scene) -> bool:
    """Only a declared plan counts here: a server may rightly load a larger model than it ever has."""
    entry = grower.entry
    declared = bool(entry and entry.plan_mib and not entry.plan_is_open)
    return declared and is_overshooting(grower, scene.memory, scene.limits)
