"""A DDP loop that saves after every step, and whose last rank is killed.

Usage: checkpoint_job.py FOLDER STEP MOMENT. MOMENT is a place in the loop, or a delay in seconds.
"""

import os
import signal
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist

folder, fatal_step, moment = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
torch.cuda.set_device(int(os.environ["RANK"]) % torch.cuda.device_count())
dist.init_process_group("nccl")
rank, is_victim = dist.get_rank(), dist.get_rank() == dist.get_world_size() - 1
layers = [torch.nn.Linear(256, 256) for _ in range(4)]
model = torch.nn.parallel.DistributedDataParallel(
    torch.nn.Sequential(*layers).cuda(), bucket_cap_mb=0.3
)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
step = 0


def die():
    (folder / "killed").write_text(str(step))
    os.kill(os.getpid(), signal.SIGKILL)


def reach(place):
    if is_victim and step == fatal_step and place == moment:
        die()


layers[1].weight.register_hook(lambda _: reach("mid-backward"))
for step in range(10_000):
    if is_victim and step == fatal_step and moment[0].isdigit():
        threading.Timer(float(moment), die).start()
    reach("forward")
    optimizer.zero_grad()
    loss = model(torch.randn(64, 256, device="cuda")).square().mean()
    reach("backward")
    loss.backward()
    reach("optimizer")
    optimizer.step()
    weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    reach("save")
    torch.save(weights, folder / f"rank-{rank}.new")
    (folder / f"rank-{rank}.new").rename(folder / f"rank-{rank}.pt")
