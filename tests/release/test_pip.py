"""The last commit, installed by pip and run far from the checkout."""

import json
import subprocess
import sys

import pytest

from spark_agent.selftest.cubins import TARGETS
from tests import harness
from tests.harness import ROOT, tell
from tests.selftest import gpu


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_supervises_guards_and_tests_the_gpu(source, agent, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subprocess.run([sys.executable, "-m", "venv", "venv"], check=True)
    wanted = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run(["venv/bin/pip", "wheel", "-q", "--no-deps", wanted], check=True)
        (wanted,) = tmp_path.glob("spark_agent-*.whl")
    subprocess.run(["venv/bin/pip", "install", "-q", wanted], check=True)
    cubins = list(tmp_path.glob("venv/lib/*/site-packages/spark_agent/selftest/kernels/*.cubin"))
    assert len(cubins) == sum(map(len, TARGETS.values()))
    monkeypatch.setattr(harness, "CLI", [str(tmp_path / "venv/bin/spark-agent")])

    port = agent.write_puppet("model")
    agent.start().await_worker("model")
    tell(port, "exit 0")
    agent.await_worker("model", restarts=1, last_cause="engine-death")
    assert json.loads(agent.cli("drill", "--json").stdout)["passed"]
    agent.stop()

    agent.environment["LD_LIBRARY_PATH"] = str(gpu.install(tmp_path / "driver"))
    checks = json.loads(agent.cli("selftest", "--json", code=None).stdout)["checks"]
    assert {"portable": "pass"}.items() <= {check["name"]: check["outcome"] for check in checks}.items()
