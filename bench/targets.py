"""The speed targets, and how measured runs fare against them."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from results import (
    BESIDE_MATMUL,
    DISPATCH,
    KIB,
    MAIN_COLLECTIVES,
    MIB,
    OURS,
    Case,
    Filter,
    Results,
    Run,
    comparisons,
    layer_comparisons,
)
from sections import FORCED, MISALIGNED, ODD_BASES, REDUCTIONS, REPRODUCIBLE, WIRE_TYPE, odd_size

WIRE_BYTES_US = 50_000  # the speed of an emulated NIC
MAX_SLOWDOWN = 1.25  # of an odd size, alignment or rank count, against the nearest round one


class Sample(NamedTuple):
    """One value that a target applies to."""

    value: float
    where: str


@dataclass
class Target:
    """A bound that every sample must keep."""

    work: str
    measure: str
    bound: float
    samples: list[Sample]
    at_most: bool = False
    unit: str = "x"

    def misses(self) -> int:
        """Count the samples beyond the bound."""
        values = [sample.value for sample in self.samples]
        return sum(value > self.bound if self.at_most else value < self.bound for value in values)

    def worst(self) -> Sample:
        """Give the sample nearest to the bound, or furthest beyond it."""
        return max(self.samples) if self.at_most else min(self.samples)

    def goal(self) -> str:
        """Say what is asked."""
        return f"{self.measure} {'<=' if self.at_most else '>='} {self.bound:.3g}{self.unit}"

    def extent(self) -> str:
        """Give the range of the samples."""
        ends = dict.fromkeys(f"{pick(self.samples).value:.2f}" for pick in (min, max))
        return " to ".join(ends) + self.unit

    def verdict(self) -> str:
        """Say "met", or how often it was missed."""
        if not self.samples:
            return "not measured"
        return f"missed {self.misses()} of {len(self.samples)}" if self.misses() else "met"


def cases(
    collectives: Iterable[str] = MAIN_COLLECTIVES,
    first: int = 0,
    last: int = sys.maxsize,
    launch: str | None = None,
) -> Filter:
    """Select cases."""
    return lambda case: (
        case.collective in collectives
        and first <= case.size <= last
        and launch in (None, case.launch)
    )


def sample(value: float, run: Run, case: Case) -> Sample:
    """Label a value."""
    return Sample(value, f"{run.shape} ranks {case}")


def ratios(runs: Iterable[Run], over: str, under: str, wanted: Filter) -> list[Sample]:
    """Divide one contender's times by another's, within each run."""
    return [
        sample(figure.time_us / run.of(under)[case].time_us, run, case)
        for run in runs
        for case, figure in run.of(over).items()
        if wanted(case) and case in run.of(under)
    ]


def speedups(runs: Iterable[Run], wanted: Filter, ours: str = OURS) -> list[Sample]:
    """Divide the fastest peer's times by libcomm's."""
    return [sample(d.speedup, d.run, d.case) for d in comparisons(runs, ours) if wanted(d.case)]


def with_ranks(runs: Iterable[Run], ranks: int) -> list[Run]:
    """Keep the runs of one rank count."""
    return [run for run in runs if run.ranks == ranks]


def variant(words: str) -> str:
    """Name the contender that `--with words` makes."""
    return f"{OURS},{words}"


WINDOWS = variant("windows")
DROP_IN_WINDOWS = variant("registered")  # as torch_driver.py names them
ALL_REDUCE = ("allreduce",)
SMALL = 32 * KIB
SPEED = "speed over NCCL"


def real_work_targets(results: Results) -> Iterator[Target]:
    """Whole layers and steps, and the exchange of tokens between hosts."""
    layers = layer_comparisons(results.family("layer"))
    yield Target("Expert layer", SPEED, 2.5, [sample(p.speedup, p.run, p.case) for p in layers])
    steps = speedups(results.family("decode"), cases(["decode step"]))
    yield Target("Decode step", "speed over NCCL and a separate norm", 1.05, steps)
    for method, exact, narrow in (("DDP", 1, 1.25), ("FSDP2", 1.05, 1.35)):
        work = f"{method} step"
        step = cases([work])
        yield Target(work, SPEED, exact, speedups(results.family("training"), step))
        slow = speedups(results.family("slownic"), step, variant(WIRE_TYPE))
        yield Target(f"{work}, slow NICs, bfloat16 on the wire", SPEED, narrow, slow)
    between_hosts = [run for run in results.family("dispatch") if "x" in run.shape]
    tokens = speedups(between_hosts, cases([DISPATCH], 128))
    yield Target("Dispatch and combine between hosts, from 128 tokens", SPEED, 2, tokens)


def latency_targets(results: Results) -> Iterator[Target]:
    """Small and medium messages."""
    sweeps, windows = results.family("sweep", "tuned"), results.family("windows")
    graph, eager = (cases(ALL_REDUCE, last=SMALL, launch=launch) for launch in ("graph", "eager"))
    for ranks, bound in ((2, 2), (4, 3), (8, 4)):
        work = f"All-reduce to 32 KiB, graph, {ranks} ranks"
        yield Target(work, SPEED, bound, speedups(with_ranks(sweeps, ranks), graph))
    work = "All-reduce to 32 KiB, graph"
    yield Target(work, "speed over NCCL's symmetric windows", 1, speedups(windows, graph))
    work = "All-reduce to 32 KiB, eager"
    yield Target(work, SPEED, 2.5, speedups(sweeps, eager))
    extra_cost = [
        sample(run.of(OURS)[case].host_us - bare.host_us, run, case)
        for run in windows
        for case, bare in run.of("empty-kernel").items()
        if eager(case)
    ]
    yield Target(work, "host cost above a bare launch", 1, extra_cost, at_most=True, unit=" us")
    middle = speedups(sweeps, cases(ALL_REDUCE, 256 * KIB, 4 * MIB))
    yield Target("All-reduce, 256 KiB to 4 MiB", SPEED, 2, middle)
    others = speedups(with_ranks(sweeps, 8), cases(MAIN_COLLECTIVES[1:], SMALL, MIB))
    yield Target("The other four, 32 KiB to 1 MiB, 8 ranks", SPEED, 2, others)
    torch, measure = results.family("torch"), "speed over PyTorch's kernels and NCCL's windows"
    work = "All-reduce on windows, 64 KiB to 16 MiB, graph"
    yield Target(work, measure, 1.1, speedups(torch, cases(ALL_REDUCE), DROP_IN_WINDOWS))
    pairs = speedups(torch, cases([BESIDE_MATMUL]))
    yield Target("A matrix product beside a 64 MiB all-reduce", SPEED, 1, pairs)


def bandwidth_targets(results: Results) -> Iterator[Target]:
    """Large messages, and targets that span every size."""
    sweeps, windows = results.family("sweep", "tuned"), results.family("windows")
    yield Target(
        "All five, 1 KiB to 256 MiB",
        SPEED,
        1,
        speedups(sweeps, cases(MAIN_COLLECTIVES, KIB, 256 * MIB)),
    )
    yield Target(
        "All five, 16 MiB to 1 GiB", SPEED, 1.3, speedups(sweeps, cases(MAIN_COLLECTIVES, 16 * MIB))
    )
    large = cases(MAIN_COLLECTIVES, 256 * MIB, 256 * MIB)
    level = ratios(windows, "nccl,registered", WINDOWS, cases(ALL_REDUCE, 16 * MIB))
    work = "All-reduce on windows"
    yield Target(f"{work}, from 16 MiB", "speed over NCCL's symmetric windows", 1, level)
    bare = ratios(windows, WINDOWS, "zero-copy", large)
    yield Target(f"{work}, 256 MiB", "time over bare zero-copy", 1.1, bare, at_most=True)
    for work, collective in (("All-to-all", "alltoall"), ("Send and receive", "sendrecv")):
        yield Target(work, SPEED, 1, speedups(results.family("transfers"), cases([collective])))
    for blocks in (4, 8):
        capped = speedups(results.family(f"blocks{blocks}"), large)
        yield Target(f"{blocks} blocks a rank, 256 MiB", SPEED, 1.3, capped)
    through_host = ratios(results.family("shm"), "pcie", OURS, large)
    yield Target("shm from GPU buffers, 256 MiB", "speed over PCIe copies", 0.8, through_host)


def against_best_forced(run: Run) -> Iterator[Sample]:
    """Divide the automatic choice's times by those of the fastest forced algorithm."""
    for case, figure in run.of(OURS).items():
        best_us = min(run.of(variant(words))[case].time_us for words in FORCED)
        yield sample(figure.time_us / best_us, run, case)


