"""Asks NVML, and prints each answer as a line of JSON, so that a hang loses only what comes after it."""

import json
import time
from collections.abc import Callable
from typing import Any

import pynvml

_SAMPLES, _PAUSE_S = 5, 0.2


def _ask(question: Callable[..., Any], *arguments: object) -> Any:
    try:
        return question(*arguments)
    except pynvml.NVMLError:  # much is not supported on a GB10
        return None


def _say(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


def main() -> None:
    try:
        pynvml.nvmlInit()
        if not pynvml.nvmlDeviceGetCount():
            _say(error="No devices were found")
            return
        device = pynvml.nvmlDeviceGetHandleByIndex(0)
    except pynvml.NVMLError as error:
        _say(error=str(error))
        return
    _say(name=_ask(pynvml.nvmlDeviceGetName, device) or "a GPU")
    _say(celsius=_ask(pynvml.nvmlDeviceGetTemperature, device, pynvml.NVML_TEMPERATURE_GPU))
    if (users := _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, device)) is not None:
        _say(users={user.pid: (user.usedGpuMemory or 0) >> 20 for user in users})
    samples = []
    for number in range(_SAMPLES):
        time.sleep(_PAUSE_S if number else 0)
        rates = _ask(pynvml.nvmlDeviceGetUtilizationRates, device)
        clock_mhz = _ask(pynvml.nvmlDeviceGetClockInfo, device, pynvml.NVML_CLOCK_SM)
        milliwatts = _ask(pynvml.nvmlDeviceGetPowerUsage, device)
        if rates is None or clock_mhz is None or milliwatts is None:
            break
        reasons = _ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons, device) or 0
        samples.append((rates.gpu, clock_mhz, milliwatts / 1000, reasons))
        if not rates.gpu:
            break
    _say(samples=samples)


if __name__ == "__main__":
    main()
