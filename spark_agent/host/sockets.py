"""Unix socket addresses."""

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def short_address(path: str) -> Iterator[str]:
    """An address for `path` within the kernel's 108 bytes, however deep its folder lies."""
    folder = os.open(os.path.dirname(path), os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"
    finally:
        os.close(folder)
