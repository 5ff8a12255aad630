"""The installed agent, with default settings, against other OOM daemons. Prints a table.

The containers are not the agent's workers, and have no plan. Each run's own line of JSON goes to stderr.
"""

import argparse
import collections
import concurrent.futures
import json
import signal
import sys
import threading

from tests.lab import prepared
from tests.lab.guest import LabError
from tests.lab.race import race

AGENT = "spark-agent"
PEERS = ("earlyoom", "earlyoom-s100", "shell-loop")
# Seconds watched at most. A run ends a few seconds after the culprit's death.
WATCH_S = {
    "anon-fast": 35,
    "gpu-slow": 45,
    "gpu-fast": 35,
    "gpu-blind": 35,
    "tight-load": 20,
    "tight-healthy": 10,
}
TIGHT_PCT = 4.3  # the load stops at 4, as it reads MemAvailable itself


def outcome(result):
    """In words, and whether it is the right one."""
    if "error" in result:
        return "no result", False
    is_healthy = result["scenario"].startswith("tight-")
    kills = [kill["who"] + (" by the kernel" if kill["by"] == "kernel" else "") for kill in result["kills"]]
    if is_healthy and not kills and result["min_available_pct"] > TIGHT_PCT:
        return "the load did not finish in time", False
    said = ", ".join(dict.fromkeys(kills)) or ("nobody" if is_healthy else "no kill in time")
    return said, said == ("nobody" if is_healthy else "culprit")


def cell(results):
    right = sum(outcome(result)[1] for result in results)
    wrong = collections.Counter(said for said, is_right in map(outcome, results) if not is_right)
    return "; ".join([f"**{right}/{len(results)}**" if not wrong else f"{right}/{len(results)}", *wrong])


def span(values, unit):
    values = [value for value in values if value is not None]
    return f"{min(values):.1f} to {max(values):.1f}{unit}" if values else ""


def print_tables(results, scenarios, guards):
    print(f"| Scenario | {' | '.join(guards)} |\n|{'---|' * (len(guards) + 1)}")
    for scenario in scenarios:
        print(f"| {scenario} | {' | '.join(cell(results[scenario, guard]) for guard in guards)} |")
    print("\n| Scenario | Fall | Kill after | Least available | Longest stall | Other load on the host |")
    print("|---|---|---|---|---|---|")
    columns = {
        "fall_pct_per_s": "%/s",
        "kill_s": " s",
        "min_available_pct": "%",
        "longest_stall_s": " s",
        "host_other_cores": " cores",
    }
    for scenario in scenarios:
        cells = [span([r.get(key) for r in results[scenario, AGENT]], unit) for key, unit in columns.items()]
        print(f"| {scenario} | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenarios", nargs="+", choices=WATCH_S, default=list(WATCH_S))
    parser.add_argument("--runs", type=int, default=10, help="of the agent; each peer runs once")
    parser.add_argument("--peers", nargs="*", default=PEERS, metavar="UNIT")
    parser.add_argument("--seconds", type=float, help="how long to watch each run")
    parser.add_argument("--jobs", type=int, default=1, help="scenarios at once; each takes 4 GiB")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that guests are removed
    installed, results = prepared.installed(), collections.defaultdict(list)
    is_interrupted = threading.Event()

    def run(scenario):
        guards = [*[AGENT] * args.runs, *args.peers]
        for result in race(scenario, guards, installed, seconds=args.seconds or WATCH_S[scenario]):
            sys.stderr.write(json.dumps(result) + "\n")
            if is_interrupted.is_set():
                return
            results[scenario, result["guard"]].append(result)

    with concurrent.futures.ThreadPoolExecutor(args.jobs) as pool:
        try:
            list(pool.map(run, args.scenarios))
        finally:
            is_interrupted.set()
    print_tables(results, args.scenarios, [AGENT, *args.peers])
    if not all(outcome(result)[1] for scenario in args.scenarios for result in results[scenario, AGENT]):
        sys.exit("Missed: the agent must get every run right.")


if __name__ == "__main__":
    try:
        main()
    except LabError as error:
        sys.exit(f"race: {error}")
