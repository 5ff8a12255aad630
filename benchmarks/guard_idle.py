"""What the agent costs while nothing happens. The real agent runs in three homes, side by side."""

import argparse
import contextlib
import sys
import tempfile
import time

import psutil

from benchmarks.guard_rig import cpu_s, resident_mib
from spark_agent.host import guard_files
from spark_agent.host.meminfo import read_meminfo
from spark_agent.host.paths import under
from tests.harness import Agent

# The name, the workers, whether it is tight, and the targets: the guard's share of a core, and the agent's.
CASES = (
    ("ample headroom", 2, False, 0.002, 0.02),
    ("tight", 2, True, 0.01, 0.02),
    ("ample headroom", 20, False, 0.02, 0.2),
)
GUARD_MIB, AGENT_MIB = 16, 120
SETTLE_S = 10


def start(stack, workers, is_tight):
    """Returns the guard's pid, and those of the whole agent without its workers."""
    agent = stack.enter_context(Agent(stack.enter_context(tempfile.TemporaryDirectory())))
    # The floors are moved to make this machine tight or ample, and the guard reads the real /proc.
    floor = f'"{read_meminfo().total_mib if is_tight else 1}MiB"'
    tight = f"thrash_floor = {floor}\nthrash_pressure = 100\n" if is_tight else ""
    (agent.home / "etc/agent.toml").write_text(f"[guard]\nstart_floor = {floor}\n{tight}")
    for number in range(workers):
        agent.write_puppet(f"w{number}", memory={"limit": "2GiB"})
    agent.start()
    for number in range(workers):
        agent.await_worker(f"w{number}")
    guard = psutil.Process(guard_files.read_status(under(str(agent.home))).pid)
    return guard.pid, [agent.process.pid, guard.pid, *(child.pid for child in guard.children(recursive=True))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    seconds, is_missed = parser.parse_args().seconds, False
    with contextlib.ExitStack() as stack:
        agents = [start(stack, workers, is_tight) for _, workers, is_tight, *_ in CASES]
        time.sleep(SETTLE_S)
        before_s = {pid: cpu_s(pid) for _, pids in agents for pid in pids if psutil.pid_exists(pid)}
        time.sleep(seconds)
        used = {pid: ((cpu_s(pid) - s) / seconds, resident_mib(pid)) for pid, s in before_s.items()}
    print("| Box | Workers | Guard process | Whole agent |\n|---|---|---|---|")
    for (name, workers, _, guard_target, agent_target), (guard, pids) in zip(CASES, agents, strict=True):
        guard_cpu, guard_mib = used[guard]
        agent_cpu, agent_mib = map(sum, zip(*(used[pid] for pid in pids if pid in used), strict=True))
        costs = f"{guard_mib:.1f} MiB, {guard_cpu:.2%} | {agent_mib:.0f} MiB, {agent_cpu:.2%}"
        print(f"| {name} | {workers} | {costs} |")
        is_missed |= guard_cpu > guard_target or agent_cpu > agent_target
        is_missed |= guard_mib > GUARD_MIB or agent_mib > AGENT_MIB * workers / 2
    if is_missed:
        sys.exit("Missed: docs/guard-benchmarks.md has the targets.")


if __name__ == "__main__":
    main()
