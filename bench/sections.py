"""The launches of the benchmarks behind the manual and the targets, by section."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from results import GIB, KIB, MAIN_COLLECTIVES, MIB

# NCCL's sockets are fastest with other settings at each size, so several are tried.
SOCKET_TUNINGS = {
    "default": "",
    "2x2": ",NCCL_SOCKET_NTHREADS=2,NCCL_NSOCKS_PERTHREAD=2",
    "4x2": ",NCCL_SOCKET_NTHREADS=4,NCCL_NSOCKS_PERTHREAD=2",
}
NCCL_PEER_CHANNELS = 2  # NCCL's channels to each peer, where ranks share a GPU
WIRE_HOSTS = {8: [2, 4, 8]}  # by rank count; others are on two hosts
WIRE_SIZES = [KIB, 32 * KIB, MIB, 16 * MIB, 256 * MIB]
FORCED = ("COMM_ALGO=ring", "COMM_ALGO=tree", "COMM_ALGO=direct")
MISALIGNED = "offset=1"
REPRODUCIBLE = "COMM_REPRODUCIBLE=1"
WIRE_TYPE = "COMM_WIRE_TYPE=bfloat16"
SLOW_NIC_GBITS = 100
REDUCTIONS = ("allreduce", "reducescatter", "reduce")
OTHER_TYPES = "half,double,int8,int32,int64,f8e4m3"
ODD_BASES = (4 * KIB, MIB, 16 * MIB)

MAIN_COLLECTIVES_FLAG = f"--collectives {','.join(MAIN_COLLECTIVES)}"
BOTH_LAUNCHES = "--launch eager,graph"
BOTH_TYPES = "-d float,bfloat16"


@dataclass
class Launch:
    """A run to be made. A program that ends in .py is in the source tree, and needs PyTorch."""

    name: str
    ranks: int
    sizes: list[int]  # in bytes; empty if the program has another measure
    flags: str
    environment: dict[str, str] = field(default_factory=dict)
    mpirun: str | None = None  # its flags, if it starts the ranks
    program: str = "allreduce_perf"

    @property
    def uses_torch(self) -> bool:
        """Tell a Python program from a compiled one."""
        return self.program.endswith(".py")


def steps(first: int, last: int, factor: int) -> list[int]:
    """List the sizes from `first` to `last`."""
    return [first, *steps(first * factor, last, factor)] if first <= last else []


def nccl_with(*protocols: str) -> str:
    """Give the flags that add a column of NCCL for each protocol."""
    return " ".join(f"--compare nccl,NCCL_PROTO={protocol}" for protocol in protocols)


def odd_size(base: int, ranks: int) -> int:
    """Give a size at which every rank's chunk has one float32 more."""
    return base + 4 * ranks


COARSE = sorted([8, 32 * KIB, *steps(KIB, 256 * MIB, 4)])
TORCH_SIZES = steps(64 * KIB, 16 * MIB, 2)
HOST_SIZES = [8, KIB, 8 * KIB, *steps(32 * KIB, MIB, 2), 4 * MIB, 16 * MIB, 128 * MIB]


def layer(ranks: int) -> Iterator[Launch]:
    """A layer of experts in PyTorch, beside the same layer on NCCL's sends and receives."""
    yield Launch(f"layer-{ranks}", ranks, [], "128 4096", program="moe_layer.py")


def decode(ranks: int) -> Iterator[Launch]:
    """A tensor-parallel decode step in PyTorch, beside NCCL and a separate norm."""
    yield Launch(f"decode-{ranks}", ranks, [], "1 64", program="decode_step.py")


def training(ranks: int) -> Iterator[Launch]:
    """A DDP and an FSDP2 step on two hosts; also on slow NICs, with and without a wire type."""
    shape, program = f"2x{ranks // 2}", "train_step.py"
    yield Launch(f"training-{shape}", ranks, [], "--model-wire 2 --blocks 12 4", program=program)
    flags, slow = (
        f"--model-wire 2 --blocks 12 --with {WIRE_TYPE}",
        {"WIRE_GBITS": str(SLOW_NIC_GBITS)},
    )
    yield Launch(f"slownic-{shape}", ranks, [], flags, slow, program=program)


def dispatch(ranks: int) -> Iterator[Launch]:
    """Dispatch and combine beside two of NCCL's all-to-alls, on one host and on several."""
    flags = "--tokens 1,128,4096 --launch graph --compare nccl"
    yield Launch(f"dispatch-{ranks}", ranks, [], flags, program="moe_perf")
    for hosts in WIRE_HOSTS.get(ranks, [2])[:2]:
        name = f"dispatch-{hosts}x{ranks // hosts}"
        yield Launch(name, ranks, [], f"{flags} --model-wire {hosts}", program="moe_perf")


