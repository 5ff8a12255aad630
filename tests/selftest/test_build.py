import os
import re
import shutil
import subprocess

import pytest

from spark_agent.model.errors import AgentError
from spark_agent.selftest import build, cubins
from tests.selftest import gpu

BLOCK_SCALED = "OMMA.SF.16864.F32.E2M1.E2M1.UE4M3.4X"


def disassembly(path):
    """By kernel."""
    disassembler = build.wheel_file("nvidia-cuda-nvdisasm", "nvdisasm")
    text = subprocess.run([disassembler, "-c", path], capture_output=True, text=True, check=True).stdout
    _, *parts = re.split(r"^\.text\.(\w+):$", text, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


@pytest.fixture(autouse=True)
def built():
    gpu.library()


@pytest.mark.parametrize("target", ["sm_121a", "sm_120f"])
def test_the_native_cubin_holds_the_block_scaled_instruction(target):
    kernels = disassembly(cubins.cubin_path("native", target))
    assert BLOCK_SCALED in kernels["gemm"]
    assert kernels["load"].count(BLOCK_SCALED) == 8  # any fewer, and the TFLOPS would be overcounted
    assert "F2FP.F16.E2M1.UNPACK_B" in kernels["decode"]
    assert "F2FP.SATFINITE.E2M1.F32.PACK_AB_MERGE_C" in kernels["encode"]
    assert not re.search(r"\b(STL|LDL)\b", "".join(kernels.values()))


def test_the_portable_cubin_needs_no_fp4_and_reads_sixteen_bytes_at_a_time():
    kernels = disassembly(cubins.cubin_path("portable", "sm_121"))
    assert not re.search(r"MMA|E2M1|\b(STL|LDL)\b", "".join(kernels.values()))
    assert kernels["sum"].count("LDG.E.128") == 8


def test_the_int4_twin_compiles_for_hopper(tmp_path):
    (tmp_path / "twin.cubin").write_bytes(
        build.compile_cubin(cubins.FOLDER / "native.cu", "sm_90", "INT4_TWIN")
    )
    assert "IMMA" in disassembly(tmp_path / "twin.cubin")["gemm"]


def test_a_target_without_the_instruction_is_refused_in_the_compilers_words():
    with pytest.raises(AgentError, match=r"(?s)does not compile for sm_121:.*not supported"):
        build.compile_cubin(cubins.FOLDER / "native.cu", "sm_121")


def test_only_what_is_missing_or_stale_is_built(tmp_path, monkeypatch):
    folder = shutil.copytree(cubins.FOLDER, tmp_path / "kernels")
    monkeypatch.setattr(cubins, "FOLDER", folder)
    monkeypatch.setattr(build, "FOLDER", folder)
    assert build.build() == []
    stale, missing = cubins.cubin_path("native", "sm_121a"), cubins.cubin_path("native", "sm_120f")
    os.utime(stale, (0, 0))
    missing.unlink()
    assert build.build() == [stale, missing]


@pytest.mark.parametrize(
    ("capability", "native", "portable"),
    [
        ((12, 1), ["sm_121a", "sm_120f"], ["sm_121", "sm_120"]),
        ((12, 0), ["sm_120f"], ["sm_120"]),
        ((10, 3), [], ["sm_100"]),
        ((8, 9), [], ["sm_80"]),
        ((7, 0), [], []),
    ],
)
def test_a_gpu_is_offered_the_cubins_that_fit_it(capability, native, portable):
    assert cubins.targets_for("native", capability) == native
    assert cubins.targets_for("portable", capability) == portable
