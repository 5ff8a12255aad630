"""The newest samples of this boot's flight record, without reading the whole of it."""

import contextlib
import os
import time

from spark_agent.host.flight_record import FlightSample, parse_record, record_files, this_boot_id
from spark_agent.host.paths import Paths

_SAMPLE_BYTES = 2048  # generous: a sample with a dozen consumers
_FRESH_S = 15


def recent(paths: Paths, seconds: float) -> list[FlightSample]:
    """Oldest first. Their `workers` are not filled in."""
    wanted_bytes, data = round((seconds + 2) * _SAMPLE_BYTES), b""
    for path in reversed(record_files(paths, this_boot_id())):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - wanted_bytes + len(data), 0))
            data = file.read() + data
        if len(data) >= wanted_bytes:
            break
    since_s = time.monotonic() - seconds
    return [sample for sample in parse_record(data) if sample.at_monotonic_s >= since_s]


def latest(paths: Paths) -> FlightSample | None:
    """None if the guard has not written of late: an old temperature must not pass for the present one."""
    samples = recent(paths, _FRESH_S)
    return samples[-1] if samples else None