def against_round_sizes(run: Run) -> Iterator[Sample]:
    """Divide the times at odd sizes by those at the round sizes just below."""
    bases = {odd_size(base, run.ranks): base for base in ODD_BASES}
    for case, figure in run.of(OURS).items():
        if case.size in bases:
            plain = run.of(OURS)[case._replace(size=bases[case.size])]
            yield sample(figure.time_us / plain.time_us, run, case)


def against_more_ranks(run: Run, runs: list[Run]) -> Iterator[Sample]:
    """Divide the times of a rank count by those of the next power of two."""
    for larger in with_ranks(runs, 1 << (run.ranks - 1).bit_length()):
        for case, figure in run.of(OURS).items():
            if larger is not run and case in larger.of(OURS):
                yield sample(figure.time_us / larger.of(OURS)[case].time_us, run, case)


def choice_targets(results: Results) -> Iterator[Target]:
    """libcomm's default compared with its own other settings."""
    runs = results.family("choice")
    forced = [s for run in runs for s in against_best_forced(run)]
    yield Target("The automatic choice", "time over the best forced", 1.1, forced, at_most=True)
    odd = [s for run in runs for s in against_round_sizes(run)]
    yield Target("Odd sizes", "time over the round size", MAX_SLOWDOWN, odd, at_most=True)
    misaligned = ratios(runs, variant(MISALIGNED), OURS, cases())
    yield Target("Misaligned buffers", "time over aligned", MAX_SLOWDOWN, misaligned, at_most=True)
    uneven = [s for run in runs for s in against_more_ranks(run, runs)]
    yield Target("3 and 7 ranks", "time over 4 or 8 ranks", MAX_SLOWDOWN, uneven, at_most=True)
    for work, bound, on_wire in (("one host", 1.15, False), ("several hosts", 1.5, True)):
        runs = [run for run in results.family("reproducible") if ("x" in run.shape) == on_wire]
        cost = ratios(runs, variant(REPRODUCIBLE), OURS, cases(REDUCTIONS, 16 * MIB))
        yield Target(
            f"Reproducible mode, {work}", "time over the default", bound, cost, at_most=True
        )


