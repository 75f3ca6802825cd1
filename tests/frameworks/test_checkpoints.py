"""With no settings, a killed rank never gets NaN into a checkpoint, and the job ends by itself.

Each job has two torchrun launchers, as on two hosts, so the first does not see the death. PyTorch's
watchdog waits a minute before it acts, so all jobs run at once. They run without MPS, under which a
killed client can take the others with it.
"""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import jobs
import psutil
import pytest
import torch

MOMENTS = ["forward", "backward", "mid-backward", "optimizer", "save"]
MOMENTS += ["0.01", "0.07", "0.2", "0.45", "1.1"]
LIMIT_S = 270
SCRIPT = Path(__file__).with_name("checkpoint_job.py")


def folder_of(moment):
    return jobs.BUILD / "frameworks" / f"checkpoint-{moment}"


def start_launchers(moment, step, port):
    folder = folder_of(moment)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_MPS_PIPE_DIRECTORY": str(folder)}
    environment["LD_PRELOAD"] = ""
    command = [jobs.BUILD / "bin/comm-run", sys.executable, "-m", "torch.distributed.run"]
    command += ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1"]
    with open(folder / "log", "a") as log:
        return [
            subprocess.Popen(
                [*command, f"--master-port={port}", f"--node-rank={node}", SCRIPT, folder]
                + [str(step), moment],
                env=environment,
                stdout=log,
                stderr=log,
            )
            for node in range(2)
        ]


@pytest.fixture(scope="module")
def exit_statuses():
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in MOMENTS]
        ports = [reserved.getsockname()[1] for reserved in sockets]
    launchers = {
        moment: start_launchers(moment, 3 + index % 3, ports[index])
        for index, moment in enumerate(MOMENTS)
    }
    everyone = [launcher for pair in launchers.values() for launcher in pair]
    jobs.wait_until(lambda: all(launcher.poll() is not None for launcher in everyone), LIMIT_S)
    statuses = {moment: [one.poll() for one in pair] for moment, pair in launchers.items()}
    for launcher in everyone:
        if launcher.poll() is None:
            for child in psutil.Process(launcher.pid).children(recursive=True):
                child.kill()
            launcher.kill()
            launcher.wait()
    return statuses


@pytest.mark.parametrize("moment", MOMENTS)
def test_saved_weights_stay_finite_and_the_job_ends(moment, exit_statuses, figure):
    folder = folder_of(moment)
    log = (folder / "log").read_text(errors="replace")
    assert (folder / "killed").exists(), log[-2000:]
    weights = torch.load(folder / "rank-0.pt")
    ended_s = (folder / "log").stat().st_mtime - (folder / "killed").stat().st_mtime
    figure(f"killed at {moment}: statuses {exit_statuses[moment]} after {ended_s:.0f} s")
    assert all(tensor.isfinite().all() for tensor in weights.values())
    assert all(status not in (None, 0) for status in exit_statuses[moment])
    assert "rank 1 died" in log
