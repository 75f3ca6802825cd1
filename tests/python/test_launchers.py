"""Communicators from a launcher's environment, from mpi4py and from torch.distributed."""

import importlib.util
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import libcomm
import pytest
from libcomm import _launchers

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/all_reduce.py"
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "btl", "self,vader"]
MPIRUN += ["--mca", "pml", "ob1", "-np", "3", sys.executable]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in (*sum(_launchers._VARIABLES, ()), "COMM_ID", "MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("COMM_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture
def port():
    """While it is bound, the kernel gives it to nobody else, but a listener can take it."""
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def run_ranks(arguments, variables_of):
    """Gives what ranks 0 and 1 have printed."""
    ranks = [
        subprocess.Popen(
            ["timeout", "120", sys.executable, *arguments],
            env=os.environ | variables_of(str(rank)),
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    printed = [rank.communicate()[0] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0]
    return printed


def test_the_manuals_first_example_runs(port):
    manual = (ROOT / "docs/python.md").read_text()
    assert manual.split("```python\n")[1].split("```")[0] in EXAMPLE.read_text()
    shared = {"WORLD_SIZE": "2", "COMM_ID": f"localhost:{port}"}
    printed = run_ranks([EXAMPLE], lambda rank: shared | {"RANK": rank})
    assert printed == [f"rank {rank} of 2 has [3. 3. 3. 3.]\n" for rank in range(2)]


TWICE = """
import libcomm
for _ in range(2):
    with libcomm.Communicator.from_environment(memory="host") as comm:
        comm.barrier()
        print(comm.rank, comm.nranks)
"""


def test_slurms_ranks_meet_at_the_master_address(port):
    shared = {"SLURM_NTASKS": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": f" {port}"}
    printed = run_ranks(["-c", TWICE], lambda rank: shared | {"SLURM_PROCID": rank})
    assert printed == ["0 2\n0 2\n", "1 2\n1 2\n"]


def test_the_innermost_launcher_gives_the_rank(monkeypatch):
    monkeypatch.setenv("COMM_ID", "localhost:1")  # nobody listens or connects before an init
    for rank, names in enumerate(reversed(_launchers._VARIABLES)):
        monkeypatch.setenv(names[0], str(rank))
        monkeypatch.setenv(names[1], f"{rank + 2} ")
        place = _launchers.from_environment()
        assert (place.rank, place.nranks) == (rank, rank + 2)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({}, "no launcher has given this process a rank"),
        ({"RANK": "one", "WORLD_SIZE": "2"}, "RANK is 'one', but must be a whole number"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "RANK is 2, but must be less than WORLD_SIZE, 2"),
        ({"SLURM_PROCID": "1", "SLURM_NTASKS": "2"}, "rank 1 of 2, but .* Set COMM_ID"),
    ],
)
def test_an_environment_that_does_not_suffice_is_explained(monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        libcomm.Communicator.from_environment()


def test_every_rank_learns_why_rank_0_has_no_id(monkeypatch):
    monkeypatch.setenv("COMM_TIMEOUT", "soon")
    sent = []
    for rank in range(2):
        with pytest.raises(libcomm.Error, match="rank 0 could not .* COMM_TIMEOUT"):
            _launchers._share_id(rank, 2, lambda message: sent.append(message) or sent[0])


CHECK = """
def check(comm, rank, members):
    with comm:
        gathered = array.array("i", [0] * comm.nranks)
        comm.all_gather(array.array("i", [rank]), gathered)
        assert gathered.tolist() == members
"""
MPI_JOB = f"""
import array, libcomm
from mpi4py import MPI
{CHECK}
rank = MPI.COMM_WORLD.rank
check(libcomm.Communicator.from_environment(memory="host"), rank, [0, 1, 2])
part = MPI.COMM_WORLD.Split(rank % 2, -rank)
check(libcomm.Communicator.from_mpi(part, memory="host"), rank, [[2, 0], [1]][rank % 2])
"""
TORCH_JOB = f"""
import array, os, libcomm, pytest, torch.distributed as dist
{CHECK}
rank = int(os.environ["RANK"])
check(libcomm.Communicator.from_environment(memory="host"), rank, [0, 1, 2])
dist.init_process_group("gloo")
check(libcomm.Communicator.from_environment(memory="host"), rank, [0, 1, 2])
check(libcomm.Communicator.from_torch(memory="host"), rank, [0, 1, 2])
part = dist.new_group([1, 2])
if rank:
    check(libcomm.Communicator.from_torch(part, memory="host"), rank, [1, 2])
else:
    with pytest.raises(ValueError, match="not in the torch.distributed group"):
        libcomm.Communicator.from_torch(part)
dist.barrier()
dist.destroy_process_group()
"""


@needs("mpi4py")
@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs mpirun")
def test_mpi_ranks_join_in_their_order():
    subprocess.run([*MPIRUN, "-c", MPI_JOB], check=True, timeout=300)


@needs("torch")
def test_torchruns_ranks_join_in_their_order(tmp_path):
    (tmp_path / "job.py").write_text(TORCH_JOB)
    subprocess.run([*TORCHRUN, tmp_path / "job.py"], check=True, timeout=300)
