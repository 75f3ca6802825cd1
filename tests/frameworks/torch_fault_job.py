"""Rank 1 goes wrong; survivors report their exception. Usage: torch_fault_job.py kill|mismatch"""

import os
import signal
import sys
import time

import rank
import torch
import torch.distributed as dist

torch.cuda.set_device(rank.RANK % torch.cuda.device_count())
tensor = torch.ones(1000, device="cuda")
rank.wait_for_turn()
dist.init_process_group("nccl", f"file://{rank.FOLDER}/store", None, rank.NRANKS, rank.RANK)
dist.all_reduce(tensor)
torch.cuda.synchronize()

if rank.RANK == 1:
    time.sleep(0.2)  # until rank 0 waits in the next operation
    rank.report("fault_at", time.time())
    if sys.argv[1] == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    tensor = tensor[:996]
try:
    for step in range(2):
        dist.all_reduce(tensor, async_op=True).wait()
        rank.report(f"finite values of step {step}", int(tensor.cpu().isfinite().sum()))
except dist.DistBackendError as error:
    rank.report("exception", str(error))
    rank.report("exception_at", time.time())
rank.finish()
os._exit(0)  # PyTorch's watchdog would linger over the failure
