"""Runs the jobs that the selected tests need, once, and prints their figures last."""

import os

import jobs
import pytest
from jobs import Job

REAL_NCCL = os.path.abspath(path) if (path := os.environ.get("TEST_NCCL")) else ""
STEPS = 45

# A hang becomes an error that names its cause, and PyTorch lives on to run the next check.
IMPATIENT = {
    "COMM_TIMEOUT": "8s",
    "COMM_RELEASE_DELAY": "off",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
}
BLOCKING = {"TORCH_NCCL_BLOCKING_WAIT": "1"}


def with_libcomm(nranks):
    program = f"torch_job.py {STEPS} ddp fsdp2 collectives"
    return Job(f"libcomm-{nranks}", program, nranks, environment=IMPATIENT)


def with_nccl(nranks, name="", program=f"torch_job.py {STEPS} ddp fsdp2", blocks=0):
    blocks = str(blocks or 128 // nranks)
    environment = {"NCCL_MIN_CTAS": blocks, "NCCL_MAX_CTAS": blocks, "NCCL_SOCKET_IFNAME": "lo"}
    environment |= {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_IB_DISABLE": "1"}
    environment |= {"NCCL_RAS_ENABLE": "0"}
    return Job(name or f"nccl-{nranks}", program, nranks, nccl=REAL_NCCL, environment=environment)


def on_two_hosts(name, nccl):
    """Two ranks on each, joined by the emulated NIC; rank.py says which host a rank is on."""
    environment = {"TEST_RANKS_A_HOST": "2", "WIRE_NICS": "2", "CUDA_DEVICE_MAX_CONNECTIONS": "8"}
    environment |= {"NCCL_NET_PLUGIN": str(jobs.BUILD / "bench/libnccl-net-model.so")}
    environment |= {"NCCL_NET": "model", "NCCL_NET_GDR_LEVEL": "SYS", "NCCL_SOCKET_IFNAME": "lo"}
    environment |= {"NCCL_MIN_CTAS": "12", "NCCL_MAX_CTAS": "12"}
    environment |= {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_RAS_ENABLE": "0"}
    return Job(name, f"torch_job.py {STEPS} ddp fsdp2", 4, nccl=nccl, environment=environment)


def fault(name, kind, environment):
    """Without MPS, where a killed client can take the others with it."""
    program = f"torch_fault_job.py {kind}"
    return Job(name, program, 2, torchrun=False, mps=False, environment=environment)


def race(*rivals):
    for job in rivals:
        job.alternates = True
    return list(rivals)


TURNS = [
    race(with_libcomm(2), with_nccl(2)),
    race(with_libcomm(4), with_nccl(4)),
    [
        Job("arrays", "arrays_job.py", 2, torchrun=False),
        Job("no-mps", "torch_job.py 6 ddp", 2, mps=False, environment={"COMM_DEBUG": "info"}),
        fault("killed", "kill", {"COMM_RELEASE_DELAY": "10s"}),
        fault("killed-blocking", "kill", BLOCKING),
        fault("mismatch-blocking", "mismatch", BLOCKING),
    ],
    race(on_two_hosts("libcomm-2x2", ""), on_two_hosts("nccl-2x2", REAL_NCCL)),
]
MESH = "torch_mesh_job.py 80"  # after about 100 steps it diverges, on either library


def mesh_turns(name, environment):
    """On two hosts it goes by TCP."""
    turn = race(Job(f"libcomm-{name}", MESH, 8), with_nccl(8, f"nccl-{name}", MESH, blocks=8))
    for job in turn:
        job.environment |= environment
    return [turn]


LAST_TURNS = [
    [Job("features", "torch_features_job.py", 3)],
    [with_nccl(3, "nccl-shrink", "torch_features_job.py shrink")],
    [Job("symmetric", "torch_symmetric_job.py", 4)],
    [Job("graphs", "graphs_job.py", 2, torchrun=False)],
    [Job("jax", "jax_job.py", 4, torchrun=False)],
]
# MPS takes only so many clients at once.
WAVES = [
    TURNS,
    mesh_turns("mesh", {}),
    mesh_turns("mesh-2x4", {"TEST_RANKS_A_HOST": "4"}),
    LAST_TURNS,
]
JOBS = {job.name: job for wave in WAVES for turn in wave for job in turn}

figures = []
failed_jobs = set()


def names_of_jobs(item):
    return [name for key, name in item.callspec.params.items() if key in ("job", "baseline")]


def pytest_collection_modifyitems(items):
    for item in items:
        if not REAL_NCCL and any(name.startswith("nccl") for name in names_of_jobs(item)):
            item.add_marker(pytest.mark.skip(reason="TEST_NCCL names no NCCL 2.32 or later"))


@pytest.fixture(scope="session")
def finished_jobs(request):
    items = [item for item in request.session.items if not item.get_closest_marker("skip")]
    needed = {name for item in items for name in names_of_jobs(item)}
    for wave in WAVES:
        jobs.run([[job for job in turn if job.name in needed] for turn in wave])
    return JOBS


@pytest.fixture
def job(request, finished_jobs):
    return finished_jobs[request.param]


@pytest.fixture
def baseline(request, finished_jobs):
    return finished_jobs[request.param]


@pytest.fixture
def figure():
    return figures.append


def pytest_runtest_makereport(item, call):
    if call.when == "call" and call.excinfo:
        failed_jobs.update(names_of_jobs(item))
        figures.append(f"FAILED {item.name}: {' '.join(call.excinfo.exconly().split())[:100]}")


def pytest_terminal_summary(terminalreporter):
    for name in sorted(failed_jobs):
        terminalreporter.write_line(f"--- end of {JOBS[name].folder}/log")
        terminalreporter.write_line(JOBS[name].log()[-4000 // len(failed_jobs) :])
    for line in figures:
        terminalreporter.write_line(line)
