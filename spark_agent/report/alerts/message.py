"""Several alerts as one message."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from spark_agent.model.alerts import Alert, Topic

# Discord takes 2,000 characters. Apprise splits a message for the few services that take fewer.
_LONGEST_BODY = 1800
_WARNINGS = (Topic.MEMORY, Topic.SLOWDOWN, Topic.HOST_WARNING)
_SAME_DAY_S = 12 * 3600


class Message(NamedTuple):
    title: str
    body: str
    severity: str  # one of Apprise's types: failure, warning, success or info


def compose(hostname: str, waiting: Sequence[Alert], dropped: int, now_unix_s: float) -> tuple[Message, int]:
    """The oldest alerts that fit in one message, and how many they are."""
    lines = [f"{dropped} older alerts were dropped; see: spark-agent incidents"] if dropped else []
    group: list[Alert] = []
    for alert in waiting:
        form = "%H:%M:%S" if abs(now_unix_s - alert.at_unix_s) < _SAME_DAY_S else "%Y-%m-%d %H:%M:%S"
        line = f"{time.strftime(form, time.localtime(alert.at_unix_s))} {alert.text}"
        if group and len("\n".join([*lines, line])) > _LONGEST_BODY:
            break
        lines.append(line)
        group.append(alert)
    standing = [alert for at, alert in enumerate(group) if not _is_over(alert, group[at:])]
    gravest = min(reversed(standing or group), key=lambda alert: list(Topic).index(alert.topic))
    title = f"{hostname}: {gravest.headline}"
    if not standing and gravest.topic is not Topic.RECOVERY:
        title += ", now recovered"
    if others := {alert.subject or alert.headline for alert in group} - {gravest.subject or gravest.headline}:
        title += f", and {len(others)} more"
    severity = "success" if not standing else "warning" if gravest.topic in _WARNINGS else "failure"
    return Message(title, "\n".join(lines), severity), len(group)


def _is_over(alert: Alert, from_it_on: Sequence[Alert]) -> bool:
    return any(later.topic is Topic.RECOVERY and later.subject == alert.subject for later in from_it_on)
