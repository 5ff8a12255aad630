"""Running the test in a child with a deadline. This side never loads the driver, so it cannot hang."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import psutil

from spark_agent.host import descriptors
from spark_agent.model.selftest import Check, Gpu, Outcome, Report, Speed
from spark_agent.model.text import duration_text, size_text
from spark_agent.policy.selftest import with_blame
from spark_agent.selftest import driver

# The test's 512 MiB must leave a box that serves with little to spare well clear of the guard's last floor.
_LEAST_AVAILABLE_MIB = 2048
_REAP_S = 2.0
_HUNG = "Look for Xid lines in journalctl -k. If nvidia-smi hangs too, reboot."


@dataclass
class _Told:
    """What the child has said so far."""

    step: str | None = "driver"  # None once it is done
    checks: list[Check] = field(default_factory=list)
    gpu: Gpu | None = None
    speed: Speed | None = None
    last_words: str = ""

    def hear(self, line: str) -> None:
        message = None
        with contextlib.suppress(ValueError):
            message = json.loads(line)
        match message:
            case {"step": step}:
                self.step = step
            case {"check": check}:
                self.checks.append(Check.from_json(check))
            case {"gpu": gpu}:
                self.gpu = Gpu(**gpu)
            case {"speed": speed}:
                self.speed = Speed(**speed)
            case _:
                self.last_words = line.strip()[:300] or self.last_words


class Runner:
    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None

    async def run(
        self, deadline_s: float, serving: str | None = None, history: Sequence[Report] = ()
    ) -> Report:
        """`serving` says why speed must not be measured."""
        began_s, identity, told = time.monotonic(), driver.identity(), _Told()
        if obstacle := self._obstacle(identity):
            told.checks.append(obstacle)
        else:
            request = {
                "deadline_s": deadline_s,
                "serving": serving,
                "history": [r.to_json() for r in history],
            }
            try:
                await self._run_child(json.dumps(request), deadline_s, told)
            except OSError as error:
                detail = f"the test could not be started: {error}"
                told.checks.append(Check("driver", Outcome.INCONCLUSIVE, detail, passing_trouble=True))
        took_s = round(time.monotonic() - began_s, 2)
        return Report(with_blame(told.checks), identity, told.gpu, told.speed, round(time.time(), 3), took_s)

    def _obstacle(self, identity: str | None) -> Check | None:
        if identity is None and driver.is_spark():
            detail = f"this is a DGX Spark, but the driver's {driver.LIBRARY} is missing"
            return Check(
                "driver", Outcome.FAIL, detail, "Install NVIDIA's driver or finish its update; reboot."
            )
        if identity is None:
            return Check("driver", Outcome.SKIPPED, "no NVIDIA driver is installed")
        if self._child and self._child.poll() is None:
            detail = f"the last test (process {self._child.pid}) is still stuck in the driver"
            return Check("driver", Outcome.INCONCLUSIVE, detail, _HUNG, passing_trouble=True)
        available_mib = psutil.virtual_memory().available / 2**20
        if available_mib < _LEAST_AVAILABLE_MIB:
            detail = f"only {size_text(available_mib)} of memory is available, too little to risk the test"
            return Check("driver", Outcome.SKIPPED, detail, passing_trouble=True)
        return None

    async def _run_child(self, request: str, deadline_s: float, told: _Told) -> None:
        # Not asyncio's subprocess, which waits for its child even when that cannot be killed.
        with open(descriptors.memfd_create("selftest-request"), "w+") as stdin:
            stdin.write(request)
            stdin.seek(0)
            self._child = child = subprocess.Popen(
                [sys.executable, "-P", "-m", "spark_agent.selftest.child"],
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,
            )
        try:
            async with asyncio.timeout(deadline_s):
                await _listen(child, told)
                await _ended(child)
            code = child.returncode
            how = f"was ended by signal {-code}" if code < 0 else f"ended with exit code {code}"
            problem = f"the test {how}" + (f": {told.last_words}" if told.last_words else "")
        except TimeoutError:
            problem = f"no answer within {duration_text(deadline_s)}, so the test was killed"
        finally:
            child.kill()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(_ended(child), _REAP_S)
        if told.step:
            told.checks.append(Check(told.step, Outcome.INCONCLUSIVE, problem, _HUNG))


async def _listen(child: subprocess.Popen[bytes], told: _Told) -> None:
    lines = asyncio.StreamReader()
    pipe, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(lines), child.stdout
    )
    with contextlib.closing(pipe):
        async for line in lines:
            told.hear(line.decode(errors="replace"))


async def _ended(child: subprocess.Popen[bytes]) -> None:
    while child.poll() is None:
        await asyncio.sleep(0.01)
