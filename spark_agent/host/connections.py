"""The sockets that processes hold. Far cheaper than /proc/net/tcp, which walks the kernel's whole table."""

import contextlib
import os
from collections.abc import Iterable


def open_sockets(pids: Iterable[int]) -> set[str]:
    found = set()
    for pid in pids:
        with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
            for descriptor in descriptors:
                with contextlib.suppress(OSError):
                    found.add(os.readlink(descriptor))
    return {target for target in found if target.startswith("socket:")}
