"""Workers as `status --json` shows them. Any user may read these, so they quote no log and no command."""

import time
from typing import Any

from spark_agent.model.states import RUNNING, State
from spark_agent.model.text import duration_text, size_text
from spark_agent.policy.group import SILENCE_S
from spark_agent.supervisor.fleet import Fleet
from spark_agent.supervisor.group.rank import Rank
from spark_agent.supervisor.services import Services
from spark_agent.supervisor.worker import Supervised

View = dict[str, Any]
_UNWELL = (State.SUSPECT, State.BACKOFF, State.HELD)
_BLANK: View = {
    **dict.fromkeys(("engine", "runtime", "image", "host", "port", "pid", "since", "phase", "percent")),
    **dict.fromkeys(("memory_mib", "gpu_mib", "limit_mib", "last_cause", "last_incident", "config_error")),
    "restarts": 0,
    "failures": 0,
    "detail": "",
    "needs_restart": False,
    "rates": {},
    "warnings": [],
    "ranks": [],
}


def workers(services: Services, fleet: Fleet) -> list[View]:
    views = [worker(services, one, fleet.broken.get(name)) for name, one in fleet.workers.items()]
    views += [_never_loaded(name, error) for name, error in fleet.broken.items() if name not in fleet.workers]
    return sorted(views, key=lambda view: view["name"])


def _never_loaded(name: str, error: str) -> View:
    facts = {"last_cause": "bad-config", "config_error": error, "detail": "its file is broken", "well": False}
    return {"name": name, "state": State.HELD, **_BLANK, **facts}


def worker(services: Services, one: Supervised, config_error: str | None) -> View:
    life, watched, spec = one.life, one.watched, one.running_spec
    view: View = {
        "name": one.name,
        "state": life.state,
        **_BLANK,
        "engine": spec.engine,
        "runtime": services.runtimes.of(spec).name,
        "image": spec.image,
        "host": spec.host,
        "port": spec.port,
        "since": round(time.time() - (time.monotonic() - life.since_s)),
        "limit_mib": spec.memory.limit_mib,
        "restarts": life.restarts,
        "failures": life.failures,
        "last_cause": one.last_incident["cause"] if one.last_incident else None,
        "last_incident": one.last_incident,
        "config_error": config_error,
        "detail": _detail(one),
        "ranks": one.group_view()["ranks"],
        "well": life.state not in _UNWELL and not config_error,
    }
    if one.gate and one.gate.pulling:
        view |= {"phase": "pull", "percent": one.gate.pull_percent}
    if watched and watched.run.instance.alive:
        view |= {"pid": watched.run.instance.pid, "needs_restart": watched.outdated}
        if consumer := watched.run.consumer:
            view |= {"memory_mib": consumer.usage_mib, "gpu_mib": consumer.gpu_mib}
        if life.state in RUNNING:
            view |= watched.monitor.view()
    return view


def rank(one: Rank) -> View:
    """The whole group, as its head last described it."""
    described: View = {
        key: one.group[key]
        for key in ("state", "engine", "restarts", "last_cause", "ranks")
        if key in one.group
    }
    view: View = {
        "name": one.name,
        "state": State.WAITING,
        **_BLANK,
        **described,
        "detail": f"its head is {one.head}",
    }
    silent_s = time.monotonic() - one.heard_s
    if silent_s > SILENCE_S or not described:
        view |= {
            "ranks": [],
            "detail": f"no word from its head, {one.head}, for {duration_text(round(silent_s))}",
        }
        view["state"] = (
            State.WAITING if not one.watched else State.SUSPECT if one.is_serving else State.STARTING
        )
    if one.watched and (run := one.watched.run).instance.alive:
        view |= {"pid": run.instance.pid, "memory_mib": run.consumer.usage_mib if run.consumer else None}
    return view | {"well": view["state"] not in _UNWELL}


def _detail(one: Supervised) -> str:
    life = one.life
    if life.state is State.WAITING and one.gate:
        return f"for {one.gate.claim.reason}"
    if life.state is State.BACKOFF and life.deadline_s is not None:
        return f"next try in {duration_text(round(life.deadline_s - time.monotonic()))}"
    if life.state is State.DRAINING and one.watched and one.watched.run.missing_mib:
        return f"{size_text(one.watched.run.missing_mib)} of its memory is not back yet"
    if life.state is State.SUSPECT:
        return one.suspicion
    if one.running_spec.watch and not one.running_spec.watch.can_restart:
        return "watched: the agent only reports on it"
    return f"cannot start again: waiting for {one.cannot_start}" if one.cannot_start else ""
