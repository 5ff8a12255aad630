import click

from spark_agent.cli.completion import worker_names
from spark_agent.cli.following import timeout_option, until_ready
from spark_agent.cli.output import json_option


@click.command("wait")
@click.argument("name", shell_complete=worker_names)
@timeout_option
@json_option
def command(name: str, timeout_s: float | None, as_json: bool) -> None:
    """Wait until a worker is ready. Exits with 1 if it is held or stopped instead."""
    until_ready(name, timeout_s, as_json=as_json)
