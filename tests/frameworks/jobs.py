"""Runs multi-rank programs that all load at once, which is slow, and then take turns on the GPU."""

import itertools
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil

BUILD = Path(os.environ.get("BUILD", "build")).resolve()
DROP_IN = BUILD / "lib/compat/libnccl.so.2"
LOAD_LIMIT_S = 120
TURN_LIMIT_S = int(os.environ.get("TEST_LIMIT", "45"))


@dataclass
class Job:
    name: str
    program: str  # and its arguments
    nranks: int
    torchrun: bool = True  # which ends the other ranks as soon as one dies
    mps: bool = True
    nccl: str = ""  # a real NCCL to preload in place of the drop-in
    alternates: bool = False  # with the other jobs of its turn, a burst of steps at a time
    environment: dict = field(default_factory=dict)
    processes: list = field(default_factory=list)

    @property
    def folder(self):
        return BUILD / "frameworks" / self.name

    def start(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        environment = os.environ | self.environment
        environment |= {
            "LD_PRELOAD": self.nccl,
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": str(BUILD / "python"),
            "TEST_JOB_FOLDER": str(self.folder),
            "TEST_JOB_LIMIT": str(TURN_LIMIT_S),
            "WORLD_SIZE": str(self.nranks),
        }
        if not self.mps:
            environment["CUDA_MPS_PIPE_DIRECTORY"] = str(self.folder)  # where no daemon listens
        command = [sys.executable] if self.nccl else [BUILD / "bin/comm-run", sys.executable]
        if self.torchrun:
            command += ["-m", "torch.distributed.run", f"--nproc-per-node={self.nranks}"]
            command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
            command += ["--local-addr=127.0.0.1"]
        script, *arguments = self.program.split()
        command += [Path(__file__).with_name(script), *arguments]
        with open(self.folder / "log", "a") as log:
            for rank in range(1 if self.torchrun else self.nranks):
                environment["RANK"] = str(rank)
                process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
                self.processes.append(process)

    def running(self):
        return [process for process in self.processes if process.poll() is None]

    def awaits(self, turn):
        return len(list(self.folder.glob(f"ready-{turn}-*"))) == self.nranks

    def is_loaded(self):
        return self.awaits(1) or len(self.running()) < len(self.processes)

    def run_burst(self, turn):
        """False if it has ended, or hangs."""
        (self.folder / f"go-{turn}").touch()
        wait_until(lambda: self.awaits(turn + 1) or not self.running(), TURN_LIMIT_S)
        return self.awaits(turn + 1)

    def stop(self):
        for process in self.running():
            for child in psutil.Process(process.pid).children():
                child.kill()
            process.kill()
            process.wait()

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def report(self, rank):
        path = self.folder / f"report-{rank}"
        lines = path.read_text().splitlines() if path.exists() else []
        return {name: value for line in lines for name, value in json.loads(line).items()}


def wait_until(condition, limit_s):
    deadline = time.monotonic() + limit_s
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)


def alternate(jobs):
    """Python sets the pace of a step, and a shared machine's speed drifts by a fifth in seconds."""
    turns = itertools.count(1)
    while jobs:
        turn = next(turns)
        jobs = [job for job in jobs if job.run_burst(turn)]


def take_turn(jobs):
    if all(job.alternates for job in jobs):
        alternate(jobs)
    else:
        for job in jobs:
            (job.folder / "go").touch()
        wait_until(lambda: not any(job.running() for job in jobs), TURN_LIMIT_S)
    for job in jobs:
        job.stop()


def run(turns):
    """The jobs of one turn run together or alternate, with the GPU to themselves."""
    jobs = [job for turn in turns for job in turn]
    try:
        for job in jobs:
            job.start()
        wait_until(lambda: all(job.is_loaded() for job in jobs), LOAD_LIMIT_S)
        for turn in turns:
            take_turn(turn)
    finally:
        for job in jobs:
            job.stop()
