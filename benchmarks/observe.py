"""What metrics and alerts cost the supervisor: one with both off beside one with both on."""

import tempfile
import time
from contextlib import ExitStack, suppress

import psutil

from tests.harness import Agent, tell
from tests.observe.receiver import Receiver, write_targets
from tests.observe.test_metrics import await_listening, page_at, serve_metrics

IDLE_S, SCRAPE_EVERY_S, SCRAPES = 60, 15, 100


def cpu_s(process):
    return sum(process.cpu_times()[:2])


def sender_peak_mib(supervisor, receiver):
    peak_bytes = 0
    while not receiver.messages:
        for child in supervisor.children():
            with suppress(psutil.Error):
                if "sender" in " ".join(child.cmdline()):
                    peak_bytes = max(peak_bytes, child.memory_info().rss)
        time.sleep(0.02)
    return peak_bytes / 2**20


def main():
    with ExitStack() as stack:
        home, receiver = stack.enter_context(tempfile.TemporaryDirectory()), Receiver().up()
        agents = {name: stack.enter_context(Agent(f"{home}/{name}")) for name in ("off", "on")}
        port = serve_metrics(agents["on"])
        write_targets(agents["on"], phone=receiver.url, heartbeat=f"http://127.0.0.1:{receiver.port}/")
        puppets = [agent.write_puppet("model") for agent in agents.values()]
        for agent, puppet in zip(agents.values(), puppets, strict=True):
            agent.start().await_worker("model")
            tell(puppet, "exit 1")
        processes = {name: psutil.Process(agent.process.pid) for name, agent in agents.items()}
        print(f"the sender, while it lives: {sender_peak_mib(processes['on'], receiver):.0f} MiB")
        await_listening(agents["on"])
        page_at(port)

        began_s = cpu_s(processes["on"])
        for _ in range(SCRAPES):
            page_at(port)
        print(f"a scrape: {1000 * (cpu_s(processes['on']) - began_s) / SCRAPES:.1f} ms of CPU")

        before_s = {name: cpu_s(process) for name, process in processes.items()}
        for _ in range(IDLE_S // SCRAPE_EVERY_S):
            page_at(port)
            time.sleep(SCRAPE_EVERY_S)
        for name, process in processes.items():
            percent = 100 * (cpu_s(process) - before_s[name]) / IDLE_S
            print(f"{name:3}: {process.memory_info().rss / 2**20:.1f} MiB, {percent:.2f}% of a core")


if __name__ == "__main__":
    main()
