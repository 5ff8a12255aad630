"""Whether the agent's memory, descriptors, threads and disk use level off as workers die and restart.

The database keeps 1,000 incidents, so the run goes past that, and judges what comes after.
"""

import argparse
import os
import signal
import sys
import tempfile

import psutil

from benchmarks.guard_rig import resident_mib
from spark_agent.host import guard_files
from spark_agent.host.paths import under
from tests.harness import Agent, tell

# What a column may still gain in the last quarter of the run.
SLACK = {
    "Supervisor, MiB": 1,
    "Guard, MiB": 0.25,
    "Descriptors": 2,
    "Threads": 2,
    "Database, MiB": 0.1,
    "Files": 2,
}
LAST_WORDS = "say " + "a line of the log, as an incident keeps it " * 3
DEATHS = (
    lambda port, pid: os.kill(pid, signal.SIGKILL),
    lambda port, pid: tell(port, "exit 0"),
    lambda port, pid: tell(port, "say it is dead"),
    lambda port, pid: tell(port, "fork") and tell(port, "exit 1"),
)


def allocated_mib(paths):
    return sum(path.stat().st_blocks for path in paths) / 2048


def reading(agent):
    pids = agent.process.pid, guard_files.read_status(under(str(agent.home))).pid
    processes = list(map(psutil.Process, pids))
    files = [path for folder in ("state", "run") for path in (agent.home / folder).rglob("*")]
    files = [path for path in files if path.is_file()]
    database = [path for path in files if path.name.startswith("state.db")]
    return {
        "Supervisor, MiB": resident_mib(pids[0]),
        "Guard, MiB": resident_mib(pids[1]),
        "Descriptors": sum(process.num_fds() for process in processes),
        "Threads": sum(process.num_threads() for process in processes),
        "Database, MiB": allocated_mib(database),
        "Files": len(files),
        "Logs and flight record, MiB": allocated_mib(set(files) - set(database)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--restarts", type=int, default=4000)
    restarts = parser.parse_args().restarts
    keys = {"health": {"fatal": ["it is dead"]}, "restart": {"hold_after": 10**6, "max_backoff": "50ms"}}
    rows = {}
    with tempfile.TemporaryDirectory() as home, Agent(home) as agent:
        port = agent.write_puppet("model", **keys)
        agent.start()
        for number in range(restarts + 1):
            pid = agent.await_worker("model", restarts=number)["pid"]
            if number % (restarts // 8) == 0:
                agent.call("incidents")  # waits for the database's writes
                rows[number] = row = reading(agent)
                if number == 0:
                    print(f"| Restarts | {' | '.join(row)} |\n|{'---|' * (len(row) + 1)}")
                print(f"| {number} | {' | '.join(f'{round(v, 1):g}' for v in row.values())} |", flush=True)
            tell(port, LAST_WORDS)
            DEATHS[number % len(DEATHS)](port, pid)
    *_, before, _, after = rows.values()
    if growing := [name for name, slack in SLACK.items() if after[name] > before[name] + slack]:
        sys.exit(f"Missed: still growing: {'; '.join(growing)}")


if __name__ == "__main__":
    main()
