"""A day with one worker on the host and one in a container."""

import json

import pytest

from tests.lab.guest import wait_for
from tests.system.owner import ENGINE, SYSCTL

# No command line may hold it, so it only ever travels on standard input.
SECRET = 'hf_s3cret"$x`y\\z%h'
ODD_WORDS = ["$HOME", "${HOME}", "%h", '{"a": "b c"}', ";", "back\\slash", ""]


@pytest.fixture(scope="module")
def box(owner):
    owner.run("useradd --create-home ann && chmod 700 /home/ann")
    for name in "native", "boxed":
        owner.guest.write(f"/etc/spark-agent/workers/{name}.env", f"TOKEN='{SECRET}'\n", 0o600)
    # What runs beside each leaves its session, as the helpers of real engines do.
    stray = ["setsid", "sh", "-c", "while :; do sleep 3600; done"]
    owner.start("native", 'user = "ann"\nrestart.hold_after = 99', beside=[*stray, *ODD_WORDS])
    owner.start("boxed", "restart.hold_after = 99", image="python", beside=stray)
    return owner


def pids(box):
    return {worker["name"]: worker["pid"] for worker in box.status()["workers"]}


def both_ready(box):
    return {name: box.until(name, "ready")["pid"] for name in ("boxed", "native")}


def processes_beside(box, pid):
    return box.run(f"cat /sys/fs/cgroup$(cut -d : -f 3 /proc/{pid}/cgroup)/cgroup.procs").split()


def test_a_host_worker_is_a_transient_service_of_its_user_with_its_words_intact(box):
    pid = box.worker("native")["pid"]
    assert box.unit("spark-worker-native", "MainPID") == str(pid)
    assert box.run(f"stat -c %U /proc/{pid} && readlink /proc/{pid}/cwd").split() == ["ann", "/home/ann"]
    assert box.run(f"cat /proc/{pid}/cmdline").split("\0")[-len(ODD_WORDS) - 1 : -1] == ODD_WORDS


def test_the_kernel_would_kill_any_worker_before_the_agent(box):
    agent = [box.unit(unit, "MainPID") for unit in ("spark-agent", "spark-agent-guard")]
    scores = box.run(["cat", *(f"/proc/{pid}/oom_score_adj" for pid in [*pids(box).values(), *agent])])
    assert scores.split() == ["1000", "1000", "-900", "-1000"]


@pytest.mark.parametrize("name", ["native", "boxed"])
def test_a_worker_that_exits_zero_is_restarted_and_leaves_nothing_behind(box, name):
    before = box.until(name, "ready")
    processes = processes_beside(box, before["pid"])
    assert len(processes) >= 4

    box.run(f"kill -USR2 {before['pid']}")
    box.until(name, "ready", restarts=before["restarts"] + 1)

    assert not [pid for pid in processes if box.is_alive(pid)]
    incident = box.incidents(name)[0]
    assert (incident["cause"], incident["exit_code"]) == ("engine-death", 0)
    assert "engine: leaving" in box.ask(f"explain {incident['id']}")["log_tail"]


def test_the_journal_has_fields_and_priorities(box):
    priorities = {entry["SPARK_EVENT"]: entry["PRIORITY"] for entry in box.journal("SPARK_WORKER=native")}
    assert {"starting": "6", "ready": "6", "death": "4", "incident": "3"}.items() <= priorities.items()


def test_secrets_reach_the_workers_and_nothing_else(box):
    for pid in both_ready(box).values():
        assert f"TOKEN={SECRET}" in box.run(f"cat /proc/{pid}/environ").split("\0")
    everything = box.guest.attempt(
        "cat /proc/[0-9]*/cmdline; journalctl -o export; systemctl show spark-worker-native; "
        "spark-agent status --json; spark-agent logs native; spark-agent logs boxed; spark-agent explain; "
        "runuser -u nobody -- grep -rs '' /run/spark-agent /var/lib/spark-agent /run/systemd/transient -a"
    ).stdout
    assert "engine: loading with" in everything
    assert "s3cret" not in everything


def test_any_user_reads_status_but_changes_nothing(box):
    status = box.ask("status", user="nobody")
    assert [worker["name"] for worker in status["workers"]] == ["boxed", "native"]
    assert status["supervisor"]["running"] and status["guard"]["running"]
    for command in "stop native", "logs native":
        refused = box.guest.attempt(f"runuser -u nobody -- spark-agent {command}")
        assert refused.returncode == 1
        assert "sudo" in refused.stderr


