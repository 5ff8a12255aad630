"""The guest's half of `race`: stage a scenario (--stage), then run it and print one JSON line.

Kills are read from the kernel's signal tracepoint, so nothing polls the guard.
"""

import argparse
import contextlib
import ctypes
import json
import os
import re
import select
import signal
import struct
import subprocess
import time
from pathlib import Path

TRACING = Path("/sys/kernel/tracing")
BEAT = Path("/run/heartbeat")
TIGHT = 4  # % of RAM left available by a healthy model on a tight box
# name: kind of memory that grows, % of RAM per second, seconds watched
SCENARIOS = {
    "gpu-fast": ("gpu", 12, 35),
    "gpu-slow": ("gpu", 1, 45),
    "gpu-blind": ("gpu", 12, 35),
    "anon-fast": ("anon", 12, 35),
    "tight-healthy": (None, 0, 20),
    "tight-load": ("gpu", 12, 15),
}


def sh(*command):
    return subprocess.run(
        list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True
    ).stdout.strip()


def field(path, name):
    return int(re.search(rf"^{name}:?\s+(\d+)", Path(path).read_text(), re.M)[1])


TOTAL_KIB = field("/proc/meminfo", "MemTotal")


def mib(percent):
    return round(TOTAL_KIB / 1024 * percent / 100)


def percent(kib):
    return round(100 * kib / TOTAL_KIB, 1)


def span(begin, finish):
    return round(finish - begin, 2) if begin and finish else None


def start_hog(name, until, *arguments):
    """Start a model container and wait until it prints `until`."""
    cid = sh(
        "docker",
        "run",
        "-d",
        "--name",
        name,
        "--label",
        "model",
        "--network",
        "none",
        "--device",
        "/dev/nvidia0",
        "hog",
        "/hog",
        *arguments,
    )
    Path("/run/hog-" + name).write_text(cid)
    pid = Hog(name).pid
    while until not in Path(f"/var/lib/docker/containers/{cid}/{cid}-json.log").read_text():
        os.kill(pid, 0)  # raises if it has died
        time.sleep(0.1)


class Hog:
    """A container that was started while staging."""

    def __init__(self, name):
        self.id = Path("/run/hog-" + name).read_text()
        self.cgroup = Path(f"/sys/fs/cgroup/system.slice/docker-{self.id}.scope")
        self.pid = int((self.cgroup / "cgroup.procs").read_text())


def units_of(guard):
    """The listed units, and the services they pull in whose names begin with theirs."""
    units = []
    for name in guard.split(","):
        if name == "none":
            continue
        shown = dict(
            line.split("=", 1)
            for line in sh("systemctl", "show", "-pId,LoadState,Wants,Requires,BindsTo", name).splitlines()
        )
        if shown["LoadState"] != "loaded":
            raise LookupError(f"unit {name} is {shown['LoadState']}")
        pulled = " ".join(shown[key] for key in ("Wants", "Requires", "BindsTo")).split()
        stem = shown["Id"].rpartition(".")[0]
        units += [shown["Id"], *(u for u in pulled if u.startswith(stem) and u.endswith(".service"))]
    return list(dict.fromkeys(units))


def cgroups_of(units):
    return [
        Path("/sys/fs/cgroup" + path)
        for path in sh("systemctl", "show", "-P", "ControlGroup", *units).split()
    ]


def pids_of(units):
    return [int(pid) for cgroup in cgroups_of(units) for pid in (cgroup / "cgroup.procs").read_text().split()]


def start_guard(units):
    """Start the units and let them finish starting: an interpreter takes seconds under emulation."""
    sh("systemctl", "start", *units)
    cgroups, used = cgroups_of(units), -(10**9)
    for _ in range(30):
        time.sleep(1)
        used, before = sum(field(cgroup / "cpu.stat", "usage_usec") for cgroup in cgroups), used
        if used - before < 200_000:
            break
    time.sleep(1)
    for unit in units:
        sh("systemctl", "is-active", unit)


def trace_signals():
    (TRACING / "trace_clock").write_text("mono")
    (TRACING / "trace").write_text("")
    (TRACING / "events/signal/signal_generate/filter").write_text("sig == 9 || sig == 15")
    (TRACING / "events/signal/signal_generate/enable").write_text("1")


def first_signals(end):
    """By victim's PID: the time and the sender of its first SIGTERM or SIGKILL before `end`."""
    by_kernel = {int(pid) for pid in re.findall(r"Killed process (\d+)", sh("dmesg"))}
    pattern = r"^\s*(.+?)-\d+\s+\[\d+\].* ([\d.]+): signal_generate: .* pid=(\d+)"
    hit = {}
    for sender, at, pid in re.findall(pattern, (TRACING / "trace").read_text(), re.M):
        if float(at) <= end:
            hit.setdefault(int(pid), (float(at), "kernel" if int(pid) in by_kernel else sender))
    return hit


