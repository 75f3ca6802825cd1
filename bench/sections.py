"""Which launches of the benchmark driver the targets need, by section."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from results import GIB, KIB, MAIN_COLLECTIVES, MIB

# NCCL's sockets are fastest with other settings at each size, so several are tried.
SOCKET_TUNINGS = {
    "default": "",
    "2x2": ",NCCL_SOCKET_NTHREADS=2,NCCL_NSOCKS_PERTHREAD=2",
    "4x2": ",NCCL_SOCKET_NTHREADS=4,NCCL_NSOCKS_PERTHREAD=2",
}
PROTOCOLS = {"default": "", "simple": ",NCCL_PROTO=Simple", "ll128": ",NCCL_PROTO=LL128"}
MIDDLE_PROTOCOLS = {"ll": ",NCCL_PROTO=LL", "ll128": ",NCCL_PROTO=LL128"}
NCCL_PEER_CHANNELS = 2  # NCCL's channels to each peer, where ranks share a GPU
WIRE_HOSTS = {8: [2, 4, 8]}  # by rank count; others are on two hosts
WIRE_SIZES = [KIB, 32 * KIB, MIB, 16 * MIB, 256 * MIB]
WIRE_HOP_US = 15  # a 1 KiB exchange between two ranks, less its launch
FORCED = ("COMM_ALGO=ring", "COMM_ALGO=tree", "COMM_ALGO=direct")
MISALIGNED = "offset=1"
REPRODUCIBLE = "COMM_REPRODUCIBLE=1"
REDUCTIONS = ("allreduce", "reducescatter", "reduce")
ODD_BASES = (4 * KIB, MIB, 16 * MIB)

MAIN_COLLECTIVES_FLAG = f"--collectives {','.join(MAIN_COLLECTIVES)}"
BOTH_LAUNCHES = "--launch eager,graph"
BOTH_TYPES = "-d float,bfloat16"


@dataclass
class Launch:
    """A run to be made."""

    name: str
    ranks: int
    sizes: list[int]
    flags: str
    environment: dict[str, str] = field(default_factory=dict)
    mpirun: str | None = None  # its flags, if it starts the ranks
    uses_torch: bool = False  # torch_driver.py runs it, and takes no flags


def steps(first: int, last: int, factor: int) -> list[int]:
    """List the sizes from `first` to `last`."""
    return [first, *steps(first * factor, last, factor)] if first <= last else []


def odd_size(base: int, ranks: int) -> int:
    """Give a size at which every rank's chunk has one float32 more."""
    return base + 4 * ranks


COARSE = sorted([8, 32 * KIB, *steps(KIB, 256 * MIB, 4)])
TORCH_SIZES = steps(64 * KIB, 16 * MIB, 2)
HOST_SIZES = [8, KIB, 8 * KIB, *steps(32 * KIB, MIB, 2), 4 * MIB, 16 * MIB, 128 * MIB]


def sweep(ranks: int) -> Iterator[Launch]:
    """The five collectives beside NCCL, with each of its protocols where they cross."""
    flags = f"{MAIN_COLLECTIVES_FLAG} {BOTH_TYPES} {BOTH_LAUNCHES} --compare nccl"
    middle = sorted([*steps(MIB, 16 * MIB, 2), MIB + KIB])
    sizes = [
        8,
        128,
        KIB,
        8 * KIB,
        *steps(32 * KIB, 512 * KIB, 2),
        *middle,
        *steps(64 * MIB, GIB, 4),
    ]
    yield Launch(f"sweep-{ranks}", ranks, sizes, flags)
    for name, tuning in MIDDLE_PROTOCOLS.items():
        yield Launch(f"tuned-{ranks}-{name}", ranks, middle[:-1], flags + tuning)


def transfers(ranks: int) -> Iterator[Launch]:
    """Sends and receives, with no more blocks than NCCL takes."""
    for collective, peers in (("sendrecv", 1), ("alltoall", ranks)):
        flags = f"--collectives {collective} {BOTH_LAUNCHES} --compare nccl"
        limit = {"COMM_MAX_BLOCKS": str(NCCL_PEER_CHANNELS * peers)}
        yield Launch(f"transfers-{ranks}-{collective}", ranks, WIRE_SIZES, flags, limit)


def torch(ranks: int) -> Iterator[Launch]:
    """Registered all-reduce beside PyTorch's kernels; an all-reduce beside a matrix product."""
    yield Launch(f"torch-{ranks}", ranks, TORCH_SIZES, "", uses_torch=True)


def registered(ranks: int) -> Iterator[Launch]:
    """All-reduce beside NCCL's symmetric windows and the bare limits."""
    peers = "--compare nccl,registered --compare empty-kernel --compare zero-copy"
    flags = f"{BOTH_TYPES} {BOTH_LAUNCHES} --with registered {peers}"
    yield Launch(f"registered-{ranks}", ranks, sorted({*COARSE, *TORCH_SIZES, GIB}), flags)


