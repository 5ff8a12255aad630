import asyncio

import pytest

from spark_agent.selftest import runner
from tests.selftest import gpu


@pytest.fixture
def fake_gpu(tmp_path, monkeypatch):
    """Installs the emulated GPU as this test's driver. Calling it shapes the GPU: see gpu.py."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(gpu.install(tmp_path / "driver")))
    monkeypatch.setattr(runner, "_LEAST_AVAILABLE_MIB", 0)

    def shape(**settings):
        for name, value in gpu.variables(**settings).items():
            monkeypatch.setenv(name, value)

    return shape


@pytest.fixture
def run_on(fake_gpu):
    """Runs the real test, child and all, on a GPU of the given shape."""

    def run(serving=None, history=(), deadline_s=100, **settings):
        fake_gpu(**settings)
        return asyncio.run(runner.Runner().run(deadline_s, serving, history))

    return run
