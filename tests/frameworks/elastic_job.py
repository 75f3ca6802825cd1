"""A rank of test_elastic.py. Usage: elastic_job.py FOLDER DEVICE

It does as the files in FOLDER say, and adds a line to its report there for each step.
"""

import hashlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from libcomm.torch.elastic import Job
from torch import nn

FOLDER, DEVICE, RANK = Path(sys.argv[1]), sys.argv[2], int(os.environ["RANK"])
torch.manual_seed(os.getpid())  # Only the job can make the ranks' weights equal.
model = nn.Sequential(nn.Linear(64, 256), nn.BatchNorm1d(256), nn.Linear(256, 64)).to(DEVICE)
optimizer = torch.optim.Adam(model.parameters())


def is_told(order):
    path = FOLDER / f"{order}-{os.getpid()}"
    told = path.exists()
    if told:
        path.unlink()
    return told


def die_if_told(moment):
    if is_told(f"die-{moment}"):
        (FOLDER / f"died-{os.getpid()}").write_text(str(time.time()))
        os.kill(os.getpid(), signal.SIGKILL)


def backward(ddp):
    die_if_told("forward")
    x = torch.randn(32, 64, device=DEVICE)
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(ddp(x), x.flip(1))
    if is_told("raise"):
        raise ZeroDivisionError("the program's own error")
    loss.backward()
    loss.item()  # It waits for the stream, which a failure must not hold.
    die_if_told("backward")
    stop = torch.tensor([float((FOLDER / "stop").exists())], device=DEVICE)
    dist.all_reduce(stop)
    backward.stops = stop.item() > 0


def report(job):
    weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()]).cpu()
    line = {"step": job.step, "at": time.time(), "ranks": job.ranks, "lost": job.lost_ranks}
    line["finite"] = all(bool(value.isfinite().all()) for value in model.state_dict().values())
    line["weights"] = hashlib.sha256(repr(weights.tolist()).encode()).hexdigest()
    with open(FOLDER / f"report-{os.getpid()}", "a") as file:
        print(json.dumps(line), file=file)


with Job(model, [optimizer], store=dist.FileStore(str(FOLDER / "store"), -1)) as job:
    backward.stops = False
    while True:
        if not job.run(backward):
            continue
        optimizer.step()
        report(job)
        if backward.stops:
            break
        if is_told("fail-vote"):
            # As when a death lets a vote succeed on the others but not here: it is a step behind.
            job.step -= 1
            model[0].weight.data.zero_()
            job._recover("planted")
        time.sleep(0.02)
