"""Learns a rank's place in its job, and gets one unique id to all ranks."""

import functools
import importlib
import importlib.util
import itertools
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ._library import Error, call, unique_id

# In this order, since torchrun and mpirun inherit the variables of the scheduler around them.
_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
_POLL_S = 0.01
_store_keys = itertools.count()


class Place(NamedTuple):
    nranks: int
    id: bytes
    rank: int


def _share_id(rank: int, nranks: int, broadcast: Callable[[bytes], bytes]) -> Place:
    """Rank 0 sends a result code, and then the id or its error, so that nobody waits in vain."""
    try:
        message = bytes(1) + unique_id() if rank == 0 else b""
    except Error as error:
        message = bytes([error.code]) + f"rank 0 could not make the unique id: {error}".encode()
    message = broadcast(message)
    if message[0]:
        raise Error(message[1:].decode(), message[0])
    return Place(nranks, message[1:], rank)


def from_torch(group: Any) -> Place:
    dist = importlib.import_module("torch.distributed")
    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError("this process is not in the torch.distributed group")

    def broadcast(message: bytes) -> bytes:
        messages, root = [message], 0 if group is None else dist.get_global_rank(group, 0)
        dist.broadcast_object_list(messages, root, group)
        return messages[0]

    return _share_id(rank, dist.get_world_size(group), broadcast)


def from_mpi(comm: Any) -> Place:
    if comm is None:
        comm = importlib.import_module("mpi4py.MPI").COMM_WORLD
    if comm.Is_inter():
        raise ValueError("an MPI intercommunicator has two groups of ranks: Merge() it first")
    return _share_id(comm.Get_rank(), comm.Get_size(), comm.bcast)


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _number(name: str) -> int:
    if not _variable(name).isdecimal():
        raise ValueError(f"{name} is {os.environ[name]!r}, but must be a whole number")
    return int(_variable(name))


@functools.cache
def _torch_store(rank: int, nranks: int) -> Any:
    """It is kept, since rank 0 may be its server."""
    dist = importlib.import_module("torch.distributed")
    return next(dist.rendezvous("env://", rank, nranks))[0]


def _from_torch_store(rank: int, nranks: int) -> Place:
    store = _torch_store(rank, nranks)
    key = f"libcomm/{_variable('TORCHELASTIC_RESTART_COUNT')}/ids/{next(_store_keys)}"

    def broadcast(message: bytes) -> bytes:
        if rank == 0:
            store.set(key, message)
        end = time.monotonic() + store.timeout.total_seconds()
        while not store.check([key]):  # Ctrl-C would not end the store's own wait
            if time.monotonic() > end:
                raise TimeoutError(f"rank 0 has sent no unique id within {store.timeout}")
            time.sleep(_POLL_S)
        return bytes(store.get(key))

    return _share_id(rank, nranks, broadcast)


def _id_at(host: str, port: int) -> bytes:
    address = f"[{host}]:{port}" if ":" in host and host[0] != "[" else f"{host}:{port}"
    call("set_default", b"COMM_ID", os.fsencode(address))
    try:
        return unique_id()
    finally:
        call("set_default", b"COMM_ID", None)


def from_environment() -> Place:
    names = next((pair for pair in _VARIABLES if all(map(_variable, pair))), None)
    if names is None:
        raise ValueError(
            "no launcher has given this process a rank. Start it with torchrun, mpirun or srun, "
            "or set RANK and WORLD_SIZE."
        )
    rank, nranks = map(_number, names)
    if rank >= nranks:
        raise ValueError(f"{names[0]} is {rank}, but must be less than {names[1]}, {nranks}")
    if nranks == 1 or _variable("COMM_ID"):
        return Place(nranks, unique_id(), rank)
    if _variable("MASTER_ADDR") and _variable("MASTER_PORT"):
        if importlib.util.find_spec("torch"):  # the port is then PyTorch's, or may be later
            return _from_torch_store(rank, nranks)
        return Place(nranks, _id_at(_variable("MASTER_ADDR"), _number("MASTER_PORT")), rank)
    if names[0].startswith(("OMPI", "PMI")) and importlib.util.find_spec("mpi4py"):
        return from_mpi(None)
    raise ValueError(
        f"this is rank {rank} of {nranks}, but nothing says where rank 0 is. Set COMM_ID to its "
        "host and a free port, such as node0:29500. Under mpirun, installing mpi4py is enough."
    )