def algorithms(ranks: int) -> Iterator[Launch]:
    """Ring against ring, and tree against tree, which NCCL has for all-reduce only."""
    for name, collectives in (("ring", MAIN_COLLECTIVES_FLAG), ("tree", "")):
        flags = (
            f"{collectives} {BOTH_TYPES} {BOTH_LAUNCHES} --compare nccl,NCCL_ALGO={name.title()}"
        )
        yield Launch(f"{name}-{ranks}", ranks, COARSE, flags, {"COMM_ALGO": name})


def capped(ranks: int) -> Iterator[Launch]:
    """Four and eight blocks a rank for both libraries."""
    for blocks in ("4", "8"):
        flags = f"{MAIN_COLLECTIVES_FLAG} {BOTH_TYPES} --compare nccl,NCCL_MAX_CTAS={blocks}"
        limit = {"COMM_MAX_BLOCKS": blocks}
        yield Launch(f"blocks{blocks}-{ranks}", ranks, [256 * MIB], flags, limit)


def shm(ranks: int) -> Iterator[Launch]:
    """GPU buffers through host memory, beside plain copies of as many bytes."""
    sizes = [16 * MIB, 256 * MIB]
    yield Launch(f"shm-{ranks}", ranks, sizes, "--compare pcie", {"COMM_TRANSPORT": "shm"})


def choice(ranks: int) -> Iterator[Launch]:
    """The automatic choice beside forced ones, and awkward buffers."""
    variants = " ".join(f"--with {words}" for words in (*FORCED, MISALIGNED))
    sizes = sorted(COARSE + [odd_size(base, ranks) for base in ODD_BASES])
    flags = f"{MAIN_COLLECTIVES_FLAG if ranks == 8 else ''} --launch graph {variants}"
    yield Launch(f"choice-{ranks}", ranks, sizes, flags)


def tcp(ranks: int) -> Iterator[Launch]:
    """GPU buffers over loopback, with an emulated host for each rank."""
    sizes = [KIB, 32 * KIB, MIB, 16 * MIB, 64 * MIB, 256 * MIB]
    for name, tuning in SOCKET_TUNINGS.items():
        flags = f"--hosts {ranks} --budget 25 --compare nccl{tuning}"
        yield Launch(f"tcp-{ranks}-{name}", ranks, sizes, flags)


def wire(ranks: int) -> Iterator[Launch]:
    """Emulated hosts and NICs, beside each of NCCL's protocols."""
    work = f"{MAIN_COLLECTIVES_FLAG},alltoall {BOTH_TYPES} {BOTH_LAUNCHES} --hop-us {WIRE_HOP_US}"
    for hosts in WIRE_HOSTS.get(ranks, [2]):
        shape, flags = f"{hosts}x{ranks // hosts}", f"--model-wire {hosts} --compare nccl"
        for name, tuning in PROTOCOLS.items():
            yield Launch(f"wire-{shape}-{name}", ranks, WIRE_SIZES, f"{flags}{tuning} {work}")
        yield Launch(f"behind-{shape}-default", ranks, [KIB], f"{flags} --behind 100")


def reproducible(ranks: int) -> Iterator[Launch]:
    """What reproducible mode costs, on one host and over emulated NICs."""
    flags = f"--collectives {','.join(REDUCTIONS)} --with {REPRODUCIBLE}"
    sizes = [MIB, *steps(16 * MIB, 256 * MIB, 4)]
    yield Launch(f"reproducible-{ranks}", ranks, sizes, flags)
    for hosts in WIRE_HOSTS.get(ranks, [2]):
        shape = f"{hosts}x{ranks // hosts}"
        yield Launch(f"reproducible-{shape}", ranks, sizes, f"{flags} --model-wire {hosts}")


def host(ranks: int) -> Iterator[Launch]:
    """Host buffers beside Open MPI, over shared memory and over loopback."""
    flags = "--memory host --budget 25 --compare mpi"
    yield Launch(f"hostshm-{ranks}", ranks, HOST_SIZES, flags, mpirun="")
    over_tcp = "--bind-to none --mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo"
    flags += f" --hosts {ranks}"
    yield Launch(f"hosttcp-{ranks}", ranks, HOST_SIZES, flags, mpirun=over_tcp)


def startup(ranks: int) -> Iterator[Launch]:
    """Init time of many ranks on host memory."""
    yield Launch(f"startup-{ranks}", ranks, [KIB], "--memory host --placement out -n 1")


@dataclass
class Section:
    """Launches that belong together, and the rank counts that they use by default."""

    launches: Callable[[int], Iterator[Launch]]
    ranks: tuple[int, ...]
    needs_gpu: bool = True


SECTIONS = {
    section.launches.__name__: section
    for section in (
        Section(sweep, (2, 4, 8)),
        Section(registered, (2, 4, 8)),
        Section(wire, (2, 4, 8)),
        Section(capped, (2, 8)),
        Section(torch, (2, 4, 8)),
        Section(transfers, (2, 8)),
        Section(choice, (8, 2, 3, 4, 5, 6, 7)),
        Section(reproducible, (2, 4, 8)),
        Section(algorithms, (8,)),
        Section(shm, (2,)),
        Section(tcp, (2,)),
        Section(host, (2,), needs_gpu=False),
        Section(startup, (8, 64, 256), needs_gpu=False),
    )
}
