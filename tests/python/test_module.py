"""The libcomm module on host memory. Ranks are threads, which would deadlock if it held the GIL.

install_test.sh runs this against the wheel; by hand: PYTHONPATH=build/python pytest tests/python
"""

import array
import copy
import mmap
import queue
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import libcomm
import numpy as np
import pytest


def on_ranks(nranks, function):
    identity = libcomm.unique_id()

    def rank_main(rank):
        with libcomm.Communicator(nranks, identity, rank, memory="host") as comm:
            return function(comm)

    with ThreadPoolExecutor(nranks) as pool:
        return list(pool.map(rank_main, range(nranks)))


@pytest.fixture
def alone():
    with libcomm.Communicator(1, libcomm.unique_id(), 0, memory="host") as comm:
        yield comm


class OnlyDLPack:
    def __init__(self, inner):
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__


class OldDLPack(OnlyDLPack):
    def __init__(self, inner):
        super().__init__(inner)
        self.__dlpack__ = lambda stream: inner.__dlpack__(stream=stream)


class OnGpu:
    def __init__(self, **changes):
        interface = {"shape": (2, 3), "typestr": "<f4", "data": (4096, False), "version": 3}
        self.__cuda_array_interface__ = interface | changes


def test_every_collective_gives_its_result():
    every = np.arange(18.0).reshape(3, 6) ** 2

    def rank_main(comm):
        rank, mine = comm.rank, every[comm.rank]
        assert (comm.nranks, comm.device) == (3, None)

        def gives(expected, method, send, **options):
            recv = None if expected is None else np.zeros_like(expected)
            method(send, recv, **options)
            np.testing.assert_array_equal(recv, expected)

        for op in ("sum", "prod", "max", "min"):
            gives(getattr(every, op)(0), comm.all_reduce, mine, op=op)
        gives(every.sum(0), comm.all_reduce, mine * 3, op="avg")
        gives(every.max(0) if rank == 1 else None, comm.reduce, mine, root=1, op="max")
        gives(every.sum(0).reshape(3, 2)[rank], comm.reduce_scatter, mine)
        gives(every, comm.all_gather, mine)
        gives(every.reshape(3, 3, 2)[:, rank].copy(), comm.all_to_all, mine)
        gives(every if rank == 2 else None, comm.gather, mine, root=2)
        gives(mine, comm.scatter, every if rank == 2 else None, root=2)
        gives(np.zeros(0), comm.all_reduce, np.zeros(0))
        in_place = mine.copy()
        comm.reduce(in_place, root=1)
        comm.broadcast(in_place, root=1)
        np.testing.assert_array_equal(in_place, every.sum(0))

    on_ranks(3, rank_main)


@pytest.mark.parametrize("wrap", [np.asarray, OnlyDLPack, OldDLPack])
def test_each_type_is_reduced_in_place_through_each_protocol(wrap):
    def rank_main(comm):
        for dtype in ("i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8"):
            both = np.array([[[9, -1, 2]], [[9, 3, -4]]]).astype(
                dtype
            )  # the sign tells types apart
            values = both[comm.rank].copy()
            comm.all_reduce(wrap(values[:, 1:]), op="max")
            np.testing.assert_array_equal(values, both.max(0))

    on_ranks(2, rank_main)


def test_pytorch_tensors_are_reduced_in_place():
    torch = pytest.importorskip("torch")

    def rank_main(comm):
        for dtype in (torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2):
            tensor = torch.tensor([7.0, 1.0 + comm.rank]).to(dtype).requires_grad_()
            comm.all_reduce(tensor[1:])
            assert tensor.float().tolist() == [7, 3]
        for dtype in (torch.bool, torch.int16, torch.complex64):
            gathered = torch.zeros(2, dtype=dtype)
            comm.all_gather(torch.tensor([1 - comm.rank]).to(dtype), gathered)
            assert gathered.tolist() == [1, 0]
        with pytest.raises(ValueError, match="not C-contiguous"):
            comm.all_reduce(torch.zeros(2, 3).T)

    on_ranks(2, rank_main)


RECORD = np.dtype([("Order", "i2"), ("value", "f8")])


