"""Containers that their owner started."""

import pytest

from tests.lab.guest import wait_for

RUN = "docker run -d --network host"


@pytest.fixture
def watch(owner):
    def watch(name, port):
        listens = f"ss -Hltn 'sport = :{port}'"
        wait_for(lambda: owner.run(listens), f"a server on port {port}")
        return owner.ask(f"watch {name} --port {port}"), owner.until(name, "ready", runtime="watched")

    return watch


def test_engine_in_a_sleeping_container_comes_back_with_its_environment(owner, watch):
    container = owner.run(f"{RUN} --rm --name launcher python sleep infinity")
    server = "busybox httpd -f -p 8100"
    owner.run(
        f"docker exec -d -w /tmp launcher sh -c 'export COLOUR=blue MY_TOKEN=s3cr3t-value; exec {server}'"
    )
    said, first = watch("launcher", 8100)
    assert "run again in the same container" in said["on_failure"]
    assert "s3cr3t" not in owner.run("cat /etc/spark-agent/workers/launcher.toml")

    owner.run(f"kill -9 {first['pid']}")

    second = owner.until("launcher", "ready", restarts=1, last_cause="engine-death")
    assert container in owner.run(f"cat /proc/{second['pid']}/cgroup")
    assert {"COLOUR=blue", "MY_TOKEN=s3cr3t-value"} <= {
        *owner.run(f"cat /proc/{second['pid']}/environ").split("\0")
    }
    assert owner.run(f"readlink /proc/{second['pid']}/cwd") == "/tmp"
    owner.ask("remove launcher")
    assert owner.is_alive(second["pid"])


def test_container_comes_back_through_docker_unless_that_would_delete_it(owner, watch):
    for name, options, port in ("kept", "", 8101), ("fleeting", "--rm", 8102):
        owner.run(f"{RUN} {options} --name {name} python busybox httpd -f -p {port}")
    _, kept = watch("kept", 8101)
    said, fleeting = watch("fleeting", 8102)
    assert "--rm would delete the container" in said["on_failure"]

    owner.run(f"kill -9 {kept['pid']}")

    assert owner.until("kept", "ready", restarts=1)["pid"] != kept["pid"]
    assert owner.ask("stop fleeting")["state"] == "stopped"
    assert owner.is_alive(fleeting["pid"])