def norm(ranks: int) -> Iterator[Launch]:
    """All-reduce with RMSNorm, beside NCCL's all-reduce with no norm."""
    flags = "--hidden 4096,8192 --launch graph --compare nccl --compare nccl,registered"
    yield Launch(f"norm-{ranks}", ranks, [], flags, program="allreduce_norm_perf")


def sweep(ranks: int) -> Iterator[Launch]:
    """The five collectives beside NCCL, with each of its protocols where they cross."""
    flags = f"{MAIN_COLLECTIVES_FLAG} {BOTH_TYPES} {BOTH_LAUNCHES}"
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
    yield Launch(f"sweep-{ranks}", ranks, sizes, f"{flags} --compare nccl")
    yield Launch(f"tuned-{ranks}", ranks, middle[:-1], f"{flags} {nccl_with('LL', 'LL128')}")


def types(ranks: int) -> Iterator[Launch]:
    """All-reduce of the types that the sweep leaves out, most of which share their kernels."""
    flags = f"-d {OTHER_TYPES} --launch graph --compare nccl"
    yield Launch(f"types-{ranks}", ranks, [KIB, MIB, 64 * MIB], flags)


def transfers(ranks: int) -> Iterator[Launch]:
    """Sends and receives, with no more blocks than NCCL takes."""
    for collective, peers in (("sendrecv", 1), ("alltoall", ranks)):
        flags = f"--collectives {collective} {BOTH_LAUNCHES} --compare nccl"
        limit = {"COMM_MAX_BLOCKS": str(NCCL_PEER_CHANNELS * peers)}
        yield Launch(f"transfers-{ranks}-{collective}", ranks, WIRE_SIZES, flags, limit)


def put(ranks: int) -> Iterator[Launch]:
    """A round trip of put and wait, beside NCCL's."""
    flags = "--launch graph --compare nccl"
    yield Launch(f"put-{ranks}", ranks, [KIB, MIB], flags, program="put_perf")


def torch(ranks: int) -> Iterator[Launch]:
    """All-reduce on windows beside PyTorch's kernels; an all-reduce beside a matrix product."""
    yield Launch(f"torch-{ranks}", ranks, TORCH_SIZES, "", program="torch_driver.py")


def windows(ranks: int) -> Iterator[Launch]:
    """All-reduce on windows, beside NCCL's symmetric windows and the bare limits."""
    peers = "--compare nccl,registered --compare empty-kernel --compare zero-copy"
    flags = f"{BOTH_TYPES} {BOTH_LAUNCHES} --with windows {peers}"
    yield Launch(f"windows-{ranks}", ranks, sorted({*COARSE, *TORCH_SIZES, GIB}), flags)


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
    work = f"{MAIN_COLLECTIVES_FLAG},alltoall {BOTH_LAUNCHES} {nccl_with('Simple', 'LL128')}"
    for hosts in WIRE_HOSTS.get(ranks, [2]):
        shape, flags = f"{hosts}x{ranks // hosts}", f"--model-wire {hosts} --compare nccl"
        yield Launch(f"wire-{shape}", ranks, WIRE_SIZES, f"{flags} {work}")
        if hosts < ranks:
            yield Launch(f"behind-{shape}", ranks, [KIB], f"{flags} --behind 100")


def reproducible(ranks: int) -> Iterator[Launch]:
    """What reproducible mode costs, on one host and over emulated NICs."""
    flags = f"--collectives {','.join(REDUCTIONS)} --with {REPRODUCIBLE}"
    sizes = [MIB, *steps(16 * MIB, 256 * MIB, 4)]
    yield Launch(f"reproducible-{ranks}", ranks, sizes, flags)
    for hosts in sorted({2, ranks}):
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


# They run in this order, so that a deadline cuts off the least important.
SECTIONS = {
    section.launches.__name__: section
    for section in (
        Section(layer, (8,)),
        Section(decode, (4,)),
        Section(training, (4,)),
        Section(sweep, (2, 4, 8)),
        Section(wire, (4, 8)),
        Section(dispatch, (8,)),
        Section(norm, (2, 4, 8)),
        Section(windows, (2, 4, 8)),
        Section(torch, (4, 8)),
        Section(types, (8,)),
        Section(put, (2, 8)),
        Section(transfers, (2, 8)),
        Section(capped, (2, 8)),
        Section(reproducible, (8,)),
        Section(choice, (8, 7, 4, 3)),
        Section(shm, (2,)),
        Section(tcp, (2,)),
        Section(host, (2,), needs_gpu=False),
        Section(startup, (8, 64, 256), needs_gpu=False),
    )
}


def launches_of(names: Iterable[str], rank_counts: Sequence[int] = ()) -> list[Launch]:
    """List the launches of some sections, with their own rank counts unless others are given."""
    return [
        launch
        for name in names
        for ranks in rank_counts or SECTIONS[name].ranks
        for launch in SECTIONS[name].launches(ranks)
    ]
