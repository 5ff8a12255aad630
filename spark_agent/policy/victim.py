"""Who is to blame for a fall.

Invariant: whoever did not grow is never chosen while one who grew, and may be touched, lives.
"""

from collections.abc import Container, Sequence

from spark_agent.model.memory import Candidate, Memory
from spark_agent.policy.budget import is_within_plan
from spark_agent.policy.history import Fall
from spark_agent.policy.thresholds import Thresholds

_MOST = 1 / 2
_A_PART = 1 / 5  # of a fall that several share
_A_TRACE = 1 / 20


def culprit(
    fall: Fall, candidates: Sequence[Candidate], handled: Container[str], memory: Memory, limits: Thresholds
) -> Candidate | None:
    """The grower that explains the fall. What those already paused or killed took is set aside first."""
    open_mib = fall.mib - sum(max(fall.growth_mib(c), 0) for c in candidates if c.key in handled)
    if open_mib < max(2 * limits.noise_mib, fall.mib * _A_PART):
        return None
    growers = _growers(fall, candidates, handled, open_mib * _A_TRACE)
    if sum(map(fall.growth_mib, growers)) < open_mib * _MOST:
        return None
    large = [c for c in growers if fall.growth_mib(c) >= open_mib * _A_PART] or growers
    return max(large, key=lambda c: (not is_within_plan(c, memory, limits), fall.growth_mib(c)))


def last_resort(
    fall: Fall, candidates: Sequence[Candidate], condemned: Container[str], limits: Thresholds
) -> Candidate | None:
    """When nobody explains the fall: whoever had a part in it, or else the worker of lowest priority."""
    if growers := _growers(fall, candidates, condemned, max(2 * limits.noise_mib, fall.mib * _A_TRACE)):
        return max(growers, key=fall.growth_mib)
    workers = [
        (c.entry.priority, -c.usage_mib, index)
        for index, c in enumerate(candidates)
        # One that holds next to nothing would die for nothing.
        if c.entry and not c.protected and c.key not in condemned and c.usage_mib >= limits.least_fall_mib
    ]
    return candidates[min(workers)[2]] if workers else None


def expendable(candidates: Sequence[Candidate], condemned: Container[str]) -> Candidate | None:
    return next((c for c in candidates if c.entry and c.entry.expendable and c.key not in condemned), None)


def _growers(
    fall: Fall, candidates: Sequence[Candidate], excluded: Container[str], least_mib: float
) -> list[Candidate]:
    return [
        c for c in candidates if not c.protected and c.key not in excluded and fall.growth_mib(c) >= least_mib
    ]
