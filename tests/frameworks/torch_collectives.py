"""Checks of torch.distributed. Each gets a group of all ranks; every right result is exact."""

import torch
import torch.distributed as dist
from rank import NRANKS, RANK, expect

CHECKS = []
RANKS = range(NRANKS)
ROOT = NRANKS - 1
NEXT, PREVIOUS = (RANK + 1) % NRANKS, (RANK - 1) % NRANKS
COUNTS = (1, 1001, 3_000_017)
DEVICE = torch.device("cuda", RANK % torch.cuda.device_count())


def is_check(function):
    CHECKS.append(function)
    return function


def data(seed, count, dtype=torch.float32):
    """Values from 1 to 4 without a short period, so that a misplaced block shows."""
    index = torch.arange(count, device=DEVICE)
    return ((index + 977 * seed + 1) ** 2 % 1_000_003 % 4 + 1).to(dtype)


def of_all(count, dtype=torch.float32):
    return torch.stack([data(rank, count, dtype) for rank in RANKS])


def blank(*shape):
    return torch.full(shape, -1.0, device=DEVICE)


def same(result, expected, what):
    expect(torch.equal(result, expected.to(result.dtype)), f"{what} of {result.numel()} differs")


@is_check
def all_reduce(group):
    op = dist.ReduceOp
    floats = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    for count in COUNTS:
        every = of_all(count)
        exact = {op.SUM: every.sum(0), op.PRODUCT: every.prod(0), op.MAX: every.amax(0)}
        for dtype in (*floats, torch.int8, torch.uint8, torch.int32, torch.int64):
            more = {op.AVG: every.mean(0)} if dtype in floats else {op.MIN: every.amin(0)}
            for operator, expected in (exact | more).items():
                tensor = data(RANK, count, dtype)
                dist.all_reduce(tensor, operator, group)
                wrapped = expected if dtype in floats else expected.long()
                same(tensor, wrapped, f"{operator} on {dtype}")


@is_check
def premultiplied_sum(group):
    for scalar in (RANK + 1.0, torch.tensor([RANK + 1.0], device=DEVICE)):
        tensor = data(RANK, 1001)
        dist.all_reduce(tensor, dist._make_nccl_premul_sum(scalar), group)
        same(tensor, sum(data(rank, 1001) * (rank + 1) for rank in RANKS), type(scalar).__name__)


@is_check
def half_average_does_not_overflow(group):
    for count in COUNTS:
        tensor = torch.full((count,), 49152.0, dtype=torch.float16, device=DEVICE)
        dist.all_reduce(tensor, dist.ReduceOp.AVG, group)
        same(tensor, torch.full_like(tensor, 49152.0), "average")


@is_check
def rooted(group):
    for count in COUNTS:
        every, at_root = of_all(count), RANK == ROOT
        tensor = data(RANK, count)
        dist.broadcast(tensor, ROOT, group)
        same(tensor, every[ROOT], "broadcast")
        tensor = data(RANK, count)
        dist.reduce(tensor, ROOT, group=group)
        gathered = [blank(count) for _ in RANKS]
        dist.gather(data(RANK, count), gathered if at_root else None, ROOT, group)
        if at_root:
            same(tensor, every.sum(0), "reduce")
            same(torch.stack(gathered), every, "gather")
        tensor = blank(count)
        dist.scatter(tensor, list(every) if at_root else None, ROOT, group)
        same(tensor, every[RANK], "scatter")


@is_check
def all_gather_and_reduce_scatter(group):
    for count in COUNTS:
        whole = blank(NRANKS * count)
        dist.all_gather_into_tensor(whole, data(RANK, count), group)
        same(whole, of_all(count).flatten(), "all_gather_into_tensor")
        part = blank(count)
        dist.reduce_scatter_tensor(part, data(RANK, NRANKS * count), group=group)
        same(part, of_all(NRANKS * count).sum(0).chunk(NRANKS)[RANK], "reduce_scatter_tensor")
    for sizes in ([1001] * NRANKS, [1001 + 50 * rank for rank in RANKS]):
        parts = [blank(size) for size in sizes]
        dist.all_gather(parts, data(RANK, sizes[RANK]), group)
        same(torch.cat(parts), torch.cat([data(r, sizes[r]) for r in RANKS]), "all_gather")
        part = blank(sizes[RANK])
        dist.reduce_scatter(part, list(data(RANK, sum(sizes)).split(sizes)), group=group)
        same(part, of_all(sum(sizes)).sum(0).split(sizes)[RANK], "reduce_scatter")