def host_and_network_targets(results: Results) -> Iterator[Target]:
    """TCP, and buffers in host memory."""
    tuned, measure = results.family("tcp"), "speed over NCCL's best tuning"
    large, small = cases(first=16 * MIB), cases(first=KIB, last=KIB)
    yield Target("GPU buffers, TCP, from 16 MiB", measure, 1.3, speedups(tuned, large))
    yield Target("GPU buffers, TCP, 1 KiB", measure, 1, speedups(tuned, small))
    tcp, shm, measure = results.family("hosttcp"), results.family("hostshm"), "speed over Open MPI"
    yield Target("Host buffers, TCP, from 1 MiB", measure, 1, speedups(tcp, cases(first=MIB)))
    below = ratios(tcp, OURS, "mpi", cases(last=MIB - 1))
    yield Target("Host buffers, TCP, below 1 MiB", "time over Open MPI", 1.2, below, at_most=True)
    yield Target("Host buffers, shm, from 32 KiB", measure, 1.3, speedups(shm, cases(first=SMALL)))
    yield Target("Host buffers, shm, 1 KiB", measure, 1, speedups(shm, small))


def wire_runs(results: Results, family: str = "wire") -> dict[str, list[Run]]:
    """Group a family's runs by their hosts and ranks a host, such as "2x4"."""
    shapes: dict[str, list[Run]] = {}
    for run in results.family(family):
        shapes.setdefault(run.shape, []).append(run)
    return shapes


