"""The run of a server that something else started. The agent never ends what it could not start again."""

import asyncio
from dataclasses import replace

from spark_agent.config.load import WorkerFile
from spark_agent.model.events import End, Ended, Event
from spark_agent.model.health import Failed, Ready, RestartDue, Suspect
from spark_agent.runtimes.base import Instance
from spark_agent.supervisor import incident_book
from spark_agent.supervisor.blame import without_secrets
from spark_agent.supervisor.output import Output
from spark_agent.supervisor.run_record import RunRecord
from spark_agent.supervisor.services import Services
from spark_agent.supervisor.tasks import spawn
from spark_agent.supervisor.watched_run import Report, WatchedRun

_LOOK_AGAIN_S = 30
_ONLY_REPORTS = "not restarted: the agent only reports on it"


class ForeignRun(WatchedRun):
    def __init__(
        self,
        services: Services,
        file: WorkerFile,
        record: RunRecord,
        instance: Instance,
        output: Output,
        report: Report,
    ) -> None:
        self._pass_on = report
        self._can_restart = bool(file.worker.watch and file.worker.watch.can_restart)
        self._reported = False
        super().__init__(
            services, file, record, instance, output, report if self._can_restart else self._only_report
        )

    def _only_report(self, event: Event) -> None:
        if isinstance(event, Failed):
            diagnosis = without_secrets(event.diagnosis, self.run.file)
            if not self._reported:
                incident_book.record(
                    self._services.store, self.run.name, diagnosis, _ONLY_REPORTS, log_tail=self.log_tail()
                )
            self._reported = True
            self._pass_on(Suspect(f"{diagnosis.cause}: {diagnosis.summary}; {_ONLY_REPORTS}"))
            self._watchers.append(spawn(self._await_recovery(), f"watching {self.run.name}"))
        elif not isinstance(event, RestartDue):
            self._reported = self._reported and not isinstance(event, Ready)
            self._pass_on(event)

    async def _await_recovery(self) -> None:
        """A monitor that starts afresh reports Ready once the server answers rightly again."""
        self._monitoring.cancel()
        await asyncio.sleep(_LOOK_AGAIN_S)
        self._watch_afresh(was_ready=False)

    @property
    def creeps(self) -> bool:
        return self._can_restart and super().creeps

    async def end(self, end: End) -> Ended:
        if not self._can_restart:
            self.run.instance.release()
        ended = await super().end(end)
        return ended if self._can_restart else replace(ended, excuse=_ONLY_REPORTS)
