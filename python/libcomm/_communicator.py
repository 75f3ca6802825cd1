"""The Communicator: it checks arrays against each other and hands their addresses to libcomm."""

from __future__ import annotations

import ctypes
import functools
import operator
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, ParamSpec

from . import _launchers, _norm, _streams
from ._arrays import View, view_of
from ._library import (
    MEMORIES,
    OPS,
    TYPES,
    Config,
    Error,
    Memory,
    Op,
    UniqueId,
    bind,
    call,
    call_as_group,
    check,
    create,
    number_of,
    query,
    wait_for,
)

_Stream = int | _streams.Stream | None
_Parameters = ParamSpec("_Parameters")


class MemStats(NamedTuple):
    releasable: int
    fixed: int
    is_suspended: bool


class _Operation(NamedTuple):
    comm: Communicator
    name: str
    arguments: Sequence[object]
    views: Sequence[View]
    stream: int | None

    def other_streams(self) -> list[tuple[int, int, int]]:
        """(device, its own stream, another) for each other stream that one of its arrays is on."""
        device, own = self.comm.device, self.stream
        if device is None or not own:
            return []
        return [(device, own, v.stream) for v in self.views if v.stream and v.stream != own]

    def bind(self) -> Callable[[], int]:
        return bind(self.name, *self.arguments, self.comm._live_handle(), self.stream)


class _Thread(threading.local):
    deferred: list[_Operation] | None = None
    refusal: BaseException | None = None  # the first in the open group


_thread = _Thread()


def _run(operations: Sequence[_Operation]) -> None:
    calls = [operation.bind() for operation in operations]
    pairs = {pair for operation in operations for pair in operation.other_streams()}
    for device, own, other in pairs:
        _streams.order(device, other, own)
    call_as_group(calls, [operation.comm._handle for operation in operations])
    for device, own, other in pairs:
        _streams.order(device, own, other)


def _spoil_group(refusal: BaseException) -> None:
    if _thread.deferred is not None and _thread.refusal is None:
        _thread.refusal = refusal


def _operation(method: Callable[_Parameters, None]) -> Callable[_Parameters, None]:
    """Makes an operation that is refused spoil its group, even if the caller catches the error."""

    @functools.wraps(method)
    def guarded(*arguments: _Parameters.args, **options: _Parameters.kwargs) -> None:
        try:
            method(*arguments, **options)
        except BaseException as refusal:
            _spoil_group(refusal)
            raise

    return guarded


@contextmanager
def group() -> Iterator[None]:
    """Starts the block's operations together at its end, or none of them if anything fails."""
    if _thread.deferred is not None:
        try:
            yield
        except BaseException as refusal:
            _spoil_group(refusal)
            raise
        return
    operations: list[_Operation] = []
    try:
        _thread.deferred = operations
        yield
        if _thread.refusal is not None:
            raise _thread.refusal
    finally:
        _thread.deferred = _thread.refusal = None
    _run(operations)


def _destroy(handle: int, creator: int) -> None:
    if os.getpid() == creator:  # a forked child has only a copy
        wait_for("destroy", handle)


def _destroy_unreferenced(handle: int, creator: int) -> None:
    """Nobody can catch an error here, and the library has printed it."""
    with suppress(Error):
        _destroy(handle, creator)