@is_check
def all_to_all(group):
    def uneven(sender, receiver):
        return (sender + 2 * receiver) % 3 * 300_007  # some are empty

    for size in (lambda *_: 1001, uneven):
        sent = [data(RANK * NRANKS + peer, size(RANK, peer)) for peer in RANKS]
        expected = [data(peer * NRANKS + RANK, size(peer, RANK)) for peer in RANKS]
        sizes = [[len(part) for part in parts] for parts in (expected, sent) if size is uneven]
        whole = blank(sum(map(len, expected)))
        dist.all_to_all_single(whole, torch.cat(sent), *sizes, group=group)
        same(whole, torch.cat(expected), "all_to_all_single")
        parts = [blank(len(part)) for part in expected]
        dist.all_to_all(parts, sent, group)
        same(torch.cat(parts), torch.cat(expected), "all_to_all")


@is_check
def send_and_receive(group):
    for count in COUNTS:
        tensor = blank(count)
        for sending in (RANK % 2 == 0, RANK % 2 == 1):
            if sending:
                dist.send(data(RANK, count), NEXT, group)
            else:
                dist.irecv(tensor, PREVIOUS, group).wait()
        same(tensor, data(PREVIOUS, count), "recv")


@is_check
def batch_isend_irecv(group):
    for count in COUNTS:
        tensors = blank(2, count)
        batch = [
            dist.P2POp(dist.isend, data(RANK, count), NEXT, group),
            dist.P2POp(dist.isend, -data(RANK, count), PREVIOUS, group),
            dist.P2POp(dist.irecv, tensors[0], PREVIOUS, group),
            dist.P2POp(dist.irecv, tensors[1], NEXT, group),
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        same(tensors, torch.stack([data(PREVIOUS, count), -data(NEXT, count)]), "batch")


@is_check
def coalesced_and_asynchronous(group):
    tensors = [data(RANK, count) for count in COUNTS * 3]
    with dist._coalescing_manager(group):
        for tensor in tensors:
            dist.all_reduce(tensor, group=group)
    for work in [dist.all_reduce(tensor, group=group, async_op=True) for tensor in tensors]:
        work.wait()
    for tensor in tensors:
        same(tensor, of_all(len(tensor)).sum(0) * NRANKS, "all_reduce")


@is_check
def objects_and_barrier(group):
    words = ["word" * (rank + 1) for rank in RANKS]
    gathered, at_root, one, copy = [None] * NRANKS, [None] * NRANKS, [None], [words[RANK]]
    dist.all_gather_object(gathered, words[RANK], group)
    dist.gather_object(words[RANK], at_root if RANK == ROOT else None, ROOT, group)
    dist.scatter_object_list(one, words, ROOT, group)
    dist.broadcast_object_list(copy, ROOT, group)
    dist.barrier(group)
    expect(gathered == words and (RANK != ROOT or at_root == words), "gathered objects differ")
    expect(one + copy == [words[RANK], words[ROOT]], "the root's objects differ")


def sum_in_new_group(members, **options):
    group = dist.new_group(members, **options)
    if RANK in members:
        tensor = data(RANK, 1001)
        dist.all_reduce(tensor, group=group)
        same(tensor, of_all(1001)[members].sum(0), f"the sum over {members}")
        dist.destroy_process_group(group)


@is_check
def new_group(_):
    for members in (RANKS[::2], RANKS[1::2], RANKS[1:]):
        sum_in_new_group(list(members))


@is_check
def graph_capture(group):
    tensors = [data(RANK, count) for count in COUNTS]
    dist.all_reduce(blank(1), group=group)  # the communicator must exist before the capture
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for tensor in tensors:
            dist.all_reduce(tensor, group=group)
    for factor in (1, 2, 3):
        for tensor in tensors:
            tensor.copy_(data(RANK, len(tensor)) * factor)
        graph.replay()
        dist.all_reduce(tensors[1], dist.ReduceOp.MAX, group)
        for tensor in tensors:
            same(tensor, of_all(len(tensor)).sum(0) * factor, f"replay {factor}")


@is_check
def registered_memory_pool(group):
    dist.all_reduce(blank(1), group=group)
    backend = group._get_backend(DEVICE)
    # PyTorch offers ncclMemAlloc only where the GPU can multicast.
    allocator = backend.mem_allocator if backend.supports_tensor_alloc(DEVICE) else None
    pool = torch.cuda.MemPool(allocator)
    with torch.cuda.use_mem_pool(pool):
        tensor = blank(COUNTS[-1])
    backend.register_mem_pool(pool)
    tensor.copy_(data(RANK, len(tensor)))
    dist.all_reduce(tensor, group=group)
    same(tensor, of_all(len(tensor)).sum(0), "all_reduce")
    backend.deregister_mem_pool(pool)
    del tensor  # before its pool


@is_check
def nonblocking_creation(_):
    options = dist.ProcessGroupNCCL.Options()
    options.config.blocking = 0
    options.config.max_ctas = 4
    sum_in_new_group(list(RANKS), pg_options=options)
