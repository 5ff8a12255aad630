"""A paused grower: it goes on in short slices until it stops, or shows that it will not."""

from collections import deque
from enum import Enum

from spark_agent.model.memory import Candidate, Memory
from spark_agent.policy.thresholds import Thresholds

SHORTEST_SLICE_S = 0.005  # 128 MiB at the fastest fall on record
LONGEST_SLICE_S = 0.05
_QUIET_S = 0.5  # of running time, over which its rate is judged
_LAST_MOMENT_S = 0.5  # from the last floor
_REMEMBERED_S = 15.0  # after a thaw: a runaway that has to wait for reclaim grows in fits
_LONGEST_FLIGHT_S = 1.0  # without growth: it is stuck in some other system call


class Finding(Enum):
    WAIT = "its last slice has not ended"
    GO_ON = "it may have another slice"
    STOPPED = "it has stopped growing fast"
    TOO_LOW = "it was paused, and still grew fast"
    TOO_LARGE = "it was paused, and its next step would not fit"


class Pause:
    def __init__(self, candidate: Candidate, memory: Memory) -> None:
        self.slice_s = SHORTEST_SLICE_S  # the next one
        self.is_at_rest = False  # ready for it
        self._first_mib = self._usage_mib = candidate.usage_mib
        self._memory = memory
        self._grew_at_s = memory.at_s
        self._given_s = 0.0  # the slice that has just run
        self._unstoppable_mib = 0.0  # what even the shortest slice would have taken
        self._recent: deque[tuple[float, float]] = deque()  # running time and growth
        self._ran_s = self._grown_mib = 0.0  # their sums

    def grant(self, slice_s: float) -> None:
        self._given_s, self._unstoppable_mib, self._grew_at_s = slice_s, 0.0, self._memory.at_s

    def resume(self, candidate: Candidate, memory: Memory) -> "Pause":
        """A new pause that counts its growth from this one's beginning."""
        pause = Pause(candidate, memory)
        pause._first_mib = min(self._first_mib, candidate.usage_mib)
        return pause

    def is_remembered(self, at_s: float) -> bool:
        return at_s - self._memory.at_s < _REMEMBERED_S

    def has_come_far(self, candidate: Candidate, limits: Thresholds) -> bool:
        return candidate.usage_mib - self._first_mib > limits.deepest_fall_mib / 2

    def judge(self, candidate: Candidate, memory: Memory, limits: Thresholds) -> Finding:
        step_mib = self._measure(candidate, memory)
        self.is_at_rest = not candidate.in_flight or memory.at_s - self._grew_at_s >= _LONGEST_FLIGHT_S
        mib_per_s = self._grown_mib / max(self._ran_s, SHORTEST_SLICE_S)
        # One request's buffers, on a box that always runs this low, are left to the last floor.
        persists = candidate.usage_mib - self._first_mib > limits.least_fall_mib
        distance_mib = memory.available_mib - limits.last_floor_mib
        # Slices make it safe to let a short, slower fall go lower: a long prefill has come down to 2.1 GiB.
        near_mib_per_s = 0.0 if self.has_come_far(candidate, limits) else distance_mib / _LAST_MOMENT_S
        is_fast = step_mib > 0 and mib_per_s > max(limits.fast_mib_per_s, near_mib_per_s)
        if persists and is_fast and memory.available_mib < limits.fall_floor_mib:
            return Finding.TOO_LOW
        if not self.is_at_rest:
            return Finding.WAIT
        if persists and self._unstoppable_mib > memory.available_mib - limits.last_floor_mib / 2:
            return Finding.TOO_LARGE
        # Half the rate that would pause it, so that it is not paused again at once.
        alarming = max(limits.fast_mib_per_s, distance_mib / limits.fall_horizon_s)
        if self._ran_s >= _QUIET_S and mib_per_s < alarming / 2:
            return Finding.STOPPED
        room_mib = (memory.available_mib - limits.fall_floor_mib) / 4
        fitting_s = room_mib / max(mib_per_s, limits.fastest_mib_per_s)
        self.slice_s = max(SHORTEST_SLICE_S, min(fitting_s, LONGEST_SLICE_S))
        return Finding.GO_ON

    def _measure(self, candidate: Candidate, memory: Memory) -> float:
        grown_mib = candidate.usage_mib - self._usage_mib
        # A late answer from NVML moves its usage, but not the box's memory.
        step_mib = max(0.0, min(grown_mib, self._memory.headroom_mib - memory.headroom_mib))
        ran_s = self._given_s or memory.at_s - self._memory.at_s
        self._unstoppable_mib += step_mib * (SHORTEST_SLICE_S / self._given_s if self._given_s else 1)
        self._recent.append((ran_s, grown_mib))
        self._ran_s, self._grown_mib = self._ran_s + ran_s, self._grown_mib + grown_mib
        while self._ran_s - self._recent[0][0] >= _QUIET_S:
            old_s, old_mib = self._recent.popleft()
            self._ran_s, self._grown_mib = self._ran_s - old_s, self._grown_mib - old_mib
        if step_mib > 0:
            self._grew_at_s = memory.at_s
        self._usage_mib, self._memory, self._given_s = candidate.usage_mib, memory, 0.0
        return step_mib
