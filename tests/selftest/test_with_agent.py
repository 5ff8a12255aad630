"""The real agent and the real command, on an emulated GPU."""

import json

from tests.selftest import gpu


def with_gpu(agent, tmp_path, **settings):
    agent.environment |= {
        "LD_LIBRARY_PATH": str(gpu.install(tmp_path / "driver")),
        **gpu.variables(**settings),
    }


def test_the_first_worker_waits_for_the_test_and_later_tests_leave_it_alone(agent, tmp_path):
    with_gpu(agent, tmp_path, sms=1)
    (agent.home / "etc/agent.toml").write_text('selftest.deadline = "100s"\n')
    agent.write_puppet("qwen")
    worker = agent.start().await_worker("qwen")
    assert agent.log().index("GPU self-test pass") < agent.log().index("qwen is starting")
    status = agent.call("status")["selftest"]
    assert [check["outcome"] for check in status["checks"]] == ["pass"] * 5
    assert (status["well"], status["speed"]["clock_mhz"]) == (True, 2400)

    said = agent.cli("selftest").stdout
    assert "speed        skipped       not measured: a model is serving or starting (qwen)" in said
    assert "Outcome: pass" in said
    assert agent.worker("qwen")["pid"] == worker["pid"]

    agent.stop()
    history = json.loads(agent.cli("selftest", "--history", "--json").stdout)["history"]
    assert [bool(result["speed"]) for result in history] == [False, True]


def test_a_required_test_holds_workers_until_it_is_no_longer_required(agent, tmp_path):
    with_gpu(agent, tmp_path, sms=1, swap_nibbles=1)
    (agent.home / "etc/agent.toml").write_text("selftest.required = true\n")
    agent.write_puppet("qwen")
    agent.start().await_worker("qwen", "held", last_cause="host-fault")
    assert "error: GPU self-test fail (native): in round 1 of 12, SM 0 gave" in agent.log()
    (agent.home / "etc/agent.toml").write_text("")
    agent.call("reload")
    agent.await_worker("qwen")
    assert not agent.call("status")["well"]


def test_the_command_needs_no_agent_and_outlives_broken_settings(agent, tmp_path):
    with_gpu(agent, tmp_path, sms=1, fault=715)
    (agent.home / "etc/agent.toml").write_text("selftest.deadline = 'soon'\n")
    ran = agent.cli("selftest", "--json", code=1)
    assert json.loads(ran.stdout)["outcome"] == "fail"
    assert "agent.toml" in ran.stderr
    assert "Only the agent" in agent.cli("selftest", "--images", code=3).stderr
