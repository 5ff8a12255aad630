"""The [guard] table of the settings."""

from typing import Annotated, Literal

from spark_agent.config.fields import AnyCase, Section
from spark_agent.model.roster import GuardSettings


class Guard(Section):
    mode: Annotated[Literal["enforce", "observe"], AnyCase] = "enforce"
    """`observe` reports what the guard would do, and neither pauses nor kills."""
    pause: bool = True
    """Pause a fast grower before killing it."""
    protect: tuple[str, ...] = ()
    """Containers, services and programs that the guard never touches."""

    def for_guard(self) -> GuardSettings:
        return GuardSettings(mode=self.mode, pause=self.pause, protect=self.protect)
