#!/usr/bin/env python3
"""Time a mixture-of-experts layer: hidden 7168, top 8 of 256, experts of width 256. Needs PyTorch.

libcomm's dispatch and combine run against the usual way, which sorts the tokens, exchanges the
counts, waits for them on the host, and makes two all-to-alls. That way runs on NCCL and on libcomm's
drop-in, and cannot be captured in a graph. All experts have the same two matrices.

The JSON is allreduce_perf's, with "tokens" and "hot" in each result. "size" is that of a rank's
tokens, and "wrong" is 1 if the result is not that of the same layer on one rank.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterator
from ctypes import c_size_t, c_void_p
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from results import OURS
from torch import Tensor
from torch_driver import (
    BATCHES,
    SHARED_GPU_BLOCKS,
    Library,
    Row,
    fork_ranks,
    join,
    make_row,
    over_ranks,
    report,
    slowest_us,
    watched,
)

HIDDEN, EXPERTS, TOP, WIDTH = 7168, 256, 8, 256
CAPACITY = 5  # times the rows of an average rank. A hot one of eight gets 4.2 times as many.
TOKENS_PER_BATCH, MOST_CALLS = 8192, 20
MOST_GRAPH_TOKENS = 1024  # A graph has memory of its own, and saves a longer call nothing.
MOST_DIFFERENCE = 0.01
NCCL_BYTE = 0

Layer = Callable[[Tensor, Tensor], Tensor]  # takes the tokens and their experts


class Experts:
    """The two matrices."""

    def __init__(self) -> None:
        """Draw the same ones on all ranks."""
        torch.manual_seed(0)
        self.up = torch.randn(HIDDEN, WIDTH, device="cuda", dtype=torch.bfloat16) / HIDDEN**0.5
        self.down = torch.randn(WIDTH, HIDDEN, device="cuda", dtype=torch.bfloat16) / WIDTH**0.5

    def on_all(self, rows: Tensor) -> Tensor:
        """Run them on all rows."""
        return (rows @ self.up).relu() @ self.down

    def on_counted(self, rows: Tensor, counts: Tensor) -> Tensor:
        """Run them on as many rows as the GPU has counted, as grouped products of one group."""
        end = counts.sum(0, keepdim=True, dtype=torch.int32)
        inner = torch._grouped_mm(rows, self.up[None], offs=end).relu_()
        return torch._grouped_mm(inner, self.down[None], offs=end)


class AllToAllLayer:
    """The layer on a library with NCCL's interface."""

    def __init__(self, path: str, experts: Experts) -> None:
        """Make the communicator."""
        self.library, self.experts = Library(path), experts
        self.pauses = True  # In the first call, so that no kernel is loaded beside a send.

    def exchange(self, rows: Tensor, sends: list[int], receives: list[int]) -> Tensor:
        """Do what torch.distributed.all_to_all_single does."""
        result, call = rows.new_empty(sum(receives), rows.shape[1]), self.library.call
        stream, row_bytes = torch.cuda.current_stream(), rows.shape[1] * rows.element_size()
        ends = self.library.comm, c_void_p(stream.cuda_stream)
        call("ncclGroupStart")
        for name, tensor, counts in ("ncclSend", rows, sends), ("ncclRecv", result, receives):
            address = tensor.data_ptr()
            for peer, count in enumerate(counts):
                call(name, c_void_p(address), c_size_t(count * row_bytes), NCCL_BYTE, peer, *ends)
                address += count * row_bytes
        call("ncclGroupEnd")
        if self.pauses:
            stream.synchronize()
        return result

    def __call__(self, tokens: Tensor, choices: Tensor) -> Tensor:
        """Run the layer."""
        nranks, choices = dist.get_world_size(), choices.flatten()
        order = choices.argsort(stable=True)
        rows = tokens[order // TOP]
        counts = choices.new_zeros(EXPERTS).scatter_add_(0, choices, torch.ones_like(choices))
        counts = counts.view(nranks, -1)
        theirs = self.exchange(counts, [1] * nranks, [1] * nranks)
        sends, receives = torch.stack([counts, theirs]).sum(2).tolist()
        rows = self.experts.on_all(self.exchange(rows, sends, receives))
        rows = self.exchange(rows, receives, sends)
        self.pauses = False
        return rows[order.argsort()].view(-1, TOP, HIDDEN).sum(1)


def dispatching_layer(moe: Any, experts: Experts, count: int) -> Layer:
    """Give the layer on a libcomm.MoE."""
    from libcomm.torch.moe import combine, dispatch

    weights = torch.ones(count, TOP, device="cuda")

    def layer(tokens: Tensor, choices: Tensor) -> Tensor:
        got = dispatch(moe, tokens, choices, weights)
        return combine(moe, experts.on_counted(got.rows, got.counts), got)

    return layer


def draw_batch(count: int, is_hot: bool) -> tuple[Tensor, Tensor]:
    """Give a rank's tokens and their experts. A hot rank's scores are one deviation higher."""
    torch.manual_seed(1 + dist.get_rank())
    tokens = torch.randn(count, HIDDEN, device="cuda", dtype=torch.bfloat16)
    scores = torch.randn(count, EXPERTS, device="cuda")
    scores[:, -EXPERTS // dist.get_world_size() :] += is_hot
    return tokens, scores.topk(TOP).indices


def captured(call: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Give a function that replays the call."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    result = call()
    graph.capture_end()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def time_calls(calls: dict[str, Callable[[], Tensor]], expected: Tensor, case: Row) -> list[Row]:
    """Check the contenders, and time them in alternating batches."""
    repeats = max(min(TOKENS_PER_BATCH // len(expected), MOST_CALLS), 1)

    def is_wrong(name: str) -> int:
        with watched(name):
            is_right = (calls[name]() - expected).norm() < MOST_DIFFERENCE * expected.norm()
            return int(over_ranks(not is_right, dist.ReduceOp.MAX))

    def repeat(name: str) -> None:
        for _ in range(repeats):
            calls[name]()

    def time_us(name: str) -> float:
        with watched(name):
            return slowest_us(calls[name], partial(repeat, name)) / repeats

    wrong = {name: is_wrong(name) for name in calls}
    batches = [{name: time_us(name) for name in calls} for _ in range(BATCHES)]
    return [make_row(name, case, [one[name] for one in batches], wrong[name]) for name in calls]


def compare(layers: dict[str, Layer], experts: Experts, count: int, is_hot: bool) -> Iterator[Row]:
    """Time one batch of tokens. The graph is last, since eager calls cost more while it exists."""
    tokens, choices = draw_batch(count, is_hot)
    expected = TOP * experts.on_all(tokens).float()
    calls = {name: partial(layer, tokens, choices) for name, layer in layers.items()}
    name = "moe layer, hot rank" if is_hot else "moe layer"
    case = {"collective": name, "type": "bfloat16", "size": tokens.nbytes}
    case |= {"tokens": count, "hot": is_hot}
    yield from time_calls({**calls}, expected, case | {"launch": "eager"})
    if count <= MOST_GRAPH_TOKENS:
        yield from time_calls({OURS: captured(calls[OURS])}, expected, case | {"launch": "graph"})


def measure(options: argparse.Namespace) -> Iterator[Row]:
    """Make the communicators, and time all cases."""
    sys.path.insert(0, str(options.build / "python"))
    from libcomm import Communicator, MoE

    comm, experts = Communicator.from_torch(memory="gpu"), Experts()
    others: dict[str, Layer] = {
        "nccl": AllToAllLayer(options.nccl, experts),
        f"{OURS},all-to-all": AllToAllLayer(
            str(options.build / "lib/compat/libnccl.so.2"), experts
        ),
    }
    for count in options.tokens:
        shape = {"experts": EXPERTS, "top_k": TOP, "hidden": HIDDEN, "max_tokens": count}
        rows = min(max(CAPACITY * count, 64), options.ranks * count) * TOP
        with MoE(comm, **shape, max_rows=rows) as moe:
            layers = {OURS: dispatching_layer(moe, experts, count)} | others
            for is_hot in False, True:
                yield from compare(layers, experts, count, is_hot)
                torch.cuda.empty_cache()


def run_rank(rank: int, options: argparse.Namespace, store: str) -> None:
    """Measure and report."""
    if EXPERTS % options.ranks:
        sys.exit(f"--ranks must divide the {EXPERTS} experts")
    join(rank, options, store, SHARED_GPU_BLOCKS)
    line = "{collective}, {tokens} tokens, {launch}, {contender}: {time_us:.0f} us"
    report(measure(options), line, {}, options)


def main() -> None:
    """Read the command line, and run the ranks."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokens", type=int, nargs="*", default=[128, 4096], metavar="TOKENS")
    fork_ranks(parser, run_rank)


if __name__ == "__main__":
    main()
