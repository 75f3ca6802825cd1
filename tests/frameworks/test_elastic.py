"""libcomm.torch.elastic: DDP loses ranks and takes them back, with weights that stay equal.

On a GPU it runs without MPS, under which a killed client can take the others with it. Without one,
PyTorch's own collectives go through Gloo.
"""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

BUILD = Path(os.environ.get("BUILD", "build")).resolve()
HAS_GPU = torch.cuda.is_available()
LIMIT_S = 180
LINGER_S = 90 if HAS_GPU else 1  # PyTorch's watchdog would end a process after 60 s.


def start_rank(folder, rank, nranks, *program, **variables):
    environment = os.environ | {"RANK": str(rank), "WORLD_SIZE": str(nranks), "LD_PRELOAD": ""}
    environment |= {"PYTHONPATH": str(BUILD / "python"), "OMP_NUM_THREADS": "1"}
    environment |= {"CUDA_MPS_PIPE_DIRECTORY": str(folder), "COMM_SOCKET_IFNAME": "lo"}
    environment |= {"GLOO_SOCKET_IFNAME": "lo"} | variables
    command = [BUILD / "bin/comm-run", "--elastic", sys.executable, *program]
    with open(folder / "log", "a") as log:
        return subprocess.Popen(command, env=environment, stdout=log, stderr=log)


class Ranks:
    def __init__(self, folder):
        self.folder, self.all, self.live = folder, [], {}

    def start(self, ranks, nranks):
        program = [Path(__file__).with_name("elastic_job.py"), self.folder]
        for rank in ranks:
            device = f"cuda:{rank % torch.cuda.device_count()}" if HAS_GPU else "cpu"
            self.live[rank] = start_rank(self.folder, rank, nranks, *program, device)
            self.all.append(self.live[rank])

    def tell(self, rank, order):
        (self.folder / f"{order}-{self.live[rank].pid}").touch()

    def lines(self, process):
        path = self.folder / f"report-{process.pid}"
        text = path.read_text() if path.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def log(self):
        return (self.folder / "log").read_text(errors="replace")[-6000:]

    def await_steps(self, ranks):
        """Gives each live rank's first step among exactly `ranks`, once it has made five more."""
        since, end = time.time(), time.monotonic() + LIMIT_S
        while True:
            steps = [
                [line for line in self.lines(process) if line["ranks"] == ranks]
                for process in self.live.values()
            ]
            if all(sum(line["at"] > since for line in lines) > 5 for lines in steps):
                return [lines[0] for lines in steps]
            assert all(process.poll() is None for process in self.live.values()), self.log()
            assert time.monotonic() < end, self.log()
            time.sleep(0.2)

    def kill(self, ranks, moment):
        """Gives the time of the first death."""
        for rank in ranks:
            self.tell(rank, f"die-{moment}")
        victims = [self.live.pop(rank) for rank in ranks]
        assert all(victim.wait(LIMIT_S) == -9 for victim in victims)
        return min(float((self.folder / f"died-{victim.pid}").read_text()) for victim in victims)

    def finish(self):
        (self.folder / "stop").touch()
        assert not any(process.wait(LIMIT_S) for process in self.live.values()), self.log()
        weights = {}
        for line in (line for process in self.all for line in self.lines(process)):
            assert line["finite"]
            assert weights.setdefault(line["step"], line["weights"]) == line["weights"]
        assert sorted(weights) == list(range(1, len(weights) + 1))
        assert {self.lines(process)[-1]["step"] for process in self.live.values()} == {len(weights)}


@pytest.fixture(params=["on the GPU" if HAS_GPU else "by Gloo"])
def ranks(tmp_path):
    job = Ranks(tmp_path)
    yield job
    for process in job.all:
        process.kill()
        process.wait()


def test_a_job_loses_two_ranks_and_takes_one_back(ranks):
    ranks.start(range(4), 4)
    ranks.await_steps([0, 1, 2, 3])
    died_at = ranks.kill([0, 2], "forward")
    first_steps = ranks.await_steps([1, 3])
    took_s = max(line["at"] for line in first_steps) - died_at
    print(f"trained on {took_s:.2f} s after the first death")
    assert all(line["lost"] in ([0, 2], [0], [2]) for line in first_steps)
    time.sleep(LINGER_S)
    ranks.await_steps([1, 3])
    ranks.start([0], 4)
    ranks.await_steps([1, 3, 0])
    ranks.kill([3], "backward")
    assert all(line["lost"] == [3] for line in ranks.await_steps([1, 0]))
    ranks.finish()
    assert took_s < 2 or not HAS_GPU


def test_a_rank_that_is_behind_catches_up_and_an_own_error_is_raised(ranks):
    ranks.start(range(3), 3)
    ranks.await_steps([0, 1, 2])
    ranks.tell(0, "fail-vote")
    ranks.await_steps([0, 1, 2])
    ranks.tell(1, "raise")
    assert ranks.live.pop(1).wait(LIMIT_S) == 1
    assert "ZeroDivisionError: the program's own error" in (ranks.folder / "log").read_text()
    ranks.await_steps([0, 2])
    ranks.finish()


def test_the_example_runs(ranks):
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(reserved.getsockname()[1])}
    example = Path(__file__).parents[2] / "examples/elastic_ddp.py"
    ranks.all = [start_rank(ranks.folder, rank, 2, example, "20", **place) for rank in range(2)]
    assert not any(process.wait(LIMIT_S) for process in ranks.all), ranks.log()
    assert ranks.log().count("of 2 has trained for 20 steps") == 2
