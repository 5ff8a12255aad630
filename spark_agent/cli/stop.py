import click

from spark_agent.cli import client
from spark_agent.cli.completion import worker_names
from spark_agent.cli.following import follow, no_wait_option, timeout_option
from spark_agent.cli.output import json_option, say, say_json


@click.command("stop")
@click.argument("name", shell_complete=worker_names)
@no_wait_option
@timeout_option
@json_option
def command(name: str, no_wait: bool, timeout_s: float | None, as_json: bool) -> None:
    """Stop a worker, and wait until its memory is back. It stays stopped after a reboot."""
    view = client.call("stop", name=name)
    if not no_wait:
        view = follow(
            name, lambda view: view["state"] not in ("stopping", "draining"), timeout_s, quiet=as_json
        )
    if as_json:
        say_json(view)
    else:
        say(f"{name} is {view['state']}.")
