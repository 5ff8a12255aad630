"""Compiles the kernels into the package: python -m spark_agent.selftest.build

The compiler is NVRTC from NVIDIA's wheel. It needs no toolkit and no GPU, and its output suits any host.
"""

import ctypes
import functools
import sys
from importlib import metadata
from pathlib import Path

from spark_agent.host.files import replace_file
from spark_agent.model.errors import AgentError
from spark_agent.selftest.cubins import FOLDER, TARGETS, cubin_path

# A later CUDA's cubins may be refused by the 580 driver that a Spark ships with.
_COMPILER = "nvidia-cuda-nvrtc==13.0.88"


def wheel_file(distribution: str, name: str) -> str | None:
    try:
        files = metadata.files(distribution) or []
    except metadata.PackageNotFoundError:
        return None
    return next((str(file.locate()) for file in files if file.name == name), None)


@functools.cache
def _nvrtc() -> ctypes.CDLL:
    distribution = _COMPILER.partition("==")[0]
    builtins = wheel_file(distribution, "libnvrtc-builtins.so.13.0")
    library = wheel_file(distribution, "libnvrtc.so.13")
    if not builtins or not library:
        raise AgentError(f"The self-test's kernels need CUDA 13.0's compiler: pip install {_COMPILER}")
    ctypes.CDLL(builtins)  # NVRTC asks for it by name, and it is on no search path
    return ctypes.CDLL(library)


def compile_cubin(source: Path, target: str, *defines: str) -> bytes:
    nvrtc, program = _nvrtc(), ctypes.c_void_p()
    options = [f"--gpu-architecture={target}", f"--include-path={FOLDER}", *(f"-D{d}" for d in defines)]
    options.append("--no-cache")  # its cache would load the driver, if this machine has one
    argv = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))

    def output(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        data = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, data)
        return data.raw

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None)
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), argv) or not (cubin := output("CUBIN")):
            log = output("ProgramLog").rstrip(b"\0\n").decode(errors="replace")
            raise AgentError(f"{source} does not compile for {target}:\n{log}")
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def build() -> list[Path]:
    """Returns the cubins that were missing or stale."""
    changed_ns = max(
        path.stat().st_mtime_ns for path in (Path(__file__), *FOLDER.glob("*.cu"), *FOLDER.glob("*.cuh"))
    )
    built = []
    for source, targets in TARGETS.items():
        for target in targets:
            path = cubin_path(source, target)
            if not path.exists() or path.stat().st_mtime_ns < changed_ns:
                replace_file(str(path), compile_cubin(FOLDER / f"{source}.cu", target))
                built.append(path)
    return built


if __name__ == "__main__":
    try:
        if cubins := build():
            print(f"Compiled {len(cubins)} cubins into {FOLDER}")
    except (AgentError, OSError) as error:
        sys.exit(str(error))
