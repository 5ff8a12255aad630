"""This boot, and what may not have come up yet."""

import functools
import os
import socket
import time
from pathlib import Path

import psutil

# After this long a missing network is taken to be the owner's choice.
_NETWORK_PATIENCE_S = 120
_LOCAL_INTERFACES = ("lo", "docker", "br-", "veth", "virbr")


@functools.cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


@functools.cache
def _has_nvidia_gpu() -> bool:
    for device in Path("/sys/bus/pci/devices").glob("*"):
        try:
            if (device / "vendor").read_text() == "0x10de\n" and (device / "class").read_text()[:4] == "0x03":
                return True
        except OSError:
            continue
    return False


def gpu_is_late() -> bool:
    return _has_nvidia_gpu() and not os.path.exists("/dev/nvidiactl")


def network_is_late() -> bool:
    if time.clock_gettime(time.CLOCK_BOOTTIME) > _NETWORK_PATIENCE_S:
        return False
    return not any(
        address.family == socket.AF_INET
        for name, addresses in psutil.net_if_addrs().items()
        if not name.startswith(_LOCAL_INTERFACES)
        for address in addresses
    )
