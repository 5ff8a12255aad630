"""One worker: feeds events to the lifecycle policy and carries out its actions. It decides nothing."""

import asyncio
import time
from collections.abc import Coroutine
from dataclasses import replace
from enum import Enum, auto
from typing import Any

import structlog

from spark_agent.config.load import WorkerFile
from spark_agent.config.worker import Worker
from spark_agent.model.causes import Cause, Diagnosis
from spark_agent.model.events import Action, Adopted, Do, End, Ended, Event, Happened, Order, Record
from spark_agent.model.health import Failed, Suspect
from spark_agent.model.states import AT_REST, State
from spark_agent.policy.lifecycle import Life, Rules, step
from spark_agent.runtimes.base import CannotLaunch, Unavailable
from spark_agent.store.incidents import Incident
from spark_agent.supervisor import adoption, incident_book, last_good, narration
from spark_agent.supervisor.blame import without_secrets
from spark_agent.supervisor.launcher import Launcher
from spark_agent.supervisor.output import Output
from spark_agent.supervisor.services import Services
from spark_agent.supervisor.start_gate import RETRY_S, StartGate, objection_to
from spark_agent.supervisor.tasks import spawn
from spark_agent.supervisor.watched_run import WatchedRun

log = structlog.get_logger()
_AFTER_A_BUG_S = 30


class Origin(Enum):
    FILE = auto()
    COMMAND_LINE = auto()  # leaves incidents, but no state
    DRILL = auto()  # leaves nothing, and neither waits for others nor holds them up


