"""Who is connected to a server."""

import contextlib

_ESTABLISHED = "01"


def clients_of(pid: int, port: int) -> set[str]:
    """The far ends of the open IPv4 connections to a port, in that process's own network."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/net/tcp") as table:
        rows = (line.split() for line in table if f":{port:04X} " in line)
        return {row[2] for row in rows if row[1].endswith(f":{port:04X}") and row[3] == _ESTABLISHED}
    return set()
