"""One rank of train_step.py: it trains a Llama-like model of 0.5 G parameters on 2048 tokens a step.

The step is bound by the GPU. Both methods compute in bfloat16, and average float32 gradients.
"""

from __future__ import annotations

import ctypes
import gc
import json
import os
import statistics
import sys
from collections.abc import Iterator
from itertools import pairwise, product
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch._dynamo  # The optimiser would import it, while the other library's ranks wait.
import torch.distributed as dist
from results import OURS
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.functional import cross_entropy, scaled_dot_product_attention, silu
from torch_driver import over_ranks

HIDDEN, HEAD, LAYERS, WORDS, SEQUENCES, LENGTH = 2560, 128, 6, 8192, 2, 1024
WARM_STEPS = 3  # DDP rebuilds its buckets in the second.
DEVICE = "cuda"


class Layer(nn.Module):
    """Attention and a gated feed-forward network."""

    def __init__(self) -> None:
        """Draw the weights."""
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(HIDDEN) for _ in range(2))
        self.qkv = nn.Linear(HIDDEN, 3 * HIDDEN, bias=False)
        self.out = nn.Linear(HIDDEN, HIDDEN, bias=False)
        self.gate_and_up = nn.Linear(HIDDEN, 5 * HIDDEN, bias=False)
        self.down = nn.Linear(5 * HIDDEN // 2, HIDDEN, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """Run both halves."""
        heads = self.qkv(self.norms[0](x)).unflatten(2, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        mixed = scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_and_up(self.norms[1](x)).chunk(2, 2)
        return x + self.down(silu(gate) * up)


def make_model(method: str, group: dist.ProcessGroup) -> nn.Module:
    """Give the same weights every time."""
    torch.manual_seed(0)
    with torch.device(DEVICE):
        layers = [Layer() for _ in range(LAYERS)]
        head = nn.RMSNorm(HIDDEN), nn.Linear(HIDDEN, WORDS, bias=False)
        model = nn.Sequential(nn.Embedding(WORDS, HIDDEN), *layers, *head)
    if method == "DDP":
        return nn.parallel.DistributedDataParallel(
            model, process_group=group, gradient_as_bucket_view=True
        )
    mesh = dist.DeviceMesh.from_group(group, DEVICE)
    for unit in [*layers, model]:
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    return model


def train(method: str, group: dist.ProcessGroup, steps: int) -> dict[str, Any]:
    """Give the slowest rank's median step, and the mean loss of the last."""
    model = make_model(method, group)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, fused=True)
    torch.manual_seed(1 + dist.get_rank())
    words = torch.randint(WORDS, (SEQUENCES, LENGTH + 1), device=DEVICE)
    ends = [torch.cuda.Event(enable_timing=True) for _ in range(WARM_STEPS + steps)]
    for end in ends:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=method == "DDP"):
            logits = model(words[:, :-1]).flatten(0, 1).float()
            loss = cross_entropy(logits, words[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        end.record()
    ends[-1].synchronize()
    times_ms = [start.elapsed_time(end) for start, end in pairwise(ends[WARM_STEPS - 1 :])]
    time_us = over_ranks(1000 * statistics.median(times_ms), dist.ReduceOp.MAX)
    size, nranks = sum(4 * weights.numel() for weights in model.parameters()), group.size()
    return {
        "size": size,
        "time_us": time_us,
        "busbw": size * 2 * (nranks - 1) / nranks / time_us / 1000,
        "loss": over_ranks(loss.item(), dist.ReduceOp.SUM) / nranks,
    }


def make_group(contender: str, blocks: int) -> dist.ProcessGroup:
    """Make a communicator with the contender's settings, which its first call does."""
    options = dist.ProcessGroupNCCL.Options()
    if blocks:
        options.config.min_ctas = options.config.max_ctas = blocks
    with mock.patch.dict(os.environ, [word.split("=", 1) for word in contender.split(",")[1:]]):
        group = dist.new_group(backend="nccl", pg_options=options)
        dist.all_reduce(torch.zeros(1, device=DEVICE), group=group)
    return group


def measure(plan: SimpleNamespace) -> Iterator[dict[str, Any]]:
    """Give a row for each contender, limit on blocks and method."""
    for contender, blocks in product(plan.contenders, plan.blocks):
        group = make_group(contender, blocks)
        for method in plan.methods:
            name = f"{method} step on {blocks} blocks" if blocks else f"{method} step"
            case = {"collective": name, "type": "float32", "launch": "eager", "blocks": blocks}
            yield case | {"contender": contender} | train(method, group, plan.steps)
            gc.collect()


def library_version(contender: str) -> str:
    """Check that the right library is loaded: the loader only warns if it cannot preload one."""
    library, number = ctypes.CDLL(os.environ["LD_PRELOAD"], os.RTLD_NOLOAD), ctypes.c_int()
    library.ncclGetVersion(ctypes.byref(number))
    major, rest = divmod(number.value, 10000)
    return "" if contender.startswith(OURS) else f"{major}.{rest // 100}.{rest % 100}"


def main(rank: int, plan: SimpleNamespace) -> None:
    """Wait for this library's turn, measure, and report if this is the first rank."""
    contenders = [{"name": name, "version": library_version(name)} for name in plan.contenders]
    sys.stdin.read()
    torch.cuda.set_device(0 if plan.model_wire else rank % torch.cuda.device_count())
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would take seconds to choose a kernel.
    dist.init_process_group("gloo", f"file://{plan.store}", world_size=plan.ranks, rank=rank)
    document = {"device": torch.cuda.get_device_name(), "ranks": plan.ranks}
    document |= {"contenders": contenders, "results": list(measure(plan))}
    if rank == 0:
        Path(plan.output).write_text(json.dumps(document))
    dist.barrier()
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), SimpleNamespace(**json.loads(sys.argv[2])))
