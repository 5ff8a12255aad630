import json
import os
import sys
from typing import Any

import click

from spark_agent.cli import client, screen
from spark_agent.cli.completion import worker_names
from spark_agent.cli.output import json_option, say_json
from spark_agent.host import compaction, guard_files, overview
from spark_agent.host.paths import Paths, for_client
from spark_agent.model.errors import BadInput, NoAgent

_PATIENCE_S = 5


@click.command("status")
@click.argument("name", required=False, shell_complete=worker_names)
@json_option
def command(name: str | None, as_json: bool) -> None:
    """Show the workers, memory, the guard, compaction and the self-test."""
    sys.exit(show(name, as_json=as_json))


def fetch() -> dict[str, Any]:
    try:
        return dict(client.call("status", _PATIENCE_S))
    except NoAgent as error:
        return _without_supervisor(for_client(), str(error))


def show(name: str | None, *, as_json: bool) -> int:
    """Returns the exit code."""
    status = fetch()
    running = status["supervisor"]["running"]
    if name is not None:
        known = [worker["name"] for worker in status["workers"]]
        if name not in known and running:
            raise BadInput(
                f"There is no worker named {name!r}. The workers are: {', '.join(known) or 'none'}."
            )
        status["workers"] = [worker for worker in status["workers"] if worker["name"] == name]
        status["well"] = running and status["workers"][0]["well"]
    if as_json:
        say_json(status)
    else:
        click.echo("\n".join(screen.lines(status, in_full=name is not None)))
    return NoAgent.exit_code if not running else 0 if status["well"] else 1


def _without_supervisor(paths: Paths, why: str) -> dict[str, Any]:
    guard, value = guard_files.read_status(paths), compaction.read_proactiveness()
    try:
        with open(overview.snapshot_path(paths)) as file:
            workers = json.load(file)["workers"]
    except (OSError, ValueError):
        workers = []
    usage = {c.name: c for c in guard.consumers if c.kind == "worker"} if guard else {}
    for worker in workers:
        now = usage.get(worker["name"])
        worker |= {"rates": {}, "memory_mib": now and now.usage_mib, "gpu_mib": now and now.gpu_mib}
        if worker["pid"] and not os.path.exists(f"/proc/{worker['pid']}"):
            worker |= {
                "state": "stopped",
                "pid": None,
                "since": None,
                "detail": "it has exited",
                "well": False,
            }
        elif worker["pid"]:
            worker["detail"] = "still running, unsupervised"
    return {
        "well": False,
        "supervisor": {"running": False, "version": None, "problems": [why]},
        "workers": workers,
        "memory": overview.memory_view(guard),
        "guard": overview.guard_view(guard, paths),
        "compaction": {
            "proactiveness": value,
            "summary": f"proactiveness {'unknown' if value is None else value}",
        },
        "selftest": {"outcome": None, "summary": "unknown"},
    }
