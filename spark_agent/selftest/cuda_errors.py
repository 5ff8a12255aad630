"""What an error from CUDA's driver says about the GPU."""

import os

from spark_agent.model.selftest import Check, Outcome
from spark_agent.selftest import driver
from spark_agent.selftest.cuda import CudaError

_OUT_OF_MEMORY, _UNAVAILABLE, _MISMATCH = 2, 46, 803
_VAGUE = (304, 999)  # a failed system call, and "unknown"
_UVM = "/dev/nvidia-uvm"
# A bad image, a bad source, and no code for this GPU.
CUBIN_REFUSED = frozenset({200, 209, 300})
# An ECC error, a timeout, a failed launch, and a bad address, stack, instruction or alignment.
_FAULTS = frozenset({214, 700, 702, 714, 715, 716, 717, 718, 719})


def driver_is_down(why: str, *, mismatch: bool = False) -> Check:
    if not driver.is_spark() and not mismatch:
        return Check("driver", Outcome.SKIPPED, f"no NVIDIA GPU answers: {why}", passing_trouble=True)
    remedy = (
        "The driver's library and its kernel module differ, as after an update: reboot."
        if mismatch
        else "Look for NVRM lines in journalctl -k; finish any half-applied update, then reboot."
    )
    return Check(
        "driver", Outcome.FAIL, f"the GPU's driver does not work: {why}", remedy, passing_trouble=True
    )


def explain(name: str, error: CudaError) -> Check:
    if error.code in (_OUT_OF_MEMORY, _UNAVAILABLE):
        return Check(
            name, Outcome.SKIPPED, f"the GPU has no room for the test: {error}", passing_trouble=True
        )
    if (
        name == "driver"
        and os.path.exists("/dev/nvidiactl")
        and error.code in _VAGUE
        and not os.path.exists(_UVM)
    ):
        # CUDA would load the module itself, but the agent's service may not.
        remedy = "Run: sudo nvidia-modprobe -u -c 0. For good, add nvidia-uvm to /etc/modules."
        return Check(name, Outcome.INCONCLUSIVE, f"{_UVM} is missing: {error}", remedy, passing_trouble=True)
    if name == "driver":
        return driver_is_down(str(error), mismatch=error.code == _MISMATCH)
    if error.code in _FAULTS:
        return Check(name, Outcome.FAIL, f"the GPU faulted: {error}")
    remedy = "Look for NVRM lines in journalctl -k, then: spark-agent selftest"
    return Check(name, Outcome.INCONCLUSIVE, f"the driver refused a call: {error}", remedy)
