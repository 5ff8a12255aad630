"""As much of CUDA's driver API as the test needs. Only the test's child process may load it."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from ctypes import byref, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import NamedTuple

from spark_agent.model.selftest import Gpu
from spark_agent.selftest.driver import LIBRARY

_SM_COUNT, _L2_BYTES, _MAJOR, _MINOR = 16, 38, 75, 76
_STACK_LIMIT = 0


class CudaError(Exception):
    def __init__(self, call: str, code: int, name: str) -> None:
        super().__init__(f"{call} gave {name} ({code})")
        self.code = code


class Buffer(NamedTuple):
    address: int
    size: int


class Device:
    """The first GPU. Arguments go as ctypes values throughout, so that none is cut to a C int."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL(LIBRARY)
        self._call("cuInit", c_uint(0))
        self._device = c_int()
        self._call("cuDeviceGet", byref(self._device), c_int(0))
        name = ctypes.create_string_buffer(256)
        self._call("cuDeviceGetName", name, c_int(len(name)), self._device)
        self.capability = major, minor = self._attribute(_MAJOR), self._attribute(_MINOR)
        self.gpu = Gpu(name.value.decode(errors="replace"), f"{major}.{minor}", self._attribute(_SM_COUNT))
        self.l2_bytes = self._attribute(_L2_BYTES)
        self._began, self._ended = c_void_p(), c_void_p()

    def open(self) -> None:
        context = c_void_p()
        self._call("cuDevicePrimaryCtxRetain", byref(context), self._device)
        self._call("cuCtxSetCurrent", context)
        # A context reserves 1 KiB of stack for every thread that the GPU can hold. These kernels use none.
        with contextlib.suppress(CudaError):
            self._call("cuCtxSetLimit", c_int(_STACK_LIMIT), c_size_t(0))
        for event in self._began, self._ended:
            self._call("cuEventCreate", byref(event), c_uint(0))

    def load(self, cubin: bytes) -> c_void_p:
        module = c_void_p()
        self._call("cuModuleLoadData", byref(module), ctypes.c_char_p(cubin))
        self.kernel(module, "gemm")  # with lazy loading, a cubin that does not fit may be refused only here
        return module

    def kernel(self, module: c_void_p, name: str) -> c_void_p:
        function = c_void_p()
        self._call("cuModuleGetFunction", byref(function), module, ctypes.c_char_p(name.encode()))
        return function

    @contextlib.contextmanager
    def buffer(self, size: int, content: bytes = b"") -> Iterator[Buffer]:
        address = c_uint64()
        self._call("cuMemAlloc_v2", byref(address), c_size_t(size))
        try:
            if content:
                self._call("cuMemcpyHtoD_v2", address, ctypes.c_char_p(content), c_size_t(len(content)))
            yield Buffer(address.value, size)
        finally:
            self._library.cuMemFree_v2(address)  # after a fault this fails too, and must not hide the fault

    def poison(self, *buffers: Buffer) -> None:
        """All ones: a NaN, and no SM's id. So a kernel that never ran cannot pass."""
        for address, size in buffers:
            self._call("cuMemsetD8_v2", c_uint64(address), ctypes.c_ubyte(0xFF), c_size_t(size))

    def launch(self, kernel: c_void_p, blocks: int, threads: int, *arguments: Buffer | int) -> None:
        values = [c_uint64(a.address) if isinstance(a, Buffer) else c_uint(a) for a in arguments]
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        grid_and_block = map(c_uint, (blocks, 1, 1, threads, 1, 1))
        self._call("cuLaunchKernel", kernel, *grid_and_block, c_uint(0), None, pointers, None)

    def copy(self, to: int, source: int, size: int) -> None:
        self._call("cuMemcpyDtoD_v2", c_uint64(to), c_uint64(source), c_size_t(size))

    def read(self, buffer: Buffer) -> bytes:
        self._call("cuCtxSynchronize")
        data = ctypes.create_string_buffer(buffer.size)
        self._call("cuMemcpyDtoH_v2", data, c_uint64(buffer.address), c_size_t(buffer.size))
        return data.raw

    def time_s(self, work: Callable[[], object], times: int = 1) -> float:
        """By the GPU's own timer."""
        self._call("cuEventRecord", self._began, None)
        for _ in range(times):
            work()
        self._call("cuEventRecord", self._ended, None)
        self._call("cuEventSynchronize", self._ended)
        elapsed_ms = c_float()
        self._call("cuEventElapsedTime", byref(elapsed_ms), self._began, self._ended)
        return elapsed_ms.value / 1000

    def _attribute(self, number: int) -> int:
        value = c_int()
        self._call("cuDeviceGetAttribute", byref(value), c_int(number), self._device)
        return value.value

    def _call(self, function: str, *arguments: object) -> None:
        if code := getattr(self._library, function)(*arguments):
            name = ctypes.c_char_p()
            self._library.cuGetErrorName(c_int(code), byref(name))
            raise CudaError(function, code, (name.value or b"an unknown error").decode())
