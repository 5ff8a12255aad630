"""Files of fixed-size slots, overwritten in place.

Their pages exist before they are needed, so a write allocates nothing: it works with /run full and with
memory exhausted. A slot is one line, `CHECKSUM JSON`, and the checksum exposes a read that met a write.
"""

import json
import os
from binascii import crc32
from typing import Any

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class SlotFile:
    def __init__(self, path: str, slot_bytes: int, slots: int = 1, mode: int = 0o644) -> None:
        self._slot_bytes, self._slots = slot_bytes, slots
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, mode)
        os.fchmod(self._descriptor, mode)
        size = os.fstat(self._descriptor).st_size
        os.pwrite(self._descriptor, b"\n" * (slot_bytes * slots - size), size)

    def write(self, value: object, index: int = 0) -> bool:
        """False if the value is too large."""
        body = _encode(value).encode()
        line = b"%08x %s\n" % (crc32(body), body)
        if len(line) > self._slot_bytes:
            return False
        os.pwrite(self._descriptor, line, index % self._slots * self._slot_bytes)
        return True


def read_slots(path: str, slot_bytes: int, slots: int = 1) -> list[bytes]:
    """The JSON of each slot that has been written."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return []
    try:
        for _ in range(3):
            data = os.pread(descriptor, slot_bytes * slots, 0)
            lines = [data[at : data.find(b"\n", at)] for at in range(0, len(data), slot_bytes)]
            whole = [line[9:] for line in lines if line and line[:8] == b"%08x" % crc32(line[9:])]
            if len(whole) == len(lines) - lines.count(b""):
                break
        return whole
    finally:
        os.close(descriptor)


def read_slot(path: str, slot_bytes: int) -> Any:
    """The value in a file of one slot, or None."""
    found = read_slots(path, slot_bytes)
    return json.loads(found[0]) if found else None
