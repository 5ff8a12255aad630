"""What the owner is told while away from the box."""

from enum import StrEnum
from typing import NamedTuple


class Topic(StrEnum):
    """The gravest first: a group of alerts takes its title from the first that it holds."""

    HOST = "host"
    HOLD = "hold"
    KILL = "kill"
    SELFTEST = "selftest"
    FAILURE = "failure"
    AGENT = "agent"
    MEMORY = "memory"
    SLOWDOWN = "slowdown"
    HOST_WARNING = "host-warning"
    RECOVERY = "recovery"


class Alert(NamedTuple):
    at_unix_s: float
    topic: Topic
    subject: str  # what is in trouble; a recovery ends the trouble of the same subject
    headline: str
    text: str
