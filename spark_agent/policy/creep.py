"""A slow, even loss of memory, and when it will reach the last floor."""

from typing import NamedTuple

from spark_agent.model.memory import Memory
from spark_agent.policy.history import Fall, History
from spark_agent.policy.thresholds import Thresholds

# ds4 lost its last 4 GiB in 40 minutes, and polkit 17 GB in a day.
_WINDOWS_S = (6 * 3600, 3600, 900, 300)
_FILLED = 0.85  # of a window, by the fall
_WARN_WINDOWS_AHEAD = 6
# A healthy prefill sank evenly for 10 minutes and then gave it all back.
_SHORTEST_FOR_RESTART_S = 900


class Creep(NamedTuple):
    fall: Fall
    floor_in_s: float
    needs_restart: bool


def find_creep(history: History, memory: Memory, limits: Thresholds, since_start_s: float) -> Creep | None:
    """The longest window, with no start in it, in each third of which memory fell, and falls still."""
    if memory.available_mib < limits.last_floor_mib:
        return None
    for window_s in _WINDOWS_S:
        whole = history.within(window_s)
        if (
            window_s > since_start_s
            or whole.seconds < window_s * _FILLED
            or whole.mib < limits.least_fall_mib
        ):
            continue
        later, last, lately = (history.within(window_s * share) for share in (2 / 3, 1 / 3, 1 / 8))
        if lately.mib < whole.mib / 32:
            continue
        if min(whole.mib - later.mib, later.mib - last.mib, last.mib) < whole.mib / 6:
            continue
        floor_in_s = (memory.available_mib - limits.last_floor_mib) / (whole.mib / whole.seconds)
        if floor_in_s < window_s * _WARN_WINDOWS_AHEAD:
            # The slower the creep, the longer the worker gets to find an idle moment.
            is_near = floor_in_s < max(_SHORTEST_FOR_RESTART_S, window_s / 2)
            return Creep(whole, floor_in_s, is_near and window_s >= _SHORTEST_FOR_RESTART_S)
    return None
