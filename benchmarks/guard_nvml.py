"""On a real GPU: is NVML's figure for a process right, what does it cost, and does the guard act on it?"""

import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.guard_rig import cpu_s, percentile, resident_mib, running_guard, wait_for
from spark_agent.host import guard_files, processes
from spark_agent.host.nvml import Nvml, NvmlError
from spark_agent.host.paths import under
from spark_agent.model.roster import Entry, Roster


def hold_gpu_memory():
    """The other process: takes as many MiB as each line of its input says."""
    cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
    assert not cuda.cuCtxSetCurrent(context)
    print(flush=True)
    for line in sys.stdin:
        assert not cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_ulonglong()), ctypes.c_size_t(int(line) << 20))
        print(flush=True)


def start_holder():
    command = [sys.executable, "-m", "benchmarks.guard_nvml", "--hold"]
    holder = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True, bufsize=0
    )
    holder.stdout.readline()
    return holder


def take(holder, mib):
    holder.stdin.write(b"%d\n" % mib)
    holder.stdout.readline()


def cost(what, call, count=500):
    took_ms, began_s = [], time.process_time()
    for _ in range(count):
        at_s = time.perf_counter()
        call()
        took_ms.append((time.perf_counter() - at_s) * 1000)
    cpu_ms = (time.process_time() - began_s) * 1000 / count
    median_ms, p99_ms = statistics.median(took_ms), percentile(took_ms, 99)
    print(f"{what}: median {median_ms:.2f} ms, p99 {p99_ms:.2f} ms, CPU {cpu_ms:.2f} ms")


def check_figures(holder):
    began_s, resident = time.perf_counter(), resident_mib(os.getpid())
    nvml = Nvml()
    print(f"init: {time.perf_counter() - began_s:.2f} s, {resident_mib(os.getpid()) - resident:.1f} MiB RSS")
    before = nvml.usage_mib()
    take(holder, 512)
    after = nvml.usage_mib()
    print(f"pid {holder.pid} took 512 MiB; NVML before {before}, after {after}")
    print(f"it holds the device: {processes.holds_gpu(holder.pid)}; readings {nvml.readings()}")
    cost("usage by process", nvml.usage_mib)
    cost("temperature, clock and power", nvml.readings)
    holder.stdin.write(b"8192\n" * 4)
    cost("usage by process, while 32 GiB is allocated", nvml.usage_mib, 100)
    for _ in range(4):
        holder.stdout.readline()
    return sum(after.values()) - sum(before.values()) == 512


def check_guard(holder, paths):
    with running_guard(paths) as guard:
        guard_files.write_roster(
            paths, Roster(workers=(Entry("holder", "1", "serving", holder.pid, limit_mib=4096),))
        )
        time.sleep(4)
        print(guard_files.read_status(paths))
        family = [
            p for p in map(processes.read_process, processes.list_pids()) if p and "spark-guard" in p.program
        ]
        before = [cpu_s(process.pid) for process in family]
        time.sleep(15)
        for process, used_s in zip(family, before, strict=True):
            share = (cpu_s(process.pid) - used_s) / 15
            print(f"{process.program}: {resident_mib(process.pid):.1f} MiB, {share:.2%} of a core")
        take(holder, 4096)
        events = wait_for(lambda: guard_files.read_events(paths, 0), seconds=10)
        print(events[0].message, "Exit status:", holder.wait(30))
        wait_for(lambda: guard_files.read_status(paths).nvml == "idle", seconds=30)
        print("with no GPU process left, the sampler let go of NVML")
        return guard.poll() is None


def main():
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        sys.exit("This needs an NVIDIA GPU.")
    is_well = True
    with tempfile.TemporaryDirectory() as home:
        for check in lambda holder: check_guard(holder, under(home)), check_figures:
            holder = start_holder()
            try:
                is_well &= check(holder)
            except (NvmlError, TimeoutError) as error:
                is_well = False
                print("failed:", error)
            finally:
                holder.kill()
                holder.wait()
    sys.exit(not is_well)


if __name__ == "__main__":
    hold_gpu_memory() if "--hold" in sys.argv else main()