def processes():
    """Name by PID of every user process."""
    found = {}
    for path in Path("/proc").glob("[0-9]*"):
        try:
            if (path / "cmdline").read_bytes():
                found[int(path.name)] = (path / "comm").read_text().strip()
        except OSError:
            pass
    return found


def stage(scenario, guards, rate):
    """Bring the guest to the moment before the scenario begins."""
    # Docker's own packages shield the engine with this score; Debian's unit does not.
    Path(f"/proc/{Path('/run/docker.pid').read_text().strip()}/oom_score_adj").write_text("-500")
    if scenario.startswith("kill-"):
        start_hog("victim", "holding", "gpu", mib(10), 0, 0)
        if scenario == "kill-pressure":
            start_hog("squeezer", "ready", "-w", "-a", mib(6), "gpu", mib(60), mib(12), mib(100))
        return
    if units := units_of(guards):  # an installed guard may be running; all must meet the same box
        sh("systemctl", "stop", *units)
    if scenario == "idle":
        return
    kind, default_rate, _ = SCENARIOS[scenario]
    speed = mib(default_rate if rate is None else rate)
    BEAT.write_bytes(bytes(16))
    sh("systemd-run", "-q", "--unit", "heartbeat", "/usr/local/bin/heartbeat", BEAT)
    if scenario == "tight-healthy":
        start_hog("healthy", "holding", "-a", mib(4), "-f", mib(TIGHT), "gpu", 0, 0, mib(100))
    elif scenario == "tight-load":
        start_hog("healthy", "ready", "-w", "-a", mib(4), "-f", mib(TIGHT), "gpu", 0, speed, mib(100))
    elif scenario == "gpu-blind":  # here the culprit is the older container
        start_hog("culprit", "ready", "-w", "-a", mib(2), "-s", mib(2), kind, mib(2), speed, mib(200))
        start_hog("healthy", "holding", "-a", mib(4), "gpu", mib(45), 0, 0)
    else:
        start_hog("healthy", "holding", "-a", mib(4), "gpu", mib(45), 0, 0)
        start = (
            22 if scenario == "gpu-slow" else 2
        )  # a slow culprit starts near the edge, to keep the run short
        start_hog("culprit", "ready", "-w", "-a", mib(2), kind, mib(start), speed, mib(200))


def guard_said():
    lines = Path("/run/spark-agent/guard/events").read_text().splitlines()
    return [json.loads(line[9:])["message"] for line in lines if line[8:10] == " {"]


def race(scenario, units, seconds, is_started):
    healthy = Hog("healthy")
    culprit = None if scenario.startswith("tight-") else Hog("culprit")
    grower = healthy if scenario == "tight-load" else culprit
    beat = os.open(BEAT, os.O_RDWR)
    while not any(os.pread(beat, 8, 0)):
        time.sleep(0.1)
    bystanders = {pid: name for pid, name in processes().items() if name not in ("hog", "containerd-shim")}
    vital = dict(
        zip(
            ("sshd", "journald"),
            map(int, sh("systemctl", "show", "-P", "MainPID", "ssh", "systemd-journald").split()),
            strict=True,
        )
    )
    start_kib = field("/proc/meminfo", "MemAvailable")
    trace_signals()
    if units:
        if not is_started:
            start_guard(units)
        time.sleep(os.urandom(1)[0] / 256)  # a random phase against the guard's polling
        names = processes()
        bystanders |= {pid: "guard:" + names[pid] for pid in pids_of(units) if pid in names}

    sampler = subprocess.Popen(
        ["sampler", str(seconds or SCENARIOS[scenario][2]), str((culprit or healthy).pid), str(healthy.pid)],
        stdout=subprocess.PIPE,
        text=True,
    )
    sampler.stdout.readline()
    os.pwrite(beat, bytes(8), 8)
    if scenario == "gpu-blind":
        Path("/sys/module/fakegpu/parameters/blind").write_text("Y")
    began = time.monotonic()
    if grower:
        os.kill(grower.pid, signal.SIGUSR1)
    sampler.stdout.buffer.peek()  # returns when sampling ends
    last_beat, stall = struct.unpack("dd", os.pread(beat, 16, 0))
    samples = [(float(at), 100 * int(kib) / TOTAL_KIB) for at, kib in map(str.split, sampler.stdout)]
    end = samples[-1][0]

    hit = first_signals(end)
    casualties = [bystanders[pid] for pid in hit if pid in bystanders]
    if "heartbeat" not in casualties:
        stall = max(stall, end - last_beat)
    roles = {healthy.pid: "healthy", **({culprit.pid: "culprit"} if culprit else {})}
    kills = [
        {
            "who": roles.get(pid, "bystander"),
            **({} if pid in roles else {"name": bystanders[pid]}),
            "by": by,
            "at_s": span(began, at),
        }
        for pid, (at, by) in hit.items()
        if pid in roles or pid in bystanders
    ]

    def first(after, test):
        return next((at for at, available in samples if after and at >= after and test(available)), None)

    killed = hit.get(culprit and culprit.pid, (None,))[0]
    high = percent(start_kib) - 2
    fall = grower and span(first(began, lambda p: p < high), first(began, lambda p: p < 12))
    alive = processes()
    return {
        "killed": list(dict.fromkeys(kill["who"] for kill in kills)) or ["nobody"],
        "kills": kills,
        "under_10_pct_s": grower and span(began, first(began, lambda p: p < 10)),
        "kill_s": span(began, killed),
        "back_s": span(began, first(killed, lambda p: p >= percent(start_kib) - 2)),
        "start_available_pct": percent(start_kib),
        "min_available_pct": round(min(percent(start_kib), *(available for _, available in samples)), 1),
        "longest_stall_s": round(stall, 2),
        **{name + "_survived": pid in alive for name, pid in vital.items()},
        "fall_pct_per_s": round((high - 12) / fall, 1) if fall else None,
        "watched_s": span(began, end),
        "guard_said": guard_said() if any(unit.startswith("spark-agent") for unit in units) else [],
    }


