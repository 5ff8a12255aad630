"""Acts on what the guard reports. A worker's kill is not handled here, but where its death is."""

import time
from pathlib import Path

import structlog

from spark_agent.host.boot import boot_id
from spark_agent.model.causes import Cause, Diagnosis
from spark_agent.model.guard_report import GuardEvent
from spark_agent.model.health import RestartDue
from spark_agent.supervisor import incident_book, memory_curve
from spark_agent.supervisor.fleet import Fleet
from spark_agent.supervisor.services import Services
from spark_agent.supervisor.tasks import spawn

log = structlog.get_logger()
_LEVELS = {"kill": "error", "stuck": "error", "thaw": "info"}
# An engine that cannot say whether it is idle still restarts more gently than the guard kills.
_IDLE_PATIENCE_S = 120


class GuardEvents:
    def __init__(self, services: Services, fleet: Fleet) -> None:
        self._services, self._fleet = services, fleet
        self._seen_file = Path(services.paths.run, "runs", "guard-sequence")
        self._restarts_due: dict[str, tuple[float, str]] = {}
        try:
            boot, sequence = self._seen_file.read_text().split()
            self._seen = int(sequence) if boot == boot_id() else 0
        except (OSError, ValueError):
            self._seen = 0

    def tick(self) -> None:
        if events := self._services.guard.events(self._seen):
            self._seen = events[-1].sequence
            for event in events:
                self._handle(event)
            self._seen_file.write_text(f"{boot_id()} {self._seen}")
        self._restart_idle_creepers()

    def _handle(self, event: GuardEvent) -> None:
        say = getattr(log, _LEVELS.get(event.kind, "warning"))
        say(
            event.message,
            worker=event.name if event.run_id else None,
            kind=f"guard-{event.kind}",
            rule=event.rule,
        )
        if event.kind == "restart-when-idle" and event.run_id:
            self._restarts_due.setdefault(event.run_id, (time.monotonic(), event.message))
        elif event.kind == "kill" and not event.run_id:
            spawn(self._file_kill_of_another(event), "recording a kill")
        elif event.kind == "stuck":
            remedy = "If the memory stays away, look for files in /dev/shm; else reboot."
            diagnosis = Diagnosis(Cause.HOST_FAULT, event.message, (), remedy)
            incident_book.record(self._services.store, None, diagnosis, at_unix_s=event.at_unix_s)

    async def _file_kill_of_another(self, event: GuardEvent) -> None:
        remedy = "Give it less memory, or name it in guard.protect if it must never be killed."
        docker, outcome = self._services.runtimes.docker, ""
        if event.container_id and (policy := await docker.end_restart_policy(event.container_id)):
            outcome = "its restart policy is now off, so that it does not loop"
            remedy += f" To undo that: docker update --restart={policy} {event.container_id[:12]}"
        diagnosis = Diagnosis(Cause.GUARD_KILL, event.message, (), remedy)
        curve = await memory_curve.before_kill(self._services.paths, event)
        incident_book.record(
            self._services.store, None, diagnosis, outcome, memory=curve, at_unix_s=event.at_unix_s
        )

    def _restart_idle_creepers(self) -> None:
        running = {w.watched.run.record.run_id: w for w in self._fleet.workers.values() if w.watched}
        status_s = self._services.guard.status.at_monotonic_s if self._services.guard.status else 0
        for run_id, (asked_s, message) in list(self._restarts_due.items()):
            worker = running.get(run_id)
            # A long prefill looks like a creep, and gives its memory back.
            consumer = self._services.guard.consumer(run_id)
            if worker and worker.watched and consumer and (consumer.restart_wanted or status_s < asked_s):
                idle, waited_s = worker.watched.monitor.idle, time.monotonic() - asked_s
                if not consumer.restart_wanted or not (
                    idle or (idle is None and waited_s > _IDLE_PATIENCE_S)
                ):
                    continue
                worker.watched.run.budget.distrust_this_run()
                diagnosis = Diagnosis(
                    Cause.OUT_OF_MEMORY, message, (), "Lower its context or its parallel requests."
                )
                incident_book.record(self._services.store, worker.name, diagnosis, "restarted gracefully")
                worker.dispatch(RestartDue("its memory keeps growing"))
            del self._restarts_due[run_id]
