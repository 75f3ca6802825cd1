"""CuPy's NCCL binding through the drop-in, and GPU arrays through the libcomm module.

A slow kernel comes before each write, so that an operation on the wrong stream reads too early.
"""

import cupy
import libcomm
import numpy
import torch
from rank import NRANKS, RANK, check, expect, finish, share, wait_for_turn

COUNT = 1_000_003
DEVICE = RANK % torch.cuda.device_count()
DELAY_CYCLES = 50_000_000

cupy_delay = cupy.RawKernel(
    f"""extern "C" __global__ void delay() {{
        for (long long start = clock64(); clock64() - start < {DELAY_CYCLES};) {{}}
    }}""",
    "delay",
)


def cupy_input(factor):
    array = cupy.zeros(COUNT, cupy.float32)
    cupy_delay((1,), (1,), ())
    array += factor * (RANK + 1)
    return array


def cupy_nccl(_, factor):
    from cupy.cuda import nccl

    comm = nccl.NcclCommunicator(NRANKS, share(f"nccl-id-{factor}", nccl.get_unique_id), RANK)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        array = cupy_input(factor)
        address = array.data.ptr
        comm.allReduce(address, address, COUNT, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream.ptr)
        result = array.get()
    comm.destroy()
    return result


def cupy_array(comm, factor):
    with cupy.cuda.Stream(non_blocking=True):
        array = cupy_input(factor)
        comm.all_reduce(array)
        return array.get()


def numba_array(comm, factor):
    vars(numpy).setdefault("row_stack", numpy.vstack)  # NumPy 2.5 dropped it; numba-cuda wants it
    from numba import cuda

    cuda.select_device(DEVICE)

    @cuda.jit
    def fill(array, value):
        for _ in range(20):
            cuda.nanosleep(1_000_000)
        for i in range(cuda.grid(1), array.size, cuda.gridsize(1)):
            array[i] = value

    stream = cuda.stream()
    array = cuda.to_device(numpy.zeros(COUNT, numpy.float32), stream)
    fill[128, 256, stream](array, factor * (RANK + 1))
    comm.all_reduce(array)
    result = array.copy_to_host(stream=stream)
    stream.synchronize()
    return result


def torch_tensor(comm, factor):
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(COUNT, dtype=torch.bfloat16, device="cuda")
        torch.cuda._sleep(DELAY_CYCLES)
        tensor += factor * (RANK + 1)
        comm.all_reduce(tensor)
        return tensor.cpu().float().numpy()


def three_streams(comm, factor):
    """The input is CuPy's, the output is on PyTorch's default stream, and neither runs it."""
    output, third = torch.zeros(COUNT, device="cuda"), torch.cuda.Stream()
    with cupy.cuda.Stream(non_blocking=True):
        comm.all_reduce(cupy_input(factor), output, stream=third)
        return output.cpu().numpy()


torch.cuda.set_device(DEVICE)
cupy.cuda.Device(DEVICE).use()
cupy_input(1).get()
wait_for_turn()
for function in (cupy_nccl, cupy_array, numba_array, torch_tensor, three_streams):
    name = function.__name__
    with check(name), libcomm.Communicator(NRANKS, share(name, libcomm.unique_id), RANK) as comm:
        for factor in (1, 2):  # a first use loads kernels, whose wait hides a missing order
            result = function(comm, factor)
            expected = factor * NRANKS * (NRANKS + 1) // 2
            expect((result == expected).all(), f"{numpy.unique(result)[:4]}, not {expected}")
finish()
