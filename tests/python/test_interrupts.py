"""Ctrl-C in calls that wait, on host memory. Rank 0 is the main thread, which gets the signal."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import ctrl_c
import libcomm
import numpy as np
import pytest
from libcomm import _interrupts

LIMIT_S = 60


@pytest.fixture(autouse=True)
def no_endless_wait(monkeypatch):
    """A call that Ctrl-C fails to end times out, and its test then finds that error."""
    monkeypatch.setenv("COMM_TIMEOUT", str(LIMIT_S))
    monkeypatch.setenv("COMM_INIT_TIMEOUT", str(LIMIT_S))
    start = time.monotonic()
    yield
    assert time.monotonic() - start < LIMIT_S
    assert signal.set_wakeup_fd(-1) == -1


@pytest.fixture
def pair():
    identity = libcomm.unique_id()
    with ThreadPoolExecutor(2) as pool:
        comms = [
            *pool.map(lambda rank: libcomm.Communicator(2, identity, rank, memory="host"), (0, 1))
        ]
    yield comms
    for comm in comms:
        comm.abort()


def grouped(comm):
    with libcomm.group():
        comm.all_reduce(np.ones(1))
        comm.recv(np.ones(1), 1)


WAITS = {
    "all_reduce": lambda comm: comm.all_reduce(np.ones(4)),
    "recv": lambda comm: comm.recv(np.ones(4), 1),
    "group": grouped,
    "barrier": lambda comm: comm.barrier(),
    "split": lambda comm: comm.split(0),
    "split_without_color": lambda comm: comm.split(None),
    "shrink": lambda comm: comm.shrink(),
    "grow": lambda comm: comm.grow(3),
    "suspend": lambda comm: comm.suspend(),
    "window": lambda comm: libcomm.Window(comm, 64),
    "moe": lambda comm: libcomm.MoE(comm, experts=2, top_k=1, hidden=8, max_tokens=1).open(),
}


@pytest.mark.parametrize("name", WAITS)
def test_ctrl_c_revokes_the_communicator_and_tells_the_peer(pair, name):
    comm, peer = pair
    with ctrl_c.interrupted():
        WAITS[name](comm)
    with pytest.raises(libcomm.Error, match="revoked"):
        comm.barrier()
    with pytest.raises(libcomm.Error, match="rank 0"):
        peer.recv(np.ones(1), 0)
    comm.close()


def test_the_ranks_can_go_on_after_ctrl_c(pair):
    with ctrl_c.interrupted():
        pair[0].barrier()

    def recover(comm):
        with comm.shrink() as again:
            value = np.ones(1)
            again.all_reduce(value)
            return value[0]

    with ThreadPoolExecutor(2) as pool:
        assert [*pool.map(recover, pair)] == [2, 2]


def test_ctrl_c_ends_an_init_and_tells_the_ranks_that_come():
    identity = libcomm.unique_id()
    with ctrl_c.interrupted():
        libcomm.Communicator(3, identity, 0, memory="host")
    with pytest.raises(libcomm.Error):
        libcomm.Communicator(3, identity, 1, memory="host")


def finish_barrier(peer):
    time.sleep(0.3)  # long enough for a wrong revocation to come first
    peer.barrier()


def test_a_handler_of_the_programs_own_lets_the_call_go_on_and_its_event_loop_is_woken(pair):
    comm, peer = pair
    reader, writer = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(writer)
    handled = []
    with ctrl_c.pressed(0, lambda: finish_barrier(peer), lambda *_: handled.append(True)):
        comm.barrier()
    assert signal.set_wakeup_fd(-1) == writer
    assert handled == [True]
    assert os.read(reader, 8) == bytes([signal.SIGINT])
    comm.check()


def test_a_wake_up_descriptor_that_the_program_has_closed_does_no_harm(pair):
    reader, writer = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(writer)
    os.close(reader)
    os.close(writer)
    pair[0].synchronize()


def test_calls_work_in_a_main_thread_that_gets_no_signals(pair, monkeypatch):
    def embedded():
        monkeypatch.setattr(_interrupts._watcher, "main_thread", threading.get_ident())
        pair[0].synchronize()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(embedded).result()


def test_ctrl_c_in_a_quick_call_does_not_end_a_later_one(pair):
    watcher, ended = _interrupts._watcher, []
    signal.signal(signal.SIGINT, signal.default_int_handler)
    watcher.lock.acquire()  # so the watcher gets its turn only during the later call
    with pytest.raises(KeyboardInterrupt):
        _interrupts.run(lambda: signal.raise_signal(signal.SIGINT), lambda: ended.append(1))
    _interrupts.run(lambda: watcher.lock.release() or time.sleep(0.3), lambda: ended.append(2))
    assert not ended


PROGRAM = """
import os, sys, ctrl_c, libcomm
libcomm.Communicator(1, libcomm.unique_id(), 0, memory="host").close()
if os.fork():
    sys.exit(-os.waitstatus_to_exitcode(os.wait()[1]))
with ctrl_c.pressed():
    libcomm.Communicator(2, libcomm.unique_id(), 0, memory="host")
"""


def test_a_forked_child_is_ended_by_ctrl_c_too():
    folders = [os.path.dirname(ctrl_c.__file__), os.path.dirname(libcomm.__path__[0])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
    command = [sys.executable, "-c", PROGRAM]
    ended = subprocess.run(command, env=environment, check=False, capture_output=True, text=True)
    assert ended.returncode == signal.SIGINT, ended.stderr
    assert ended.stderr.endswith("KeyboardInterrupt\n")
