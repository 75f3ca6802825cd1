"""One rank's checks of libcomm.torch.norm, under torchrun. It uses a GPU if there is one."""

import os

import libcomm
import torch
import torch.distributed as dist
from libcomm.torch.norm import all_reduce_norm
from torch.testing import assert_close

gpus = torch.cuda.device_count()
if gpus:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
device = "cuda" if gpus else "cpu"
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
identity = [libcomm.unique_id() if rank == 0 else None]
dist.broadcast_object_list(identity)
comm = libcomm.Communicator(size, identity[0], rank, memory="gpu" if gpus else "host")

torch.manual_seed(1)
every = torch.randint(-9, 9, (size + 1, 7, 256)).to(device, torch.bfloat16)
x, residual, weight = every[rank], every[size], torch.randn(256).to(every)
total = every.double().sum(0)
right = torch.nn.functional.rms_norm(total, (256,), weight.double(), 1e-5)


def same(found, expected):
    for a, b in zip(found, expected, strict=True):
        assert a is b or torch.equal(a.view(torch.uint8), b.view(torch.uint8))


def refused(error, text, *arguments, **options):
    try:
        all_reduce_norm(comm, *arguments, 1e-5, **options)
    except error as refusal:
        assert text in str(refusal), refusal
    else:
        raise AssertionError(text)


def layer(x, residual):
    first = all_reduce_norm(comm, x, residual, weight, 1e-5)
    return all_reduce_norm(comm, first.normed, first.residual, weight, 1e-5, float8=FLOAT8)


FLOAT8 = torch.float8_e4m3fn
plain = all_reduce_norm(comm, x, residual, weight, 1e-5)
assert torch.equal(plain.residual.double(), total) and plain.scales is None
assert_close(plain.normed.double(), right, rtol=2**-8, atol=0)
same(all_reduce_norm(comm, x.T.contiguous().T, residual, weight, 1e-5), plain)
for scale in (None, torch.tensor(0.05, device=device)):
    result = all_reduce_norm(comm, x, residual, weight, 1e-5, float8=FLOAT8, scale=scale)
    undone = result.normed.double() * (result.scales if scale is None else scale)
    assert_close(undone, right, rtol=2**-4, atol=1e-4)

quantized, scales = torch.empty_like(x, dtype=FLOAT8), torch.empty(7, device=device)
comm.all_reduce_norm(
    x, residual.clone(), weight, epsilon=1e-5, normed=quantized, token_scales=scales
)
result = all_reduce_norm(comm, x, residual, weight, 1e-5, float8=FLOAT8)
same((quantized, scales), (result.normed, result.scales.flatten()))

refused(ValueError, "the input's shape", x, residual[1:], weight)
refused(TypeError, "holds torch.float64", x.double(), residual, weight)
refused(TypeError, "float8 must be", x, residual, weight, float8=torch.int8)
refused(TypeError, "need neither", x, residual, weight, scale=scale)

expected = layer(x, residual)
compiled = torch.compile(layer, fullgraph=True, backend=os.environ.get("TEST_BACKEND", "inductor"))
for tokens in (7, 3, 2, 1):  # From the second size on, the token count is symbolic.
    same(compiled(x[:tokens], residual[:tokens]), [each[:tokens] for each in expected])

if gpus:
    graph, fed = torch.cuda.CUDAGraph(), torch.zeros_like(x)
    with torch.cuda.graph(graph):
        captured = layer(fed, residual)
    fed.copy_(x)
    graph.replay()
    same(captured, expected)
comm.close()
refused(libcomm.Error, "communicator", x, residual, weight)
print(f"rank {rank} is right", flush=True)
dist.destroy_process_group()
