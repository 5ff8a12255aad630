"""One box goes through a reboot, and then a power cut. The tests look at it in that order."""

import json

import pytest

from tests.lab.guest import wait_for
from tests.system.owner import SYSCTL

SETTINGS = "/etc/spark-agent/agent.toml"
RECEIVER = """
from http.server import BaseHTTPRequestHandler, HTTPServer

class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        with open("/root/messages", "ab") as file:
            file.write(self.rfile.read(int(self.headers["Content-Length"])) + b"\\n")
        self.send_response(200)
        self.end_headers()

HTTPServer(("127.0.0.1", 8099), Handler).serve_forever()
"""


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


@pytest.fixture(scope="module")
def cut_unix_s(rebooted):
    """Cuts the power while an alert waits to be sent, and boots again."""
    guest = rebooted.guest
    guest.write("/root/receiver.py", RECEIVER)
    guest.write(SETTINGS, 'alerts.group_wait = "1h"\n')
    guest.write("/etc/spark-agent/alerts.env", "phone=json://127.0.0.1:8099/t0ken?rto=300\n", 0o600)
    guest.run("systemctl reload spark-agent")
    rebooted.until_logged("SPARK_EVENT=reload")
    assert rebooted.ask("start failing")["state"] == "held"
    guest.write(SETTINGS, 'alerts.group_wait = "1s"\nalerts.gap = "1s"\n')
    # The pause keeps our sync from doing the flight recorder's work for it.
    now_unix_s = float(guest.run("sync && sleep 5 && date +%s.%N"))
    guest.cut_power()
    guest.boot()
    guest.run("touch /root/messages && systemd-run python3 /root/receiver.py")
    rebooted.until("main", "ready")
    rebooted.until("aside", "ready")
    return now_unix_s


def test_a_power_cut_is_filed_with_all_but_the_last_two_seconds(rebooted, cut_unix_s):
    cut, *earlier = rebooted.incidents()
    assert (cut["worker"], cut["cause"]) == (None, "host-fault")
    assert [incident["worker"] for incident in earlier] == ["failing", "failing"]
    assert -2 <= cut["at"] - cut_unix_s < 30
    assert "without a shutdown" in rebooted.run(f"spark-agent explain {cut['id']} || true")
    assert rebooted.run("docker ps --all --format '{{.Names}}'") == "spark-worker-main"


@pytest.mark.usefixtures("cut_unix_s")
def test_alerts_that_waited_at_the_power_cut_arrive_with_the_news_of_it(rebooted):
    def told():
        lines = rebooted.run("cat /root/messages").splitlines()
        return "\n".join(json.loads(line)["message"] for line in lines)

    wait_for(lambda: "without a shutdown" in told(), "the alerts", 600, interval_s=3)
    assert told().count("incident 2)") == told().count("failing is held") == 1
    # The agent's entries only: the receiver logs the path that it was asked for.
    assert "t0ken" not in rebooted.run("journalctl -u 'spark-*' -o export | cat -v")


@pytest.mark.usefixtures("cut_unix_s")
def test_metrics_count_the_power_cut_and_any_user_can_run_top(rebooted):
    page = rebooted.run("curl -sf 127.0.0.1:9477/metrics")
    assert 'spark_agent_incidents_total{cause="host-fault",worker=""} 1.0' in page
    assert rebooted.status()["metrics"] == {"url": "http://127.0.0.1:9477/metrics"}
    assert "failing" in rebooted.run("runuser -u nobody -- spark-agent top --once")
