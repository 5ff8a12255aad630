"""Filing incidents, in the database and in the journal."""

import time
from collections.abc import Sequence

import structlog

from spark_agent.model.causes import Diagnosis
from spark_agent.store.incidents import Incident, facts_of
from spark_agent.store.state import Store

log = structlog.get_logger()
TAIL_LINES = 200
_TAIL_CHARACTERS = 48_000


def record(
    store: Store,
    worker: str | None,
    diagnosis: Diagnosis,
    outcome: str = "",
    *,
    exit_code: int | None = None,
    log_tail: Sequence[str] = (),
    memory: Sequence[object] = (),
    at_unix_s: float | None = None,
) -> Incident:
    """Returns the facts, which any user may see."""
    tail = "\n".join(log_tail)[-_TAIL_CHARACTERS:].splitlines()
    incident = store.add_incident(
        {
            "at": at_unix_s or time.time(),
            "worker": worker,
            "cause": diagnosis.cause.value,
            "summary": diagnosis.summary,
            "remedy": diagnosis.remedy,
            "exit_code": exit_code,
            "outcome": outcome,
            "evidence": list(diagnosis.evidence),
            "log_tail": tail,
            "memory": list(memory),
        }
    )
    summary = diagnosis.summary.rstrip(".")
    what = summary if worker is None or summary.startswith(f"{worker} ") else f"{worker}: {summary}"
    sentences = [f"{what} ({diagnosis.cause}, incident {incident['id']}).", diagnosis.remedy]
    if outcome:
        sentences.insert(1, f"{outcome[0].upper()}{outcome[1:]}.")
    message = " ".join(filter(None, sentences))
    log.error(message, worker=worker, kind="incident", cause=diagnosis.cause, incident=incident["id"])
    return facts_of(incident)
