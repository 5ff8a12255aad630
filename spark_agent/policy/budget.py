"""When a plan excuses growth, and when it convicts."""

from spark_agent.model.memory import Candidate, Memory
from spark_agent.policy.thresholds import Thresholds

_LOWER_THAN_EVER = 0.75  # of the least that a proven worker has left available


def will_stop_in_time(candidate: Candidate, memory: Memory, limits: Thresholds) -> bool:
    """The rest of a plan fits with room to spare, so there is no need even to pause."""
    room_mib = memory.available_mib - limits.fall_floor_mib
    return any(0 <= plan - candidate.usage_mib <= room_mib for plan in _plans_mib(candidate))


def is_within_plan(candidate: Candidate, memory: Memory, limits: Thresholds) -> bool:
    """The rest of a plan fits, if only just. One that does not fit excuses nothing."""
    return any(
        -limits.last_floor_mib <= plan - candidate.usage_mib <= memory.available_mib
        for plan in _plans_mib(candidate)
    )


def ceiling_mib(candidate: Candidate) -> int | None:
    """The most that a worker is expected to take. Others have none: they may always have run so."""
    entry = candidate.entry
    if not entry:
        return None
    declared = 0 if entry.plan_is_open else entry.plan_mib or 0
    proven = max(entry.envelope.start_peak_mib, entry.envelope.serving_mib) if entry.envelope else 0
    return max(declared, proven) or None


def is_overshooting(candidate: Candidate, memory: Memory, limits: Thresholds) -> bool:
    """Well past its ceiling, with memory low. An engine that sizes itself by what is free goes far past its
    last start when a neighbour is gone, but leaves as much as it did then."""
    entry, ceiling = candidate.entry, ceiling_mib(candidate)
    if not entry or not ceiling or candidate.usage_mib <= ceiling + limits.plan_margin_mib:
        return False
    floor_mib = limits.start_floor_mib
    if entry.envelope:
        floor_mib = min(floor_mib, entry.envelope.lowest_available_mib * _LOWER_THAN_EVER)
    return memory.available_mib < floor_mib


def _plans_mib(candidate: Candidate) -> list[int]:
    entry = candidate.entry
    plans = (entry.plan_mib, entry.limit_mib, ceiling_mib(candidate)) if entry else (candidate.plan_mib,)
    return [plan for plan in plans if plan]