class Supervised:
    def __init__(self, services: Services, file: WorkerFile, origin: Origin = Origin.FILE) -> None:
        self._services, self.file, self.origin, self.name = services, file, origin, file.name
        self._notes = services.worker_notes(file.name)
        self._persists = origin is Origin.FILE
        saved = (self._notes.get("life") if self._persists else None) or {}
        goal = State(saved.get("goal", State.READY))
        self.life = Life(
            state=goal if goal in AT_REST else State.WAITING,
            goal=goal,
            since_s=time.monotonic(),
            **{key: saved[key] for key in ("failures", "restarts", "failed_last") if key in saved},
        )
        self.last_incident: Incident | None = saved.get("last_incident")
        self.output = Output(self._notes.get("log_tail") or () if self._persists else ())
        self.launcher = Launcher(services, self.output, self.dispatch, self.group_view)
        self.gate: StartGate | None = None
        self.watched: WatchedRun | None = None
        self.cannot_start: str | None = None
        self.suspicion = ""
        self.skip_admission = False
        self.looked = False  # for a run to adopt
        self.closing = False
        self._task: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    @property
    def running_spec(self) -> Worker:
        """The configuration that runs, which an edit may have left behind."""
        return self.watched.run.file.worker if self.watched else self.file.worker

    def group_view(self) -> dict[str, Any]:
        """What status shows of a group, on each of its nodes."""
        head, life = self.launcher.head, self.life
        return {
            "state": life.state,
            "engine": self.running_spec.engine,
            "restarts": life.restarts,
            "last_cause": self.last_incident["cause"] if self.last_incident else None,
            "ranks": head.ranks(self.watched.run if self.watched else None) if head else [],
        }

    def begin(self) -> None:
        if self.life.state is State.WAITING:
            self._perform(Do.QUEUE)
        else:
            self._perform(Do.LEAVE_QUEUE)

    def dispatch(self, event: Event) -> None:
        before, worker = self.life, self.file.worker
        rules = Rules(**worker.restart.model_dump(), stop_timeout_s=worker.stop_timeout_s)
        self.life, actions = step(before, event, time.monotonic(), rules)
        if isinstance(event, Suspect):
            self.suspicion = event.reason
        narration.tell(self.name, before, event, self.life)
        if self.life.deadline_s != before.deadline_s or self.life.state != before.state:
            self._set_timer()
        for action in actions:
            self._perform(action)
        self._persist()
        self._services.changed()

    def tick(self) -> None:
        if self.life.held_for_host:
            objection = objection_to(self._services, self.file)
            if not (objection and objection.diagnosis):
                self.dispatch(Happened.HOST_WELL)

    def update(self, file: WorkerFile) -> None:
        changed, self.file = file != self.file, file
        if self.watched:
            self.watched.follow(file)
        if changed and self.life.state is State.WAITING:
            self._perform(Do.QUEUE)

    def close(self) -> None:
        """The agent is going. What it stops now is not stopped for good."""
        self._persists, self.closing = False, True
        self.dispatch(Order.STOP)
        if self.life.state is State.DRAINING:
            self._perform(Do.AWAIT_MEMORY)

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self.life.deadline_s is not None:
            delay_s = self.life.deadline_s - time.monotonic()
            self._timer = asyncio.get_running_loop().call_later(delay_s, self.dispatch, Happened.DEADLINE)

    def _persist(self) -> None:
        if self._persists:
            life = self.life
            goal = State.READY if life.held_for_host else life.goal  # the host is judged anew
            counts = {"failures": life.failures, "restarts": life.restarts, "failed_last": life.failed_last}
            self._notes.put("life", {"goal": goal, **counts, "last_incident": self.last_incident})

    def _perform(self, action: Action) -> None:
        match action:
            case Do.QUEUE:
                self._leave_queue()
                self.gate = StartGate(
                    self._services, self.file, self.dispatch, skip_admission=self.skip_admission
                )
                if self.origin is not Origin.DRILL:
                    self._services.turns.enter(self.gate.claim)
                self._next(self._queue(self.gate))
            case Do.LEAVE_QUEUE:
                self._leave_queue()
                self._next(self._stop_any_run())
            case Do.LAUNCH:
                image_id = self.gate.image_id if self.gate else None
                self.skip_admission = False
                self._next(self._launch(image_id))
            case Do.REMEMBER_AS_GOOD if self.watched:
                self.watched.became_ready()
                if self._persists:
                    spawn(
                        last_good.remember(self._services, self.watched.run), "keeping a good configuration"
                    )
            case End():
                self._task = spawn(self._end(action, self._task), f"stopping {self.name}")
            case Do.AWAIT_MEMORY:
                self._next(self._drain())
            case Record():
                self._record(action)

    def _next(self, work: Coroutine[Any, Any, object]) -> None:
        """A worker does one thing at a time."""
        if self._task and self._task is not asyncio.current_task():
            self._task.cancel()
        self._task = spawn(work, f"supervising {self.name}")

    def _leave_queue(self) -> None:
        if self.gate:
            self._services.turns.leave(self.gate.claim)
        self.gate = None

    async def _adopt(self) -> bool:
        while True:
            try:
                found = await adoption.find(self._services, self.file)
                break
            except Unavailable as error:
                self.looked = True
                if self.gate:
                    self.gate.wait_for(str(error))
                elif not adoption.may_be_running(self._services, self.name):
                    return False
                await asyncio.sleep(RETRY_S)
        self.looked = True
        if found:
            self._leave_queue()
            self._task = None
            self.watched = self.launcher.take_over(found.file, found.record, found.instance)
            self.watched.follow(self.file)
            self.dispatch(Adopted(found.record.ready_monotonic_s))
            superseded = self.origin is Origin.COMMAND_LINE and self.watched.outdated
            if (found.record.asked_to_end or superseded) and self.life.goal is State.READY:
                self.dispatch(Order.RESTART)
        else:
            self.launcher.nothing_runs(self.file)
        return bool(found)

    async def _stop_any_run(self) -> bool:
        """At rest it should have none. But a watched server that its owner has started by hand is theirs."""
        if self.file.worker.watch:
            self.looked = True
            return False
        return await self._adopt()

    async def _queue(self, gate: StartGate) -> None:
        while True:
            try:
                if await self._adopt_or_prepare(gate):
                    return
            except Exception:  # a worker that kept its place in the queue would hold up all others
                log.exception(f"internal error while preparing {self.name}", worker=self.name, kind="bug")
                gate.wait_for("another try, after an internal error")
                await asyncio.sleep(_AFTER_A_BUG_S)
            await asyncio.sleep(RETRY_S)

    async def _adopt_or_prepare(self, gate: StartGate) -> bool:
        if await self._adopt():
            return True
        if self.cannot_start:
            gate.wait_for(self.cannot_start)
            return False
        prepared = await gate.prepare(self.launcher.check)
        if prepared and self.origin is Origin.DRILL:
            self.dispatch(Happened.ADMITTED)
        return prepared

    async def _launch(self, image_id: str | None) -> None:
        self._leave_queue()
        try:
            self.watched = await self.launcher.start(self.file, image_id, has_file=self.origin is Origin.FILE)
        except CannotLaunch as error:
            self.dispatch(Failed(error.diagnosis))
        except Unavailable as error:
            log.warning(f"{self.name} was not started; waiting for {error}", worker=self.name, kind="waiting")
            await asyncio.sleep(RETRY_S)
            self.dispatch(Happened.CALLED_OFF)
        except Exception:  # it must not stay `starting`, with nobody watching
            log.exception(f"internal error while starting {self.name}", worker=self.name, kind="bug")
            self.dispatch(Failed(Diagnosis(Cause.UNKNOWN, "an internal error of the agent ended its launch")))

    async def _end(self, end: End, launching: asyncio.Task[None] | None) -> None:
        if launching and not launching.done():  # half a launch cannot be stopped
            if self.file.worker.watch:  # but the owner's own command is theirs, and may take half an hour
                launching.cancel()
            await asyncio.wait([launching])
        ended = await self.watched.end(end) if self.watched else Ended(end.failure)
        if self._persists:
            self._notes.put("log_tail", self.output.last(incident_book.TAIL_LINES))
        self.dispatch(ended)

    async def _drain(self) -> None:
        if self.watched:
            await self.watched.drain(await_memory=not self.closing)
        elif self.life.goal is State.STOPPED and await self._stop_any_run():
            return  # a launch whose answer was lost had taken effect
        self.watched = None
        self.dispatch(Happened.DRAINED)

    def _record(self, record: Record) -> None:
        diagnosis, watched = without_secrets(record.diagnosis, self.file), self.watched
        if self.life.goal is State.HELD and not self.life.held_for_host:
            diagnosis = replace(
                diagnosis, remedy=f"{diagnosis.remedy} Then: spark-agent start {self.name}".strip()
            )
        if self.origin is Origin.DRILL:
            self.last_incident = {
                "cause": diagnosis.cause,
                "summary": diagnosis.summary,
                "outcome": record.outcome,
            }
            return
        self.last_incident = incident_book.record(
            self._services.store,
            self.name,
            diagnosis,
            record.outcome,
            exit_code=watched.exit_code if watched else None,
            log_tail=watched.log_tail() if watched else (),
            memory=watched.memory_curve if watched else (),
        )
