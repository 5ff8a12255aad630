"""A peer's rank of one group. It never restarts by itself: that is for the head to order."""

import asyncio
import time
from collections.abc import Awaitable
from dataclasses import replace
from typing import Any

import structlog
from pydantic import TypeAdapter

from spark_agent.config.load import WorkerFile, parse_worker
from spark_agent.model.causes import Cause, Diagnosis
from spark_agent.model.errors import BadInput
from spark_agent.model.events import End, Event, Happened
from spark_agent.model.group import Order, Slot, Stage
from spark_agent.model.health import Failed
from spark_agent.policy import group
from spark_agent.policy.lifecycle import FAILED_GRACE_S
from spark_agent.policy.ranks import Place
from spark_agent.runtimes.base import CannotLaunch, Unavailable
from spark_agent.supervisor import adoption, run_record
from spark_agent.supervisor.group import node
from spark_agent.supervisor.group.messages import Ask, Launch, Report, Spec
from spark_agent.supervisor.output import Output
from spark_agent.supervisor.services import Services
from spark_agent.supervisor.tasks import Bell, spawn
from spark_agent.supervisor.watched_run import WatchedRun, launch_worker

log = structlog.get_logger()
TOPIC = "ranks"
_PLACE = TypeAdapter(Place)
_LOOK_S = 2
_RELATED_S = 30
_LOG_LAG_S = 0.5  # a line may be read this long after it was written


def rank_file(name: str, spec: Spec) -> WorkerFile:
    """Only rank 0 serves HTTP."""
    return _without_port(parse_worker(name, spec.text, "the head's worker file", spec.secrets))


def _without_port(file: WorkerFile) -> WorkerFile:
    return replace(file, worker=file.worker.model_copy(update={"port": None, "peers": ()}))


