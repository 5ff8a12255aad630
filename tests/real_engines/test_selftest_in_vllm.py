"""The in-image self-test against real vLLM. Run with: make test-engines"""

import json
import os
import subprocess

import pytest

from tests.harness import ROOT
from tests.real_engines import servers

pytestmark = pytest.mark.timeout(1800)


def test_the_program_drives_the_back_end_that_vllm_chooses_and_catches_planted_faults():
    _, folder, *_ = servers.vllm(port=0)
    command = [folder / "bin/python", "-P", ROOT / "tests/selftest/vllm_on_cpu.py"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "VLLM_TARGET_DEVICE": "cpu"}
    said = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    found = json.loads(said.splitlines()[-1])
    assert {
        situation: (each["outcome"], each["backend"], each["fallback"]) for situation, each in found.items()
    } == {
        "default": ("pass", "FlashInferCutlassNvFp4LinearKernel", False),
        "asked for cutlass": ("pass", "CutlassNvFp4LinearKernel", False),
        "no flashinfer": ("pass", "CutlassNvFp4LinearKernel", False),
        "no kernels": ("pass", "EmulationNvFp4LinearKernel", True),
        **dict.fromkeys(("nibbles", "nan", "illegal"), ("fail", "FlashInferCutlassNvFp4LinearKernel", False)),
    }
    assert "its quantiser gave code" in found["nibbles"]["detail"]
    assert "nan for element [149][3]" in found["nan"]["detail"]
    assert "illegal instruction" in found["illegal"]["detail"]
