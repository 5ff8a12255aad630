"""Rank 0's run, which carries its peers' ranks along."""

import asyncio
import time

from spark_agent.config.load import WorkerFile
from spark_agent.model.causes import Diagnosis
from spark_agent.model.events import End, Ended
from spark_agent.model.group import Failure
from spark_agent.model.health import Failed
from spark_agent.policy import group
from spark_agent.policy.lifecycle import FAILED_GRACE_S
from spark_agent.runtimes.base import Instance
from spark_agent.supervisor.group import verdict
from spark_agent.supervisor.group.head import Head
from spark_agent.supervisor.output import Output
from spark_agent.supervisor.run_record import RunRecord
from spark_agent.supervisor.services import Services
from spark_agent.supervisor.tasks import spawn
from spark_agent.supervisor.watched_run import Report, WatchedRun


class LedRun(WatchedRun):
    def __init__(
        self,
        head: Head,
        services: Services,
        file: WorkerFile,
        record: RunRecord,
        instance: Instance,
        output: Output,
        report: Report,
    ) -> None:
        super().__init__(services, file, record, instance, output, report)
        self._head = head
        self._loss: Diagnosis | None = None
        self.run.note(group={"number": head.number, "addresses": head.addresses})
        head.resume(serving=record.ready_monotonic_s is not None)
        self._watchers.append(spawn(self._await_loss(), f"watching the peers of {file.name}"))

    async def _await_loss(self) -> None:
        self._loss = await self._head.first_loss()
        self._report(Failed(self._loss))

    def became_ready(self) -> None:
        super().became_ready()
        self._head.resume(serving=True)

    async def end(self, end: End) -> Ended:
        head, at_s, was_frozen = self._head, time.monotonic(), self.run.is_stopped()
        lost = [member.name for member in head.members if group.has_dropped_out(head.number, member.slot)]
        own_end = asyncio.create_task(super().end(end))
        if not end.died:
            await asyncio.wait([own_end])  # rank 0 finishes its requests with the others' help
        head.stop(FAILED_GRACE_S)
        own = await own_end
        await head.until(lambda m: group.has_dropped_out(head.number, m.slot) and m.report.ended)
        if own.diagnosis is None:
            return own
        by_a_peer = self._loss is not None and own.diagnosis.summary == self._loss.summary
        return verdict.judge(
            head, None if by_a_peer else Failure(head.node, 0, at_s, own.diagnosis, was_frozen), lost
        )

    @property
    def creeps(self) -> bool:
        return super().creeps or any(member.report.creeps for member in self._head.members)

    def log_tail(self) -> list[str]:
        return verdict.all_logs(self._head, super().log_tail())

    async def drain(self, *, await_memory: bool) -> None:
        await super().drain(await_memory=await_memory)
        if await_memory:
            await self._head.until(self._head.is_clear)
