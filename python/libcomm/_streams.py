"""Orders CUDA streams, for an operation whose arrays are not all on one, and lends one."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_size_t, c_void_p
from typing import Protocol

from ._library import Error

# CU_STREAM_LEGACY: the array protocols forbid 0 as the default stream's name.
DEFAULT_STREAM = 1

_EVENT_DISABLE_TIMING = 2
_STREAM_NON_BLOCKING = 1
_ERROR_CUDA = 1


class Stream(Protocol):
    def __cuda_stream__(self) -> tuple[int, int]: ...


def handle_of(stream: int | Stream) -> int:
    if isinstance(stream, int):
        return stream or DEFAULT_STREAM
    if not hasattr(stream, "__cuda_stream__"):
        raise TypeError("stream must be a CUDA stream's handle, or have __cuda_stream__")
    return stream.__cuda_stream__()[1] or DEFAULT_STREAM


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise Error(f"the CUDA driver's {name} gave error {status}", _ERROR_CUDA)


def _enter_device(device: int, cleanup: ExitStack) -> None:
    context, previous = c_void_p(), c_void_p()
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    cleanup.callback(_call, "cuDevicePrimaryCtxRelease_v2", device)
    _call("cuCtxGetCurrent", byref(previous))
    _call("cuCtxSetCurrent", context)
    cleanup.callback(_call, "cuCtxSetCurrent", previous)


def order(device: int, first: int, then: int) -> None:
    """Makes the stream `then` wait for what is now in `first`. The host does not wait."""
    event = c_void_p()
    with ExitStack() as cleanup:
        _enter_device(device, cleanup)
        _call("cuEventCreate", byref(event), _EVENT_DISABLE_TIMING)
        cleanup.callback(_call, "cuEventDestroy_v2", event)
        _call("cuEventRecord", event, c_void_p(first))
        _call("cuStreamWaitEvent", c_void_p(then), event, 0)


@contextmanager
def scratch_byte(device: int) -> Iterator[tuple[int, int]]:
    """Gives a byte of GPU memory and a stream. Neither taking nor freeing them waits for the GPU."""
    address, stream = c_void_p(), c_void_p()
    with ExitStack() as cleanup:
        _enter_device(device, cleanup)
        _call("cuStreamCreate", byref(stream), _STREAM_NON_BLOCKING)
        cleanup.callback(_call, "cuStreamDestroy_v2", stream)
        _call("cuMemAllocAsync", byref(address), c_size_t(1), stream)
        cleanup.callback(_call, "cuMemFreeAsync", address, stream)
        yield address.value or 0, stream.value or 0