@pytest.mark.parametrize("unit", ["spark-agent", "spark-agent-guard"])
def test_kill_9_of_the_agent_disturbs_no_worker(box, unit):
    before, incidents, old = both_ready(box), box.incidents(), box.unit(unit, "MainPID")
    box.run(f"kill -9 {old}")
    wait_for(lambda: box.unit(unit, "MainPID") not in ("0", old), f"a new {unit}")
    box.run(f"systemctl start {unit}")  # returns when it is ready
    assert both_ready(box) == before
    assert box.incidents() == incidents


def test_with_the_supervisor_down_status_still_tells_and_a_death_is_filed_later(box):
    before, restarts = both_ready(box), box.worker("native")["restarts"]
    box.run("systemctl stop spark-agent")
    try:
        done = box.guest.attempt("runuser -u nobody -- spark-agent status --json")
        status = json.loads(done.stdout)
        assert done.returncode == 3
        assert status["guard"]["running"]
        assert {worker["name"]: worker["pid"] for worker in status["workers"]} == before
        box.run(f"kill -9 {before['native']}")
    finally:
        box.run("systemctl start spark-agent")
    assert box.until("native", "ready", restarts=restarts + 1)["last_incident"]["exit_code"] == -9
    assert box.until("boxed", "ready")["pid"] == before["boxed"]


def test_docker_restarting_is_no_death_and_the_worker_comes_back(box):
    before, incidents = both_ready(box), box.incidents()
    box.run("systemctl restart docker")
    wait_for(lambda: box.worker("boxed")["pid"] not in (None, before["boxed"]), "a new container")
    assert both_ready(box)["native"] == before["native"]
    assert box.incidents() == incidents


def test_a_container_removed_behind_the_agents_back_is_a_death(box):
    before = box.until("boxed", "ready")
    box.run("docker rm --force spark-worker-boxed")
    after = box.until("boxed", "ready", restarts=before["restarts"] + 1)
    assert after["last_incident"] != before["last_incident"]


def test_the_sysctl_is_put_back(box):
    box.run(f"echo 35 >{SYSCTL}")
    wait_for(lambda: box.run(f"cat {SYSCTL}") == "0", "the sysctl to be put back")
    assert "35" in box.until_logged("SPARK_EVENT=compaction", "PRIORITY=4")[0]["MESSAGE"]


def test_the_drill_passes_beside_running_workers(box):
    before = both_ready(box)
    drill = box.ask("drill")
    assert drill["passed"] and len(drill["drills"]) == 3, drill
    assert pids(box) == before
    assert box.run("systemctl list-units --all --no-legend 'spark-worker-drill*'") == ""


def test_systemctl_reload_starts_an_owners_private_program_and_remove_ends_it(box):
    box.run(f"install -o ann -m 700 {ENGINE} /home/ann/serve")
    box.guest.write(
        "/etc/spark-agent/workers/own.toml", 'command = "./serve 9000"\nport = 9000\nuser = "ann"'
    )
    box.run("systemctl reload spark-agent")
    box.until_logged("SPARK_WORKER=own", "SPARK_EVENT=ready")
    pid = box.worker("own")["pid"]

    box.run("spark-agent remove own")
    assert not box.is_alive(pid)
    assert not box.guest.succeeds("test -e /etc/spark-agent/workers/own.toml")
    assert box.unit("spark-worker-own", "LoadState") == "not-found"


def test_rollback_returns_to_an_image_that_was_rebuilt_under_the_same_tag(box):
    build = "tar -c -C /bin {} | docker import - mine:latest"
    good = box.run(build.format("busybox"))
    worker = 'image = "mine:latest"\ncommand = "/busybox httpd -f -p 9001"\nport = 9001\n'
    box.guest.write("/etc/spark-agent/workers/mine.toml", worker)
    box.run("spark-agent start mine")

    box.run(build.format("dash") + " && docker image prune --force")
    assert box.ask("restart mine")["state"] == "held"
    box.run("docker image prune --force")

    assert box.ask("rollback mine")["state"] == "ready"
    assert box.run("docker inspect -f '{{.Image}}' spark-worker-mine") == good
