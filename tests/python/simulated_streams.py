"""The module orders operations with their arrays' streams, and waits for them, on simulated GPUs."""

import array
import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_void_p

import ctrl_c
import libcomm

driver = ctypes.CDLL("libcuda.so.1")


def cuda(name, *arguments):
    assert getattr(driver, name)(*arguments) == 0, name


class Array:
    """One int32 on the current GPU, with a stream of its own."""

    def __init__(self, value):
        self.address, self.stream = c_void_p(), c_void_p()
        cuda("cuMemAlloc_v2", byref(self.address), c_size_t(4))
        cuda("cuStreamCreate", byref(self.stream), 1)  # not ordered with the default stream
        self.__cuda_array_interface__ = {
            "shape": (1,),
            "typestr": "<i4",
            "data": (self.address.value, False),
            "stream": self.stream.value,
        }
        self.fill(value)
        self.read()

    def __cuda_stream__(self):
        return 0, self.stream.value

    def fill(self, byte):
        cuda("cuMemsetD8Async", self.address, byte, c_size_t(4), self.stream)

    def read(self):
        value = array.array("i", [0])
        cuda(
            "cuMemcpyAsync",
            c_void_p(value.buffer_info()[0]),
            self.address,
            c_size_t(4),
            self.stream,
        )
        cuda("cuStreamSynchronize", self.stream)
        return value[0]


def use_gpu(device):
    context = c_void_p()
    cuda("cuDevicePrimaryCtxRetain", byref(context), device)
    cuda("cuCtxSetCurrent", context)


def rank_main(rank):
    use_gpu(rank)
    send, recv, third, gate = Array(0), Array(0), Array(0), Array(0)
    with libcomm.Communicator(2, identity, rank) as comm:
        assert comm.device is not None
        for value, stream in ((1, None), (2, third)):
            # The input is written only once the gate opens, long after the call.
            cuda("cuStreamWaitValue32_v2", send.stream, gate.address, value * 0x01010101, 0)
            send.fill(value * (rank + 1))
            comm.all_reduce(send, recv, stream=stream)
            send.fill(0)
            time.sleep(0.2)
            gate.fill(value)
            assert recv.read() == value * 0x03030303
        for wait in (comm.synchronize, comm.barrier):
            time.sleep(0.1 * rank)
            issued.append(wait.__name__)
            if wait == comm.synchronize:
                comm.all_reduce(send)
            wait()
            assert issued.count(wait.__name__) == 2
        try:
            comm.all_reduce(bytearray(4))
        except ValueError as error:
            return str(error)


def join(identity, rank):
    use_gpu(rank)
    return libcomm.Communicator(2, identity, rank)


def ctrl_c_ends(wait, calls_before):
    identity = libcomm.unique_id()
    joining = pool.submit(join, identity, 1)
    comm, peer = join(identity, 0), joining.result()
    values = Array(1)
    comm.all_reduce(values)  # which the peer never joins
    with ctrl_c.interrupted(calls_before):
        wait(comm)
    assert values.read() == -1  # the stream is free again, and the output is marked as failed
    try:
        while True:
            peer.synchronize()
            time.sleep(0.01)
    except libcomm.Error as error:
        assert "rank 0" in str(error), error
    comm.close()
    peer.close()


cuda("cuInit", 0)
identity, issued = libcomm.unique_id(), []
with ThreadPoolExecutor(2) as pool:
    assert all('create one with memory="host"' in text for text in pool.map(rank_main, range(2)))
    print("operations follow their arrays' streams, and can be waited for")
    ctrl_c_ends(libcomm.Communicator.synchronize, 0)
    ctrl_c_ends(libcomm.Communicator.barrier, 1)
    ctrl_c_ends(libcomm.Communicator.close, 0)
    print("Ctrl-C ends a wait for the GPU")
