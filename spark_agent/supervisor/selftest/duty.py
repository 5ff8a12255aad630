import asyncio
from collections.abc import Mapping
from typing import Any

from spark_agent.config.worker import Worker
from spark_agent.supervisor.duty import Agent, Objection


class SelftestDuty:
    name = "selftest"

    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    async def run(self) -> None:
        await asyncio.Event().wait()

    def view(self) -> Mapping[str, Any]:
        return {"outcome": "skipped", "summary": "skipped: no test has run", "well": True}

    def objection(self, worker: Worker) -> Objection | None:
        return None
