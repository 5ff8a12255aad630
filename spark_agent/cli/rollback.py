import click

from spark_agent.cli import client
from spark_agent.cli.completion import worker_names
from spark_agent.cli.following import no_wait_option, timeout_option, until_ready
from spark_agent.cli.output import json_option, say, say_json


@click.command("rollback")
@click.argument("name", shell_complete=worker_names)
@no_wait_option
@timeout_option
@json_option
def command(name: str, no_wait: bool, timeout_s: float | None, as_json: bool) -> None:
    """Return to the last configuration that became ready, with its image, and start it.

    The edit is kept beside the worker file. The secrets file is not changed.
    """
    reply = client.call("rollback", None, name=name)
    say("\n".join(reply["said"]), err=as_json)
    if not no_wait:
        until_ready(name, timeout_s, as_json=as_json, since=reply["worker"])
    elif as_json:
        say_json(reply["worker"])
