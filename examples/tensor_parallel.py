"""A tensor-parallel decode step, in which each all-reduce is fused with the norm that follows it.

    torchrun --nproc-per-node 4 examples/tensor_parallel.py --batch 64

It compares the result and the time with torch.distributed's all-reduce and a separate norm. The
layers have Llama 8B's matrices, but leave out attention over earlier tokens.
"""

import argparse
import os
import time
from collections.abc import Callable

import libcomm
import torch
import torch.distributed as dist
from libcomm.torch.norm import all_reduce_norm
from torch import Tensor
from torch.nn.functional import linear, rms_norm, silu

EPSILON = 1e-5
parser = argparse.ArgumentParser()
for flag, default in (("--batch", 1), ("--layers", 8), ("--hidden", 4096), ("--steps", 100)):
    parser.add_argument(flag, type=int, default=default)
parser.add_argument("--compile", action="store_true", help="put both models through torch.compile")
options = parser.parse_args()

gpus = torch.cuda.device_count()
if gpus:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
device = "cuda" if gpus else "cpu"
dist.init_process_group("nccl" if gpus else "gloo")
rank, size, hidden = dist.get_rank(), dist.get_world_size(), options.hidden
comm = libcomm.Communicator.from_torch(memory="gpu" if gpus else "host")


def matrix(rows: int, columns: int) -> Tensor:
    return torch.randn(rows, columns, device=device, dtype=torch.bfloat16) / hidden**0.5


torch.manual_seed(0)  # All ranks have the same tokens, and their own share of each matrix.
tokens = matrix(options.batch, hidden) * hidden**0.5
weight = torch.ones_like(tokens[0])
torch.manual_seed(1 + rank)
heads, inner = hidden // size, hidden * 7 // 2 // size
shapes = ((heads * 3 // 2, hidden), (hidden, heads), (2 * inner, hidden), (hidden, inner))
layers = [[matrix(*shape) for shape in shapes] for _ in range(options.layers)]


def fused(partial: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    result = all_reduce_norm(comm, partial, residual, weight, EPSILON)
    return result.normed, result.residual


def add_and_norm(total: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    residual = residual + total
    return rms_norm(residual, weight.shape, weight, EPSILON), residual


one_kernel = torch.compile(add_and_norm) if gpus else add_and_norm


def separate(partial: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    dist.all_reduce(partial)
    normed, residual = one_kernel(partial, residual)
    return normed, residual


def decode(combine: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> Tensor:
    x = residual = tokens
    for qkv, out, gate_and_up, down in layers:
        x, residual = combine(linear(linear(x, qkv)[:, :heads], out), residual)
        gate, up = linear(x, gate_and_up).chunk(2, dim=1)
        x, residual = combine(linear(silu(gate) * up, down), residual)
    return x


def measure(combine: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> tuple[Tensor, float]:
    """Gives the result and the microseconds of a step, which on a GPU is a graph."""
    model = torch.compile(decode) if options.compile else decode
    step: Callable[[], object] = lambda: model(combine)
    result = model(combine)
    if gpus:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = model(combine)
        step = graph.replay
    for _ in range(2):  # The first pass warms up.
        dist.barrier()
        start = time.perf_counter()
        for _ in range(options.steps):
            step()
        result.cpu()
    return result.float(), (time.perf_counter() - start) / options.steps * 1e6


with comm, torch.no_grad():
    (ours, our_us), (theirs, their_us) = measure(fused), measure(separate)
    difference = float((ours - theirs).norm() / theirs.norm())
assert difference < 0.05, difference
if rank == 0:
    print(f"fused {our_us:.0f} us, separate {their_us:.0f} us, difference {difference:.1e}")
dist.destroy_process_group()
