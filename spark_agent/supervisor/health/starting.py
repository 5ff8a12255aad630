"""From launch to readiness, and the known-answer request that follows."""

import asyncio
import os
import time

from spark_agent.host.ports import listening_users, port_is_taken, user_ids
from spark_agent.model.activity import Phase
from spark_agent.model.causes import Diagnosis
from spark_agent.model.text import duration_text
from spark_agent.policy.stall import ERRORS_OF_A_BROKEN_ENGINE, Probe
from spark_agent.policy.start_progress import Effort, StartWatch, is_stuck, observe
from spark_agent.supervisor.health.endpoint import Endpoint
from spark_agent.supervisor.health.prober import Prober
from spark_agent.supervisor.health.run import Run

_SETTLE_S = 0.5  # with no port to ask, it is ready once it has not died at once
_ROUTE_TIMEOUT_S = 30.0  # SGLang's /health takes up to 20 s
_BYTES_OF_A_DOWNLOAD = 64 * 2**20
_SHORTEST_START_STALL_S = 30.0


async def start(run: Run, endpoint: Endpoint, prober: Prober) -> None:
    """Returns when it serves, or has been reported as failed."""
    ready = asyncio.create_task(_become_ready(run, endpoint, prober))
    limit_s = run.health.start_stall_after_s or max(5 * run.stall_after_s, _SHORTEST_START_STALL_S)
    watch = StartWatch(advanced_s=run.now_s(), computed_s=run.now_s())
    log, meter = run.log, run.meter
    written_bytes = 0
    try:
        while not ready.done():
            meter.sample(run.context.pids())
            # vLLM downloads without a word, once it has begun to load. Only the bytes that it writes tell.
            if (log.phase, log.percent) != (Phase.WEIGHTS, None):
                written_bytes = meter.disk_written_bytes
            elif meter.disk_written_bytes - written_bytes > _BYTES_OF_A_DOWNLOAD:
                log.enter(Phase.DOWNLOAD)
            effort = Effort(
                log.phase, log.percent, log.start_steps, meter.cpu_s, meter.moved_bytes, meter.resident_bytes
            )
            watch = observe(watch, effort, run.now_s())
            if is_stuck(watch, run.now_s(), limit_s):
                await _fail_as_stuck(run, endpoint, run.now_s() - watch.advanced_s)
                return
            await asyncio.wait([ready], timeout=min(limit_s / 8, 2))
        ready.result()
    finally:
        ready.cancel()


async def _fail_as_stuck(run: Run, endpoint: Endpoint, still_s: float) -> None:
    log = run.log
    place = f"{log.phase}" if log.percent is None else f"{log.phase} {log.percent:.0f}%"
    remedy = {
        Phase.WEIGHTS: "Check the disk and the free memory. Some loaders hang on some models: try another.",
        Phase.DOWNLOAD: "Check the network and the disk's free space.",
    }.get(log.phase, f"Check that it is meant to serve at {endpoint.url}{run.ready_path or ''}.")
    await run.fail_as_hung(
        f"its start made no progress for {duration_text(still_s)}, at: {place}",
        [f"its last line: {line[:300]}" for line in log.suspect_lines()[-1:]],
        f"{remedy} If it only needs longer, raise health.start_stall_after.",
    )


async def _become_ready(run: Run, endpoint: Endpoint, prober: Prober) -> None:
    if run.worker.port is None:
        await asyncio.sleep(_SETTLE_S)
        return
    began_s = time.monotonic()
    while await _is_a_strangers_port(run, endpoint) or not await answers(run, endpoint):
        # A quick server is noticed quickly, and a long load is not pestered.
        await asyncio.sleep(min(0.05 + (time.monotonic() - began_s) / 20, 1))
    if run.health.known_answer and run.kinds and not run.on_demand:
        run.log.enter(Phase.CHECK)
        await _check_first_answer(run, prober)


async def _is_a_strangers_port(run: Run, endpoint: Endpoint) -> bool:
    """Some engines bind only after their load. Whoever takes the port meanwhile must not get their key."""
    port = run.worker.port
    if not (port and endpoint.sends_key and port_is_taken(run.worker.host, port)):
        return False
    # Root holds the ports that Docker publishes.
    trusted = {0, os.geteuid(), *user_ids(run.context.pids())}
    return bool(await asyncio.to_thread(listening_users, port) - trusted)


async def answers(run: Run, endpoint: Endpoint) -> bool:
    """Whether its readiness route answers or, where it has none, its port accepts."""
    if run.ready_path:
        return (await endpoint.ask(run.ready_path, timeout_s=_ROUTE_TIMEOUT_S)).status // 100 == 2
    try:
        async with asyncio.timeout(_ROUTE_TIMEOUT_S):
            _, writer = await asyncio.open_connection(run.worker.host, run.worker.port)
    except OSError:
        return False
    writer.close()
    return True


async def _check_first_answer(run: Run, prober: Prober) -> None:
    errors = 0
    for _ in range(ERRORS_OF_A_BROKEN_ENGINE):
        outcome = await prober.known_answer()
        if isinstance(outcome, Diagnosis):
            run.fail(outcome)
            return
        if outcome.probe is Probe.ANSWERED:
            return
        errors += outcome.probe is Probe.ERRED
        if 400 <= outcome.reply.status < 500 and outcome.reply.status != 429:
            break
        await asyncio.sleep(0.5)
    assert not isinstance(outcome, Diagnosis)
    if errors == ERRORS_OF_A_BROKEN_ENGINE:
        run.fail_as_broken(outcome)
    elif outcome.reply.status in (401, 403):
        variable = run.engine.key_variable
        where = f"as {variable} in {run.context.name}.env" if variable else "with --api-key"
        run.warn(
            "unchecked",
            f"it refuses our requests ({outcome.status}), so we cannot probe it. Give its key {where}.",
        )
    else:
        run.warn("unchecked", f"its output is unchecked: our question got {outcome.status}", reply=outcome)
