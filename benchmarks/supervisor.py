"""How soon a death is noticed, and how long `status` takes with 20 workers."""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.engines.rig import fake_command
from tests.harness import Agent, free_port, tell

WORKERS, TRIALS = 20, 20
NOTICE_TARGET_MS, STATUS_TARGET_MS, GROUP_TARGET_MS = 250, 150, 2000


def notice_ms(agent, name, fault):
    """From the fault until the API no longer shows that run as ready."""
    pid = agent.await_worker(name)["pid"]
    began = time.perf_counter()
    fault(pid)
    while (worker := agent.worker(name))["state"] == "ready" and worker["pid"] == pid:
        pass
    return 1000 * (time.perf_counter() - began)


def command_ms(agent, *argv):
    began = time.perf_counter()
    subprocess.run(argv, env=agent.environment, stdout=subprocess.DEVNULL, check=True)
    return 1000 * (time.perf_counter() - began)


def group_notice_ms():
    """From SIGKILL of a peer's rank until the head has begun to end the group."""
    with tempfile.TemporaryDirectory() as home, Agent(f"{home}/head") as head, Agent(f"{home}/peer") as peer:
        head.lead(peer, "spark2")
        command = fake_command("vllm_rank", free_port())
        restart = {"hold_after": 1000, "max_backoff": "50ms"}
        head.write_worker("big", command, engine="vllm", peers=["spark2"], restart=restart)
        peer.start()
        head.start()
        return [
            notice_ms(head, "big", lambda _: os.kill(peer.worker("big")["pid"], signal.SIGKILL))
            for _ in range(TRIALS)
        ]


def main():
    subprocess.run([sys.executable, "-m", "compileall", "-q", "spark_agent"], check=True)  # as in the package
    program = Path(sys.executable).with_name("spark-agent")
    with tempfile.TemporaryDirectory() as home, Agent(home) as agent:
        keys = {"health": {"fatal": ["it is dead"]}, "restart": {"hold_after": 1000, "max_backoff": "50ms"}}
        port, *_ = [agent.write_puppet(f"w{number:02}", **keys) for number in range(WORKERS)]
        agent.start().await_worker(f"w{WORKERS - 1}", seconds=300)
        rows = {
            "SIGKILL noticed": (
                NOTICE_TARGET_MS,
                lambda: notice_ms(agent, "w00", lambda pid: os.kill(pid, signal.SIGKILL)),
            ),
            "exit 0 noticed": (
                NOTICE_TARGET_MS,
                lambda: notice_ms(agent, "w00", lambda _: tell(port, "exit 0")),
            ),
            "fatal line noticed": (
                NOTICE_TARGET_MS,
                lambda: notice_ms(agent, "w00", lambda _: tell(port, "say it is dead")),
            ),
            "rank's death, at head": (GROUP_TARGET_MS, group_notice_ms().pop),
            "status": (
                STATUS_TARGET_MS,
                lambda: agent.await_worker("w00") and command_ms(agent, program, "status"),
            ),
            "status --json": (STATUS_TARGET_MS, lambda: command_ms(agent, program, "status", "--json")),
            "a bare interpreter": (None, lambda: command_ms(agent, sys.executable, "-c", "")),
            "importing pydantic": (
                None,
                lambda: command_ms(agent, sys.executable, "-c", "from pydantic import BaseModel"),
            ),
        }
        print(f"{WORKERS} workers, {TRIALS} trials, load average {os.getloadavg()[0]:.1f}")
        print(f"{'':22}{'median':>10}{'worst':>10}{'target':>10}")
        missed = False
        for name, (target_ms, trial) in rows.items():
            times_ms = [trial() for _ in range(TRIALS)]
            miss = target_ms is not None and max(times_ms) > target_ms
            missed |= miss
            target = f"{target_ms:7} ms{'  MISSED' * miss}" if target_ms else ""
            print(
                f"{name:22}{statistics.median(times_ms):7.0f} ms{max(times_ms):7.0f} ms{target}", flush=True
            )
        agent.stop()
    return missed


if __name__ == "__main__":
    sys.exit(main())