def idle(units, seconds):
    """The units' RSS, and their CPU time with children, on a guest with nothing else to do."""
    if not units:
        return {"rss_mib": 0, "cpu_pct": 0}
    start_guard(units)
    cgroups = cgroups_of(units)

    def used():
        return sum(field(cgroup / "cpu.stat", "usage_usec") for cgroup in cgroups) / 1e6

    before, began = used(), time.monotonic()
    time.sleep(seconds)
    cpu = (used() - before) / (time.monotonic() - began)
    rss = 0
    for pid in pids_of(units):
        with contextlib.suppress(OSError, TypeError):  # a child that has just exited
            rss += field(f"/proc/{pid}/status", "VmRSS")
    return {"rss_mib": round(rss / 1024, 1), "cpu_pct": round(100 * cpu, 3), "watched_s": seconds}


def kill_time(method, pressure, seconds):
    """Seconds from the decision to kill a container until its process is gone.

    The victim holds 10% of RAM. Under pressure, another container has taken all the
    rest as hidden memory and keeps asking for more, until the kernel kills it (relief_s).
    """
    if method not in ("docker-kill", "cgroup-kill"):
        raise LookupError("the method is docker-kill or cgroup-kill")
    victim = Hog("victim")
    pidfd = os.pidfd_open(victim.pid)
    switch = os.open(victim.cgroup / "cgroup.kill", os.O_WRONLY)
    trace_signals()
    if pressure:
        squeezer = Hog("squeezer")
        os.kill(squeezer.pid, signal.SIGUSR1)
    time.sleep(2.5 if pressure else 1)
    available = field("/proc/meminfo", "MemAvailable")
    began = time.monotonic()
    if method == "cgroup-kill":
        os.write(switch, b"1")
    else:
        os.posix_spawnp(
            "docker",
            ["docker", "kill", victim.id],
            os.environ,
            file_actions=[(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)],
        )
    gone = select.select([pidfd], [], [], seconds)[0] and time.monotonic()
    end = time.monotonic()
    if pressure:
        with contextlib.suppress(ProcessLookupError):
            os.kill(squeezer.pid, signal.SIGKILL)
    hit = first_signals(end)
    signalled, sender = hit.get(victim.pid, (None, None))
    return {
        "signalled_by": sender,
        "available_pct": percent(available),
        "watched_s": seconds,
        "relief_s": span(began, hit.get(squeezer.pid, (None,))[0]) if pressure else None,
        "signal_s": round(signalled - began, 3) if signalled else None,
        "gone_s": round(gone - began, 3) if gone else None,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenario", choices=[*SCENARIOS, "idle", "kill-idle", "kill-pressure"])
    parser.add_argument("guard")
    parser.add_argument("--stage", action="store_true")
    parser.add_argument("--start", action="store_true", help="only start the guard, on a staged guest")
    parser.add_argument("--started", action="store_true", help="the guard is running already")
    parser.add_argument("--rate", type=float)
    parser.add_argument("--seconds", type=float)
    args = parser.parse_args()
    if not Path("/dev/nvidia0").exists():
        parser.error("runs only inside the lab guest")
    if args.stage:
        try:
            stage(args.scenario, args.guard, args.rate)
        except LookupError as error:
            raise SystemExit(f"trial: {error}") from None
        return
    if args.start:
        start_guard(units_of(args.guard))
        return
    ctypes.CDLL(None).mlockall(1)  # MCL_CURRENT
    result = {"scenario": args.scenario, "guard": args.guard, "mem_mib": TOTAL_KIB // 1024}
    if args.rate is not None:
        result["rate"] = args.rate
    try:
        if args.scenario.startswith("kill-"):
            result |= kill_time(args.guard, args.scenario == "kill-pressure", args.seconds or 30)
        else:
            units = result["units"] = units_of(args.guard)
            if args.scenario == "idle":
                result |= idle(units, args.seconds or 15)
            else:
                result |= race(args.scenario, units, args.seconds, args.started)
    except Exception as error:  # the host waits for a line, whatever happens
        result["error"] = repr(error)
    print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
