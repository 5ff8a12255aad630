"""The supervisor: joins the workers, the guard and the duties, and keeps time for them."""

import asyncio
import contextlib
import json
from typing import Any

import structlog

from spark_agent import __version__
from spark_agent.config.load import WorkerFile
from spark_agent.config.settings import Settings
from spark_agent.config.worker import Worker
from spark_agent.host import overview
from spark_agent.host.files import replace_file
from spark_agent.host.paths import Paths
from spark_agent.model.causes import Diagnosis
from spark_agent.model.roster import Roster
from spark_agent.model.states import AT_REST
from spark_agent.runtimes import Runtimes, docker_images
from spark_agent.runtimes.base import CannotLaunch, Unavailable
from spark_agent.store.state import Store, Topic
from spark_agent.supervisor import adoption, incident_book, unclean_boot, views
from spark_agent.supervisor.alerts import AlertsDuty
from spark_agent.supervisor.compaction import CompactionDuty
from spark_agent.supervisor.duty import DutyFactory, JobResult
from spark_agent.supervisor.fleet import Changes, Fleet
from spark_agent.supervisor.group.ranks import Ranks
from spark_agent.supervisor.guard_events import GuardEvents
from spark_agent.supervisor.guard_link import GuardLink
from spark_agent.supervisor.host_watch import HostDuty
from spark_agent.supervisor.jobs import Jobs
from spark_agent.supervisor.metrics import MetricsDuty
from spark_agent.supervisor.selftest import SelftestDuty
from spark_agent.supervisor.services import Services
from spark_agent.supervisor.tasks import Bell, poll, spawn
from spark_agent.supervisor.turns import Turns
from spark_agent.supervisor.worker import Origin

log = structlog.get_logger()
DUTIES: tuple[DutyFactory, ...] = (CompactionDuty, HostDuty, SelftestDuty, MetricsDuty, AlertsDuty)
_FIRST_LOOK_S = 20


class Supervisor:
    def __init__(self, paths: Paths, only: WorkerFile | None) -> None:
        self.paths = paths
        self.services = services = Services(
            paths,
            Store(paths.state),
            Runtimes(paths),
            GuardLink(paths),
            Turns(self._occupant),
            self.reconsider,
        )
        self.fleet = Fleet(services, only)
        self.ranks = Ranks(services, lambda name: name in self.fleet.workers, self._occupant)
        self.bell = Bell()
        self._jobs = Jobs(services)
        self._guard_events = GuardEvents(services, self.fleet)
        # Until the running workers are adopted, the guard is better off with the roster that it has.
        self._settling_is_due = True
        self._snapshot: object = None

    async def begin(self) -> None:
        services = self.services
        services.guard.refresh()
        services.duties = [make(self) for make in DUTIES]  # first, so that they hear every event
        self.fleet.begin()
        self.ranks.begin()
        await services.guard.save(self.settings.guard.for_guard())
        await unclean_boot.look_back(services)
        await poll(lambda: all(worker.looked for worker in self.fleet.workers.values()), _FIRST_LOOK_S)
        spawn(adoption.discard_strays(services, {*self.fleet.workers, *self.ranks.by_name}), "ending strays")
        for duty in services.duties:
            spawn(duty.run(), duty.name)
        await asyncio.sleep(0)  # the duties' first steps come before the first start
        self._settle()

    def tick(self) -> None:
        self.services.store.retry()
        self.services.guard.refresh()
        for run in self.services.runs.values():
            run.tick()
        for worker in self.fleet.workers.values():
            worker.tick()
        self._guard_events.tick()
        self._settle()

    def reconsider(self) -> None:
        """Many changes in one turn of the loop are settled once."""
        if not self._settling_is_due:
            self._settling_is_due = True
            asyncio.get_running_loop().call_soon(self._settle)

    def _settle(self) -> None:
        self._settling_is_due = False
        services = self.services
        entries = tuple(run.entry() for run in services.runs.values() if run.instance.pid)
        services.guard.publish(Roster(self.settings.guard.for_guard(), entries))
        self.fleet.sweep()
        services.turns.review()
        self._save_snapshot()
        self.bell.ring()

    def _save_snapshot(self) -> None:
        lives = [(w.life, w.name, w.watched) for w in self.fleet.workers.values()], dict(self.fleet.broken)
        if lives != self._snapshot:
            self._snapshot = lives
            snapshot = {"version": overview.SNAPSHOT_VERSION, "workers": self.statuses()}
            with contextlib.suppress(OSError):
                replace_file(overview.snapshot_path(self.paths), json.dumps(snapshot).encode())

    def _occupant(self) -> str | None:
        job = self._jobs.running and f"{self._jobs.running} is running"
        return job or self.fleet.occupant() or self.ranks.occupant()

    async def reload(self) -> Changes:
        changes = self.fleet.reload()
        await self.services.guard.save(self.settings.guard.for_guard())
        log.info("settings and worker files reloaded", kind="reload")
        return changes

    def status(self) -> dict[str, Any]:
        services = self.services
        guard = services.guard.status
        problems = [problem for problem in (self.fleet.settings_error, services.store.problem) if problem]
        workers, duties = self.statuses(), {duty.name: dict(duty.view()) for duty in services.duties}
        all_well = all(part.get("well", True) for part in (*workers, *duties.values()))
        return {
            "well": all_well and not problems and guard is not None,
            "supervisor": {"running": True, "version": __version__, "problems": problems},
            "workers": workers,
            "memory": overview.memory_view(guard),
            "guard": overview.guard_view(guard, self.paths),
            **duties,
        }

    async def end(self, impatient: asyncio.Event) -> None:
        """Workers outlive the agent, but for plain processes and those that have no file."""
        services = self.services
        stopping = [
            worker
            for worker in self.fleet.workers.values()
            if worker.origin is not Origin.FILE
            or not services.runtimes.of(worker.running_spec).outlives_agent
        ]
        services.turns.close()
        for worker in stopping:
            worker.close()
        while not all(worker.life.state in AT_REST for worker in stopping):
            for worker in stopping if impatient.is_set() else ():
                if worker.watched:
                    await worker.watched.run.instance.kill()
            await self.bell.wait(0.1)
        await self.ranks.close()
        for worker in self.fleet.workers.values():
            worker.launcher.close()
        unclean_boot.mark(services, clean=True)
        self._save_snapshot()
        await services.store.flush()

    # The rest is what duties may ask for.

    @property
    def settings(self) -> Settings:
        return self.services.settings

    def notes(self, topic: str) -> Topic:
        return Topic(self.services.store, topic)

    def statuses(self) -> list[dict[str, Any]]:
        return views.workers(self.services, self.fleet) + list(map(views.rank, self.ranks.shown()))

    def workers(self) -> dict[str, Worker]:
        return {name: worker.file.worker for name, worker in self.fleet.workers.items()}

    async def image_id(self, image: str) -> str | None:
        try:
            return await docker_images.image_id(self.services.runtimes.docker.api, image)
        except (Unavailable, CannotLaunch):
            return None

    async def run_job(self, name: str, job: Worker, timeout_s: float) -> JobResult:
        return await self._jobs.run(name, job, timeout_s)

    def record(self, diagnosis: Diagnosis) -> None:
        incident_book.record(self.services.store, None, diagnosis)