@pytest.mark.parametrize("dtype", [bool, "i2", "c8", "c16", ">f4", "S3", "U2", "M8[s]", RECORD])
def test_calls_that_only_move_data_take_any_type(dtype):
    numbers = np.arange(1, 19).reshape(3, 6)
    every = (numbers % 3 if dtype is bool else numbers).astype(dtype)

    def rank_main(comm):
        rank, mine = comm.rank, every[comm.rank]

        def gives(expected, call):
            guarded = np.zeros(expected.size + 1, dtype)
            call(guarded[:-1])
            assert guarded.tobytes() == expected.tobytes() + bytes(guarded.itemsize)

        def shift(recv):
            with libcomm.group():
                comm.send(mine, (rank + 1) % 3)
                comm.recv(recv, (rank - 1) % 3)

        def broadcast(recv):
            recv[:] = mine
            comm.broadcast(recv, root=1)

        gives(every, lambda recv: comm.all_gather(mine, recv))
        gives(every.reshape(3, 3, 2)[:, rank], lambda recv: comm.all_to_all(mine, recv))
        gives(every if rank == 2 else np.zeros_like(every), lambda r: comm.gather(mine, r, root=2))
        gives(mine, lambda recv: comm.scatter(every, recv, root=0))
        gives(every[rank - 1], shift)
        gives(every[1], broadcast)
        with pytest.raises(TypeError, match="which is none of"):
            comm.reduce_scatter(every, mine.copy())

    on_ranks(3, rank_main)


def test_other_types_also_move_through_dlpack(alone):
    for dtype in (bool, "u2", "c16"):
        sent, received = np.arange(5).astype(dtype), np.zeros(5, dtype)
        alone.all_gather(OnlyDLPack(sent), received)
        np.testing.assert_array_equal(received, sent)


@pytest.mark.parametrize(
    "dtype", [object, [("a", "i4"), ("b", object)], [("a", "M8[s]"), ("b", "O")]]
)
def test_python_objects_are_not_moved(alone, dtype):
    with pytest.raises(TypeError, match="cannot be sent as bytes"):
        alone.broadcast(np.zeros(2, dtype), root=0)


def test_moved_arrays_must_still_fit_each_other(alone):
    with pytest.raises(TypeError, match="int16, but the output uint16"):
        alone.all_gather(np.zeros(2, "i2"), np.zeros(2, "u2"))
    with pytest.raises(ValueError, match="not C-contiguous"):
        alone.broadcast(np.zeros(4, "M8[s]")[::2], root=0)


def test_no_rank_leaves_a_barrier_before_all_have_come():
    come = []

    def rank_main(comm):
        for late in range(3):
            time.sleep(0.05 if comm.rank == late else 0)
            come.append(late)
            comm.barrier()
            assert come.count(late) == 3
        with pytest.raises(ValueError, match="cannot be in a group"), libcomm.group():
            comm.barrier()

    on_ranks(3, rank_main)


def test_a_group_makes_transfers_progress_together_and_keeps_their_arrays():
    def rank_main(comm):
        received = array.array("B", bytes(1 << 24))
        with libcomm.group():
            with libcomm.group():
                comm.send(bytes([comm.rank + 1]) * (1 << 24), 1 - comm.rank)
            comm.recv(received, 1 - comm.rank)
        return received.tobytes() == bytes([2 - comm.rank]) * (1 << 24)

    assert on_ranks(2, rank_main) == [True, True]


def test_a_group_that_raises_starts_nothing(alone):
    output = np.zeros(1)
    with pytest.raises(KeyError), libcomm.group():
        alone.all_reduce(np.ones(1), output)
        raise KeyError
    with pytest.raises(libcomm.Error, match="root"), libcomm.group():
        alone.all_reduce(np.ones(1), output)
        alone.broadcast(output, root=5)
    assert output == 0
    alone.all_reduce(np.ones(1), output)
    assert output == 1


@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        (ValueError, lambda other: (other.all_reduce(np.ones(1)), other.close())),
        (OverflowError, lambda other: other.broadcast(np.ones(1), root=1 << 32)),
        (OverflowError, lambda other: other.send(np.ones(1), np.int64(1 << 32))),
        (TypeError, lambda other: other.send(np.ones(1), "0")),
    ],
)
def test_a_group_that_fails_at_its_end_starts_nothing(alone, kind, fault):
    output = np.zeros(1)
    other = alone.split(0)
    with pytest.raises(kind), libcomm.group():
        alone.all_reduce(np.ones(1), output)
        fault(other)
    assert output == 0
    alone.all_reduce(np.ones(1), output)
    assert output == 1


def test_a_failure_that_is_caught_still_spoils_its_group(alone):
    output = np.zeros(1)
    with pytest.raises(ValueError, match="mean"), libcomm.group():
        alone.all_reduce(np.ones(1), output)
        with pytest.raises(ValueError, match="mean"):
            alone.all_reduce(output, op="mean")
    with pytest.raises(KeyError), libcomm.group(), pytest.raises(KeyError), libcomm.group():
        alone.all_reduce(np.ones(1), output)
        raise KeyError
    assert output == 0


def test_an_interrupted_group_starts_all_of_its_calls_or_none(alone):
    one, delay_s, finished = np.ones(1), 0.0002, False
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        while not finished:
            outputs = np.zeros((1000, 1))
            try:
                with libcomm.group():
                    for output in outputs:
                        alone.all_reduce(one, output)
                    signal.setitimer(signal.ITIMER_REAL, delay_s)
                signal.setitimer(signal.ITIMER_REAL, 0)
                finished = True
            except KeyboardInterrupt:
                delay_s *= 1.3
            assert outputs.sum() in (0, len(outputs))
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert outputs.all()


