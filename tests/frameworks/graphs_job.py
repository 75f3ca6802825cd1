"""A ctypes caller, like an inference server: a graph for each batch size, and plain calls between."""

import ctypes
import random

import rank
import torch

BFLOAT16, SUM = 9, 0


class Id(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 128)]


def make_id():
    identity = Id()
    assert nccl.ncclGetUniqueId(ctypes.byref(identity)) == 0
    return bytes(identity)


def all_reduce(tensor):
    out = torch.empty_like(tensor)
    pointers = [ctypes.c_void_p(each.data_ptr()) for each in (tensor, out)]
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    count = ctypes.c_size_t(tensor.numel())
    assert nccl.ncclAllReduce(*pointers, count, BFLOAT16, SUM, comm, stream) == 0
    return out


def layers(x):
    for _ in range(8):
        x = all_reduce(x) / rank.NRANKS + rank.RANK
    return all_reduce(x)


torch.cuda.set_device(0)
inputs = {size: torch.zeros(size, 4096, device="cuda").bfloat16() for size in (1, 8, 64, 512)}
nccl, comm = ctypes.CDLL("libnccl.so"), ctypes.c_void_p()
rank.wait_for_turn()
with rank.check("graphs"):
    identity = Id.from_buffer_copy(rank.share("id", make_id))
    assert nccl.ncclCommInitRank(ctypes.byref(comm), rank.NRANKS, identity, rank.RANK) == 0
    graphs, outputs, draws = {}, {}, random.Random(1)
    for size, x in inputs.items():
        layers(x)
        graphs[size] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[size]):
            outputs[size] = layers(x)
    wrong = torch.zeros((), device="cuda")
    for step in range(500):
        size = draws.choice(list(inputs))
        inputs[size].fill_(step % 16)
        graphs[size].replay()
        result = layers(inputs[size]) if draws.random() < 0.2 else outputs[size]
        wrong += (result != rank.NRANKS * (step % 16 + 4 * (rank.NRANKS - 1))).sum()
    rank.expect(wrong.item() == 0, f"{wrong.item()} wrong elements")
    graphs.clear()
    assert nccl.ncclCommDestroy(comm) == 0
rank.finish()
