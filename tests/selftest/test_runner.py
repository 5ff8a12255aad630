"""The whole test, in its child process, on an emulated GPU."""

import asyncio
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import spark_agent
from spark_agent.policy.selftest import deciding
from spark_agent.selftest import driver, runner
from spark_agent.selftest.view import view

HOPPER = 90  # which also keeps the slow emulation of the native kernel out of a test


def outcomes(report):
    return {check.name: check.outcome for check in report.checks}


def test_a_spark_stuck_at_600_mhz_is_named_with_its_remedy(run_on):
    result = view(run_on(mhz=600, refuse_cubins=1, neighbour_mib=200))
    assert (result["outcome"], result["well"]) == ("degraded", False)
    assert "stuck at 600 MHz" in result["summary"]
    assert "unplug the power supply" in result["remedy"]
    assert result["speed"]["nvml_clock_mhz"] == 600
    assert "(sm_120f) bit-exact" in result["checks"][2]["detail"]  # the first cubin was refused


def test_a_gpu_without_fp4_runs_the_portable_kernel_and_never_passes(run_on):
    report = run_on(capability=HOPPER)
    assert outcomes(report) == {"driver": "pass", "portable": "pass", "native": "skipped", "speed": "skipped"}
    assert view(report)["outcome"] == "skipped"
    assert (report.speed.read_gb_s, report.speed.clock_mhz, report.speed.fp4_tflops) == (231, 2400, None)
    slower = deciding(run_on(history=[report], gb_s=150, hot=1).checks)
    assert (slower.outcome, slower.name) == ("degraded", "speed")
    assert "usual 231 GB/s" in slower.detail
    assert "heat" in slower.remedy


@pytest.mark.parametrize(
    ("situation", "why"),
    [
        ({"neighbour_mib": 40960}, "process 4242 holds 40.0 GiB"),
        ({"neighbour_mib": 200, "busy_percent": 90}, "process 4242 is using the GPU"),
        ({"nvml_error": 9}, "NVML does not say"),
    ],
)
def test_speed_is_not_measured_beside_a_model(run_on, situation, why):
    report = run_on(capability=HOPPER, sms=1, **situation)
    assert report.speed is None
    assert report.checks[-1].outcome == "skipped"
    assert why in report.checks[-1].detail


def test_an_illegal_instruction_is_blamed_on_the_nvfp4_path(run_on):
    found = deciding(run_on(fault=715, sms=1).checks)
    assert (found.name, found.outcome) == ("native", "fail")
    assert "CUDA_ERROR_ILLEGAL_INSTRUCTION" in found.detail
    assert found.remedy.startswith("Only the NVFP4 path")


def test_a_gpu_that_fails_plain_arithmetic_is_not_trusted_at_all(run_on):
    assert deciding(run_on(dead=1, capability=HOPPER).checks).remedy.startswith("Trust no model")


def test_a_hung_gpu_is_given_up_and_its_process_killed(fake_gpu):
    fake_gpu(hang=1, sms=1)
    tester = runner.Runner()
    found = deciding(asyncio.run(tester.run(1)).checks)
    assert (found.outcome, found.detail) == ("inconclusive", "no answer within 1 s, so the test was killed")
    assert tester._child.wait(60) in (-9, -14)  # by the runner, or by its own alarm


def test_no_second_test_joins_one_that_cannot_be_killed(fake_gpu):
    tester = runner.Runner()
    tester._child = SimpleNamespace(pid=77, poll=lambda: None)
    [found] = asyncio.run(tester.run(100)).checks
    assert found.outcome == "inconclusive"
    assert "process 77" in found.detail


def test_a_crash_keeps_what_was_found_before_it(run_on):
    report = run_on(crash=1, sms=1)
    assert outcomes(report) == {"driver": "pass", "portable": "pass", "native": "inconclusive"}
    assert report.checks[-1].detail == "the test ended with exit code 70: the driver has crashed"


@pytest.mark.parametrize(
    ("trouble", "outcome", "words"),
    [
        ({"init_error": 803}, "fail", "reboot"),
        ({"init_error": 100}, "skipped", "no NVIDIA GPU answers"),
        ({"context_error": 2}, "skipped", "no room"),
    ],
)
def test_a_driver_that_does_not_start(run_on, trouble, outcome, words):
    [found] = run_on(**trouble).checks
    assert (found.outcome, found.passing_trouble) == (outcome, True)
    assert words in found.detail + found.remedy


def test_a_package_without_cubins_says_how_to_get_them(run_on, tmp_path, monkeypatch):
    bare = shutil.ignore_patterns("*.cubin")
    shutil.copytree(Path(spark_agent.__file__).parent, tmp_path / "bare/spark_agent", ignore=bare)
    monkeypatch.setattr(sys, "path", [str(tmp_path / "bare"), *sys.path])
    found = deciding(run_on().checks)
    assert found.outcome == "inconclusive"
    assert "portable.sm_121.cubin: No such file" in found.detail
    assert "spark_agent.selftest.build" in found.remedy


def test_a_box_that_is_short_of_memory_is_left_alone(run_on, monkeypatch):
    monkeypatch.setattr(runner, "_LEAST_AVAILABLE_MIB", 2048)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1500 * 2**20))
    [found] = run_on().checks
    assert found.outcome == "skipped"
    assert "only 1.5 GiB" in found.detail


@pytest.mark.parametrize(("is_spark", "outcome"), [(True, "fail"), (False, "skipped")])
def test_a_missing_driver_is_a_failure_only_on_a_spark(monkeypatch, is_spark, outcome):
    monkeypatch.setattr(driver, "identity", lambda: None)
    monkeypatch.setattr(driver, "is_spark", lambda: is_spark)
    assert view(asyncio.run(runner.Runner().run(100)))["outcome"] == outcome
