"""DDP that trains on when ranks are killed. Start a lost rank again, and it is taken back.

for rank in 0 1 2 3; do
    RANK=$rank WORLD_SIZE=4 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500 \
        comm-run --elastic python examples/elastic_ddp.py 100000 &
done
"""

import os
import sys

import torch
from libcomm.torch.elastic import Job

gpus = torch.cuda.device_count()
device = f"cuda:{int(os.environ.get('LOCAL_RANK', os.environ['RANK'])) % gpus}" if gpus else "cpu"
model = torch.nn.Linear(64, 64).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)


def backward(ddp: torch.nn.Module) -> None:
    x = torch.randn(256, 64, device=device)
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(ddp(x), x.flip(1)).backward()


with Job(model, [optimizer]) as job:
    while job.step < int(sys.argv[1]):
        if job.run(backward):
            optimizer.step()
        else:
            print(f"lost {job.lost_ranks}, and going on from step {job.step} with {job.ranks}")
    print(f"rank {job.rank} of {job.size} has trained for {job.step} steps")
