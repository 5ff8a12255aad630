"""Which NVIDIA driver is installed, told from files alone: a call into the driver could hang."""

import functools
import os
import re
from pathlib import Path

LIBRARY = "libcuda.so.1"
_GB10_PCI_ID = ("0x10de", "0x2e12")


def identity() -> str | None:
    """Changes when the library or the loaded kernel module does. None if there is no library."""
    found = next((path for path in _places() if os.path.exists(path)), None)
    if found is None:
        return None
    library = os.path.basename(os.path.realpath(found)).removeprefix("libcuda.so.")
    module = _text(Path("/sys/module/nvidia/version"))
    return library if module == library else f"{library} (kernel module: {module or 'none'})"


@functools.cache
def is_spark() -> bool:
    return any(
        (_text(device / "vendor"), _text(device / "device")) == _GB10_PCI_ID
        for device in Path("/sys/bus/pci/devices").glob("*")
    )


def _places() -> list[str]:
    """Where the dynamic loader would look."""
    places = [f"{folder}/{LIBRARY}" for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder]
    if LIBRARY in (cache := _text(Path("/etc/ld.so.cache"))):
        places += re.findall(rf"\0(/[^\0]*/{re.escape(LIBRARY)})(?=\0)", cache)
    return places


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
