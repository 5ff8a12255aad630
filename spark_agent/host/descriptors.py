"""System calls that some Pythons, such as conda-forge's, are built without."""

import ctypes
import os

_SYS_PIDFD_SEND_SIGNAL, _SYS_PIDFD_OPEN = 424, 434  # the same on x86-64 and arm64
_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def pidfd_open(pid: int) -> int:
    return _checked(_libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))))


def pidfd_send_signal(descriptor: int, number: int) -> None:
    _checked(_libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_SEND_SIGNAL, descriptor, number, 0, 0))))


def memfd_create(name: str) -> int:
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
