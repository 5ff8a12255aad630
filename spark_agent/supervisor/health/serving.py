"""Watching a worker that serves: look, judge, and probe when the verdict asks for it."""

import asyncio
import time
from dataclasses import replace

from spark_agent.host.connections import open_sockets
from spark_agent.host.gpu_vitals import read_vitals
from spark_agent.model.activity import Counters
from spark_agent.model.causes import Cause, Diagnosis
from spark_agent.model.health import Ready, RestartDue, Suspect
from spark_agent.model.text import duration_text
from spark_agent.policy.speed import growth
from spark_agent.policy.stall import Look, Probe, Refusals, Verdict, Watch, count_refusals, judge
from spark_agent.supervisor.health.gauges import Gauges, Reading
from spark_agent.supervisor.health.log_watch import News
from spark_agent.supervisor.health.prober import Outcome, Prober
from spark_agent.supervisor.health.run import Run
from spark_agent.supervisor.health.speedometer import Speedometer

_QUICKEST_LOOK_S = 0.5
_SLOWEST_LOOK_S = 5.0
_COMPUTING_CPU_SHARE = 0.1
_COMPUTING_GPU_PERCENT = 20
_SLOWEST_PREFILL_TOK_S = 100  # ds4 took 40 minutes for 500,000 tokens, which is twice this
_IDLE_MOMENT_S = 30.0
_REFUSALS_NOTE = "restarted_for_refusals_unix_s"
_REFUSALS_REMEMBERED_S = 86400.0
_HANG_REMEDY = (
    "A restart brings it back; if it returns, report the stacks to the engine's makers. "
    "If the work was only slow, raise health.stall_after."
)


