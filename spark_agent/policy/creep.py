"""A slow, even loss of memory, and when it will reach the last floor."""

from typing import NamedTuple

from spark_agent.model.memory import Memory
from spark_agent.policy.history import Fall, History
from spark_agent.policy.thresholds import Thresholds

# ds4 lost its last 4 GiB in 40 minutes, and polkit 17 GB in a day.
_WINDOWS_S = (6 * 3600, 3600, 900, 300)
_WARN_WINDOWS_AHEAD = 6
# A healthy prefill sank evenly for 10 minutes and then gave it all back.
_SHORTEST_FOR_RESTART_S = 900


class Creep(NamedTuple):
    fall: Fall
    floor_in_s: float
    needs_restart: bool


def find_creep(history: History, memory: Memory, limits: Thresholds) -> Creep | None:
    """The longest window in each third of which memory fell."""
    for window_s in _WINDOWS_S:
        whole, later, last = (history.within(window_s * thirds / 3) for thirds in (3, 2, 1))
        if not (whole and later and last) or whole.mib < limits.least_fall_mib:
            continue
        if min(whole.mib - later.mib, later.mib - last.mib, last.mib) < whole.mib / 6:
            continue
        floor_in_s = max(0.0, memory.available_mib - limits.last_floor_mib) / (whole.mib / window_s)
        if floor_in_s < window_s * _WARN_WINDOWS_AHEAD:
            # The slower the creep, the longer the worker gets to find an idle moment.
            is_near = floor_in_s < max(_SHORTEST_FOR_RESTART_S, window_s / 2)
            return Creep(whole, floor_in_s, is_near and window_s >= _SHORTEST_FOR_RESTART_S)
    return None
