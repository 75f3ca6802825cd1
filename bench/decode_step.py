#!/usr/bin/env python3
"""Time a tensor-parallel decode step of Llama 8B's layers, in a CUDA graph. Needs PyTorch and Triton.

libcomm's fused all-reduce and norm runs against NCCL's all-reduce followed by one kernel for the add
and the norm, in the same processes and on the same random weights. NCCL runs on ordinary memory and
on a symmetric window. The layers leave out only the rotary embedding.

The JSON is allreduce_perf's, with a "batch" in each result. "size" is that of one all-reduce, and
"wrong" is 1 if the contender's result is not as it should be.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from results import OURS
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention
from torch_driver import (
    SHARED_GPU_BLOCKS,
    Library,
    Row,
    fork_ranks,
    join,
    make_row,
    over_ranks,
    slowest_us,
    watched,
    write_json,
)

HIDDEN, INNER, HEAD, QUERY_HEADS, KEY_HEADS, EPSILON = 4096, 14336, 128, 32, 8, 1e-5
BATCHES = 41
MOST_DIFFERENCE = 0.04  # The contenders round their sums differently, twice in each layer.
GATE_TILE = 256
ALONE = "no all-reduce"  # This gives a limit for the time, and a result that must differ.

# Takes the partial sums, the residual and the weight. Gives the normed rows and the new residual.
Combine = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


@triton.jit
def add_norm_kernel(
    total: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    new_residual: tl.tensor,
    hidden: tl.constexpr,
    epsilon: tl.constexpr,
) -> None:
    """Add the residual to one row, and norm it."""
    columns = tl.arange(0, hidden)
    at = tl.program_id(0) * hidden + columns
    row = (tl.load(total + at).to(tl.float32) + tl.load(residual + at).to(tl.float32)).to(
        tl.bfloat16
    )
    weights = tl.load(weight + columns).to(tl.float32)
    tl.store(new_residual + at, row)
    values = row.to(tl.float32)
    factor = tl.rsqrt(tl.sum(values * values, 0) / hidden + epsilon)
    tl.store(normed + at, (values * weights * factor).to(tl.bfloat16))


@triton.jit
def gate_kernel(both: tl.tensor, gated: tl.tensor, inner: tl.constexpr, tile: tl.constexpr) -> None:
    """Multiply one tile of a row's second half by the SiLU of its first."""
    row = tl.program_id(0)
    columns = tl.program_id(1) * tile + tl.arange(0, tile)
    gate = tl.load(both + 2 * row * inner + columns).to(tl.float32)
    up = tl.load(both + (2 * row + 1) * inner + columns).to(tl.float32)
    tl.store(gated + row * inner + columns, (gate * tl.sigmoid(gate) * up).to(tl.bfloat16))


def random(*shape: int, scale: float = 1) -> Tensor:
    """Give normally distributed numbers."""
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16).mul_(scale)


