"""The board's temperature and the CPU's clock, for the flight record."""

import contextlib
import os

from spark_agent.host.meminfo import read_small


class Sensors:
    def __init__(self, sys: str = "/sys") -> None:
        self._zones = _files(f"{sys}/class/thermal", "thermal_zone", "temp")
        self._clocks = _files(f"{sys}/devices/system/cpu/cpufreq", "policy", "scaling_cur_freq")

    def board_celsius(self) -> float | None:
        millidegrees = _highest(self._zones)
        return None if millidegrees is None else round(millidegrees / 1000, 1)

    def cpu_clock_mhz(self) -> int | None:
        khz = _highest(self._clocks)
        return None if khz is None else khz // 1000


def _files(folder: str, prefix: str, name: str) -> list[str]:
    try:
        return [f"{folder}/{entry}/{name}" for entry in os.listdir(folder) if entry.startswith(prefix)]
    except OSError:
        return []


def _highest(paths: list[str]) -> int | None:
    values = []
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            values.append(int(read_small(path)))
    return max(values, default=None)