class Communicator:
    """Rank `rank` of `nranks`, on the current CUDA device or on host memory.

    Arrays must be C-contiguous and of one element type; their shapes do not matter. On a GPU an
    operation is asynchronous. It runs on `stream`, by default its output's, after the work now on
    its arrays' streams and before their later work. On the host it returns when done.
    """

    rank: int
    nranks: int
    device: int | None  # None on host memory

    def __init__(
        self,
        nranks: int,
        id: bytes,
        rank: int,
        *,
        memory: Memory = "auto",
        max_blocks: int = 0,
        reproducible: bool = False,
        name: str = "",
    ) -> None:
        if len(id) != ctypes.sizeof(UniqueId):
            raise ValueError(f"the id has {len(id)} bytes: it must be what unique_id() gave")
        place = number_of(memory, MEMORIES, "memory")
        label = name.encode(errors="backslashreplace").replace(b"\0", b"\\x00")
        config = Config(ctypes.sizeof(Config), place, 0, max_blocks, reproducible, label)
        handle = ctypes.c_void_p()
        identity = UniqueId.from_buffer_copy(id)
        create("init_rank_config", [], handle, handle, nranks, identity, rank, config)
        self._adopt(handle.value or 0)

    @classmethod
    def from_environment(cls, **options: Any) -> Communicator:
        """Called by every process that torchrun, mpirun or srun has started."""
        return cls(*_launchers.from_environment(), **options)

    @classmethod
    def from_torch(cls, group: Any = None, **options: Any) -> Communicator:
        """Called by every rank of a torch.distributed group, by default of the whole job."""
        return cls(*_launchers.from_torch(group), **options)

    @classmethod
    def from_mpi(cls, comm: Any = None, **options: Any) -> Communicator:
        """Called by every rank of an mpi4py communicator, by default of COMM_WORLD."""
        return cls(*_launchers.from_mpi(comm), **options)

    def _adopt(self, handle: int) -> None:
        self._handle = handle
        self._creator = os.getpid()
        self._windows: weakref.WeakSet[object] = weakref.WeakSet()
        self._finalizer = weakref.finalize(self, _destroy_unreferenced, handle, self._creator)
        self.rank, self.nranks = query("rank", handle), query("count", handle)
        device = query("device", handle)
        self.device = device if device >= 0 else None

    def _live_handle(self) -> int:
        if not self._finalizer.alive:
            raise ValueError("the communicator is closed")
        return self._handle

    def split(self, color: int | None, key: int = 0) -> Communicator | None:
        """Joins the ranks of one color, ordered by key. The color None takes part and gets None."""
        child = self._make_child("split", -1 if color is None else color, key)
        return self._child(child) if child else None

    def _make_child(self, name: str, *arguments: object) -> int:
        handle = ctypes.c_void_p()
        create(name, [self._live_handle()], handle, *arguments, handle, None)
        return handle.value or 0

    @staticmethod
    def _child(handle: int) -> Communicator:
        child = Communicator.__new__(Communicator)
        child._adopt(handle)
        return child

    def revoke(self) -> None:
        """Ends this rank's operations and refuses later ones. Any thread may call it."""
        call("revoke", self._live_handle())

    def lost_ranks(self) -> list[int]:
        """The ranks known to be lost; after shrink() with no list, those that it left out."""
        ranks = (ctypes.c_int * self.nranks)()
        count = query("lost_ranks", self._live_handle(), ranks, self.nranks)
        return list(ranks)[:count]

    def shrink(self, excluded: Iterable[int] | None = None) -> Communicator:
        """A communicator of the other ranks, in order. With no list they agree on who is gone."""
        ranks = [] if excluded is None else [operator.index(rank) for rank in excluded]
        for rank in ranks:
            if not 0 <= rank < self.nranks:
                raise ValueError(f"rank {rank} is not between 0 and {self.nranks - 1}")
        array, count = (ctypes.c_int * len(ranks))(*ranks), -1 if excluded is None else len(ranks)
        return self._child(self._make_child("shrink", array, count))

    def finished_count(self) -> int:
        """The collectives that have finished here; after shrink(), on all ranks that stayed."""
        count = ctypes.c_size_t()
        call("finished_count", self._live_handle(), count)
        return count.value

    def grow_id(self) -> bytes:
        """Called by one rank: the id with which the newcomers of a grow make a Communicator."""
        result = UniqueId()
        call("get_grow_id", self._live_handle(), result)
        return bytes(result)

    def grow(self, nranks: int) -> Communicator:
        """A communicator of these ranks, which keep their numbers, and of the newcomers."""
        return self._child(self._make_child("grow", nranks, None))

    def suspend(self) -> None:
        """Called by every rank: frees the communicator's GPU memory until resume()."""
        wait_for("suspend", self._live_handle())

    def resume(self) -> None:
        """Called by every rank: takes the memory again. Graphs work as before."""
        wait_for("resume", self._live_handle())

    def mem_stats(self) -> MemStats:
        """The bytes of GPU memory that suspend() frees and leaves."""
        releasable, fixed, suspended = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.c_int()
        call("mem_stats", self._live_handle(), releasable, fixed, suspended)
        return MemStats(releasable.value, fixed.value, bool(suspended.value))

    def check(self) -> None:
        """Raises the failure that broke the communicator, if one has. Never blocks."""
        check(query("get_async_error", self._live_handle()), self._handle)

    def synchronize(self) -> None:
        """Waits for this rank's operations, and raises the failure of any."""
        wait_for("synchronize", self._live_handle())

    @_operation
    def barrier(self) -> None:
        """Returns once every rank has called it, and its earlier operations have finished."""
        if _thread.deferred is not None:
            raise ValueError("a barrier cannot be in a group, whose operations start at its end")
        if self.device is None:
            self.all_reduce(bytearray(1), op="max")
            return
        self._live_handle()
        with _streams.scratch_byte(self.device) as (address, stream):
            arguments = (address, address, 1, TYPES.index("uint8"), OPS.index("max"))
            self._submit("all_reduce", arguments, [], stream)
            self.synchronize()

    def close(self) -> None:
        """Waits for this rank's operations and frees the communicator.

        It then raises the failure that broke the communicator, unless a call has reported it.
        """
        if not self._finalizer.detach():
            return
        if not self._windows or os.getpid() != self._creator:
            _destroy(self._handle, self._creator)
            return
        # Arrays may still point into its windows, each of which refers to this object.
        weakref.finalize(self, _destroy_unreferenced, self._handle, self._creator)
        wait_for("finalize", self._handle)

    def abort(self) -> None:
        """Ends this rank's operations, tells the others, and frees it. Any thread may call it."""
        if os.getpid() != self._creator or self._finalizer.detach():  # a forked child is refused
            call("abort", self._handle)

    def __enter__(self) -> Communicator:  # noqa: PYI034, as Python 3.10 has no Self
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        if exception_type and os.getpid() == self._creator:
            self.abort()
        self.close()

    def __reduce__(self) -> str:
        raise TypeError("a communicator cannot be copied or pickled")

    def _view(self, array: object, role: str, written: bool, any_type: bool = False) -> View:
        view = view_of(array)
        if any_type and not view.element_bytes:
            raise TypeError(f"the {role} holds {view.type}, which cannot be sent as bytes")
        if not any_type and view.type not in TYPES:
            raise TypeError(f"the {role} holds {view.type}, which is none of {', '.join(TYPES)}")
        if not view.contiguous:
            raise ValueError(f"the {role} is not C-contiguous")
        if written and not view.writable:
            raise ValueError(f"the {role} is read-only")
        if view.stream is not None and self.device is None:
            raise ValueError(f"the {role} is on a GPU, but the communicator is on host memory")
        if view.stream is None and self.device is not None:
            raise ValueError(
                f"the {role} is in host memory, but the communicator is on GPU {self.device}; "
                'create one with memory="host"'
            )
        return view

    def _submit(
        self, name: str, arguments: Sequence[object], views: Sequence[View], stream: _Stream
    ) -> None:
        self._live_handle()
        chosen = views[-1].stream if stream is None else _streams.handle_of(stream)
        operation = _Operation(self, name, arguments, views, chosen)
        if _thread.deferred is None:
            _run([operation])
        else:
            _thread.deferred.append(operation)

    def _collective(
        self,
        name: str,
        send: object,
        recv: object,
        integers: Sequence[int],
        stream: _Stream,
        chunks: tuple[int, int] = (1, 1),
        writes: bool = True,
    ) -> None:
        """`chunks` says how many times the input and the output hold the operation's count.

        `writes` says whether this rank gets a result.
        """
        views, addresses, counts = [], [0, 0], []
        for i, (array, role) in enumerate(((send, "input"), (recv, "output"))):
            if array is not None:
                view = self._view(array, role, writes and role == "output", "reduce" not in name)
                if view.length % chunks[i]:
                    raise ValueError(
                        f"{name}: the {role} has {view.length} elements, "
                        f"which do not divide among {self.nranks} ranks"
                    )
                views.append(view)
                addresses[i] = view.address
                counts.append(view.length // chunks[i])
        if not views:
            raise TypeError(f"{name} needs an array, not None")
        first, last = views[0], views[-1]
        if first.type != last.type:
            raise TypeError(f"{name}: the input holds {first.type}, but the output {last.type}")
        if counts[0] != counts[-1]:
            raise ValueError(
                f"{name}: an input of {first.length} elements needs an output of "
                f"{counts[0] * chunks[1]}, not {last.length}"
            )
        arguments = (*addresses, *first.as_elements(counts[0]), *integers)
        self._submit(name, arguments, views, stream)

    def _transfer(self, name: str, view: View, peer: int, stream: _Stream) -> None:
        arguments = (view.address, *view.as_elements(view.length), peer)
        self._submit(name, arguments, [view], stream)

    @_operation
    def all_reduce(
        self, send: object, recv: object = None, *, op: Op = "sum", stream: _Stream = None
    ) -> None:
        """recv = the reduction of every rank's send. Without recv, in place."""
        recv = send if recv is None else recv
        self._collective("all_reduce", send, recv, [number_of(op, OPS, "op")], stream)

    @_operation
    def all_reduce_norm(
        self,
        send: object,
        residual: object,
        weight: object,
        *,
        epsilon: float,
        new_residual: object = None,
        normed: object = None,
        scale: object = None,
        token_scales: object = None,
        stream: _Stream = None,
    ) -> None:
        """new_residual = residual + the sum of every rank's send, and normed = its RMSNorm.

        By default they replace residual and send. 8-bit floats in normed need a scale, which is
        read, or token_scales, which are written.
        """
        arrays = {
            "input": send,
            "residual": residual,
            "weight": weight,
            "scale": scale,
            "token_scales": token_scales,
            "new_residual": residual if new_residual is None else new_residual,
            "normed": send if normed is None else normed,
        }
        views = {
            role: self._view(array, role, role in _norm.OUTPUTS)
            for role, array in arrays.items()
            if array is not None
        }
        self._submit("all_reduce_norm", _norm.arguments(views, epsilon), [*views.values()], stream)

    @_operation
    def reduce(
        self,
        send: object,
        recv: object = None,
        *,
        root: int,
        op: Op = "sum",
        stream: _Stream = None,
    ) -> None:
        """The root's recv = the reduction of every rank's send. Without recv, in place."""
        recv = send if recv is None and root == self.rank else recv
        integers = [number_of(op, OPS, "op"), root]
        self._collective("reduce", send, recv, integers, stream, writes=root == self.rank)

    @_operation
    def reduce_scatter(
        self, send: object, recv: object, *, op: Op = "sum", stream: _Stream = None
    ) -> None:
        """recv on rank i = the reduction of chunk i of every send."""
        integers = [number_of(op, OPS, "op")]
        self._collective("reduce_scatter", send, recv, integers, stream, (self.nranks, 1))

    @_operation
    def all_gather(self, send: object, recv: object, *, stream: _Stream = None) -> None:
        """Chunk i of recv = rank i's send."""
        self._collective("all_gather", send, recv, [], stream, (1, self.nranks))

    @_operation
    def broadcast(self, array: object, *, root: int, stream: _Stream = None) -> None:
        """Every rank's array = the root's."""
        is_root = root == self.rank
        view = self._view(array, "input" if is_root else "output", not is_root, any_type=True)
        arguments = (view.address, view.address, *view.as_elements(view.length), root)
        self._submit("broadcast", arguments, [view], stream)

    @_operation
    def all_to_all(self, send: object, recv: object, *, stream: _Stream = None) -> None:
        """Chunk i of recv on rank j = chunk j of rank i's send. They may be one array."""
        self._collective("all_to_all", send, recv, [], stream, (self.nranks, self.nranks))

    @_operation
    def gather(self, send: object, recv: object, *, root: int, stream: _Stream = None) -> None:
        """Chunk i of the root's recv = rank i's send. Other ranks may pass None for recv."""
        self._collective("gather", send, recv, [root], stream, (1, self.nranks), root == self.rank)

    @_operation
    def scatter(self, send: object, recv: object, *, root: int, stream: _Stream = None) -> None:
        """recv on rank i = chunk i of the root's send. Other ranks may pass None for send."""
        self._collective("scatter", send, recv, [root], stream, (self.nranks, 1))

    @_operation
    def send(self, array: object, peer: int, *, stream: _Stream = None) -> None:
        """Sends to `peer`. Sends and receives that depend on each other belong in a group()."""
        self._transfer("send", self._view(array, "input", False, any_type=True), peer, stream)

    @_operation
    def recv(self, array: object, peer: int, *, stream: _Stream = None) -> None:
        """Receives from `peer`, who must send as many bytes."""
        self._transfer("recv", self._view(array, "output", True, any_type=True), peer, stream)
