"""PyTorch's symmetric memory with its NCCL back end."""

import rank
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric

DEVICE = torch.device("cuda", 0)
COUNT = 1 << 16
NEXT, LAST = (rank.RANK + 1) % rank.NRANKS, (rank.RANK - 1) % rank.NRANKS
TOTAL = rank.NRANKS * (rank.NRANKS + 1) // 2


def meet():
    torch.cuda.synchronize()
    dist.barrier()


def allocate():
    tensor = symmetric.empty(COUNT, dtype=torch.float32, device=DEVICE).fill_(rank.RANK + 1)
    handle = symmetric.rendezvous(tensor, GROUP)
    handle.get_signal_pad(rank.RANK).zero_()
    meet()
    return tensor, handle


def expect_all(tensor, value):
    rank.expect(bool((tensor == value).all()), f"{tensor[:4].tolist()} is not {value}")


def peers_buffers():
    _tensor, handle = allocate()
    for peer in range(rank.NRANKS):
        expect_all(handle.get_buffer(peer, (COUNT,), torch.float32), peer + 1)


def all_reduce_in_place():
    tensor, _ = allocate()
    dist.all_reduce(tensor)
    expect_all(tensor, TOTAL)


def one_shot_all_reduce():
    tensor, _ = allocate()
    expect_all(torch.ops.symm_mem.one_shot_all_reduce(tensor, "sum", GROUP), TOTAL)


def put_from_a_kernel():
    tensor, _ = allocate()
    if rank.RANK == 0:
        torch.ops.symm_mem.nccl_put(tensor, 1)
    meet()
    expect_all(tensor, 1 if rank.RANK == 1 else rank.RANK + 1)


def put_from_the_host():
    (source, _), (target, handle) = allocate(), allocate()
    symmetric.put_signal(source, handle, NEXT)
    symmetric.wait_signal(handle, LAST)
    expect_all(target, LAST + 1)


torch.cuda.set_device(DEVICE)
symmetric.set_backend("NCCL")
rank.wait_for_turn()
dist.init_process_group("nccl", device_id=DEVICE)
GROUP = dist.group.WORLD.group_name
CHECKS = [peers_buffers, all_reduce_in_place, one_shot_all_reduce, put_from_a_kernel]
if torch.cuda.nccl.version() >= (2, 29):
    CHECKS.append(put_from_the_host)
for function in CHECKS:
    meet()
    with rank.check(function.__name__):
        function()
    meet()
with rank.check("destroy_process_group"):
    dist.destroy_process_group()
rank.finish()
