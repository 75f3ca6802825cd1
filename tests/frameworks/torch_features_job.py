"""Features of PyTorch beyond a plain training loop, on three ranks. With "shrink", only that."""

import json
import os
import re
import subprocess
import sys
import time

import rank
import torch
import torch.distributed as dist
from jobs import BUILD
from torch import nn

DEVICE = torch.device("cuda", 0)


def compile_with_overlap_scheduling():
    import torch.distributed._functional_collectives as functional
    from torch._inductor import config

    config.aten_distributed_optimizations.enable_overlap_scheduling = True
    config.force_disable_caches, config.compile_threads = True, 1
    step = torch.compile(lambda a: functional.all_reduce(a, "sum", dist.group.WORLD) + a @ a)
    result = step(torch.ones(64, 64, device=DEVICE))
    rank.expect(bool((result == 64 + rank.NRANKS).all()), "the compiled step is wrong")


def profile():
    with torch.profiler.profile() as profiler:
        dist.all_reduce(torch.ones(1024, device=DEVICE))
        torch.cuda.synchronize()
    names = [event.name for event in profiler.events() if event.device_type.name == "CUDA"]
    rank.expect(any(re.match("nccl.*Kernel.*libcomm", name) for name in names), str(names))


def train(network, group, steps, delay_s=0.0, midway=lambda: None):
    model = nn.parallel.DistributedDataParallel(network, process_group=group)
    optimiser, losses = torch.optim.SGD(model.parameters(), 0.5), []
    for step in range(steps):
        if step == steps * 3 // 4:
            midway()
        time.sleep(delay_s)
        inputs = torch.randn(256, 512, device=DEVICE)
        loss = nn.functional.mse_loss(model(inputs), inputs.flip(1))
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    return losses


def find_a_slow_rank():
    """Rank 1 takes a tenth longer than the others over its data."""
    command, asked = [BUILD / "bin/comm-status", "--pid", str(os.getpid())], []

    def ask():
        for flags in [[], ["--json"]] if rank.RANK == 0 else []:
            asked.append(subprocess.Popen(command + flags, stdout=subprocess.PIPE, text=True))

    train(nn.Linear(512, 512).to(DEVICE), None, 160, 0.033 if rank.RANK == 1 else 0.030, ask)
    if asked:
        print(asked[0].communicate()[0], flush=True)
        (job,) = json.loads(asked[1].communicate()[0])["jobs"]
        rank.expect((job["kind"], job["culprit"]) == ("slow rank", 1), job["verdict"])


def go_on_without_the_last_rank():
    network = nn.Linear(512, 512).to(DEVICE)
    before = train(network, None, 50)
    if rank.RANK == rank.NRANKS - 1:
        return
    start = time.perf_counter()
    group = dist.shrink_group([rank.NRANKS - 1])
    rank.report("shrink_ms", 1e3 * (time.perf_counter() - start))
    after = train(network, group, 100)
    rank.expect(after[0] < before[0] and after[-1] < 0.8 * after[0], f"{before} {after}")


torch.cuda.set_device(DEVICE)
nn.Linear(8, 8).to(DEVICE)(torch.ones(8, 8, device=DEVICE)).sum().backward()  # loads cuBLAS
rank.wait_for_turn()
dist.init_process_group("nccl", device_id=DEVICE)
CHECKS = [find_a_slow_rank, profile, compile_with_overlap_scheduling]
for function in [*([] if "shrink" in sys.argv else CHECKS), go_on_without_the_last_rank]:
    with rank.check(function.__name__):
        function()
with rank.check("destroy_process_group"):
    dist.destroy_process_group()
rank.finish()
