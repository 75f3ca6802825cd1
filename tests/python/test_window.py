"""Windows of the libcomm module on host memory."""

import gc

import libcomm
import numpy as np
import pytest
from test_module import on_ranks


def test_puts_and_stores_reach_the_next_rank():
    def rank_main(comm):
        following, previous = (comm.rank + 1) % 3, (comm.rank - 1) % 3
        with libcomm.Window(comm, 64) as window:
            with libcomm.group():
                window.wait_signal(previous, 5, count=2)
                window.put(np.full(4, comm.rank + 1, np.float64), following, 8, signal=5)
                np.frombuffer(window.part(following), np.float64)[7] = -comm.rank - 1
                window.signal(following, 5)
            return np.frombuffer(window.part(), np.float64)

    # The arrays outlive their windows and communicators.
    parts = on_ranks(3, rank_main)
    gc.collect()
    for rank, part in enumerate(parts):
        sent = (rank - 1) % 3 + 1
        assert part.tolist() == [0, sent, sent, sent, sent, 0, 0, -sent]


def test_puts_and_all_to_all_v_take_any_type():
    def rank_main(comm):
        with libcomm.Window(comm, 64) as window:
            window.put(np.full(2, 1j + comm.rank), 1 - comm.rank, 32, signal=0)
            window.wait_signal(1 - comm.rank)
            counts, received = np.array([1, 2]), np.zeros(2, "i8")
            window.all_to_all_v(np.arange(3, dtype="i2") + 10 * comm.rank, counts, received)
            with pytest.raises(TypeError, match="not 16"):
                window.all_to_all_v(np.zeros(3, "c16"), counts, received)
            part = bytes(window.part())
            return [*np.frombuffer(part, "i2", received.sum()), *np.frombuffer(part[32:], "c16")]

    assert on_ranks(2, rank_main) == [[0, 10, 1 + 1j, 1 + 1j], [1, 2, 11, 12, 1j, 1j]]


def test_an_array_outlives_an_abort():
    comm = libcomm.Communicator(1, libcomm.unique_id(), 0, memory="host")
    part = libcomm.Window(comm, 10).part()
    comm.abort()
    del comm
    gc.collect()
    part[9] = 7
    assert bytes(part) == bytes(9) + b"\7"


def test_bad_places_and_closed_windows_are_refused():
    def rank_main(comm):
        window = libcomm.Window(comm, 16)
        with pytest.raises(libcomm.Error, match="outside rank 0's part"):
            window.put(np.zeros(2), 0, 1)
        with pytest.raises(libcomm.Error, match="outside rank 0's part"):
            window.part(0, 17)
        with pytest.raises(ValueError, match="offset is"):
            window.put(np.zeros(1), 0, 1 << 64)
        with pytest.raises(libcomm.Error, match="the peer, 1,"):
            window.signal(1)
        window.close()
        with pytest.raises(ValueError, match="window is closed"):
            window.wait_signal(0)

    on_ranks(1, rank_main)
