"""Data-parallel training that goes on when ranks are lost, and takes in replacements.

The ranks keep a communicator on host memory beside PyTorch's process group. On it they agree that a
step has succeeded, and shrink and grow. After each change they make the process group anew.
"""

from __future__ import annotations

import array
import ctypes
import gc
import io
import os
import socket
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .._communicator import Communicator
from .._library import Error, unique_id
from ._newcomers import Admission, await_invitation

__all__ = ["Job"]

_REMOTE = 6  # COMM_ERROR_REMOTE
_NO_STATE = -1  # a newcomer's step
_HOST_BYTES = 256
_EXPLANATION_S = 3  # The loss that has made a step raise is known within this time.
_FRUITLESS_TRIES = 3  # So many failures in a row that lose no rank would go on for ever.


class _Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class _Member(NamedTuple):
    job_rank: int
    step: int
    is_synced: int  # It has the state of the others at that step.


class Job:
    """Makes the default process group, and keeps it and `model` in DDP working as ranks change.

    `state` lists what else a newcomer needs, such as the optimizer and the scheduler. Rank 0's
    state is copied to all at the start, which is at `step`. Ranks meet at `store`, by default
    that of init_process_group's env://. A process whose RANK has come before, or is not below
    WORLD_SIZE, is a newcomer. Other keywords go to DistributedDataParallel.
    """

    step: int  # the number of steps that have succeeded
    rank: int  # in the current process group
    size: int
    ranks: list[int]  # the RANK with which each of its ranks was started
    lost_ranks: list[int]  # the RANKs that the latest change has lost, the same on all survivors

    def __init__(
        self,
        model: torch.nn.Module,
        state: Sequence[_Stateful] = (),
        *,
        step: int = 0,
        store: dist.Store | None = None,
        timeout: timedelta = timedelta(minutes=10),
        **ddp_options: Any,
    ) -> None:
        if step < 0:
            raise ValueError(f"the step, {step}, is negative")
        self._model, self._state, self._timeout = model, [model, *state], timeout
        self._ddp_options = ddp_options
        self._device = next(model.parameters()).device
        self._ddp: Any = None
        self._is_synced, self._failures = False, 0
        self._invites = False
        self.step, self.ranks, self.lost_ranks = step, [], []
        self._prepare_process()
        self._job_rank, nranks = _number_in("RANK"), _number_in("WORLD_SIZE")
        if store is None:
            store = next(dist.rendezvous("env://", timeout=timeout))[0]
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = dist.PrefixStore(f"libcomm/{restart}", store)
        if self._job_rank < nranks and store.add(f"starts/{self._job_rank}", 1) == 1:
            if self._job_rank == 0:
                store.set("id", unique_id())
            self._comm = _connect(nranks, store.get("id"), self._job_rank)
            self._change(self._set_up)
        else:
            self._join(store)
        self._admission = Admission(store, lambda: self.rank == 0)

    def _prepare_process(self) -> None:
        if dist.is_initialized():
            raise RuntimeError("a Job makes the process group: do not call init_process_group")
        if self._device.type != "cuda":
            return
        is_preloaded = "libnccl.so.2" in os.environ.get("LD_PRELOAD", "")
        if not is_preloaded or os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") != "0":
            raise RuntimeError("start the program with comm-run --elastic")
        # A step may wait for its stream, and run() keeps a failed one's output from the optimizer.
        os.environ["COMM_RELEASE_DELAY"] = "off"
        os.environ.setdefault("COMM_LIKE_NCCL", "1")  # Both communicators use the same network.
        torch.cuda.set_device(self._device)

    def run(self, work: Callable[[DistributedDataParallel], object]) -> bool:
        """Calls `work` with the DDP model, and returns whether that has succeeded on all ranks.

        If so, step the optimizer. If not, the job has recovered, and `step` is the one to run next.
        `work` makes all of a step's collectives, changes no weights, and keeps no reference to its
        argument.
        """
        if self._invites:
            self._change(self._grow)
        buffers = [buffer.clone() for buffer in self._model.buffers()]
        try:
            work(self._ddp)
            self._check_group()
            self._vote()
        except Exception as error:
            if not self._is_broken(error):
                raise
            cause = str(error)
        else:
            self.step += 1
            self._failures = 0
            return True
        with torch.no_grad():  # DDP broadcasts them, and a failed broadcast leaves NaN.
            for buffer, saved in zip(self._model.buffers(), buffers, strict=True):
                buffer.copy_(saved)
        self._model.zero_grad()
        self._recover(cause)
        return False

    def close(self) -> None:
        """Waits for the other ranks, which may have to repeat the last step, and leaves."""
        while True:
            try:
                self._vote()
                break
            except Error as error:
                cause = str(error)
            self._recover(cause)
        self._admission.close()
        self._leave_group()
        self._comm.close()

    def __enter__(self) -> Job:  # noqa: PYI034, as Python 3.10 has no Self
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        if not exception_type:
            self.close()
            return
        self._admission.close()
        self._comm.abort()
        self._leave_group()

    # ---- Whether a step has failed ----

    def _check_group(self) -> None:
        """The watchdog would tell only later. The drop-in has an error before the stream goes on."""
        if self._device.type != "cuda":
            return
        torch.cuda.synchronize(self._device)
        handle = ctypes.c_void_p(dist.group.WORLD._get_backend(self._device)._comm_ptr())
        drop_in, state = ctypes.CDLL("libnccl.so.2"), ctypes.c_int()
        if drop_in.ncclCommGetAsyncError(handle, ctypes.byref(state)) or state.value:
            drop_in.ncclGetLastError.restype = ctypes.c_char_p
            raise Error(drop_in.ncclGetLastError(handle).decode(errors="replace"), state.value)

    def _vote(self) -> None:
        """A rank whose step has failed shrinks instead, which fails this on the others."""
        newcomers = array.array("q", [self._admission.has_newcomers()])
        self._comm.all_reduce(newcomers)
        self._invites = bool(newcomers[0])

    def _is_broken(self, error: Exception) -> bool:
        """Whether the error comes from other ranks. The program's own are left to it."""
        if isinstance(error, (Error, dist.DistError)):
            return True
        end = time.monotonic() + _EXPLANATION_S
        try:
            while time.monotonic() < end:
                self._comm.check()
                time.sleep(0.01)
        except Error:
            return True
        return False

    # ---- Changing the ranks ----

    def _change(self, change: Callable[[], None]) -> None:
        cause = self._try(change)
        if cause is not None:
            self._recover(cause)

    def _try(self, change: Callable[[], None]) -> str | None:
        try:
            change()
        except RuntimeError as error:
            if not self._is_broken(error):
                raise
            return str(error)
        return None

    def _recover(self, cause: str | None) -> None:
        ranks_before = self.ranks
        while cause is not None:
            self._leave_group()  # This frees the ranks that still wait in it.
            nranks = self._comm.nranks
            self._shrink()
            self._failures = self._failures + 1 if self._comm.nranks == nranks else 0
            if self._failures >= _FRUITLESS_TRIES:
                raise Error(f"the job keeps failing although no rank is lost: {cause}", _REMOTE)
            cause = self._try(self._set_up)
        self.lost_ranks = [rank for rank in ranks_before if rank not in self.ranks]

    def _replace_comm(self, child: Communicator) -> None:
        parent, self._comm = self._comm, child
        parent.abort()

    def _shrink(self) -> None:
        """Each further loss may spoil one try."""
        for tries_left in reversed(range(self._comm.nranks)):
            try:
                return self._replace_comm(self._comm.shrink())
            except Error as error:
                if error.code != _REMOTE or not tries_left:
                    raise

    def _grow(self) -> None:
        self._invites = False
        nranks = array.array("q", [0])
        if self.rank == 0:
            nranks[0] = self._admission.invite(self._comm.grow_id(), self.size)
        self._comm.broadcast(nranks, root=0)
        if nranks[0] > self.size:
            self._leave_group()
            self._replace_comm(self._comm.grow(nranks[0]))
            self._set_up()

    def _join(self, store: dist.Store) -> None:
        """A grow that fails leaves its newcomers out, and they ask again."""
        self.step = _NO_STATE
        while self.step == _NO_STATE:
            invitation = await_invitation(store, self._timeout)
            try:
                self._comm = _connect(invitation.nranks, invitation.id, invitation.rank)
                self._change(self._set_up)
            except Error:
                self._leave_group()
                self.step, self._is_synced = _NO_STATE, False

    # ---- The state and the process group ----

    def _set_up(self) -> None:
        self._invites = False
        own = array.array("q", _Member(self._job_rank, self.step, self._is_synced))
        numbers = own * self._comm.nranks
        self._comm.all_gather(own, numbers)
        members = [_Member(*numbers[at : at + len(own)]) for at in range(0, len(numbers), len(own))]
        self.rank, self.size = self._comm.rank, self._comm.nranks
        self.ranks = [member.job_rank for member in members]
        step = max(member.step for member in members)
        if step == _NO_STATE:
            raise Error("all ranks that had the model's state are lost", _REMOTE)
        if not all(member.step == step and member.is_synced for member in members):
            source = max(members, key=lambda member: (member.step, member.is_synced))
            self._copy_state(members.index(source), self.step != step or not self._is_synced)
            self.step, self._is_synced = step, True
        self._make_group()

    def _copy_state(self, root: int, needs_it: bool) -> None:
        """It is loaded only once it has arrived whole, so a failure harms no weights."""
        saved = io.BytesIO()
        if self.rank == root:
            torch.save([part.state_dict() for part in self._state], saved)
        length = array.array("q", [saved.tell()])
        self._comm.broadcast(length, root=root)
        data = saved.getbuffer() if self.rank == root else bytearray(length[0])
        self._comm.broadcast(data, root=root)
        if needs_it and self.rank != root:
            states = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
            for part, state in zip(self._state, states, strict=True):
                part.load_state_dict(state)

    def _make_store(self) -> dist.Store:
        """The first store may have been lost with its host, so each group's rank 0 serves one."""
        own = socket.gethostname().encode().ljust(_HOST_BYTES, b"\0")
        hosts = bytearray(_HOST_BYTES * self.size)
        self._comm.all_gather(own, hosts)
        host = "127.0.0.1" if hosts == own * self.size else hosts.partition(b"\0")[0].decode()
        port, store = array.array("q", [0]), None
        if self.rank == 0:
            store = dist.TCPStore(host, 0, None, True, self._timeout, wait_for_workers=False)
            port[0] = store.port
        self._comm.all_reduce(port)
        return store or dist.TCPStore(host, port[0], None, False, self._timeout)

    def _make_group(self) -> None:
        is_on_gpu = self._device.type == "cuda"
        dist.init_process_group(
            "nccl" if is_on_gpu else "gloo",
            store=self._make_store(),
            rank=self.rank,
            world_size=self.size,
            timeout=self._timeout,
            device_id=self._device if is_on_gpu else None,
        )
        self._ddp = DistributedDataParallel(self._model, init_sync=False, **self._ddp_options)
        self._comm.all_reduce(array.array("q", [0]))  # Rank 0's store must outlast every init.

    def _leave_group(self) -> None:
        if self._ddp is not None:
            self._ddp._remove_autograd_hooks()
        self._ddp = None
        if dist.is_initialized():
            dist.distributed_c10d._abort_process_group()
        gc.collect()  # DDP is part of a cycle, and holds the group's sockets and its buckets.


def _connect(nranks: int, id: bytes, rank: int) -> Communicator:
    return Communicator(nranks, id, rank, memory="host", name="elastic")


def _number_in(variable: str) -> int:
    text = os.environ.get(variable, "").strip()
    if not text.isdecimal():
        raise ValueError(f"{variable} is {text!r}, but must be a number, as torchrun sets it")
    return int(text)
