"""The test itself, in a process of its own: a fault spoils CUDA for a whole process, and a call can hang.

It reads one JSON request, and tells each step as a JSON line at once, so that a hang loses nothing before it.
"""

import contextlib
import json
import os
import signal
import sys
from ctypes import c_void_p
from dataclasses import asdict
from pathlib import Path

from spark_agent.model.selftest import Check, Outcome, Report
from spark_agent.policy.selftest import judge_speed
from spark_agent.selftest import cubins, cuda_errors, every_sm, speed, trials
from spark_agent.selftest.cuda import CudaError, Device
from spark_agent.selftest.nvml import Nvml

_PORTABLE_ROUNDS, _NATIVE_ROUNDS, _CONVERSION_ROUNDS = 3, 12, 3
_REBUILD = "Reinstall the package; in a checkout, run: python -m spark_agent.selftest.build"


def _tell(**message: object) -> None:
    print(json.dumps(message), flush=True)


class _Test:
    def __init__(self, serving: str | None, history: list[Report]) -> None:
        self._serving, self._history = serving, history
        self._step = ""
        self._failed = False

    def run(self) -> None:
        try:
            self._steps()
        except CudaError as error:
            self._end(cuda_errors.explain(self._step, error))
        except speed.WrongResult as error:
            self._end(Check(self._step, Outcome.FAIL, str(error)))

    def _steps(self) -> None:
        self._begin("driver")
        try:
            device = Device()
        except (OSError, AttributeError) as error:  # the library, or a function in it
            return self._end(cuda_errors.driver_is_down(str(error)))
        _tell(gpu=asdict(gpu := device.gpu))
        nvml = Nvml()
        busy = self._serving or nvml.why_busy()
        device.open()
        self._end(Check("driver", Outcome.PASS, f"{gpu.name}, compute capability {gpu.capability}"))

        # The portable kernel goes first: nothing can run after a fault in the native one.
        portable = self._products("portable", "decoded in software", device, _PORTABLE_ROUNDS)
        native = self._products("native", "on the tensor cores", device, _NATIVE_ROUNDS)
        if native:
            self._begin("conversions")
            what, conversions = "E2M1 to FP16 and from FP32", trials.conversion_trials()
            self._end(every_sm.check(self._step, what, device, native, conversions, _CONVERSION_ROUNDS))

        self._begin("speed")
        if self._failed or not portable or busy:
            why = busy or "the kernels above must be right first"
            return self._end(Check("speed", Outcome.SKIPPED, f"not measured: {why}"))
        return self._end(self._speed(device, portable, native, nvml))

    def _products(self, source: str, how: str, device: Device, rounds: int) -> c_void_p | None:
        """Returns the module, if one could be loaded."""
        self._begin(source)
        targets = cubins.targets_for(source, device.capability)
        if not targets:
            needs = (
                "the NVFP4 instruction needs 12.x" if source == "native" else "no kernel is built for that"
            )
            detail = f"{device.gpu.name} has compute capability {device.gpu.capability}, and {needs}"
            self._end(Check(source, Outcome.SKIPPED, detail))
            return None
        problems = []
        for target in targets:
            path = cubins.cubin_path(source, target)
            try:
                module = device.load(path.read_bytes())
            except OSError as error:
                problems.append(f"{path.name}: {error.strerror}")
            except CudaError as error:
                if error.code not in cuda_errors.CUBIN_REFUSED:
                    raise
                problems.append(f"{path.name}: {error}")
            else:
                products = trials.gemm_trials()
                what = f"{len(products)} NVFP4 products {how} ({target})"
                self._end(every_sm.check(source, what, device, module, products, rounds))
                return module
        self._end(Check(source, Outcome.INCONCLUSIVE, f"no kernel loads: {'; '.join(problems)}", _REBUILD))
        return None

    def _speed(self, device: Device, portable: c_void_p, native: c_void_p | None, nvml: Nvml) -> Check:
        for _ in range(2):  # once more before warning
            measured = speed.measure(device, portable, native, nvml)
            verdict = judge_speed(measured, device.gpu, self._history)
            if verdict.outcome is not Outcome.DEGRADED:
                break
            if busy := nvml.why_busy(after_our_load=True):
                return Check("speed", Outcome.SKIPPED, f"not judged: {busy}")
        _tell(speed=asdict(measured))
        return verdict

    def _begin(self, step: str) -> None:
        self._step = step
        _tell(step=step)

    def _end(self, check: Check) -> None:
        self._failed |= check.outcome is Outcome.FAIL
        _tell(check=asdict(check))


def main() -> None:
    request = json.load(sys.stdin)
    signal.setitimer(signal.ITIMER_REAL, 2 * request["deadline_s"])  # ends it even if its parent is gone
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # it must not inherit the agent's immunity
    # CUDA's first GPU must be NVML's first. One queue, where there would be eight, saves memory.
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ.update(CUDA_DEVICE_ORDER="PCI_BUS_ID", CUDA_DEVICE_MAX_CONNECTIONS="1")
    _Test(request["serving"], [Report.from_json(report) for report in request["history"]]).run()
    _tell(step=None)


if __name__ == "__main__":
    main()
