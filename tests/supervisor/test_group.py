"""Two real agents on this machine. A script stands in for ssh; tests/groups has the real one."""

import os
import signal

import psutil
import pytest

from tests.engines.rig import fake_command
from tests.harness import Agent, free_port, is_alive, wait_for


@pytest.fixture
def peer(agent, tmp_path):
    with Agent(tmp_path / "peer") as peer:
        agent.lead(peer, "spark2")
        command = fake_command("vllm_rank", free_port())
        agent.write_worker("big", command, engine="vllm", peers=["spark2"], master_port=free_port())
        yield peer
        print(peer.log())
        assert "internal error" not in peer.log()


def pids(agent, **facts):
    agent.await_worker("big", **facts)
    return wait_for(lambda: all(found := [rank["pid"] for rank in agent.worker("big")["ranks"]]) and found)


def test_two_groups_on_the_same_nodes_meet_at_different_ports(agent, peer):
    for name in "big", "small":
        command = fake_command("vllm_rank", free_port())
        agent.write_worker(name, command, engine="vllm", peers=["spark2"])
    peer.start()
    agent.start()
    commands = [psutil.Process(agent.await_worker(name)["pid"]).cmdline() for name in ("big", "small")]
    assert len({argv[argv.index("--master-port") + 1] for argv in commands}) == 2
    assert agent.incidents() == []


def test_group_starts_fails_and_stops_as_one(agent, peer):
    agent.start()
    agent.await_worker("big", "waiting", detail="for its peer spark2: its agent is not running")
    peer.start()
    first = pids(agent)
    assert [rank["rank"] for rank in peer.await_worker("big", pid=first[1])["ranks"]] == [0, 1]
    assert "Give that command there" in peer.cli("stop", "big", code=2).stderr

    os.kill(first[1], signal.SIGUSR1)  # it logs a fatal line, and stays up
    second = pids(agent, restarts=1, last_cause="kernel-fault")
    os.kill(second[0], signal.SIGKILL)
    third = pids(agent, restarts=2, last_cause="engine-death")

    [log] = peer.home.glob("state/logs/big*")
    os.kill(third[1], signal.SIGUSR2)
    while b"hit an exception" not in log.read_bytes():  # rank 0 dies before the peer's agent has read it
        pass
    os.kill(third[0], signal.SIGKILL)
    third += pids(agent, restarts=3)

    on_peer, on_head, caused_by_peer = agent.incidents()
    assert caused_by_peer["summary"].startswith("rank 1 on spark2 failed first")
    assert on_peer["summary"].startswith("rank 1 on spark2 failed first")
    assert on_head["summary"].startswith("rank 0 on ")
    for incident in on_peer, on_head:
        assert {"world_size=2 rank=0", "== rank 1 on spark2 ==", "world_size=2 rank=1"} <= {
            *incident["log_tail"]
        }
    assert peer.incidents() == []

    agent.cli("stop", "big")
    assert not any(map(is_alive, first + second + third))
    peer.await_worker("big", "stopped")


def test_group_outlives_either_agent_and_a_lost_peer_costs_no_retry(agent, peer):
    peer.start()
    running = pids(agent.start())
    for node in agent, peer:
        node.stop(signal.SIGKILL)
        for path in node.home.glob("state/state.db*"):
            path.unlink()  # as if a full disk had kept the start's number out of it
        node.start()
        peer.await_worker("big", pid=running[1])
        assert pids(agent, restarts=0) == running

    peer.write_puppet("big")
    assert "whose peers need no file" in peer.call("reload")["errors"][0]
    (peer.workers / "big.toml").unlink()
    peer.close()  # as in a power cut: its processes and its run folder are gone
    for record in peer.home.glob("run/runs/big.*"):
        record.unlink()
    peer.start()

    assert not {*pids(agent, restarts=1, failures=0, last_cause="peer-lost")} & {*running}
    assert not is_alive(running[0])


def test_peer_of_another_protocol_says_why_not(agent):
    agent.start()
    with pytest.raises(AssertionError, match=r"cannot work with 9\.0; give both the same release"):
        agent.call("rank", ask={"protocol": 99, "version": "9.0"})
    assert agent.call("rank", ask={"name": "big", "from_the_future": 1})["slot"] == {
        "number": 0,
        "stage": "gone",
    }
