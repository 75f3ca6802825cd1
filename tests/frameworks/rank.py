"""A rank's side of a job (see jobs.py): waiting for its turn, and reporting."""

import ctypes
import faulthandler
import itertools
import json
import os
import pickle
import statistics
import time
import traceback
from contextlib import contextmanager
from pathlib import Path

RANK = int(os.environ["RANK"])
NRANKS = int(os.environ["WORLD_SIZE"])
FOLDER = Path(os.environ["TEST_JOB_FOLDER"])

if each := os.environ.get("TEST_RANKS_A_HOST"):
    os.environ["NCCL_HOSTID"] = os.environ["WIRE_HOST"] = str(RANK // int(each))
    os.environ["WIRE_CLOCKS"] = str(FOLDER / "clocks")
    (FOLDER / "clocks").touch()

BURST_STEPS = 5

_problems = []
_turns = itertools.count(1)


def report(name, value):
    with open(FOLDER / f"report-{RANK}", "a") as file:
        print(json.dumps({name: value}), file=file)


def share(name, make):
    path = FOLDER / name
    if RANK == 0:
        path.with_suffix(".new").write_bytes(pickle.dumps(make()))
        path.with_suffix(".new").rename(path)
    while not path.exists():
        time.sleep(0.01)
    return pickle.loads(path.read_bytes())


def wait_for_turn():
    turn = next(_turns)
    faulthandler.cancel_dump_traceback_later()
    (FOLDER / f"ready-{turn}-{RANK}").touch()
    while not ((FOLDER / f"go-{turn}").exists() or (FOLDER / "go").exists()):
        time.sleep(0.01)
    faulthandler.enable()
    faulthandler.dump_traceback_later(float(os.environ["TEST_JOB_LIMIT"]) - 2)


class Steps:
    """Counts and times training steps, in bursts between which a rival job may have a turn."""

    def __init__(self, count):
        self.count, self.times = count, []

    def __iter__(self):
        for step in range(self.count):
            if step and step % BURST_STEPS == 0:
                wait_for_turn()
            start = time.perf_counter()
            yield step
            self.times.append(time.perf_counter() - start)

    def median_ms(self):
        """The first burst warms up, and the first step of another waits for the ranks to wake."""
        steady = [
            s for step, s in enumerate(self.times) if step > BURST_STEPS and step % BURST_STEPS
        ]
        return 1e3 * statistics.median(steady or self.times)


def expect(holds, what):
    """Unlike assert it goes on, so that this rank stays in step with the others."""
    if not holds:
        _problems.append(what)


@contextmanager
def check(name):
    """Reports the block's problems as those of `name`. One that never ends stays unfinished."""
    report(f"check {name}", ["unfinished"])
    _problems.clear()
    try:
        yield
    except Exception as error:  # noqa: BLE001
        traceback.print_exc()
        _problems.append(f"{type(error).__name__}: {error}")
    report(f"check {name}", _problems[:3])


def finish():
    """Reports which file NCCL's names resolve to; PyTorch also loads its own NCCL, to lie unused."""
    process, found = ctypes.CDLL(None), (ctypes.c_char_p * 4)()  # a Dl_info
    process.dladdr(process.ncclAllReduce, found)
    report("library", os.path.realpath(found[0].decode()))
    report("finished", True)
