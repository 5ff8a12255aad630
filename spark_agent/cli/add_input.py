"""From the options of `add` to a draft, asking the owner for what is missing."""

import dataclasses
import re
import sys
from collections.abc import Callable, Sequence

import click

from spark_agent.cli.output import paint
from spark_agent.config.importers import credentials, formats
from spark_agent.config.importers.draft import Draft, draft_of
from spark_agent.config.importers.existing import from_existing
from spark_agent.config.importers.launch import Launch
from spark_agent.config.importers.request import Owner, Request
from spark_agent.config.importers.variables_file import read_variables
from spark_agent.config.worker import NAME, VARIABLE_NAME
from spark_agent.model.errors import BadInput
from spark_agent.runtimes import docker_survey

Importer = Callable[[Request], Launch]
# As the launchers' own options call them.
_SHORT_KEYS = {"tp": "tensor_parallel", "pp": "pipeline_parallel", "gpu_mem": "gpu_memory_utilization"}


def settings_of(options: Sequence[str]) -> dict[str, object]:
    settings: dict[str, object] = {}
    for key, equals, value in (option.partition("=") for option in options):
        if not equals:
            raise BadInput("--set: write KEY=VALUE, such as port=8001")
        key = key.strip().replace("-", "_")
        settings[_SHORT_KEYS.get(key, key)] = value
    return settings


def variables_of(options: Sequence[str], files: Sequence[str], owner: Owner) -> dict[str, str]:
    def inherited(name: str) -> str:
        if name in owner.environment:
            return owner.environment[name]
        if sys.stdin.isatty():
            return _asked(name)
        why = "is not set, or sudo hides it" if owner.used_sudo else "is not set"
        raise BadInput(
            f"-e: {credentials.masked(name, ())} {why}; use NAME=VALUE, or sudo --preserve-env=NAME"
        )

    variables: dict[str, str] = {}
    for path in files:
        variables |= read_variables(owner.path(path), inherited)
    for name, equals, value in (option.partition("=") for option in options):
        if not VARIABLE_NAME.fullmatch(name):
            raise BadInput("-e: write NAME=VALUE, with a name of letters, digits and _")
        variables[name] = value if equals else inherited(name)
    return variables


def importer_of(path: str | None, container: str | None, words: Sequence[str]) -> Importer:
    if path and container:
        raise BadInput("--from and --from-container exclude each other; give one")
    if path:
        text, repairs = formats.read_source(path)

        def from_file(request: Request) -> Launch:
            launch = formats.from_text(text, path, request)
            launch.repairs |= repairs
            return launch

        return from_file
    if container:
        if not re.fullmatch(NAME.pattern + r"[\w.-]*", container):
            raise BadInput(f"--from-container: {container!r} is no container's name; see: docker ps -a")
        existing = docker_survey.describe(container)
        return lambda request: from_existing(existing, request)
    if not words:
        raise BadInput("Nothing to add. Give --from FILE, --from-container NAME, or a command after --.")
    return lambda request: formats.from_command_line(list(words), request)


def drafted(importer: Importer, request: Request, *, may_ask: bool) -> Draft:
    def attempt() -> Draft:
        fresh = dataclasses.replace(request, variables=dict(request.variables), substituted=set())
        try:
            return draft_of(importer(fresh), fresh)
        except BadInput as error:
            secrets = [
                value for name, value in request.variables.items() if credentials.is_secret(name, value)
            ]
            raise BadInput(credentials.masked(str(error), secrets)) from None

    draft = attempt()
    wanted = draft.unresolved + draft.placeholders
    # Nobody wants to type a token, and then hear that a mod is missing.
    if may_ask and sys.stdin.isatty() and wanted and len(wanted) == len(draft.launch.missing):
        request.variables |= {name: _asked(name) for name in wanted}
        return attempt()
    return draft


def _asked(name: str) -> str:
    is_secret = credentials.is_secret(name, "")
    question = f"{name} (not shown; empty for none)" if is_secret else name
    return str(click.prompt(paint(question), "", hide_input=is_secret, show_default=False, err=True)).strip()
