"""The [guard] table of the settings."""

from typing import Annotated, Literal

from pydantic import Field

from spark_agent.config.fields import AnyCase, Seconds, Section, SizeMib
from spark_agent.model.roster import GuardSettings

_DEFAULT = GuardSettings()


class Guard(Section):
    mode: Annotated[Literal["enforce", "observe"], AnyCase] = "enforce"
    """`observe` reports what the guard would do, and neither pauses nor kills."""
    pause: bool = True
    """Pause a fast grower before killing it. Without the pause, a fast load that would have stopped dies."""
    protect: tuple[str, ...] = ()
    """Workers, containers, services and programs that the guard never touches. `*` matches any text."""
    last_floor_mib: SizeMib | None = Field(None, alias="last_floor")
    """Under this much MemAvailable, something dies. Default: 1 GiB on a Spark, scaled with MemTotal."""
    start_floor_mib: SizeMib | None = Field(None, alias="start_floor")
    """A start that goes under this while well past its plan is killed. Default: 12,000 MiB, scaled."""
    start_swap_mib: SizeMib | None = Field(None, alias="start_swap")
    """A start that takes swap up by this much is killed. Default: 8,000 MiB, scaled."""
    plan_margin_mib: SizeMib | None = Field(None, alias="plan_margin")
    """How far past its plan is well past. Default: 15 GiB, scaled."""
    fall_floor_mib: SizeMib | None = Field(None, alias="fall_floor")
    """A paused grower that still grows fast under this is killed. Default: 3 GiB, scaled."""
    fall_horizon_s: Seconds = Field(_DEFAULT.fall_horizon_s, alias="fall_horizon")
    """Pause a grower when, at the present rate, the last floor is this near."""
    thrash_floor_mib: SizeMib | None = Field(None, alias="thrash_floor")
    """Stalling counts as thrash only under this much MemAvailable. Default: 2 GiB, scaled."""
    thrash_pressure: float = Field(_DEFAULT.thrash_pressure, gt=0, le=100)
    """The box is stalled when `full avg10` in `/proc/pressure/memory` is above this."""
    thrash_after_s: Seconds = Field(_DEFAULT.thrash_after_s, alias="thrash_after")
    """How long the box may stay low and stalled."""

    def for_guard(self) -> GuardSettings:
        return GuardSettings(**{name: getattr(self, name) for name in GuardSettings._fields})
