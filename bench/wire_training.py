"""Trains one small language model with each COMM_WIRE_TYPE, and prints a table of the losses.

    PYTHONPATH=build/python python3 bench/wire_training.py

It needs PyTorch and no GPU. The model is a transformer that predicts the next byte of Python's
language reference. Each rank is a process and an emulated host. All runs start from the same
weights and see the same batches, but for the last, which shows what other batches alone change.
"""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics
from typing import NamedTuple

import libcomm
import torch
from torch import Tensor, nn

WIDTH, LAYERS, HEADS, CONTEXT, VOCABULARY = 112, 2, 4, 32, 128
SEQUENCES = 2  # of each rank in each step
HELD_OUT_SEQUENCES = 256
WIRE_TYPE_BYTES = 1 << 20  # Smaller sums stay exact.
RUNS = {
    "exact": ("exact", 0),
    "`bfloat16`": ("bfloat16", 0),
    "`int8`": ("int8", 0),
    "exact, other batches": ("exact", 1),
}


class Result(NamedTuple):
    losses: dict[int, float]  # on held-out text, by step
    first_gradient: list[float]
    weights: bytes


def load_text() -> tuple[Tensor, Tensor]:
    """Sequences to train on, and held-out ones. The reference repeats some paragraphs."""
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    text = " ".join(" ".join(paragraphs).split()).encode("ascii", "ignore")
    rows = torch.tensor(list(text)).unfold(0, CONTEXT + 1, CONTEXT + 1)
    rows = rows[torch.randperm(len(rows))]
    return rows[HELD_OUT_SEQUENCES:], rows[:HELD_OUT_SEQUENCES]


def make_model() -> nn.ModuleList:
    blocks = [
        nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0, batch_first=True, norm_first=True)
        for _ in range(LAYERS)
    ]
    head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))
    return nn.ModuleList(
        [nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH), *blocks, head]
    )


def loss_of(model: nn.ModuleList, rows: Tensor) -> Tensor:
    letters, positions, *blocks, head = model
    mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
    hidden = letters(rows[:, :-1]) + positions.weight
    for block in blocks:
        hidden = block(hidden, mask, is_causal=True)
    return nn.functional.cross_entropy(head(hidden).flatten(0, 1), rows[:, 1:].flatten())


def train(identity: bytes, rank: int, hosts: int, steps: int, wire_type: str, seed: int) -> Result:
    os.environ.update(COMM_HOST_ID=f"host{rank}", COMM_WIRE_TYPE=wire_type)
    torch.manual_seed(0)
    (training, held_out), model = load_text(), make_model()
    sizes = [parameter.numel() for parameter in model.parameters()]
    gradient = torch.zeros(sum(sizes))
    assert gradient.nbytes >= WIRE_TYPE_BYTES
    for parameter, part in zip(model.parameters(), gradient.split(sizes), strict=True):
        parameter.grad = part.view_as(parameter)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, fused=True)
    torch.manual_seed(1 + seed * hosts + rank)
    losses, first_gradient = {}, []
    with libcomm.Communicator(hosts, identity, rank, memory="host") as comm:
        for step in range(steps + 1):
            if rank == 0 and (step % 50 == 0 or step == steps):
                with torch.no_grad():
                    losses[step] = loss_of(model, held_out).item()
            if step == steps:
                break
            gradient.zero_()
            loss_of(model, training[torch.randint(len(training), (SEQUENCES,))]).backward()
            comm.all_reduce(gradient, op="avg")
            if step == 0 and rank == 0:
                first_gradient = gradient.tolist()
            optimizer.step()
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy().tobytes()
    return Result(losses, first_gradient, weights)


def run(pool: ProcessPoolExecutor, hosts: int, steps: int, wire_type: str, seed: int) -> Result:
    identity = libcomm.unique_id()
    ranks = [
        pool.submit(train, identity, rank, hosts, steps, wire_type, seed) for rank in range(hosts)
    ]
    results = [rank.result() for rank in ranks]
    if len({result.weights for result in results}) != 1:
        sys.exit(f"with {wire_type}, the ranks have ended with different weights")
    return results[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hosts", type=int, default=8, choices=range(2, 65), metavar="N")
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()
    os.environ["COMM_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.optim.AdamW(make_model().parameters())  # imports what every rank needs, before the fork
    with ProcessPoolExecutor(options.hosts, multiprocessing.get_context("fork")) as pool:
        pool.submit(int).result()  # forks now, while the process has one thread
        results = {
            name: run(pool, options.hosts, options.steps, *how) for name, how in RUNS.items()
        }

    exact = torch.tensor(results["exact"].first_gradient)
    steps = list(results["exact"].losses)
    print(f"{len(exact)} parameters on {options.hosts} hosts\n")
    print("| Run | Error of the first gradient | Loss at step", " | ".join(map(str, steps)), "|")
    print("|---" * (2 + len(steps)) + "|")
    for name, result in results.items():
        wire_type, seed = RUNS[name]
        error = float((torch.tensor(result.first_gradient) - exact).norm() / exact.norm())
        if wire_type != "exact" and error < 1e-4:  # more than another order of additions gives
            sys.exit(f"{wire_type} has not rounded the gradient, so the run shows nothing")
        cells = [f"{error:.2%}" if seed == 0 else "", *(f"{x:.4f}" for x in result.losses.values())]
        print(f"| {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
