"""Starts or takes over a worker's run: alone, at the head of a group, or only watching."""

from collections.abc import Callable
from typing import Any

from spark_agent.config.load import WorkerFile
from spark_agent.runtimes.base import Instance
from spark_agent.supervisor.foreign_run import ForeignRun
from spark_agent.supervisor.group.head import Head
from spark_agent.supervisor.group.led_run import LedRun
from spark_agent.supervisor.output import Output
from spark_agent.supervisor.run_record import RunRecord
from spark_agent.supervisor.services import Services
from spark_agent.supervisor.watched_run import Report, WatchedRun, launch_worker, require_free_port


class Launcher:
    def __init__(
        self, services: Services, output: Output, report: Report, describe: Callable[[], dict[str, Any]]
    ) -> None:
        self._services, self._output, self._report, self._describe = services, output, report, describe
        self.head: Head | None = None

    def _head_for(self, file: WorkerFile) -> Head | None:
        peers = file.worker.peers
        if peers != (self.head.peers if self.head else ()):
            self.close()
            self.head = Head(self._services, file.name, peers, self._describe) if peers else None
        return self.head

    def close(self) -> None:
        if self.head:
            self.head.close()

    def nothing_runs(self, file: WorkerFile) -> None:
        """Then no peer should have a rank either."""
        if head := self._head_for(file):
            head.stop(0)

    async def check(self, file: WorkerFile, image_id: str | None) -> None:
        """Raises Unavailable while a group's nodes are not fit to start."""
        if head := self._head_for(file):
            await head.check(file, image_id)

    async def start(self, file: WorkerFile, image_id: str | None, *, has_file: bool) -> WatchedRun:
        if not file.worker.watch:
            await require_free_port(self._services, file)
        head = self._head_for(file)
        try:
            launched_as = await head.launch_peers(file, image_id) if head else file
            record, instance, keeper = await launch_worker(
                self._services, file, launched_as, image_id, has_file
            )
        except Exception:
            self.nothing_runs(file)
            raise
        watched = self.take_over(file, record, instance)
        watched.keep_caches(keeper)
        return watched

    def take_over(self, file: WorkerFile, record: RunRecord, instance: Instance) -> WatchedRun:
        parts = self._services, file, record, instance, self._output, self._report
        if head := self._head_for(file):
            return LedRun(head, *parts)
        return ForeignRun(*parts) if file.worker.watch else WatchedRun(*parts)
