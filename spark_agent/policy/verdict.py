"""The rules that kill. Each looks at one scene, and names a victim and the evidence, or nobody."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from spark_agent.model.memory import Action, Candidate, Memory
from spark_agent.model.roster import Entry
from spark_agent.model.text import duration_text, size_text
from spark_agent.policy import victim
from spark_agent.policy.budget import ceiling_mib, is_overshooting, is_within_plan
from spark_agent.policy.history import Fall, History, Mark
from spark_agent.policy.thresholds import Thresholds

SWAP_WINDOW_S = 15.0
_JUST_NOW_S = 2.0


class SwapMark(NamedTuple):
    """The last moment of a start at which swap was at its lowest."""

    swap_used_mib: float
    mark: Mark


class Scene(NamedTuple):
    memory: Memory
    candidates: Sequence[Candidate]
    limits: Thresholds
    history: History
    condemned: Collection[str]
    after_kill: bool  # this shortage has already cost one

    def fall(self) -> Fall:
        return self.history.fall(self.limits, self.limits.deepest_fall_mib)

    def culprit(self, paused: Collection[str] = ()) -> Candidate | None:
        fall = self.fall()
        if self.after_kill and fall.mib < self.limits.least_fall_mib:
            return None
        return victim.culprit(fall, self.candidates, {*self.condemned, *paused}, self.memory, self.limits)

    def workers(self) -> Iterator[tuple[Candidate, Entry]]:
        return (
            (c, c.entry)
            for c in self.candidates
            if c.entry and not c.protected and c.key not in self.condemned
        )

    def growth_text(self, candidate: Candidate) -> str:
        fall = self.history.growth(candidate, self.limits)
        grown = f"{size_text(fall.growth_mib(candidate))} in {duration_text(fall.seconds)}"
        return f"it grew {grown}, to {size_text(candidate.usage_mib)}, with {self.left_text()}"

    def left_text(self) -> str:
        return f"{size_text(self.memory.available_mib)} left"

    def unexplained_text(self) -> str:
        fall = self.fall()
        if fall.mib < self.limits.least_fall_mib:
            return f"the box has {self.left_text()}, and nothing was seen to grow"
        fell = f"memory fell {size_text(fall.mib)} in {duration_text(fall.seconds)}, with {self.left_text()}"
        top = max(self.candidates, key=fall.growth_mib, default=None)
        if top and top.protected and fall.growth_mib(top) >= fall.mib / 2:
            return f"{fell}; {top.name} took {size_text(fall.growth_mib(top))}, but is protected"
        return f"{fell}, and nobody's growth explains it"


def limit_rule(scene: Scene) -> Action | None:
    for worker, entry in scene.workers():
        if entry.limit_mib and worker.usage_mib - worker.doubt_mib > entry.limit_mib:
            used = f"it used {size_text(worker.usage_mib)}, past its memory.limit of "
            used += size_text(entry.limit_mib)
            return Action("kill", "limit", worker, used)
    return None


def start_rule(scene: Scene) -> Action | None:
    memory, limits = scene.memory, scene.limits
    for worker, entry in scene.workers():
        if entry.floor_mib and memory.available_mib < entry.floor_mib:
            broken = f"under its memory.floor of {size_text(entry.floor_mib)}"
        elif entry.phase == "starting" and is_overshooting(worker, memory, limits):
            source = "its earlier starts took" if entry.envelope else "its plan is"
            broken = f"where {source} {size_text(ceiling_mib(worker) or 0)}"
        else:
            continue
        if scene.culprit() is worker:
            rule = "start" if entry.phase == "starting" else "floor"
            return Action("kill", rule, worker, f"{scene.growth_text(worker)}, {broken}")
    return None


def start_swap_rule(scene: Scene, starts: Mapping[str, SwapMark], now: Mark) -> Action | None:
    for worker, _ in scene.workers():
        start = starts.get(worker.key)
        risen_mib = scene.memory.swap_used_mib - start.swap_used_mib if start else 0
        if start and risen_mib >= scene.limits.start_swap_mib:
            fall = Fall(start.mark, now)
            others_mib = max((fall.growth_mib(c) for c in scene.candidates if c is not worker), default=0)
            if others_mib <= max(fall.growth_mib(worker), scene.limits.least_fall_mib):
                risen = f"its start took swap up by {size_text(risen_mib)} in {duration_text(fall.seconds)}"
                return Action("kill", "start", worker, f"{risen}, with {scene.left_text()}")
    return None


def last_floor_rule(scene: Scene) -> Action | None:
    if scene.memory.available_mib >= scene.limits.last_floor_mib:
        return None
    if culprit := scene.culprit():
        return Action("kill", "last-floor", culprit, scene.growth_text(culprit))
    if scene.after_kill:
        return None
    fall = scene.fall()
    if chosen := victim.last_resort(fall, scene.candidates, scene.condemned, scene.limits):
        grew = fall.growth_mib(chosen) >= 2 * scene.limits.noise_mib
        why = (
            "it grew the most of those that may be killed" if grew else "it is the worker of lowest priority"
        )
        return Action("kill", "last-floor", chosen, f"{scene.unexplained_text()}; {why}")
    return Action("warning", "last-floor", None, scene.unexplained_text())


def thrash_rule(scene: Scene, stalled_s: float) -> Action | None:
    if stalled_s < scene.limits.thrash_after_s:
        return None
    memory = scene.memory
    paging = f"paging {size_text(memory.paging_mib_per_s)} a second"
    measure = paging if memory.pressure is None else f"pressure {memory.pressure:.0f}%"
    stalled = f"the box was stalled on memory for {duration_text(stalled_s)} ({measure})"
    if culprit := scene.culprit():
        return Action("kill", "thrash", culprit, f"{stalled}, after {scene.growth_text(culprit)}")
    return (
        None
        if scene.after_kill
        else Action("warning", "thrash", None, f"{stalled}; {scene.unexplained_text()}")
    )


def swap_flood_rule(scene: Scene, swap_mib_per_s: float) -> Action | None:
    """An ordinary runaway stops lowering MemAvailable once it pushes everyone else out to swap."""
    memory, limits, risen_mib = scene.memory, scene.limits, swap_mib_per_s * SWAP_WINDOW_S
    # A healthy box under load added 2.2 GiB of swap, but took six minutes over it.
    if memory.available_mib >= 2 * limits.thrash_floor_mib or risen_mib < limits.start_swap_mib / 2:
        return None
    culprit = scene.culprit()
    if (
        not culprit
        or (culprit.entry and culprit.entry.phase == "starting")
        or is_within_plan(culprit, memory, limits)
    ):
        return None
    flooded = f"swap rose by {size_text(risen_mib)} within {duration_text(SWAP_WINDOW_S)}"
    return Action("kill", "thrash", culprit, f"{scene.growth_text(culprit)}, and {flooded}")


def is_fed_by_reclaim(scene: Scene, grower: Candidate, swap_mib_per_s: float) -> bool:
    """It is growing, and has lately taken much more than MemAvailable lost. Reclaim makes it look slow."""
    lately, limits = scene.history.within(SWAP_WINDOW_S), scene.limits
    net_mib = sum(lately.until.usage_mib.values()) - sum(lately.since.usage_mib.values())
    reclaimed_mib = min(lately.growth_mib(grower), net_mib) - lately.mib + swap_mib_per_s * SWAP_WINDOW_S
    is_growing = scene.history.within(_JUST_NOW_S).growth_mib(grower) > 4 * limits.noise_mib
    return is_growing and reclaimed_mib > limits.thrash_floor_mib / 2


def is_stalled(memory: Memory, limits: Thresholds) -> bool:
    if memory.available_mib >= limits.thrash_floor_mib:
        return False
    if memory.pressure is None:
        return memory.paging_mib_per_s > 150  # a thrashing box read 150 to 400 MB/s while serving
    return memory.pressure > limits.thrash_pressure


def is_falling(memory: Memory, mib_per_s: float, limits: Thresholds) -> bool:
    distance_mib = memory.available_mib - limits.last_floor_mib
    return mib_per_s > limits.fast_mib_per_s and distance_mib < mib_per_s * limits.fall_horizon_s
