"""One monitor for each run of a worker."""

import asyncio
import contextlib
import time
from typing import Any

from spark_agent.engines.diagnosis import evidence
from spark_agent.host.kernel_log import KernelEvent, recent_events
from spark_agent.model.causes import Diagnosis
from spark_agent.model.health import Ready
from spark_agent.supervisor.health import post_mortem
from spark_agent.supervisor.health.endpoint import Endpoint
from spark_agent.supervisor.health.gauges import Gauges
from spark_agent.supervisor.health.prober import Prober
from spark_agent.supervisor.health.run import Run
from spark_agent.supervisor.health.serving import Serving
from spark_agent.supervisor.health.speedometer import RATES
from spark_agent.supervisor.health.starting import start
from spark_agent.supervisor.run_context import RunContext

_NEARBY_S = 60.0


class Monitor:
    def __init__(self, context: RunContext) -> None:
        self._run = Run(context)
        self._serving: Serving | None = None

    async def run(self) -> None:
        """Reports through the context until cancelled, and nothing after a failure."""
        run = self._run
        async with Endpoint(run.worker, run.context.environment) as endpoint:
            prober = Prober(endpoint, run.kinds)
            if run.log.starting:
                await start(run, endpoint, prober)
                if not run.over:
                    run.log.starting = False
                    run.report(Ready())
            if not run.over:
                self._serving = Serving(run, Gauges(run, endpoint), prober)
                async with asyncio.TaskGroup() as group:
                    checks = group.create_task(self._repeat_known_answer(prober))
                    await self._serving.watch()
                    checks.cancel()
        await asyncio.Event().wait()

    async def _repeat_known_answer(self, prober: Prober) -> None:
        """The first comes at once, to learn what the model knows while it is well."""
        run = self._run
        while run.health.check_every_s and run.kinds and not run.on_demand:
            outcome = await prober.known_answer(run.health.check_prompt_tokens, thorough=True)
            if isinstance(outcome, Diagnosis):
                run.fail(outcome)
            elif outcome.reply.status == 400:
                remedy = "Lower health.check_prompt_tokens."
                run.warn("check", f"its repeated check got {outcome.status}. {remedy}", reply=outcome)
            await asyncio.sleep(run.health.check_every_s)

    def feed(self, lines: list[str]) -> None:
        run = self._run
        if run.over and not run.log.death:
            return
        run.log.feed(lines)
        if (hit := run.log.death) and not run.over:
            run.fail(Diagnosis(hit.signature.cause, hit.summary, evidence([hit.line]), hit.remedy))
        for topic, text in run.log.warnings.items():
            if topic not in run.warnings:
                run.warn(topic, text)

    def stop_requested(self) -> None:
        """Engines log a requested stop like a crash. After a fatal line, its traceback is still wanted."""
        self._run.over = True

    @property
    def erred_at_s(self) -> float:
        """When it last logged an error that proves no death by itself."""
        return self._run.log.erred_at_s

    @property
    def idle(self) -> bool | None:
        return self._serving.idle if self._serving else None

    def view(self) -> dict[str, Any]:
        log = self._run.log
        rates = self._serving.speedometer.rates if self._serving else dict.fromkeys(RATES)
        return {
            "phase": log.phase.value if log.starting else None,
            "percent": log.percent if log.starting else None,
            "rates": {name: None if value is None else round(value, 1) for name, value in rates.items()},
            "warnings": list(self._run.warnings.values()),
        }

    async def post_mortem(self, exit_code: int | None, failure: Diagnosis | None) -> Diagnosis:
        run = self._run
        # A fatal line is often only a symptom, so the log is read again now that it is whole.
        from_a_line = failure and run.log.death and failure.cause is run.log.death.signature.cause
        ending = post_mortem.Ending(
            run.log.suspect_lines(),
            exit_code,
            None if from_a_line else failure,
            was_ready=not run.log.starting,
            lived_s=time.time() - run.context.started_unix_s,
            uptime_s=time.clock_gettime(time.CLOCK_BOOTTIME),
        )
        diagnosis, specific = post_mortem.root_cause(ending, run.matcher())
        return post_mortem.with_kernel_events(
            diagnosis, await self._kernel_events(failure), run.meter.seen, specific=specific
        )

    async def _kernel_events(self, failure: Diagnosis | None) -> list[KernelEvent]:
        run = self._run
        # A hang is found a stall's length after its cause.
        nearby_s = _NEARBY_S + (run.stall_after_s if failure else 0)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                return await asyncio.to_thread(
                    recent_events, min(nearby_s, time.time() - run.context.started_unix_s + 1)
                )
        return []