class Layer:
    """One rank's share of a layer, and of its cache of keys and values."""

    def __init__(self, norms: Tensor, batch: int, context: int) -> None:
        """Draw the matrices, at scales that keep the activations near one."""
        nranks = dist.get_world_size()
        self.heads, key_heads = QUERY_HEADS // nranks, KEY_HEADS // nranks
        self.inner, self.norms = INNER // nranks, norms
        self.qkv = random((self.heads + 2 * key_heads) * HEAD, HIDDEN, scale=HIDDEN**-0.5)
        self.out = random(HIDDEN, self.heads * HEAD, scale=HIDDEN**-0.5)
        self.gate_and_up = random(2 * self.inner, HIDDEN, scale=HIDDEN**-0.5)
        self.down = random(HIDDEN, self.inner, scale=INNER**-0.5)
        self.cache = random(batch, 2 * key_heads, context, HEAD)

    def attend(self, x: Tensor, partial_sums: Tensor) -> Tensor:
        """Put the tokens at the end of the cache, and attend to all of it."""
        heads = linear(x, self.qkv).view(len(x), -1, 1, HEAD)
        self.cache[:, :, -1:] = heads[:, self.heads :]
        keys, values = self.cache.chunk(2, dim=1)
        mixed = scaled_dot_product_attention(heads[:, : self.heads], keys, values, enable_gqa=True)
        return torch.mm(mixed.reshape(len(x), -1), self.out.T, out=partial_sums)

    def feed_forward(self, x: Tensor, partial_sums: Tensor) -> Tensor:
        """Run the gated matrices."""
        both, gated = linear(x, self.gate_and_up), x.new_empty(len(x), self.inner)
        gate_kernel[len(x), self.inner // GATE_TILE](both, gated, self.inner, GATE_TILE)
        return torch.mm(gated, self.down.T, out=partial_sums)


class Contender(NamedTuple):
    """What follows each half of a layer, and the bytes that it takes the partial sums from."""

    combine: Combine
    memory: Tensor


def add_and_norm(total: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Add and norm in one kernel."""
    outputs = torch.empty_like(total), torch.empty_like(total)
    add_norm_kernel[len(total),](total, residual, weight, *outputs, HIDDEN, EPSILON, num_warps=16)
    return outputs


def make_contenders(options: argparse.Namespace) -> dict[str, Contender]:
    """Make the communicators."""
    sys.path.insert(0, str(options.build / "python"))
    from libcomm import Communicator
    from libcomm.torch.norm import all_reduce_norm

    comm, nccl = Communicator.from_torch(memory="gpu"), Library(options.nccl)
    size = max(options.batches) * HIDDEN * torch.bfloat16.itemsize
    ordinary = torch.empty(size, dtype=torch.uint8, device="cuda")

    def fused(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return all_reduce_norm(comm, x, residual, weight, EPSILON)[:2]

    def separate(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return add_and_norm(nccl.all_reduce(x), residual, weight)

    return {
        OURS: Contender(fused, ordinary),
        "nccl": Contender(separate, ordinary),
        "nccl,windows": Contender(separate, nccl.window(size)),
        ALONE: Contender(add_and_norm, ordinary),
    }


def decode(layers: list[Layer], tokens: Tensor, contender: Contender) -> Tensor:
    """Take one step."""
    partial_sums = contender.memory[: tokens.nbytes].view(tokens.dtype).view(tokens.shape)
    x = residual = tokens
    for layer in layers:
        for half, weight in zip((layer.attend, layer.feed_forward), layer.norms, strict=True):
            x, residual = contender.combine(half(x, partial_sums), residual, weight)
    return x


def compare(
    contenders: dict[str, Contender], batch: int, options: argparse.Namespace
) -> Iterator[Row]:
    """Time the contenders on one batch size, compare their results, and print both."""
    torch.manual_seed(0)  # All ranks have the same tokens and the same norms.
    tokens, norms = random(batch, HIDDEN), 1 + random(options.layers, 2, HIDDEN, scale=0.1)
    torch.manual_seed(1 + dist.get_rank())
    layers = [Layer(pair, batch, options.context) for pair in norms]
    graphs, results = {}, {}
    for name, contender in contenders.items():
        decode(layers[:1], tokens, contender)  # This compiles and loads the kernels.
        graph = graphs[name] = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        results[name] = decode(layers, tokens, contender)
        graph.capture_end()

    def time_us(name: str) -> float:
        with watched(name):
            return slowest_us(graphs[name].replay, graphs[name].replay)

    batches = [{name: time_us(name) for name in graphs} for _ in range(BATCHES)]
    our_us, ours = statistics.median(one[OURS] for one in batches), results[OURS].float()
    case = {"collective": "decode step", "type": "bfloat16", "launch": "graph"}
    case_of_batch = case | {"size": tokens.nbytes, "batch": batch}
    for name, result in results.items():
        difference = float(((result - ours).norm() / ours.norm()).nan_to_num(1))
        difference = over_ranks(difference, dist.ReduceOp.MAX)
        wrong = (difference < MOST_DIFFERENCE) != (name != ALONE or options.ranks == 1)
        row = make_row(name, case_of_batch, [one[name] for one in batches], int(wrong))
        if dist.get_rank() == 0:
            figures = f"{row['time_us']:9.1f} {row['time_us'] / our_us:6.3f}"
            print(f"{batch:7} {name:>13} {figures} {difference:11.4f}", flush=True)
        yield row


def run_rank(rank: int, options: argparse.Namespace, store: str) -> None:
    """Measure. On a shared GPU, NCCL gets as many waiting blocks as libcomm: more can stall cuBLAS."""
    if KEY_HEADS % options.ranks:
        sys.exit(f"--ranks must divide the {KEY_HEADS} heads of keys")
    join(rank, options, store, SHARED_GPU_BLOCKS // 2)
    contenders = make_contenders(options)
    if rank == 0:
        shape = f"{options.layers} layers, {options.context} cached tokens, {options.ranks} ranks"
        print(f"# {shape}, {torch.cuda.get_device_name()}. x: the time over libcomm's.")
        print("# batch     contender        us      x  difference")
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        rows = [row for batch in options.batches for row in compare(contenders, batch, options)]
    differ = any(row["wrong"] for row in rows)
    if rank == 0:
        print("# The results", "DIFFER." if differ else "agree.", flush=True)
        write_json(rows, {}, options)
    dist.barrier()
    os._exit(differ)


def main() -> None:
    """Read the command line, and run the ranks."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("batches", type=int, nargs="*", default=[1, 64], metavar="BATCH")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--context", type=int, default=512, help="tokens in each cache")
    fork_ranks(parser, run_rank)


if __name__ == "__main__":
    main()
