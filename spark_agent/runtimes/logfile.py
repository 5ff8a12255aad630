"""The output of a worker on the host.

It goes to a file: a pipe would break when the agent restarts, and the journal holds back progress bars.
"""

import asyncio
import codecs
import contextlib
import mmap
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Self

from asyncinotify import Inotify, Mask

from spark_agent.host.paths import Paths

_CHUNK_BYTES = 64 * 1024
_RECENT_BYTES = 256 * 1024
# The file never takes much more than twice this on disk, and the reader never lags by more.
_KEPT_BYTES = 8 * 2**20
_GATHER_S = 0.02
_POLL_S = 0.1


class LogFile:
    def __init__(self, path: Path, *, ours: bool) -> None:
        """Somebody else's file is never changed, and what it holds already may be from an earlier run."""
        self.path, self._ours = path, ours
        self._complete = False
        self._grown = asyncio.Event()

    @classmethod
    def of(cls, paths: Paths, name: str) -> Self:
        """A run that starts on a full disk logs to RAM, since many programs die of a failed write."""
        on_disk, in_ram = (folder / f"{name}.log" for folder in _folders(paths))
        is_in_ram = in_ram.exists() or (not on_disk.exists() and _is_full(paths.state))
        return cls(in_ram if is_in_ram else on_disk, ours=True)

    @classmethod
    def behind(cls, paths: Paths, link: Path) -> Self:
        """A watched server's log. One that we restarted writes to a file of ours, which needs trimming."""
        for path in (path for folder in _folders(paths) for path in folder.glob("*.restart*.log")):
            with contextlib.suppress(OSError):
                if path.samefile(link):
                    return cls(path, ours=True)
        return cls(link, ours=False)

    def create(self) -> None:
        self.path.parent.mkdir(mode=0o700, exist_ok=True)
        self.remove()
        self.path.touch(mode=0o600)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)

    def complete(self) -> None:
        self._complete = True
        self._grown.set()

    async def follow(self) -> AsyncIterator[str]:
        try:
            if not self.path.is_file():
                return
            file = os.open(self.path, os.O_RDWR if self._ours else os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            return
        watcher = asyncio.create_task(self._watch())
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        offset, freed, reach = 0, 0, _RECENT_BYTES if self._ours else 0
        try:
            while True:
                self._grown.clear()
                complete, size = self._complete, os.fstat(file).st_size
                # A file that shrank was truncated, by the owner or by a shell's `>/dev/stdout`.
                offset, freed = (max(offset, size - reach), freed) if size >= offset else (0, 0)
                reach = _KEPT_BYTES
                data = os.pread(file, _CHUNK_BYTES, offset)
                offset += len(data)
                if self._ours and offset - freed > 2 * _KEPT_BYTES:
                    freed = _free(file, offset - _KEPT_BYTES)
                if data:
                    yield decoder.decode(data)
                elif complete:
                    return
                else:
                    await self._grown.wait()
                await asyncio.sleep(0 if offset < size or self._complete else _GATHER_S)
        finally:
            watcher.cancel()
            os.close(file)

    async def _watch(self) -> None:
        with contextlib.suppress(OSError), Inotify() as inotify:
            inotify.add_watch(self.path, Mask.MODIFY)
            while True:
                self._grown.set()
                await asyncio.sleep(_GATHER_S)  # meanwhile the kernel merges further events into one
                await inotify.get()
        while True:  # the user's inotify instances are used up
            self._grown.set()
            await asyncio.sleep(_POLL_S)


def _folders(paths: Paths) -> tuple[Path, Path]:
    return Path(paths.state, "logs"), Path(paths.run, "logs")


def _is_full(folder: str) -> bool:
    try:
        disk = os.statvfs(folder)
    except OSError:
        return False
    return disk.f_bavail * disk.f_frsize < 2 * _KEPT_BYTES


def _free(file: int, length: int) -> int:
    """Give back the disk blocks of the file's head. Unlike rotation, this loses no new line."""
    try:
        with mmap.mmap(file, length - length % mmap.PAGESIZE) as head:
            head.madvise(mmap.MADV_REMOVE)
    except (OSError, ValueError):  # a file system without holes
        os.ftruncate(file, 0)
    return length