@pytest.fixture
def sealed(tmp_path):
    """Ones in pages that cannot be written."""
    path = tmp_path / "ones"
    np.ones(3 << 16).tofile(path)
    with path.open("rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


@pytest.mark.parametrize("algorithm", ["ring", "tree", "direct"])
@pytest.mark.parametrize("wrap", [np.asarray, OnlyDLPack])
def test_an_array_that_a_rank_does_not_write_may_be_read_only(sealed, monkeypatch, algorithm, wrap):
    monkeypatch.setenv("COMM_ALGO", algorithm)

    def rank_main(comm):
        is_root = comm.rank == 1
        for ones in (sealed[:3], sealed):
            whole, part = wrap(ones), wrap(ones[: len(ones) // 3])
            output = np.zeros_like(ones)
            comm.broadcast(whole if is_root else output, root=1)
            assert is_root or output.all()
            comm.reduce(whole, output if is_root else whole, root=1)
            assert not is_root or (output == 3).all()
            comm.gather(part, output if is_root else whole, root=1)
            assert (output == 1).all()
            comm.all_reduce(whole, output)
            comm.all_to_all(whole, output)
            comm.all_gather(part, output)
            comm.reduce_scatter(whole, output[: len(ones) // 3])
            comm.scatter(whole, output[: len(ones) // 3], root=1)
            assert (output == 1).all()
        with pytest.raises(ValueError, match="output is read-only"):
            comm.broadcast(whole, root=(comm.rank + 1) % 3)
        with pytest.raises(ValueError, match="output is read-only"):
            comm.reduce(whole, root=comm.rank)

    on_ranks(3, rank_main)


def test_a_failed_broadcast_leaves_a_read_only_array_alone(sealed):
    def rank_main(comm):
        with pytest.raises(libcomm.Error, match="does not match"), libcomm.group():
            comm.broadcast(sealed[:4] if comm.rank == 0 else np.zeros(5), root=0)
            comm.all_reduce(np.zeros(1))

    on_ranks(2, rank_main)
    assert (sealed == 1).all()


FORKING_PROGRAM = """
import array, os, sys, libcomm
value = array.array("i", [1])
with libcomm.Communicator(1, libcomm.unique_id(), 0, memory="host") as comm:
    kept_until_exit = comm.split(0)
    if os.fork() == 0:
        for call in (lambda: comm.all_reduce(value), lambda: comm.split(0), comm.check, comm.abort):
            try:
                call()
            except libcomm.Error as error:
                print(error)
        sys.exit(7)
    assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
    comm.all_reduce(value)
    kept_until_exit.check()
"""


def test_a_forked_child_is_refused_and_exits_cleanly():
    command = [sys.executable, "-c", FORKING_PROGRAM]
    printed = subprocess.run(command, check=True, capture_output=True, text=True, timeout=30)
    assert printed.stdout.count("the process that forked this one") == 4


def test_split_orders_by_key_and_leaves_out_the_colorless():
    def rank_main(comm):
        child = comm.split(None if comm.rank == 1 else 0, -comm.rank)
        return child and (child.rank, child.nranks)

    assert on_ranks(3, rank_main) == [(1, 2), None, (0, 2)]


def test_survivors_shrink_and_take_a_rank_back_in():
    ids = queue.Queue()

    def rank_main(comm):
        value = np.ones(1)
        if comm.rank == 1:
            comm.abort()
            grown = libcomm.Communicator(3, ids.get(timeout=30), 2, memory="host")
        else:
            with pytest.raises(libcomm.Error, match="rank 1 aborted"):
                comm.all_reduce(np.ones(1))
            with pytest.raises(ValueError, match="not between"):
                comm.shrink([2**32 + 1])
            with comm.shrink() as agreed, comm.shrink(comm.lost_ranks()) as listed:
                assert (comm.lost_ranks(), agreed.nranks, listed.nranks) == ([1], 2, 2)
                assert comm.finished_count() == 0
                if listed.rank == 0:
                    ids.put(listed.grow_id())
                grown = listed.grow(3)
        with grown:
            grown.all_reduce(value)
        return grown.rank, value[0]

    assert on_ranks(3, rank_main) == [(0, 3), (2, 3), (1, 3)]


def test_a_suspended_communicator_refuses_operations_until_it_resumes(alone):
    alone.suspend()
    assert alone.mem_stats() == (0, 0, True)
    with pytest.raises(libcomm.Error, match="suspended"):
        alone.all_reduce(np.ones(1))
    alone.resume()
    alone.all_reduce(np.ones(1))
    assert alone.finished_count() == 1


def test_a_revoked_communicator_refuses_operations(alone):
    alone.revoke()
    for call in (
        alone.check,
        alone.synchronize,
        alone.barrier,
        lambda: alone.all_reduce(np.ones(1)),
    ):
        with pytest.raises(libcomm.Error, match="revoked"):
            call()


READ_ONLY = np.frombuffer(bytes(32))


@pytest.mark.parametrize(
    ("arrays", "kind", "message"),
    [
        ([np.zeros(8)[::2]], ValueError, "input is not C-contiguous"),
        ([np.zeros(6), np.zeros((2, 3)).T], ValueError, "output is not C-contiguous"),
        ([OnlyDLPack(np.zeros(8)[::2])], ValueError, "not C-contiguous"),
        ([OnGpu(strides=(4, 8))], ValueError, "not C-contiguous"),
        ([READ_ONLY], ValueError, "output is read-only"),
        ([OnlyDLPack(READ_ONLY)], ValueError, "output is read-only"),
        ([np.zeros(6), OnGpu(data=(4096, True))], ValueError, "output is read-only"),
        ([OnGpu(strides=(12, 4))], ValueError, "on a GPU, but the communicator is on host"),
        ([OnGpu(mask=OnGpu())], TypeError, "masked"),
        ([np.zeros(4), np.zeros(5)], ValueError, "needs an output of 4, not 5"),
        ([np.zeros(4), np.zeros(4, "i8")], TypeError, "float64, but the output int64"),
        ([np.zeros(4, "i2")], TypeError, "holds int16, which is none of"),
        ([np.zeros(4, ">f4")], TypeError, "which is none of"),
        ([np.zeros(4, bool)], TypeError, "which is none of"),
        ([OnlyDLPack(np.zeros(4, "c8"))], TypeError, "holds complex64"),
        ([[1.0]], TypeError, "list is not an array"),
        ([None], TypeError, "needs an array"),
    ],
)
def test_an_unfit_array_is_refused(alone, arrays, kind, message):
    with pytest.raises(kind, match=message):
        alone.all_reduce(*arrays)


def test_bad_arguments_are_refused(alone):
    with pytest.raises(ValueError, match="op is 'mean', but must be one of sum"):
        alone.all_reduce(np.zeros(1), op="mean")
    with pytest.raises(OverflowError):
        alone.broadcast(np.zeros(1), root=1 << 32)
    with pytest.raises(ValueError, match="the id has 2 bytes"):
        libcomm.Communicator(1, b"id", 0)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.copy(alone)
    alone.close()
    with pytest.raises(ValueError, match="closed"):
        alone.all_reduce(np.zeros(1))
    with pytest.raises(ValueError, match="3 elements, which do not divide among 2 ranks"):
        on_ranks(2, lambda comm: comm.all_to_all(np.zeros(3), np.zeros(3)))


def test_a_mismatch_raises_the_librarys_message():
    def rank_main(comm):
        with pytest.raises(libcomm.Error, match="rank 0 passed 8.*rank 1 passed 9") as caught:
            comm.all_reduce(np.zeros(8 + comm.rank))
        with pytest.raises(libcomm.Error, match="rank 1 passed 9"):
            comm.check()
        return caught.value.code

    assert on_ranks(2, rank_main) == [5, 5]


def test_an_exception_in_one_rank_frees_the_other():
    def rank_main(comm):
        if comm.rank == 1:
            raise KeyError
        with pytest.raises(libcomm.Error, match="rank 1"):
            comm.all_reduce(np.zeros(1))

    with pytest.raises(KeyError):
        on_ranks(2, rank_main)


def test_abort_from_another_thread_ends_a_wait():
    ended = threading.Event()

    def rank_main(comm):
        if comm.rank == 1:
            return ended.wait(30)
        threading.Timer(0.5, comm.abort).start()
        with pytest.raises(libcomm.Error, match="abort"):
            comm.recv(np.zeros(1), 1)
        return ended.set()

    assert on_ranks(2, rank_main)[1]


def test_close_raises_a_failure_that_no_call_has_reported():
    identity = libcomm.unique_id()

    def rank_main(rank):
        with libcomm.Communicator(3, identity, rank, memory="host") as comm:
            comm.all_reduce(np.ones(1))
            if rank == 0:
                comm.abort()
                return
            time.sleep(2.5)
            if rank == 1:
                with pytest.raises(libcomm.Error, match="rank 0 aborted"):
                    comm.check()

    with ThreadPoolExecutor(3) as pool:
        errors = [run.exception() for run in [pool.submit(rank_main, rank) for rank in range(3)]]
    assert errors[:2] == [None, None]
    assert isinstance(errors[2], libcomm.Error)
    assert "rank 0 aborted" in str(errors[2])
