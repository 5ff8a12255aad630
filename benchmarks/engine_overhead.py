"""What supervision costs a real engine, in tokens per second.

One server decodes throughout. The agent and its guard are frozen for every other window, in the order
on, off, off, on, so that drift cancels.
"""

import argparse
import statistics
import tempfile
import time

import psutil

from tests.harness import Agent, free_port
from tests.real_engines import servers

WINDOW_S = 5  # the agent looks at an engine this often, so each supervised window has a look
# llama-server logs its whole prompt cache at each request, and a tiny model's cache holds thousands.
SETUPS = {"llama.cpp": (200, ("--metrics", "--cache-ram", 0)), "vllm": (8, ())}


def cpu_s(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def window(port, reply_tokens, engine_processes):
    """Tokens a second, by the clock and by the engine's own CPU time."""
    began_s, began_cpu_s, tokens = time.monotonic(), cpu_s(engine_processes), 0
    while time.monotonic() - began_s < WINDOW_S:
        tokens += servers.complete(port, "Once upon a time", reply_tokens)["completion_tokens"]
    return tokens / (time.monotonic() - began_s), tokens / (cpu_s(engine_processes) - began_cpu_s)


def cost_text(pairs):
    costs = [100 * (1 - on / off) for on, off in pairs]
    margin = 2 * statistics.stdev(costs) / len(costs) ** 0.5
    on, off = (statistics.mean(side) for side in zip(*pairs, strict=True))
    return f"{on:.2f} supervised, {off:.2f} not; cost {statistics.mean(costs):+.2f}% ± {margin:.2f}"


def measure(engine, pairs):
    reply_tokens, flags = SETUPS[engine]
    with tempfile.TemporaryDirectory() as home, Agent(home) as agent:
        port = free_port()
        servers.write_worker(agent, "model", engine, port, *flags)
        main = psutil.Process(agent.start().await_worker("model", seconds=servers.START_S)["pid"])
        engine_processes = [main, *main.children(recursive=True)]
        window(port, reply_tokens, engine_processes)  # meanwhile the agent's short-lived children end
        supervisor = psutil.Process(agent.process.pid)
        ours = [supervisor, *(p for p in supervisor.children(recursive=True) if p not in engine_processes)]
        windows = {True: [], False: []}
        began_cpu_s, supervised_s = cpu_s(ours), 0
        try:
            for supervised in [True, False, False, True] * (pairs // 2):
                for process in ours:
                    process.resume() if supervised else process.suspend()
                began_s = time.monotonic()
                windows[supervised].append(window(port, reply_tokens, engine_processes))
                supervised_s += supervised * (time.monotonic() - began_s)
        finally:
            for process in ours:
                process.resume()
        assert not agent.incidents()
        for at, unit in enumerate(("tokens a second", "tokens an engine CPU-second")):
            both = [(on[at], off[at]) for on, off in zip(windows[True], windows[False], strict=True)]
            print(f"{engine}: {unit}: {cost_text(both)}")
        print(f"{engine}: agent and guard: {100 * (cpu_s(ours) - began_cpu_s) / supervised_s:.2f}% of a core")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=30, help="of windows")
    parser.add_argument("--engine", choices=SETUPS, action="append")
    options = parser.parse_args()
    for engine in options.engine or SETUPS:
        measure(engine, options.pairs)


if __name__ == "__main__":
    main()
