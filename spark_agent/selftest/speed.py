"""Measuring bandwidth, the clock under load and FP4 throughput. What the kernels compute is checked too."""

import array
import statistics
import struct
from collections.abc import Callable
from ctypes import c_void_p
from typing import Any

from spark_agent.model.selftest import Speed
from spark_agent.selftest.cuda import Device
from spark_agent.selftest.nvml import Nvml
from spark_agent.selftest.trials import WARP

_BEST_OF = 5
_WARM_UP_S = 1.0  # an idle GB10 rests at 208 MHz

_LOAD_BLOCKS_AN_SM, _LOAD_THREADS = 4, 128
_CHAINS, _SUMS_A_CHAIN, _GAIN_A_ROUND, _FLOP_AN_MMA = 8, 4, 64, 2 * 16 * 8 * 64
_ONES, _UNIT_SCALES = 0x22222222, 0x38383838
_LEAST_LOAD_S = 0.015
_MOST_ROUNDS = 2**17  # the sums stay under 2^24, and so exact

_READ_BLOCKS_AN_SM, _READ_THREADS = 4, 256
_READS_A_TIMING = 40
# The cache must not help: this is five times a GB10's L2. On an H200, twice was enough.
_TIMES_L2, _MOST_READ_MIB = 5, 120
_FILL_FACTOR = 0x9E3779B1


class WrongResult(Exception):
    pass


def measure(device: Device, portable: c_void_p, native: c_void_p | None, nvml: Nvml) -> Speed:
    clock_mhz, mmas_per_s, readings = under_load(device, native or portable, nvml)
    size_mib = min(max(1, _TIMES_L2 * device.l2_bytes >> 20), _MOST_READ_MIB)
    read_gb_s, copy_gb_s = bandwidth_gb_s(device, portable, size_mib << 20)
    fp4_tflops = round(mmas_per_s * _FLOP_AN_MMA / 1e12, 1) if native else None
    return Speed(round(read_gb_s, 1), round(copy_gb_s, 1), round(clock_mhz), fp4_tflops, **readings)


def under_load(device: Device, module: c_void_p, nvml: Nvml) -> tuple[float, float, dict[str, Any]]:
    """The clock in MHz, the warps' steps in a second, and NVML's readings meanwhile."""
    kernel, blocks = device.kernel(module, "load"), _LOAD_BLOCKS_AN_SM * device.gpu.sms
    threads, sums = blocks * _LOAD_THREADS, _CHAINS * _SUMS_A_CHAIN
    rounds = 2
    with device.buffer(4 * sums * threads) as output, device.buffer(24 * threads // WARP) as spans:

        def launch() -> None:
            device.launch(kernel, blocks, _LOAD_THREADS, output, spans, rounds, _ONES, _UNIT_SCALES)

        # Sized by trial, so that a stuck GPU takes no longer than a healthy one.
        spent_s = 0.0
        while spent_s < _WARM_UP_S:
            spent_s += (took_s := device.time_s(launch))
            if took_s < _LEAST_LOAD_S:
                rounds = min(2 * rounds, _MOST_ROUNDS)
        launch()
        readings = nvml.readings()
        expected = struct.pack(f"<{sums}f", *(_GAIN_A_ROUND * rounds + at for at in range(sums))) * threads
        timings = []
        for _ in range(_BEST_OF):
            device.poison(output, spans)
            took_s = device.time_s(launch)
            if device.read(output) != expected:
                raise WrongResult(f"under load, the GPU got sums of {rounds:,} steps wrong")
            timings.append((took_s, _cycles(device.read(spans))))
    took_s, cycles = min(timings)
    return cycles / took_s / 1e6, threads // WARP * _CHAINS * rounds / took_s, readings


def _cycles(spans: bytes) -> float:
    """From an SM's first start to its last end. Each SM has a counter of its own."""
    by_sm: dict[int, list[int]] = {}
    for sm, began, ended in struct.iter_unpack("<3Q", spans):
        by_sm.setdefault(sm, []).extend((began, ended))
    return statistics.median(max(counts) - min(counts) for counts in by_sm.values())


def bandwidth_gb_s(device: Device, portable: c_void_p, size: int) -> tuple[float, float]:
    """Of our reading kernel, and of the driver's own copy."""
    kernel, blocks = device.kernel(portable, "sum"), _READ_BLOCKS_AN_SM * device.gpu.sms
    words, half = size // 4, size // 2
    with device.buffer(size) as data, device.buffer(4 * blocks * _READ_THREADS) as sums:
        device.poison(sums)
        device.launch(device.kernel(portable, "fill"), blocks, _READ_THREADS, data, words, _FILL_FACTOR)

        def best_gb_s(work: Callable[[], None]) -> float:
            took_s = min(device.time_s(work, _READS_A_TIMING) for _ in range(_BEST_OF))
            return size * _READS_A_TIMING / took_s / 1e9

        read = best_gb_s(lambda: device.launch(kernel, blocks, _READ_THREADS, sums, data, size // 16))
        got = sum(array.array("I", device.read(sums))) % 2**32
        if got != (right := words * (words - 1) // 2 * _FILL_FACTOR % 2**32):
            raise WrongResult(f"{size >> 20} MiB of GPU memory add up to {got:#x}, where {right:#x} is right")
        return read, best_gb_s(lambda: device.copy(data.address + half, data.address, half))
