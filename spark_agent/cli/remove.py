import click

from spark_agent.cli import client
from spark_agent.cli.completion import worker_names
from spark_agent.cli.output import json_option, say, say_json


@click.command("remove")
@click.argument("name", shell_complete=worker_names)
@json_option
def command(name: str, as_json: bool) -> None:
    """Stop a worker and forget it. Its files are renamed, not deleted, and its incidents stay."""
    removed = client.call("remove", None, name=name)
    if as_json:
        say_json(removed)
        return
    say(f"{name} is removed.")
    for path in removed["kept"]:
        say(f"Kept: {path}")
