#!/usr/bin/env python3
"""Time what needs PyTorch: its symmetric-memory kernels, and a matrix product beside an all-reduce.

libcomm, as its drop-in, and NCCL run in the same processes. The JSON is allreduce_perf's.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import math
import os
import statistics
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_void_p
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from results import BESIDE_MATMUL, MIB, OURS
from torch.distributed import _symmetric_memory

TYPES = {"float32": (torch.float32, 7), "bfloat16": (torch.bfloat16, 9)}  # with NCCL's numbers
BATCHES, GRAPH_CALLS, PAIRS = 5, 40, 21
PAIR_BYTES, MATRIX_SIDE = 64 * MIB, 4096  # each takes about as long as the other
HEAD_START_CYCLES = 1_000_000  # GPU cycles in which the host queues all the timed work
HANG_SECONDS = 5
SHARED_GPU_BLOCKS = 128
TORCH_BLOCKS = 24  # the most blocks that PyTorch's kernels take

Row = dict[str, Any]


class UniqueId(ctypes.Structure):
    """ncclUniqueId."""

    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


class Library:
    """A communicator of a library with NCCL's interface."""

    def __init__(self, path: str) -> None:
        self.functions = ctypes.CDLL(path, os.RTLD_DEEPBIND)  # PyTorch has loaded an NCCL too
        self.comm, unique_id = c_void_p(), UniqueId()
        if dist.get_rank() == 0:
            self.call("ncclGetUniqueId", byref(unique_id))
        dist.broadcast(torch.frombuffer(unique_id, dtype=torch.uint8), 0)
        nranks, rank = dist.get_world_size(), dist.get_rank()
        self.call("ncclCommInitRank", byref(self.comm), nranks, unique_id, rank)

    def call(self, name: str, *arguments: object) -> None:
        """Call a function that must succeed."""
        if result := getattr(self.functions, name)(*arguments):
            raise RuntimeError(f"{name} of {self.functions} gave {result}")

    def window(self, size: int) -> torch.Tensor:
        """Allocate bytes, and register them as a symmetric window."""
        address, window = c_void_p(), c_void_p()
        self.call("ncclMemAlloc", byref(address), c_size_t(size))
        self.call("ncclCommWindowRegister", self.comm, address, c_size_t(size), byref(window), 1)
        array = {"shape": (size,), "typestr": "|u1", "data": (address.value, False), "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array), device="cuda")

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum in place, on the current stream."""
        data, stream = (
            c_void_p(tensor.data_ptr()),
            c_void_p(torch.cuda.current_stream().cuda_stream),
        )
        count, number = c_size_t(tensor.numel()), dict(TYPES.values())[tensor.dtype]
        self.call("ncclAllReduce", data, data, count, number, 0, self.comm, stream)
        return tensor


class Contender(NamedTuple):
    """An all-reduce, which gives its output, and the bytes that it takes its input from."""

    all_reduce: Callable[[torch.Tensor], torch.Tensor]
    memory: torch.Tensor


def torch_contenders(size: int) -> dict[str, Contender]:
    """PyTorch's own kernels."""
    memory = _symmetric_memory.empty(size, dtype=torch.uint8, device="cuda")
    group, kernels = dist.group.WORLD.group_name, torch.ops.symm_mem
    _symmetric_memory.rendezvous(memory, group)
    output = torch.empty_like(memory)

    def into_output(kernel: Callable[..., torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
        return kernel(tensor, "sum", group, output.view(tensor.dtype)[: tensor.numel()])

    ways: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
        "one-shot": partial(into_output, kernels.one_shot_all_reduce_out),
        "two-shot": partial(into_output, kernels.two_shot_all_reduce_out),
        "two-shot in place": lambda tensor: kernels.two_shot_all_reduce_(tensor, "sum", group),
    }
    return {f"torch,{name}": Contender(way, memory) for name, way in ways.items()}


def count_sharers(nranks: int) -> int:
    """Give the ranks on the most crowded GPU."""
    return math.ceil(nranks / int(torch.cuda.device_count()))


def can_run(name: str, size: int) -> bool:
    """With all their blocks, PyTorch's kernels hang unless those of all ranks fit on the GPU."""
    fit = TORCH_BLOCKS * count_sharers(dist.get_world_size()) <= SHARED_GPU_BLOCKS
    return fit or not name.startswith("torch") or size <= (MIB if "two" in name else MIB // 8)


@contextmanager
def watched(name: str) -> Iterator[None]:
    """Name the contender whose kernels do not end."""
    message = f"{name} hangs on rank {dist.get_rank()}"
    alarm = threading.Timer(HANG_SECONDS, print, [message], {"flush": True})
    alarm.start()
    try:
        yield
    finally:
        alarm.cancel()


def over_ranks(value: float, op: dist.ReduceOp) -> float:
    """Combine a number of every rank."""
    tensor = torch.tensor([value], dtype=torch.float64)
    dist.all_reduce(tensor, op)
    return float(tensor)


def count_wrong(tensor: torch.Tensor, all_reduce: Callable[[], torch.Tensor]) -> int:
    """Check one call, on integers so small that no sum rounds."""
    nranks, tile = dist.get_world_size(), torch.arange(tensor.numel(), device="cuda") % 13
    tensor.copy_(tile + dist.get_rank())
    wrong = all_reduce() != nranks * tile + nranks * (nranks - 1) // 2
    return int(over_ranks(float(wrong.sum()), dist.ReduceOp.SUM))


def slowest_us(align: Callable[[], object], work: Callable[[], object]) -> float:
    """Time `work` on the GPU, from the end of a collective that brings the ranks together."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(HEAD_START_CYCLES)
    align()
    start.record()
    work()
    end.record()
    end.synchronize()
    return over_ranks(1000 * start.elapsed_time(end), dist.ReduceOp.MAX)


def make_row(contender: str, case: Row, times_us: list[float], wrong: int) -> Row:
    """Give a result as allreduce_perf would."""
    time_us, nranks = statistics.median(times_us), dist.get_world_size()
    busbw = case["size"] * 2 * (nranks - 1) / nranks / time_us / 1000
    return case | {"contender": contender, "time_us": time_us, "busbw": busbw, "wrong": wrong}


def time_graphs(contenders: dict[str, Contender], type_name: str, size: int) -> Iterator[Row]:
    """Time an all-reduce in graphs, with the contenders' batches alternating."""
    graphs, wrong = {}, {}
    for name, (all_reduce, memory) in contenders.items():
        tensor = memory[:size].view(TYPES[type_name][0])
        with watched(name):
            wrong[name] = count_wrong(tensor, partial(all_reduce, tensor))
        graph = graphs[name] = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        for _ in range(GRAPH_CALLS):
            all_reduce(tensor)
        graph.capture_end()

    def time_us(name: str) -> float:
        with watched(name):
            return slowest_us(graphs[name].replay, graphs[name].replay)

    batches = [{name: time_us(name) for name in graphs} for _ in range(BATCHES)]
    case = {"collective": "allreduce", "type": type_name, "launch": "graph", "size": size}
    for name in contenders:
        yield make_row(name, case, [batch[name] / GRAPH_CALLS for batch in batches], wrong[name])


def time_pairs(libraries: dict[str, Library]) -> Iterator[Row]:
    """Time a matrix product and, on another stream, an all-reduce of ordinary memory."""
    matrix = torch.randn(MATRIX_SIDE, MATRIX_SIDE, dtype=torch.bfloat16, device="cuda")
    product, side = matrix @ matrix, torch.cuda.Stream()
    tensor = torch.empty(PAIR_BYTES, dtype=torch.uint8, device="cuda").view(torch.bfloat16)
    token = torch.zeros(1, device="cuda")

    def pair(library: Library) -> torch.Tensor:
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            library.all_reduce(tensor)
        torch.matmul(matrix, matrix, out=product)
        torch.cuda.current_stream().wait_stream(side)
        return tensor

    def time_us(library: Library) -> float:
        return slowest_us(partial(library.all_reduce, token), partial(pair, library))

    wrong = {name: count_wrong(tensor, partial(pair, one)) for name, one in libraries.items()}
    batches = [{name: time_us(one) for name, one in libraries.items()} for _ in range(PAIRS)]
    case = {"collective": BESIDE_MATMUL, "type": "bfloat16", "launch": "eager", "size": PAIR_BYTES}
    for name in libraries:
        yield make_row(name, case, [batch[name] for batch in batches], wrong[name])


def measure(options: argparse.Namespace) -> Iterator[Row]:
    """Time the matrix products first: once a communicator has been captured, its eager calls cost more."""
    drop_in = options.build / "lib/compat/libnccl.so.2"
    libraries = {OURS: Library(str(drop_in)), "nccl": Library(options.nccl)}
    yield from time_pairs(libraries)
    largest = max(options.sizes)
    contenders = {
        f"{name},registered": Contender(library.all_reduce, library.window(largest))
        for name, library in libraries.items()
    } | torch_contenders(largest)
    for size in options.sizes:
        able = {name: one for name, one in contenders.items() if can_run(name, size)}
        for type_name in TYPES:
            yield from time_graphs(able, type_name, size)


def join(rank: int, options: argparse.Namespace, store: str, shared_blocks: int) -> None:
    """Take a GPU and meet the other ranks. Those that share a GPU share so many of NCCL's blocks."""
    gpus = torch.cuda.device_count()
    if gpus < options.ranks:
        blocks = str(shared_blocks // count_sharers(options.ranks))
        settings = {"NCCL_MIN_CTAS": blocks, "NCCL_MAX_CTAS": blocks, "NCCL_RAS_ENABLE": "0"}
        settings |= {
            "NCCL_MULTI_RANK_GPU_ENABLE": "1",
            "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1",
        }
        os.environ.update(settings | os.environ)
    torch.cuda.set_device(rank % gpus)
    torch.cuda.set_stream(torch.cuda.Stream())
    dist.init_process_group("gloo", f"file://{store}", world_size=options.ranks, rank=rank)


def write_json(rows: list[Row], versions: dict[str, str], options: argparse.Namespace) -> None:
    """Write the results as allreduce_perf would, with the contenders' versions that are known."""
    versions = {row["contender"]: "" for row in rows} | versions
    document = {"device": torch.cuda.get_device_name(), "ranks": options.ranks, "results": rows}
    document["contenders"] = [{"name": name, "version": v} for name, v in versions.items()]
    options.json.write_text(json.dumps(document))


def report(
    measured: Iterator[Row], line: str, versions: dict[str, str], options: argparse.Namespace
) -> None:
    """Print each row as it comes and write the JSON, on the first rank. Then end the process."""
    rows = []
    for row in measured:
        rows.append(row)
        if dist.get_rank() == 0:
            print(line.format(**row), "WRONG" if row["wrong"] else "", flush=True)
    if dist.get_rank() == 0:
        write_json(rows, versions, options)
    dist.barrier()
    os._exit(any(row["wrong"] for row in rows))


def run_rank(rank: int, options: argparse.Namespace, store: str) -> None:
    """Measure and report."""
    join(rank, options, store, SHARED_GPU_BLOCKS)
    line = "{collective} {type} {size} {contender}: {time_us:.2f} us"
    report(measure(options), line, {"torch,two-shot": str(torch.__version__)}, options)


def fork_ranks(
    parser: argparse.ArgumentParser, run: Callable[[int, argparse.Namespace, str], None]
) -> None:
    """Add the common flags, and fork, since importing PyTorch takes longer than measuring."""
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--nccl", default="libnccl.so.2", help="a path; 2.32 if ranks share a GPU")
    parser.add_argument("--build", type=Path, default=Path(__file__).parent.parent / "build")
    parser.add_argument("--json", type=Path, default=Path(os.devnull))
    options = parser.parse_args()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    with tempfile.TemporaryDirectory() as folder:
        arguments = options, f"{folder}/store"
        torch.multiprocessing.start_processes(run, arguments, options.ranks, start_method="fork")


def main() -> None:
    """Read the command line, and run the ranks."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="+", metavar="BYTES")
    fork_ranks(parser, run_rank)


if __name__ == "__main__":
    main()
