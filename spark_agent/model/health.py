"""What a worker's monitor reports about one run."""

from dataclasses import dataclass

from spark_agent.model.causes import Diagnosis


@dataclass(frozen=True)
class Ready:
    """It serves: after its start, or again after being suspect."""


@dataclass(frozen=True)
class Suspect:
    reason: str


@dataclass(frozen=True)
class Failed:
    """It is of no more use, whether or not its process lives."""

    diagnosis: Diagnosis
    graceful: bool = False  # it still works well enough to save its state, so it gets the whole stop deadline


@dataclass(frozen=True)
class RestartDue:
    """A restart that is no failure, such as a scheduled one."""

    reason: str


HealthEvent = Ready | Suspect | Failed | RestartDue
