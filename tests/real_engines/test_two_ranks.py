"""Real two-rank vLLM under two agents, each in a network namespace that has only a link to the other."""

import os
import signal
import subprocess
import sys

import pytest

from tests.harness import Agent, is_alive, wait_for
from tests.real_engines import servers

pytestmark = [pytest.mark.timeout(3000), pytest.mark.skipif(os.geteuid() != 0, reason="namespaces need root")]


@pytest.fixture
def namespaces():
    names = [f"spark-{os.getpid()}-{end}" for end in (1, 2)]

    def ip(line):
        subprocess.run(["ip", *line.split()], check=True)

    try:
        for name in names:
            ip(f"netns add {name}")
        ip(f"link add fabric netns {names[0]} type veth peer name fabric netns {names[1]}")
        for end, name in enumerate(names, 1):
            ip(f"-n {name} address add 198.51.100.{end}/24 dev fabric")
            ip(f"-n {name} link set fabric up")
            ip(f"-n {name} link set lo up")
        yield [["nsenter", f"--net=/run/netns/{name}"] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


def test_rank_that_fails_is_named_and_mended_ranks_answer(agent, namespaces, tmp_path):
    command = servers.vllm(8000, "--pipeline-parallel-size", 2)
    patterns = ["*.json", "*.txt", "model.safetensors"]
    fetch = f"snapshot_download({servers.MODEL!r}, allow_patterns={patterns})"
    download = f"from huggingface_hub import snapshot_download; print({fetch})"
    model = subprocess.check_output([command[1] / "bin/python", "-c", download], text=True).strip()
    variables = {"MODEL": model, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(servers.HERE)}
    keys = {"engine": "vllm", "peers": ["spark2"], "env": variables, "restart": {"hold_after": 1}}
    with Agent(tmp_path / "peer") as peer:
        agent.lead(peer, "spark2")
        agent.write_worker("big", command, **keys)
        peer.start(inside=namespaces[1])
        agent.start(inside=namespaces[0])

        # Both turn healthy. The first request raises in rank 1, which stays up, and rank 0 exits with 0.
        agent.await_worker("big", "held", seconds=servers.START_S)
        [incident] = agent.incidents()
        print(agent.cli("explain").stdout)
        assert incident["summary"].startswith("rank 1 on spark2 failed first")
        assert "AssertionError" in " ".join(incident["evidence"])

        mended = ["--worker-cls", "pipeline_worker.Worker", "--served-model-name", servers.MODEL]
        agent.write_worker("big", [*command, *mended], **keys)
        agent.call("start", name="big")
        wait_for(lambda: agent.worker("big")["state"] in ("ready", "held"), "the start", servers.START_S)
        assert agent.incidents() == [incident]
        request = "post(8000, 'completions', prompt='The capital of France is', temperature=0)"
        ask = f"from tests.real_engines.servers import post; print({request})"
        assert "Paris" in subprocess.check_output([*namespaces[0], sys.executable, "-c", ask], text=True)

        pids = [rank["pid"] for rank in agent.worker("big")["ranks"]]
        os.kill(pids[1], signal.SIGKILL)
        agent.await_worker("big", "held", seconds=300)
        assert agent.incidents()[1]["summary"].startswith("rank 1 on spark2 failed first")
        assert not any(map(is_alive, pids))
