"""What NVML adds to the test: who else uses the GPU, and how it fares under load. Any call can hang."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import pynvml

from spark_agent.model.text import size_text

# A remote desktop holds a small compute context all day, and disturbs nothing while it idles.
_LEAST_MODEL_MIB = 512
_LEAST_BUSY_PERCENT = 20
_THERMAL_SLOWDOWNS = 0x20 | 0x40  # by the driver, and by the hardware


class Nvml:
    def __init__(self) -> None:
        self._handle = None
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self._handle = pynvml.nvmlDeviceGetHandleByIndex(0)

    def why_busy(self, *, after_our_load: bool = False) -> str | None:
        """Why a measurement of speed would disturb somebody, or be disturbed."""
        processes = self._ask(pynvml.nvmlDeviceGetComputeRunningProcesses)
        if processes is None:
            return "NVML does not say whether a model is serving"
        others = [process for process in processes if process.pid != os.getpid()]
        if after_our_load and len(others) == len(processes):
            return None  # in a PID namespace, our own context cannot be told from another's
        for process in others:
            mib = (process.usedGpuMemory or 0) / 2**20
            if mib >= _LEAST_MODEL_MIB:
                return f"a model may be serving: process {process.pid} holds {size_text(mib)} of GPU memory"
        if others and not after_our_load:
            rates = self._ask(pynvml.nvmlDeviceGetUtilizationRates)
            if rates and rates.gpu >= _LEAST_BUSY_PERCENT:
                return f"process {others[0].pid} is using the GPU"
        return None

    def readings(self) -> dict[str, Any]:
        """Fields of a Speed."""
        milliwatts = self._ask(pynvml.nvmlDeviceGetPowerUsage)
        reasons = self._ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons) or 0
        return {
            "nvml_clock_mhz": self._ask(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM),
            "power_w": None if milliwatts is None else round(milliwatts / 1000, 1),
            "temperature_c": self._ask(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU),
            "too_hot": bool(reasons & _THERMAL_SLOWDOWNS),
        }

    def _ask(self, question: Callable[..., Any], *arguments: int) -> Any:
        try:
            return None if self._handle is None else question(self._handle, *arguments)
        except pynvml.NVMLError:
            return None
