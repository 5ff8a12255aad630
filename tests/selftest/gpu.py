"""Builds the emulated GPU: one library that stands in for libcuda and NVML, and runs the kernels' own source.

Variables named FAKE_GPU_… shape it:
  what it is   CAPABILITY (121), SMS (2), MHZ (2400), GB_S (231), HOT
  wrong bits   SWAP_NIBBLES, WRONG_SCALE_LANE, SWAP_CVT, FLIP_IN_LAUNCH (the nth native one), BAD_MEMORY, DEAD
  the driver   INIT_ERROR, CONTEXT_ERROR, FAULT, NVML_ERROR (codes), REFUSE_CUBINS, IDLE_SMS, HANG, CRASH
  neighbours   NEIGHBOUR_MIB, BUSY_PERCENT
"""

import fcntl
import hashlib
import re
import subprocess
from pathlib import Path

from spark_agent.selftest import build
from spark_agent.selftest.cubins import FOLDER

EMULATOR = Path(__file__).with_name("emulator")
CACHE = Path(__file__).parents[2] / "build/emulated-gpu"


def for_cpu(name):
    """The kernel's source, with nothing changed but the way in which its asm statements are called."""

    def call(statement):
        text, operands = re.fullmatch(r'\s*((?:"[^"]*"\s*)+):(.*)', statement[1], re.DOTALL).groups()
        addresses = ", ".join(f"&{value}" for value in re.findall(r'"[+=]?[rfl]"\((.*?)\)', operands))
        return f"{{ static const Ptx ptx({text}); ptx({{{addresses}}}); }}"

    source = (FOLDER / name).read_text().replace('#include "warp.cuh"', (FOLDER / "warp.cuh").read_text())
    return re.sub(r"asm volatile\((.*?)\);$", call, source, flags=re.DOTALL | re.MULTILINE).replace(
        'extern "C" ', ""
    )


def library():
    """Built once for each state of the sources, whichever test process asks first."""
    kernels = {f"{name}.inc": for_cpu(f"{name}.cu") for name in ("native", "portable")}
    sources = [*kernels.values(), *(path.read_text() for path in sorted(EMULATOR.iterdir()))]
    folder = CACHE / hashlib.sha256("".join(sources).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        build.build()
        if not (folder / "gpu.so").exists():
            for name, text in kernels.items():
                (folder / name).write_text(text)
            flags = ["-std=c++17", "-O2", "-shared", "-fPIC", "-fno-semantic-interposition", f"-I{folder}"]
            subprocess.run(["g++", *flags, *EMULATOR.glob("*.cpp"), "-o", folder / "gpu.new"], check=True)
            (folder / "gpu.new").rename(folder / "gpu.so")
    return folder / "gpu.so"


def install(folder, version="580.0.1"):
    """Makes the folder look like a driver's, for LD_LIBRARY_PATH."""
    folder.mkdir(exist_ok=True)
    real = folder / f"libcuda.so.{version}"
    real.write_bytes(library().read_bytes())
    for name in "libcuda.so.1", "libnvidia-ml.so.1":
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(real.name)
    return folder


def variables(**settings):
    return {f"FAKE_GPU_{name.upper()}": str(int(value)) for name, value in settings.items()}