class Serving:
    def __init__(self, run: Run, gauges: Gauges, prober: Prober) -> None:
        self.idle: bool | None = None
        self.speedometer = Speedometer(run)
        self._run = run
        self._gauges = gauges
        self._prober = prober
        self._look_every_s = min(max(run.stall_after_s / 8, _QUICKEST_LOOK_S), _SLOWEST_LOOK_S)
        self._reading: asyncio.Task[Reading] | None = None
        self._probe: asyncio.Task[Outcome] | None = None
        self._outcome: Outcome | None = None
        self._counters: Counters | None = None
        self._answered = True
        self._sockets: set[str] = set()
        self._standing_sockets = open_sockets(run.context.pids()) if run.engine.marks.begun else set()
        self._suspect = False
        self._refusals = Refusals()
        self._looked_s = self._worked_s = run.now_s()
        self._computed_s = -run.stall_after_s
        self._watch = Watch(self._looked_s)
        run.log.take_news()  # of its start, or from before we adopted it
        run.meter.sample(run.context.pids())

    async def watch(self) -> None:
        """Returns once it has reported a failure."""
        try:
            while not self._run.over:
                began_s = time.monotonic()
                await self.step()
                await asyncio.sleep(max(self._next_look_s() - (time.monotonic() - began_s), 0.05))
        finally:
            self.cancel()

    def cancel(self) -> None:
        for task in self._reading, self._probe:
            if task:
                task.cancel()

    async def step(self) -> None:
        await self._act(await self._look())

    def _next_look_s(self) -> float:
        if self._suspect:
            return _QUICKEST_LOOK_S
        if self._watch.waiting_since_s is not None:
            left_s = self._watch.waiting_since_s + self._run.stall_after_s - self._looked_s
            if left_s > 0:
                return min(left_s, self._look_every_s)
        return self._look_every_s

    async def _read(self) -> Counters | None:
        """A slow reply is left to arrive for a later look."""
        self._reading = self._reading or asyncio.create_task(self._gauges.read())
        await asyncio.wait([self._reading], timeout=_QUICKEST_LOOK_S)
        reading = Reading(answered=False)
        if self._reading.done():
            reading, self._reading = self._reading.result(), None
        self._answered = reading.answered
        return reading.counters

    async def _look(self) -> Look:
        run = self._run
        probe = self._probe_state()
        fresh = await self._read()
        before = self._counters or fresh or Counters()
        if fresh is None and self._counters and self._answered:
            # trtllm says nothing between iterations, so its last word is stale. The idle probe covers for it.
            self._counters = replace(self._counters, running=0, waiting=0)
        after = self._counters = fresh or self._counters
        counters = after or Counters()
        news = run.log.take_news()
        now_s = run.now_s()
        await self._sense_computing(now_s)
        self._looked_s = now_s

        completed = news.completed or bool(growth(before.completed, counters.completed))
        advanced = news.advanced or before.progress != counters.progress
        pending = counters.pending > 0 if after else self._has_work_in_hand(probe)
        knows_load = after is not None or bool(run.engine.marks.begun)
        busy = pending or ((advanced or completed) and probe is Probe.NONE)
        if busy or (fresh is None and self._computed_s == now_s and probe is Probe.NONE):
            self._worked_s = now_s
        self.idle = not busy if knows_load else None
        await self.speedometer.update(now_s, after, news, busy=busy if knows_load else None)
        decoded = bool(growth(before.decoded_tokens, counters.decoded_tokens))
        refused = news.refusals or int(growth(before.refused, counters.refused) or 0)
        self._count_refusals(news, refused, worked=completed or decoded or (advanced and pending))
        if counters.asleep:
            return Look(advanced=True)
        return Look(
            advanced=advanced,
            completed=completed,
            pending=pending,
            frozen=not self._answered or self._has_stopped_process(),
            erred=news.error is not None or bool(growth(before.failed, counters.failed)),
            quiet_work_s=self._quiet_work_s(now_s),
            probe=probe,
        )

    def _has_work_in_hand(self, probe: Probe) -> bool:
        """For upstream ds4, whose log is silent about a request until its turn comes."""
        run = self._run
        if probe is Probe.ANSWERED:
            run.log.prompt_tokens = None  # the end of that request was never logged
            self._standing_sockets = set(self._sockets)  # our probe came after them, so they wait for nothing
        if not run.log.tells_of_requests or run.log.prompt_tokens is not None:
            return run.log.prompt_tokens is not None
        # It closes each connection with its reply, so one that stays is a request that waits.
        before, self._sockets = self._sockets, open_sockets(run.context.pids())
        return bool(before & self._sockets - self._standing_sockets)

    def _probe_state(self) -> Probe:
        if self._probe is None:
            return Probe.NONE
        if not self._probe.done():
            return Probe.WAITING
        self._outcome, self._probe = self._probe.result(), None
        if self._outcome.probe is Probe.ANSWERED:
            self._run.withdraw("unchecked", "it now answers our probes")
        elif not (self._prober.has_answered or self._run.health.known_answer):
            return Probe.DECLINED  # it may be our request that it cannot stand
        return self._outcome.probe

    def _has_stopped_process(self) -> bool:
        stopped = self._run.meter.stopped
        if stopped and not self._run.kinds:  # no probe could clear it, so its helpers are its own affair
            return self._run.context.pids()[:1] == stopped[:1]
        return bool(stopped)

    @property
    def _work_can_be_silent(self) -> bool:
        log = self._run.log
        if self._counters is None:
            return log.prefilling or not log.tells_of_requests
        return self._run.engine.silent_prefill

    async def _sense_computing(self, now_s: float) -> None:
        meter = self._run.meter
        cpu_s = meter.cpu_s
        meter.sample(self._run.context.pids())
        waiting_since_s = self._watch.waiting_since_s
        if meter.cpu_s - cpu_s >= max(_COMPUTING_CPU_SHARE * (now_s - self._looked_s), 0.05):
            self._computed_s = now_s
        elif (
            self._work_can_be_silent
            and waiting_since_s is not None
            and not self._suspect
            and now_s - max(waiting_since_s, self._computed_s) > self._run.stall_after_s / 2
            and ((await read_vitals()).busy_percent or 0) >= _COMPUTING_GPU_PERCENT
        ):
            self._computed_s = now_s  # a process can sleep while it waits for the GPU

    def _quiet_work_s(self, now_s: float) -> float:
        run = self._run
        if not self._work_can_be_silent:
            return 0
        computing = now_s - self._computed_s < run.stall_after_s
        if computing or (run.engine.silent_prefill and run.health.stall_after_s is None):
            return run.health.longest_prefill_s
        return min((run.log.prompt_tokens or 0) / _SLOWEST_PREFILL_TOK_S, run.health.longest_prefill_s)

    async def _act(self, look: Look) -> None:
        run = self._run
        idle_probes = run.engine.probe_when_idle and bool(run.kinds) and not self._prober.is_futile
        self._watch, verdict = judge(
            self._watch, look, self._looked_s, run.stall_after_s, idle_probes=idle_probes
        )
        if look.advanced or look.completed or look.probe is Probe.ANSWERED:
            run.log.was_well()
        if verdict is Verdict.HUNG:
            await run.fail_as_hung(f"it hung: {self._stall_text(look)}", self._stall_evidence(), _HANG_REMEDY)
        elif verdict is Verdict.BROKEN and self._outcome:
            run.fail_as_broken(self._outcome)
        elif verdict is Verdict.WELL:
            if self._probe:  # other work has spoken for it
                self._probe.cancel()
                self._probe = None
        elif not self._probe and run.kinds and (verdict is Verdict.SUSPECT or not run.on_demand):
            self._probe = asyncio.create_task(self._prober.probe())
        if self._suspect != (verdict is Verdict.SUSPECT):
            self._suspect = not self._suspect
            erred = self._outcome if self._watch.errors else None
            reason = f"a probe got {erred.status}" if erred else self._stall_text(look)
            run.report(Suspect(reason) if self._suspect else Ready())
        self._restart_if_due()

    def _stall_text(self, look: Look) -> str:
        still = duration_text(self._looked_s - (self._watch.waiting_since_s or self._looked_s))
        if look.pending:
            return f"work has waited {still} with no progress"
        return f"it has not answered for {still}"

    def _stall_evidence(self) -> list[str]:
        seen = [] if self._answered else ["its routes do not answer"]
        if (counters := self._counters) is not None:
            seen.append(
                f"{counters.running or 0:.0f} running, {counters.waiting or 0:.0f} waiting; counters still"
            )
        if self._run.kinds:
            declined = self._outcome and self._outcome.probe is not Probe.ANSWERED
            seen.append(f"a one-token probe got {self._outcome if declined else 'no answer'}")
        return seen

    def _count_refusals(self, news: News, refused: int, *, worked: bool) -> None:
        run = self._run
        after_s = run.health.refusing_after_s
        refusals = self._refusals = count_refusals(self._refusals, refused, worked, self._looked_s, after_s)
        if worked:
            run.withdraw("refusing", "it serves requests again")
        if not refused or not refusals.only_refuses(after_s):
            return
        diagnosis = Diagnosis(
            Cause.OUT_OF_MEMORY,
            f"it has refused every request for {duration_text(refusals.last_s - refusals.first_s)}",
            (f"{refusals.count} refusals, and nothing completed",),
            "Give it more free memory, or a smaller context.",
        )
        if hit := news.refusal:
            shown = (*diagnosis.evidence, hit.line[:300])
            diagnosis = replace(diagnosis, cause=hit.signature.cause, evidence=shown, remedy=hit.remedy)
        if time.time() - (run.context.notes.get(_REFUSALS_NOTE) or 0) < _REFUSALS_REMEMBERED_S:
            run.warn("refusing", f"{diagnosis.summary}, and a restart did not cure that. {diagnosis.remedy}")
        else:
            run.context.notes.put(_REFUSALS_NOTE, time.time())
            run.fail(diagnosis, graceful=True)

    def _restart_if_due(self) -> None:
        run = self._run
        every_s = run.health.restart_every_s
        age_s = time.time() - run.context.started_unix_s
        if (
            every_s
            and age_s >= every_s
            and self._looked_s - self._worked_s >= min(_IDLE_MOMENT_S, every_s / 4)
        ):
            run.report(
                RestartDue(f"it has run for {duration_text(age_s)} and is idle (health.restart_every)")
            )
            run.over = True
