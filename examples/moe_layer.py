"""Trains a mixture-of-experts layer whose experts are spread over the ranks.

    torchrun --nproc-per-node 4 examples/moe_layer.py

On GPUs from Hopper on, the layer never waits for the host, and can be captured in a CUDA graph.
"""

import os

import libcomm
import torch
from libcomm.torch import moe as expert_parallel
from torch import Tensor, nn

ALIGNMENT = 16  # of each expert's first row


def grouped_product(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Multiplies each expert's rows, which end at `ends`, by its matrix."""
    if rows.is_cuda and rows.dtype == torch.bfloat16:
        return torch._grouped_mm(rows, matrices, offs=ends)
    *groups, unused = rows.tensor_split(ends.tolist())
    products = [group @ matrix for group, matrix in zip(groups, matrices, strict=True)]
    return torch.cat([*products, rows.new_zeros(len(unused), matrices.shape[2])])


class Layer(nn.Module):
    """The router is the same on all ranks. Each has its own experts, of two matrices each."""

    def __init__(self, moe: libcomm.MoE, router: Tensor, up: Tensor, down: Tensor) -> None:
        super().__init__()
        self.moe = moe
        self.router, self.up, self.down = map(nn.Parameter, (router, up, down))

    def forward(self, tokens: Tensor) -> Tensor:
        weights, experts = (tokens @ self.router).float().softmax(1).topk(self.moe.top_k)
        got = expert_parallel.dispatch(self.moe, tokens, experts, weights)
        ends = (got.counts + -got.counts % ALIGNMENT).cumsum(0, dtype=torch.int32)
        rows = grouped_product(grouped_product(got.rows, self.up, ends).relu(), self.down, ends)
        return expert_parallel.combine(self.moe, rows, got)


def main() -> None:
    rank, nranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.set_default_device("cuda")
        torch.set_default_dtype(torch.bfloat16)
    hidden, width, experts, tokens = 64, 32, 4 * nranks, 128
    dtype = str(torch.get_default_dtype()).removeprefix("torch.")
    shape = {"experts": experts, "top_k": 2, "hidden": hidden, "max_tokens": tokens}
    with (
        libcomm.Communicator.from_environment() as comm,
        libcomm.MoE(comm, **shape, dtype=dtype, layout="expert", alignment=ALIGNMENT) as moe,
    ):
        torch.manual_seed(0)
        router = torch.randn(hidden, experts) / hidden**0.5
        torch.manual_seed(1 + rank)
        up = torch.randn(moe.local_experts, hidden, width) / hidden**0.5
        down = torch.randn(moe.local_experts, width, hidden) / width**0.5
        layer = Layer(moe, router, up, down)
        optimiser = torch.optim.Adam(layer.parameters(), lr=0.01)
        for step in range(61):
            batch = torch.randn(tokens, hidden)
            loss = nn.functional.mse_loss(layer(batch), batch)
            optimiser.zero_grad()
            loss.backward()
            comm.all_reduce(layer.router.grad)
            optimiser.step()
            if rank == 0 and step % 20 == 0:
                print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
