"""Other programs that kill or restart a model."""

import os
import re
import shlex

from spark_agent.doctor.check import Finding, failure, passed, warning
from spark_agent.doctor.evidence.containers import containers
from spark_agent.doctor.evidence.journal import journal
from spark_agent.doctor.evidence.processes import argv_of, environment_of, named, processes
from spark_agent.doctor.machine import Machine, NeedsRoot, Unknown, if_known
from spark_agent.model.text import duration_text

_WATCHDOG = re.compile(
    r"(?i)^(?:nohang|[\w.-]*(?:mem(?:ory)?|oom)[_-]?(?:watch(?:dog|er)?|guard))(?:\.\w+)?$"
)
_INTERPRETERS = ("python", "bash", "sh", "dash")
_RAY_MARGIN = 0.15  # a load takes this much in seconds
_LOOP_RESTARTS = 3
_SHORT_LIFE_S = 3600  # a valid start takes up to 36 minutes


def other_killers(machine: Machine) -> Finding:
    remedy = "Keep one guard: this one sees no GPU memory, and healthy models serve with 1.5 GiB left."
    for earlyoom in named(machine, "earlyoom"):
        who = f"earlyoom (pid {earlyoom.pid})"
        stop = f"{remedy} Stop it where it is started, as with: sudo systemctl stop earlyoom"
        if kills := if_known(_earlyoom_kills, machine):
            return failure(f"{who} has killed in the last day, with no line in the kernel log", stop, *kills)
        if not machine.mib("SwapTotal") or _ignores_swap(argv_of(machine, earlyoom.pid)):
            return warning(f"{who} does not wait for swap to fill, so it can kill a healthy model", stop)
    for process in processes(machine).values():
        names = [process.name]
        if process.name.startswith(_INTERPRETERS):
            scripts = [word for word in argv_of(machine, process.pid)[1:3] if not word.startswith("-")]
            names += map(os.path.basename, scripts[:1])
        if name := next(filter(_WATCHDOG.match, names), None):
            return warning(
                f"{name} (pid {process.pid}) looks like a memory watchdog, and may kill a healthy model",
                "Keep one guard: stop this one, or set its floor under the model's steady level.",
            )
    if named(machine, "earlyoom"):
        return passed("earlyoom runs, but waits for swap to fill too, so it rarely fires")
    return passed("no other memory watchdog runs")


def _earlyoom_kills(machine: Machine) -> list[str]:
    options = "--boot", "--identifier=earlyoom", "--since=-24h", "--grep=sending SIG(TERM|KILL) to process"
    # Any user can log under that identifier, but not from that slice.
    return [entry.message for entry in journal(machine, *options, "_SYSTEMD_SLICE=system.slice")[-3:]]


def _ignores_swap(argv: list[str]) -> bool:
    """By default it acts with 10% of swap free."""
    found = re.search(r" -([sS]) ?(\d+)", " ".join(argv))
    return found is not None and (found[1] == "S" or int(found[2]) > 50)


def ray_monitor(machine: Machine) -> Finding:
    if not (raylets := named(machine, "raylet")):
        raise Unknown("Ray is not running")
    used = 1 - machine.mib("MemAvailable") / machine.mib("MemTotal")
    for raylet in raylets:
        if not (environment := environment_of(machine, raylet.pid)):
            raise NeedsRoot("Ray's environment")
        if environment.get("RAY_memory_monitor_refresh_ms") == "0":
            continue
        given = environment.get("RAY_memory_usage_threshold", "")
        threshold = float(given) if re.fullmatch(r"\d*\.?\d+", given) else 0.95
        detail = (
            f"Ray's memory monitor kills its workers at {threshold:.0%} of memory, and {used:.0%} is in use"
        )
        if used < threshold - _RAY_MARGIN:
            return passed(detail)
        remedy = "Start Ray with RAY_memory_monitor_refresh_ms=0 on every node."
        return (failure if used >= threshold else warning)(detail, remedy)
    return passed("Ray's memory monitor is off")


def restart_loop(machine: Machine) -> Finding:
    for container in containers(machine):
        if container.restarts < _LOOP_RESTARTS or container.is_healthy:
            continue
        # The count is of its whole life, so a few crashes over months are no loop.
        lives_briefly = max(container.running_for_s, container.age_s / container.restarts) < _SHORT_LIFE_S
        if container.is_restarting or lives_briefly:
            name = shlex.quote(container.name)
            return failure(
                f"Docker has restarted {container.name} {container.restarts} times in "
                f"{duration_text(container.age_s)}; each try may load before the last one's memory is back",
                f"End the loop, and read why it dies: docker update --restart no {name}; docker logs {name}",
            )
    return passed("Docker is restarting no container over and over")
