"""Windows: memory of every rank, into which the others put data."""

from __future__ import annotations

import ctypes
import operator
import os
import weakref
from typing import Any

from ._communicator import Communicator, _operation, _Stream
from ._library import TYPES, call, wait_for

_NO_SIGNAL = -1
# The counts of an all-to-all-v may be on the GPU, so its elements cannot be recounted as bytes.
_TYPES_BY_BYTES = {1: "uint8", 2: "float16", 4: "uint32", 8: "uint64"}


def _destroy(handle: int, window: int, creator: int) -> None:
    if os.getpid() == creator:  # a forked child has only a copy
        call("window_destroy", handle, window)


class _Memory:
    """The library's window, which lives for as long as a Window or an array refers to this."""

    def __init__(self, comm: Communicator, nbytes: int) -> None:
        window = ctypes.c_void_p()
        wait_for("window_create", comm._live_handle(), None, nbytes, window)
        self.comm, self.handle = comm, window.value or 0
        weakref.finalize(self, _destroy, comm._handle, self.handle, os.getpid())
        comm._windows.add(self)


class _GpuBytes:
    def __init__(self, address: int, nbytes: int, memory: _Memory) -> None:
        self._memory = memory
        self.__cuda_array_interface__: dict[str, Any] = {
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 3,
        }


def _size(number: int, name: str) -> int:
    if not 0 <= operator.index(number) < 1 << 63:
        raise ValueError(f"{name} is {number}, but must be a number of bytes")
    return number


class Window:
    """Every rank of `comm` makes one together, and gets `nbytes` of zeroed memory for its part.

    Signals belong to the communicator, so its windows share them.
    """

    def __init__(self, comm: Communicator, nbytes: int) -> None:
        self.nbytes = _size(nbytes, "nbytes")
        self._comm = comm
        self._memory: _Memory | None = _Memory(comm, nbytes)

    def _live_memory(self) -> _Memory:
        if self._memory is None:
            raise ValueError("the window is closed")
        return self._memory

    def part(self, rank: int | None = None, nbytes: int | None = None) -> Any:
        """The bytes of a rank's part, by default the own, or None if they are not mapped here.

        They are a memoryview on the host, and have __cuda_array_interface__ on a GPU. `nbytes`
        is needed only where the rank's part has another size than the own.
        """
        memory, address = self._live_memory(), ctypes.c_void_p()
        rank = self._comm.rank if rank is None else rank
        nbytes = self.nbytes if nbytes is None else _size(nbytes, "nbytes")
        last = max(nbytes - 1, 0)
        call("window_peer_pointer", self._comm._live_handle(), memory.handle, rank, last, address)
        if not address.value:
            return None
        if self._comm.device is not None:
            return _GpuBytes(address.value - last, nbytes, memory)
        data = (ctypes.c_ubyte * nbytes).from_address(address.value - last)
        data.__dict__["memory"] = memory
        return memoryview(data).cast("B")

    @_operation
    def put(
        self,
        array: object,
        peer: int,
        offset: int = 0,
        *,
        signal: int | None = None,
        stream: _Stream = None,
    ) -> None:
        """Copies `array` to `offset` bytes into the peer's part, and then raises its `signal`."""
        memory, view = self._live_memory(), self._comm._view(array, "input", False, any_type=True)
        arguments = (
            *(view.address, *view.as_elements(view.length), peer),
            *(memory.handle, _size(offset, "offset"), _NO_SIGNAL if signal is None else signal),
        )
        self._comm._submit("put", arguments, [view._replace(owner=(view.owner, memory))], stream)

    @_operation
    def all_to_all_v(
        self,
        send: object,
        send_counts: object,
        recv_counts: object,
        *,
        send_offsets: object = None,
        offset: int = 0,
        stream: _Stream = None,
    ) -> None:
        """Sends send_counts[i] elements to rank i. What comes lies in rank order from `offset` on."""
        memory, view = self._live_memory(), self._comm._view(send, "input", False, any_type=True)
        tables = [
            self._comm._view(table, "array of counts or offsets", table is recv_counts)
            for table in (
                send_counts,
                recv_counts,
                *([] if send_offsets is None else [send_offsets]),
            )
        ]
        if any(t.type not in ("int64", "uint64") or t.length != self._comm.nranks for t in tables):
            raise ValueError(f"counts and offsets must be {self._comm.nranks} 64-bit integers each")
        kind = view.type if view.type in TYPES else _TYPES_BY_BYTES.get(view.element_bytes)
        if kind is None:
            raise TypeError(
                f"all_to_all_v moves elements of 1, 2, 4 or 8 bytes, not {view.element_bytes}: "
                "view the array as bytes, and count those"
            )
        capacity = max(self.nbytes - _size(offset, "offset"), 0) // view.element_bytes
        arguments = (
            *(view.address, view.length, tables[0].address, tables[2].address if tables[2:] else 0),
            *(memory.handle, offset, capacity, tables[1].address, TYPES.index(kind)),
        )
        views = [*tables, view._replace(owner=(view.owner, memory))]
        self._comm._submit("all_to_all_v", arguments, views, stream)

    def _submit_without_array(self, name: str, arguments: tuple[int, ...], stream: _Stream) -> None:
        self._live_memory()
        if stream is None and self._comm.device is not None:
            raise TypeError(f"on a GPU, {name} needs a stream, since it has no array to follow")
        self._comm._submit(name, arguments, [], 0 if stream is None else stream)

    @_operation
    def signal(self, peer: int, signal: int = 0, *, stream: _Stream = None) -> None:
        """Raises the peer's signal. When the peer has waited for it, it sees all earlier puts."""
        self._submit_without_array("signal", (peer, signal), stream)

    @_operation
    def wait_signal(
        self, peer: int, signal: int = 0, count: int = 1, *, stream: _Stream = None
    ) -> None:
        """Waits until `peer` has raised `signal` `count` more times than earlier waits took."""
        self._submit_without_array("wait_signal", (peer, signal, count), stream)

    def close(self) -> None:
        """Ends this rank's use. The memory is freed once no array refers to it."""
        self._memory = None

    def __enter__(self) -> Window:  # noqa: PYI034, as Python 3.10 has no Self
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
