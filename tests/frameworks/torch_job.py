"""A rank under torchrun. Usage: torch_job.py STEPS [ddp] [fsdp2] [collectives]"""

import sys

import rank
import torch
import torch.distributed as dist
from torch_collectives import CHECKS, DEVICE
from torch_models import MODELS, train

steps, parts = int(sys.argv[1]), sys.argv[2:]
models = [name for name in parts if name in MODELS]
torch.cuda.set_device(DEVICE)
for name in models:
    train(name, DEVICE, 1, alone=True)  # loads cuDNN and cuBLAS before the turn
rank.wait_for_turn()

# With a device, PyTorch makes groups by splitting. Without, it makes each on first use, and one
# more for each pair of ranks that send and receive.
dist.init_process_group("nccl", device_id=DEVICE if rank.NRANKS > 2 else None)
for name in models:
    with rank.check(name):
        rank.report(name, train(name, DEVICE, steps))
for function in CHECKS if "collectives" in parts else []:
    with rank.check(function.__name__):
        group = dist.new_group()  # so that one broken communicator fails one check
        function(group)
        torch.cuda.synchronize()
        dist.destroy_process_group(group)
with rank.check("destroy_process_group"):
    dist.destroy_process_group()
rank.finish()
