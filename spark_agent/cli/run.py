import asyncio
import contextlib
import json
import os
import re
import threading
from typing import TYPE_CHECKING

import click

from spark_agent.cli import drill, logs, status
from spark_agent.cli.output import say
from spark_agent.host.paths import HOME_VARIABLE, for_agent
from spark_agent.model.errors import AgentError

if TYPE_CHECKING:
    from spark_agent.config.load import WorkerFile


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.argument("argv", nargs=-1, type=click.UNPROCESSED, metavar="[-- COMMAND...]")
@click.option("--drill", "with_drill", is_flag=True, help="Run the drill and show status, then keep running.")
@click.option("--service", is_flag=True, hidden=True)
@click.option("--restore-host", is_flag=True, hidden=True)
def command(argv: tuple[str, ...], with_drill: bool, service: bool, restore_host: bool) -> None:
    """Run the agent in the foreground.

    With a COMMAND, that is its one worker, and its output is shown. Ctrl-C stops workers that are plain
    processes; a second Ctrl-C kills them.
    """
    # Imported here, so that `spark-agent --help` stays quick.
    from spark_agent.report import journal
    from spark_agent.supervisor import process

    paths = for_agent()
    if paths.home:
        os.environ[HOME_VARIABLE] = paths.home
    only = _worker_of(argv) if argv else None
    journal.configure(to_journal=service)
    process.claim(paths)
    if restore_host:
        if (value := asyncio.run(process.restore_host(paths))) is not None:
            say(f"vm.compaction_proactiveness is back at {value}.")
        return

    def on_ready() -> None:
        if with_drill or only:
            threading.Thread(target=_show, args=(with_drill, only and only.name), daemon=True).start()

    asyncio.run(process.serve(paths, only, as_service=service, on_ready=on_ready))


def _worker_of(argv: tuple[str, ...]) -> "WorkerFile":
    from spark_agent.config.load import parse_worker
    from spark_agent.config.worker import NAME

    words, variables = list(argv), {}
    while len(words) > 1 and (assignment := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", words[0], re.DOTALL)):
        variables[assignment[1]] = assignment[2]
        del words[0]
    # One word with spaces is a whole command in quotes.
    value = words[0] if len(words) == 1 and not os.path.exists(words[0]) else words
    text = f"command = {json.dumps(value, ensure_ascii=False)}\n"
    # It inherits our environment, and the agent must know the key in there to probe it.
    variables |= {name: os.environ[name] for name in os.environ if name.endswith("_API_KEY")}
    worker = parse_worker("worker", text, "the command line", variables).worker
    name = os.path.basename(worker.command[0]) if worker.engine == "generic" else worker.engine
    return parse_worker(name if NAME.fullmatch(name) else "worker", text, "the command line", variables)


def _show(with_drill: bool, worker: str | None) -> None:
    """A client like any other, in a thread of the agent's process."""
    with contextlib.suppress(AgentError, OSError):
        if with_drill:
            drill.perform(as_json=False)
            say()
            status.show(None, as_json=False)
            say("\nThe agent keeps running. Ctrl-C stops it.")
        if worker:
            logs.show(worker, 1000, follow=True, prefix=f"{worker} | ")
