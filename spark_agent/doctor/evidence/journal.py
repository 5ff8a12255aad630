"""The system journal, which root and the groups adm and systemd-journal may read."""

import contextlib
import json
from typing import NamedTuple

from spark_agent.doctor.machine import Machine, NeedsRoot, TooSlow, Unknown


class Entry(NamedTuple):
    message: str
    at_boot_s: float
    at_unix_s: float
    boot_id: str


def journal(machine: Machine, *options: str) -> list[Entry]:
    """Oldest first."""
    answer = machine.run(
        "journalctl", "--system", "--no-pager", "--output=json", "--output-fields=MESSAGE", *options
    )
    if answer.exit_code is None:
        raise TooSlow("journalctl")
    if "insufficient permissions" in answer.errors:
        raise NeedsRoot("the journal")
    entries = []
    for line in answer.output.splitlines():
        with contextlib.suppress(ValueError, KeyError, TypeError):
            fields = json.loads(line)
            message = fields["MESSAGE"]  # a list of bytes, if it is not plain text
            entries.append(
                Entry(
                    message if isinstance(message, str) else bytes(message).decode(errors="replace"),
                    int(fields["__MONOTONIC_TIMESTAMP"]) / 1e6,
                    int(fields["__REALTIME_TIMESTAMP"]) / 1e6,
                    fields["_BOOT_ID"],
                )
            )
    if not entries and answer.errors.strip():
        raise Unknown(f"journalctl says: {answer.errors.strip().splitlines()[-1]}")
    return sorted(entries, key=lambda entry: entry.at_boot_s)
