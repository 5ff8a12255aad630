"""One box goes through a reboot, and then a power cut. The tests look at it in that order."""

import pytest

from tests.system.owner import SYSCTL


@pytest.fixture(scope="module")
def rebooted(owner):
    owner.run("systemctl disable spark-agent && systemctl enable spark-agent")
    # Neither the names nor the time that each takes would give this order.
    owner.write_worker("main", "priority = 10", image="python")
    owner.write_worker("aside")
    owner.write_worker("resting")
    owner.guest.write("/etc/spark-agent/workers/failing.toml", 'command = "false"\nrestart.hold_after = 1\n')
    owner.run("spark-agent reload && spark-agent stop resting")
    owner.until("failing", "held")
    owner.until("main", "ready")
    owner.until("aside", "ready")
    owner.guest.reboot()
    owner.run("spark-agent wait main && spark-agent wait aside")
    return owner


def test_a_container_worker_comes_up_and_the_journal_has_the_story(rebooted):
    assert rebooted.run("curl -s 127.0.0.1:8000/passwd").startswith("root:")
    pid = rebooted.run("docker inspect -f '{{.State.Pid}}' spark-worker-main")
    assert rebooted.worker("main")["pid"] == int(pid)
    assert [event for event in rebooted.story("main") if event != "waiting"] == ["starting", "ready"]


def test_compaction_is_off(rebooted):
    assert rebooted.run(f"cat {SYSCTL}") == "0"
    assert "was 20" in rebooted.journal("SPARK_EVENT=compaction")[0]["MESSAGE"]


def test_workers_start_one_at_a_time_by_priority(rebooted):
    entries = rebooted.journal("SPARK_EVENT=starting", "SPARK_EVENT=ready")
    steps = [f"{entry['SPARK_WORKER']} {entry['SPARK_EVENT']}" for entry in entries]
    assert steps == ["main starting", "main ready", "aside starting", "aside ready"]


def test_the_guard_is_on_before_docker_can_revive_a_container(rebooted):
    guard_on = rebooted.unit("spark-agent-guard", "ActiveEnterTimestampMonotonic")
    docker_begun = rebooted.unit("docker", "InactiveExitTimestampMonotonic")
    assert 0 < int(guard_on) <= int(docker_begun)


def test_a_stop_and_a_hold_survive(rebooted):
    states = {worker["name"]: worker["state"] for worker in rebooted.ask("status")["workers"]}
    assert states == {"main": "ready", "aside": "ready", "resting": "stopped", "failing": "held"}


def test_a_reboot_is_no_incident(rebooted):
    assert [incident["worker"] for incident in rebooted.incidents()] == ["failing"]


def test_a_power_cut_is_filed_with_all_but_the_last_two_seconds(rebooted):
    cut_unix_s = float(rebooted.run("date +%s.%N"))
    rebooted.guest.cut_power()
    rebooted.guest.boot()
    rebooted.run("spark-agent wait main && spark-agent wait aside")

    cut, earlier = rebooted.incidents()
    assert (cut["worker"], cut["cause"], earlier["worker"]) == (None, "host-fault", "failing")
    assert -2 <= cut["at"] - cut_unix_s < 30
    assert "without a shutdown" in rebooted.run(f"spark-agent explain {cut['id']} || true")
    assert rebooted.run("docker ps --all --format '{{.Names}}'") == "spark-worker-main"
