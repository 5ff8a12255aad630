"""Does a worker that logs 20,000 lines a second delay another's restart, or grow the agent?"""

import argparse
import json
import statistics
import tempfile
import time

import psutil

from tests.engines.rig import fake_command, http
from tests.harness import Agent, free_port, tell

LINES_PER_S = 20_000


def restart_ms(agent, port):
    """From the order to exit until its next process is launched."""
    before = agent.await_worker("victim")
    began_s = time.monotonic()
    tell(port, "exit 1")
    while agent.worker("victim")["pid"] in (None, before["pid"]):
        time.sleep(0.005)
    return 1000 * (time.monotonic() - began_s)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--seconds", type=int, default=60, help="of unbroken flood, for the memory figures")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home, Agent(home) as agent:
        port = free_port()
        agent.write_worker("flooder", fake_command("vllm", port), engine="vllm")
        victim = agent.write_puppet("victim", restart={"hold_after": 10**6, "max_backoff": "50ms"})
        agent.start().await_worker("flooder")
        times_ms = {0: [], LINES_PER_S: []}
        for _ in range(options.rounds):
            for rate, taken_ms in times_ms.items():
                http(port, "/fake", {"lines_per_s": rate})
                time.sleep(0.5)
                taken_ms.append(restart_ms(agent, victim))
        for rate, taken_ms in times_ms.items():
            median_ms = statistics.median(taken_ms)
            print(f"restart beside {rate:6} lines/s: median {median_ms:.0f} ms, worst {max(taken_ms):.0f} ms")

        supervisor = psutil.Process(agent.process.pid)
        supervisor.cpu_percent()
        flooded, began_s = json.loads(http(port, "/fake")[1])["flooded"], time.monotonic()
        resident_mib = [supervisor.memory_info().rss / 2**20]
        for _ in range(6):
            time.sleep(options.seconds / 6)
            resident_mib.append(supervisor.memory_info().rss / 2**20)
        flooded = json.loads(http(port, "/fake")[1])["flooded"] - flooded
        print(f"flood: {flooded} lines, {flooded / (time.monotonic() - began_s):.0f} a second")
        print(f"supervisor: {supervisor.cpu_percent():.0f}% of a core")
        print("supervisor, resident MiB:", *(f"{mib:.1f}" for mib in resident_mib))
        print(f"restarts of the flooder, which quotes a fatal phrase: {agent.worker('flooder')['restarts']}")


if __name__ == "__main__":
    main()