def wire_limit_us(shape: str, size: int) -> float:
    """Give the time that the NICs need for an all-reduce."""
    hosts, each = map(int, shape.split("x"))
    return 2 * (hosts - 1) / hosts * size / each / WIRE_BYTES_US


def wire_targets(results: Results) -> Iterator[Target]:
    """Several emulated hosts, joined by emulated NICs."""
    three, measure = MAIN_COLLECTIVES[:3], "speed over NCCL's best protocol"
    behind = wire_runs(results, "behind")
    for shape, runs in wire_runs(results).items():
        work, ours = f"Several hosts, {shape}", runs[0].of(OURS)
        hierarchical = not shape.endswith("x1")
        for sizes, wanted, bound in (
            ("the first three to 16 MiB", cases(three, last=16 * MIB), 1.3 if hierarchical else 1),
            ("the first three at 256 MiB", cases(three, 256 * MIB), 1.2 if hierarchical else 1),
            ("the others", cases([*MAIN_COLLECTIVES[3:], "alltoall"]), 1),
        ):
            yield Target(f"{work}, {sizes}", measure, bound, speedups(runs, wanted))
        limits = [
            sample(figure.time_us / wire_limit_us(shape, case.size), runs[0], case)
            for case, figure in ours.items()
            if cases(ALL_REDUCE, 256 * MIB)(case)
        ]
        if shape in ("2x2", "4x2"):
            yield Target(
                f"{work}, 256 MiB", "time over the wire's limit", 1.2, limits, at_most=True
            )
        if not hierarchical:
            continue
        late = behind.get(shape, [])
        yield Target(f"{work}, behind 100 ms", SPEED, 1, speedups(late, cases()))
        delays = [
            sample(figure.time_us - ours[case].time_us, run, case)
            for run in late
            for case, figure in run.of(OURS).items()
            if case in ours
        ]
        yield Target(f"{work}, behind 100 ms", "delay", 300, delays, at_most=True, unit=" us")


def footprint_targets(results: Results) -> Iterator[Target]:
    """Start-up, memory and size."""
    pairs = [run.contenders for run in with_ranks(results.family("sweep"), 8)]
    init = [
        Sample(theirs / ours, f"{ours:.0f} ms against {theirs:.0f} ms")
        for ours, theirs in ((pair[OURS]["init_ms"], pair["nccl"]["init_ms"]) for pair in pairs)
    ]
    yield Target("Init, 8 ranks", SPEED, 5, init)
    memory = [Sample(p[OURS]["gpu_mib"], f"NCCL: {p['nccl']['gpu_mib']:.0f} MiB") for p in pairs]
    yield Target("Init, 8 ranks", "GPU memory a rank", 64, memory, at_most=True, unit=" MiB")
    size = [Sample(results.library_bytes / 1e6, "unstripped")] if results.library_bytes else []
    yield Target("libcomm.so for sm_80, sm_90, sm_100", "size", 20, size, at_most=True, unit=" MB")


def evaluate(results: Results) -> list[Target]:
    """Judge every target by the runs that finished with every result right."""
    successful = results.successful()
    groups = (
        real_work_targets,
        latency_targets,
        bandwidth_targets,
        choice_targets,
        host_and_network_targets,
        wire_targets,
        footprint_targets,
    )
    return [target for group in groups for target in group(successful)]


def summary(results: Results) -> str:
    """Give a line for each target that was measured."""
    everything = evaluate(results)
    measured = [target for target in everything if target.samples]
    lines = [
        f"{t.verdict():17} {t.work}: {t.goal()}: {t.extent()}"
        + (f" (worst: {t.worst().where})" if t.misses() else "")
        for t in measured
    ]
    lines += [
        f"FAILED {run.name}: exit status {run.status}, {run.wrong()} wrong elements"
        for run in results.runs.values()
        if run.status
    ]
    met, unmeasured = sum(not t.misses() for t in measured), len(everything) - len(measured)
    lines.append(f"{met} targets met, {len(measured) - met} missed, {unmeasured} not measured")
    return "\n".join(lines)