class Rank:
    def __init__(self, services: Services, name: str) -> None:
        self._services, self.name = services, name
        record = run_record.load(services.paths, name)
        saved = (record and record.group) or services.store.get(TOPIC, name) or {}
        self.head: str = saved.get("head", "")
        self.place = _PLACE.validate_python(saved["place"]) if saved.get("place") else None
        self.slot = Slot(saved.get("number", 0))
        self.output = Output()
        self.watched: WatchedRun | None = None
        self.group: dict[str, Any] = {}
        self.heard_s = time.monotonic()
        self.bell = Bell()
        self._final: dict[str, Any] = {}
        self._failed_at_s = 0.0
        self._end: asyncio.Future[End] = asyncio.get_running_loop().create_future()
        if record:
            self._live(self._adopt(rank_file(name, Spec(text=record.text, secrets={}))))

    @property
    def is_serving(self) -> bool:
        return bool(
            self.watched and self.watched.run.record.ready_monotonic_s and self.slot.stage is Stage.RUNNING
        )

    async def hear(self, ask: Ask) -> None:
        self.heard_s, self.head, self.group = time.monotonic(), ask.head, ask.group or self.group
        if ask.order:
            before = self.slot
            self.slot, duty = group.obey(before, ask.order)
            if duty is group.Duty.END:
                self._finish(End(ask.grace_s))
            elif self.slot.number != before.number:
                self._final, self.place = {}, ask.launch.place if ask.launch else None
                self._services.store.put(TOPIC, self.name, self._note())
                if duty is group.Duty.LAUNCH:
                    self._live(self._launch(ask.launch))
                # What it reports now must still hold after a power cut.
                await self._services.store.flush()
        is_wanted = ask.order == Order(self.slot.number, stop=False)
        if is_wanted and ask.serving and self.watched and not self.watched.run.record.ready_monotonic_s:
            self.watched.became_ready()
            self._services.changed()

    def _note(self) -> dict[str, Any]:
        place = _PLACE.dump_python(self.place) if self.place else None
        return {"head": self.head, "number": self.slot.number, "place": place}

    def stop(self, grace_s: float) -> None:
        self._finish(End(grace_s))

    def report(self) -> Report:
        run = self.watched.run if self.watched and self.watched.run.instance.alive else None
        consumer = run.consumer if run else None
        ended = self.slot.stage is Stage.GONE or bool(self._final)
        report = Report(slot=self.slot, pid=run.instance.pid if run else None, ended=ended, **self._final)
        report.stamp = f"{self.slot.number} {self.slot.stage} {report.pid} {ended}"
        report.memory_mib = consumer.usage_mib if consumer else None
        report.creeps = bool(self.watched and self.watched.creeps)
        report.failure_age_s = time.monotonic() - self._failed_at_s
        return report

    def _live(self, begin: Awaitable[None]) -> None:
        self.slot = Slot(self.slot.number, Stage.RUNNING)
        self._end = asyncio.get_running_loop().create_future()
        spawn(self._life(begin), f"running a rank of {self.name}")

    def _finish(self, end: End, ago_s: float = 0) -> None:
        if self.slot.stage is not Stage.GONE and not self._end.done():
            self._end.set_result(end)
            self.slot, self._failed_at_s = Slot(self.slot.number, Stage.ENDING), time.monotonic() - ago_s
            self._changed()

    def _changed(self) -> None:
        self.bell.ring()
        self._services.changed()

    def _on_event(self, event: Event) -> None:
        if event is Happened.EXITED:
            self._finish(End(0, died=True))
        elif isinstance(event, Failed):
            self._finish(End(FAILED_GRACE_S, died=True, failure=event.diagnosis), ago_s=_LOG_LAG_S)

    async def _life(self, begin: Awaitable[None]) -> None:
        try:
            await begin
            self._changed()
            if self.watched:
                await self._see_it_through(self.watched)
        except CannotLaunch as error:
            self._final = {"failure": error.diagnosis}  # the head masks its secrets
        except BadInput as error:
            self._final = {"failure": Diagnosis(Cause.BAD_CONFIG, str(error), restart_helps=False)}
        except Unavailable as error:
            log.warning(
                f"{self.name}: its rank here was not started; it needs {error}", worker=self.name, kind="rank"
            )
        finally:
            self.watched, self.slot = None, Slot(self.slot.number)
            self._changed()

    async def _launch(self, launch: Launch | None) -> None:
        await self._services.store.flush()
        if launch is None:  # the head believes that it runs already
            return
        file = rank_file(self.name, launch.spec)
        if stale := await self._services.runtimes.of(file.worker).find(self.name):
            await stale.kill()
            await stale.clear()
        image_id = await self._services.runtimes.of(file.worker).fetch(file, lambda _: None)
        launched_as = node.at_place(file, launch.place, launch.environment)
        record, instance, keeper = await launch_worker(
            self._services, file, launched_as, image_id, has_file=False
        )
        self.watched = WatchedRun(self._services, file, record, instance, self.output, self._on_event)
        self.watched.run.note(group=self._note())
        self.watched.keep_caches(keeper)

    async def _adopt(self, file: WorkerFile) -> None:
        while True:
            try:
                found = await adoption.find(self._services, file)
                break
            except Unavailable:
                await asyncio.sleep(_LOOK_S)
        if found:
            file = _without_port(found.file)
            self.watched = WatchedRun(
                self._services, file, found.record, found.instance, self.output, self._on_event
            )
            log.info(
                f"{self.name}: its rank here was running already; adopted", worker=self.name, kind="adopted"
            )
            if found.record.asked_to_end:
                self._finish(End(FAILED_GRACE_S))

    async def _see_it_through(self, watched: WatchedRun) -> None:
        lookout = spawn(self._look_out_for_head(), "looking out for the head")
        try:
            end = await self._end
        finally:
            lookout.cancel()
        # A rank that raises stays up. Within milliseconds, rank 0 dies of something that looks unrelated.
        if not end.died:
            await asyncio.sleep(_LOG_LAG_S)
            if time.monotonic() - watched.monitor.erred_at_s < _RELATED_S:
                end, self._failed_at_s = replace(end, died=True), watched.monitor.erred_at_s - _LOG_LAG_S
        was_frozen = watched.run.is_stopped()
        failure = (await watched.end(end)).diagnosis
        if was_frozen and not failure:
            failure = Diagnosis(
                Cause.HANG, "its processes were frozen", (), "Something paused it, or sent it SIGSTOP."
            )
        self._final = {"failure": failure, "was_frozen": was_frozen, "log_tail": watched.log_tail()}
        self._changed()
        if failure:
            log.error(f"{self.name}: its rank here failed: {failure.summary}", worker=self.name, kind="death")
        else:
            log.info(f"{self.name}: its rank here has stopped", worker=self.name, kind="stopped")
        await watched.drain(await_memory=True)

    async def _look_out_for_head(self) -> None:
        """Frees the memory when the head has lost power, and only then."""
        port_was_open = knocked = False
        while self.place:
            await asyncio.sleep(_LOOK_S)
            heard_s = self.heard_s
            silent_s = time.monotonic() - heard_s
            if silent_s < group.SILENCE_S and (knocked or not self.is_serving):
                continue
            knocks = [await node.knock(self.place.head_address, self.place.port) for _ in range(3)]
            answers, port_open = map(any, zip(*knocks, strict=True))
            port_was_open, knocked = port_was_open or port_open, knocked or self.is_serving
            if heard_s == self.heard_s and group.head_is_gone(silent_s, answers, port_open, port_was_open):
                log.warning(
                    f"{self.name}: {self.head} is gone; freeing the memory",
                    worker=self.name,
                    kind="peer-silent",
                )
                self._finish(End(FAILED_GRACE_S))
                return
