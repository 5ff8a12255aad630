"""Telling the owner what the self-test found."""

import structlog

from spark_agent.model.causes import Cause, Diagnosis
from spark_agent.model.selftest import Check, Outcome
from spark_agent.supervisor.duty import Agent, Objection

log = structlog.get_logger()
_LEVELS = {Outcome.FAIL: "error", Outcome.DEGRADED: "warning", Outcome.INCONCLUSIVE: "warning"}


def announce(agent: Agent, decider: Check, summary: str) -> None:
    text = f"GPU self-test {summary}. {decider.remedy}".rstrip()
    getattr(log, _LEVELS.get(decider.outcome, "info"))(text, kind="selftest", outcome=decider.outcome.value)
    if decider.outcome is Outcome.FAIL:
        agent.record(_diagnosis(decider, decider.remedy))


def hold(failure: Check) -> Objection:
    again = "spark-agent selftest --images" if failure.name == "image" else "spark-agent selftest"
    remedy = f"{failure.remedy} The hold ends when `{again}` no longer fails, or selftest.required is off."
    return Objection("a GPU self-test that does not fail", _diagnosis(failure, remedy))


def _diagnosis(failure: Check, remedy: str) -> Diagnosis:
    summary = f"the GPU self-test failed ({failure.name})"
    return Diagnosis(Cause.HOST_FAULT, summary, (failure.detail,), remedy, restart_helps=False)
