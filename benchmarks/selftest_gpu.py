"""The self-test on a real NVIDIA GPU that nothing else is using: python -m benchmarks.selftest_gpu

It measures the `spark-agent` beside the Python that runs it, needs NVRTC's wheel on that Python's path, and
exits 1 if a target is missed. On a GPU without FP4 it also runs the native kernel with the INT4 instruction.
"""

import contextlib
import dataclasses
import json
import os
import shutil
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from operator import mul
from pathlib import Path

import psutil
import pynvml

import spark_agent
from spark_agent.selftest import cubins, every_sm, trials
from spark_agent.selftest.build import compile_cubin
from spark_agent.selftest.cuda import CudaError, Device

RUNS = 5
COMMAND = [sys.executable, "-P", "-m", "spark_agent"]
# It ends by itself, long after the deadline, so that a failure here leaves no GPU spinning.
STALL = """extern "C" __global__ void gemm() { for (long long t = clock64(); clock64() - t < 3e10;); }"""


def selftest(home, **environment):
    """The result, the seconds taken, and samples of the test's process: when, MiB resident, MiB on GPU."""
    began = time.monotonic()
    command = psutil.Popen(
        [*COMMAND, "selftest", "--json"],
        env={**os.environ, "SPARK_AGENT_HOME": str(home), **environment},
        stdout=subprocess.PIPE,
    )
    samples = []
    while command.poll() is None:
        with contextlib.suppress(psutil.Error):
            resident = sum(child.memory_info().rss for child in command.children())
            on_gpu = sum(process.usedGpuMemory or 0 for process in gpu_processes())
            samples.append((time.monotonic(), resident >> 20, on_gpu >> 20))
        time.sleep(0.005)
    return json.load(command.stdout), time.monotonic() - began, samples


def gpu_processes():
    return pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))


def check_named(name, result):
    return next(check for check in result["checks"] if check["name"] == name)


def cost_and_speed(home):
    runs = [selftest(home) for _ in range(RUNS)]
    results = [run[0] for run in runs]
    print(f"{results[0]['gpu']}, driver {results[0]['driver']}: {results[0]['summary']}")
    slowest_s = max(run[1] for run in runs)
    yield (
        slowest_s <= 5,
        f"the command takes {statistics.median(run[1] for run in runs):.2f} s, {slowest_s:.2f} at most",
    )
    # The driver makes a context at full size. Only then can the test give back the stacks that it never uses.
    opening, working = [], []
    for *_, samples in runs:
        first_s = next(at_s for at_s, _, on_gpu in samples if on_gpu)
        for at_s, *mib in samples:
            (opening if at_s < first_s + 0.25 else working).append(mib)
    for when, samples in ("making its context", opening), ("at work", working):
        resident, on_gpu = max(samples, key=sum)
        yield resident + on_gpu <= 512, f"{when}, it holds {resident} MiB resident and {on_gpu} on the GPU"
    for speed in (result["speed"] for result in results):
        share = speed["read_gb_s"] / speed["copy_gb_s"]
        yield abs(share - 1) <= 0.1, f"reading is {share:.1%} of the driver's copy: {speed}"


def under_the_agent(home):
    """The worker notes when it starts."""
    environment = {**os.environ, "SPARK_AGENT_HOME": str(home)}
    worker = ["sh", "-c", f"date +%s.%N > {home}/started; exec sleep 600"]
    with subprocess.Popen([*COMMAND, "run", "--", *worker], env=environment) as agent:
        try:
            for _ in range(600):
                time.sleep(0.1)
                if (home / "started").exists():
                    break
            status = subprocess.run([*COMMAND, "status", "--json"], env=environment, capture_output=True)
            first = json.loads(status.stdout)["selftest"]
            lag_s = float((home / "started").read_text()) - first["unix_s"]
            yield lag_s > 0, f"the first worker started {lag_s:.2f} s after the {first['took_s']} s test"
        finally:
            agent.terminate()
    speed = check_named("speed", selftest(home)[0])
    yield speed["outcome"] == "pass", f"against the box's own history: {speed['detail']}"


def with_a_hung_kernel(home):
    capability = pynvml.nvmlDeviceGetCudaComputeCapability(pynvml.nvmlDeviceGetHandleByIndex(0))
    target = cubins.targets_for("portable", capability)[0]
    copy = shutil.copytree(Path(spark_agent.__file__).parent, home / "copy/spark_agent")
    (home / "stall.cu").write_text(STALL)
    (copy / f"selftest/kernels/portable.{target}.cubin").write_bytes(compile_cubin(home / "stall.cu", target))
    (home / "etc").mkdir()
    (home / "etc/agent.toml").write_text('selftest.deadline = "3s"\n')
    result, took_s, *_ = selftest(home, PYTHONPATH=str(copy.parent))
    clean = result["outcome"] == "inconclusive" and not gpu_processes()
    yield clean and took_s < 6, f"a hung kernel, a 3 s deadline: back in {took_s:.2f} s, {result['summary']}"


def as_int4(matrix):
    nibbles = [(code ^ 8) - 8 for byte in matrix.packed for code in (byte & 15, byte >> 4)]
    return [nibbles[at : at + matrix.k] for at in range(0, len(nibbles), matrix.k)]


def int4_trial(label, a, b):
    columns = as_int4(b)
    sums = [sum(map(mul, row, column)) for row in as_int4(a) for column in columns]
    return dataclasses.replace(trials.gemm_trial(label, a, b), expected=struct.pack(f"<{len(sums)}f", *sums))


def with_a_context(home):
    device = Device()
    device.open()
    with device.buffer(2**30):
        speed = check_named("speed", selftest(home)[0])
    yield speed["outcome"] == "skipped" and "serving" in speed["detail"], f"beside 1 GiB: {speed['detail']}"
    if cubins.targets_for("native", device.capability):
        return
    try:
        device.load(cubins.cubin_path("native", "sm_121a").read_bytes())
    except CudaError as error:
        yield error.code == 209, f"the sm_121a cubin: {error}"
    else:
        yield False, "the sm_121a cubin was accepted"
    source = (cubins.FOLDER / "native.cu").read_text()
    products = [int4_trial(*operands) for operands in trials.gemm_operands()]
    for name, old, new, wanted in (
        ("as it is", "", "", "pass"),
        ("with A's halves swapped", "4 * (r >> 1) + member", "4 * (1 - (r >> 1)) + member", "fail"),
        ("with D's columns swapped", "2 * member + (i & 1)", "2 * member + 1 - (i & 1)", "fail"),
    ):
        (home / "twin.cu").write_text(source.replace(old, new))
        module = device.load(
            compile_cubin(home / "twin.cu", "sm_{}{}".format(*device.capability), "INT4_TWIN")
        )
        began = time.monotonic()
        check = every_sm.check("twin", f"{len(products)} products", device, module, products, 12)
        yield check.outcome == wanted, f"INT4 twin {name}, {time.monotonic() - began:.2f} s: {check.detail}"


def main():
    pynvml.nvmlInit()
    missed = 0
    # The last part keeps a CUDA context in this process, which the others would take for a model.
    for part in cost_and_speed, under_the_agent, with_a_hung_kernel, with_a_context:
        with tempfile.TemporaryDirectory() as home:
            for met, text in part(Path(home)):
                print("ok    " if met else "MISSED", text, flush=True)
                missed += not met
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
