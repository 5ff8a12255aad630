"""The [watch] table of a worker file: a server that something else started."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from spark_agent.config.command import parse_command
from spark_agent.config.fields import Section


class Watch(Section):
    container: str | None = Field(None, pattern=r"^[A-Za-z0-9][\w.-]*$")
    """The container that it runs in. Without one, `command` identifies a process on the host."""
    restart: Annotated[tuple[str, ...], BeforeValidator(parse_command)] = ()
    """The owner's command that starts it again. It runs on the host, as `user` and in `workdir`."""
    through: Annotated[str, Field(pattern="^(docker|exec|)$")] = ""
    """Or `docker` to start the container again, `exec` to run `command` in it. Else it only reports."""
    log: str | None = Field(None, pattern=r"^/")
    """The file that it logs to, as it sees it. Default: wherever its output goes."""

    @property
    def can_restart(self) -> bool:
        return bool(self.restart or self.through)
