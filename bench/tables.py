"""The tables and plots of the manual, made from measured runs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import targets
from results import (
    BESIDE_MATMUL,
    DISPATCH,
    KIB,
    MAIN_COLLECTIVES,
    MIB,
    NORM,
    OURS,
    Comparison,
    Results,
    comparisons,
    layer_comparisons,
    size_text,
)
from sections import REDUCTIONS, REPRODUCIBLE, SLOW_NIC_GBITS, WIRE_SIZES, WIRE_TYPE
from targets import ALL_REDUCE, DROP_IN_WINDOWS, WINDOWS

PICTURES = "performance"
NOISE_FLOOR = 1 / 1.05  # a speedup from here to 1 is within the noise
LARGE = 256 * MIB
NAMES = {
    "allreduce": "All-reduce",
    "allgather": "All-gather",
    "reducescatter": "Reduce-scatter",
    "alltoall": "All-to-all",
    "sendrecv": "Send and receive",
    "put": "Put and wait",
    DISPATCH: "Dispatch and combine",
    NORM: "All-reduce with RMSNorm",
    "moe layer": "Expert layer",
    "moe layer, hot rank": "Expert layer with a hot rank",
    BESIDE_MATMUL: "All-reduce beside a matrix product",
}
HEADLINE_WORK = ("moe layer", "decode step", "DDP step", "FSDP2 step")
LIBRARIES = {"nccl": "NCCL", "torch": "PyTorch", "mpi": "Open MPI"}

Row = list[str]


def table(heading: Sequence[str], rows: Iterable[Row]) -> str:
    """Write a Markdown table, or nothing if it has no rows."""
    lines = [list(heading), ["---"] * len(heading), *rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines) if lines[2:] else ""


def collective_name(collective: str) -> str:
    """Spell a collective's name as the manual does."""
    return NAMES.get(collective, collective[0].upper() + collective[1:])


def library_name(contender: str) -> str:
    """Give the library, with the protocol, algorithm or kernel if one was forced."""
    library, *words = contender.replace("registered", "symmetric windows").split(",")
    forced = [word.split("=")[-1] for word in words if not word[-1].isdigit() or "PROTO" in word]
    return ", ".join([LIBRARIES.get(library, library), *forced])


def microseconds(time_us: float) -> str:
    """Format a time with only the digits that repeat from run to run."""
    return f"{time_us:.1f}" if time_us < 100 else f"{time_us:,.0f}"


def duration(time_us: float) -> str:
    """Format a time with its unit."""
    if time_us < 1000:
        return f"{microseconds(time_us)} us"
    return f"{time_us / 1000:.2f} ms" if time_us < 10_000 else f"{time_us / 1000:.1f} ms"


def ranks_text(pair: Comparison) -> str:
    """Give the ranks, as "8", or the hosts and the ranks of each, as "2 x 4"."""
    return pair.run.shape.replace("x", " x ")


def pick(
    candidates: Iterable[Comparison],
    shapes: Sequence[str],
    collectives: Sequence[str],
    sizes: Sequence[int],
    launch: str = "eager",
) -> list[Comparison]:
    """Select float32 cases, in the order of the arguments."""
    found = {(pair.run.shape, *pair.case[:4]): pair for pair in candidates}
    keys = ((s, c, "float32", launch, size) for s in shapes for c in collectives for size in sizes)
    return [found[key] for key in keys if key in found]


def row(pair: Comparison, condition: str = "") -> Row:
    """Make the table row of a comparison."""
    return [
        collective_name(pair.case.collective) + (f", {condition}" if condition else ""),
        ranks_text(pair),
        pair.case.size_text(),
        pair.ours.algorithm or "",
        microseconds(pair.ours.time_us),
        library_name(pair.peer),
        microseconds(pair.theirs.time_us),
        f"{pair.speedup:.2f}x",
    ]


def comparison_table(rows: Iterable[Row], shape: str = "Ranks") -> str:
    """Tabulate rows that `row` made."""
    heading = ["Work", shape, "Size", "Algorithm", "libcomm, us", "Best peer", "Peer, us", "Speed"]
    return table(heading, rows)


def work_table(pairs: Iterable[Comparison]) -> str:
    """Tabulate comparisons whose times differ too much for one unit."""
    rows = [
        [
            collective_name(pair.case.collective)
            + (", in a graph" if pair.case.launch == "graph" else ""),
            pair.case.size_text(),
            ranks_text(pair),
            duration(pair.ours.time_us),
            library_name(pair.peer),
            duration(pair.theirs.time_us),
            f"{pair.speedup:.2f}x",
        ]
        for pair in pairs
    ]
    return table(["Work", "Size", "Ranks", "libcomm", "Best peer", "Its time", "Speed"], rows)


def all_reduces(candidates: Iterable[Comparison], shape: str, launch: str) -> list[Comparison]:
    """Select the float32 all-reduces of one curve in a plot."""
    return [
        pair
        for pair in candidates
        if pair.run.shape == shape and pair.case[:3] == ("allreduce", "float32", launch)
    ]


def torch_comparisons(results: Results, ours: str, same_call: str) -> Iterator[Comparison]:
    """torch_driver.py cannot see the algorithm, so it comes from the same call in another run."""
    algorithms = {
        (run.shape, case.type, case.size): figure.algorithm
        for run in results.family("sweep", "windows")
        for case, figure in run.of(same_call).items()
        if case.collective == "allreduce"
    }
    for pair in comparisons(results.family("torch"), ours):
        algorithm = algorithms.get((pair.run.shape, pair.case.type, pair.case.size))
        yield pair._replace(ours=pair.ours._replace(algorithm=algorithm))


def window_comparisons(results: Results) -> list[Comparison]:
    """Compare windows with PyTorch's kernels too where those were timed, else with NCCL alone."""
    with_torch = list(torch_comparisons(results, DROP_IN_WINDOWS, WINDOWS))
    timed = {(pair.run.shape, pair.case) for pair in with_torch}
    others = comparisons(results.family("windows"), WINDOWS)
    return with_torch + [pair for pair in others if (pair.run.shape, pair.case) not in timed]


def work_comparisons(results: Results) -> list[Comparison]:
    """Compare whole layers and steps."""
    steps = comparisons(results.family("decode")) + comparisons(results.family("training"))
    slow = f"at {SLOW_NIC_GBITS} Gbit/s"
    for ours, condition in (OURS, slow), (targets.variant(WIRE_TYPE), f"{slow} with `{WIRE_TYPE}`"):
        for pair in comparisons(results.family("slownic"), ours):
            work = f"{pair.case.collective} {condition}"
            steps.append(pair._replace(case=pair.case._replace(collective=work)))
    return layer_comparisons(results.family("layer")) + steps


def picture(name: str, alternative: str) -> str:
    """Link to a plot."""
    return f"![{alternative}]({PICTURES}/{name}.png)"


def real_work(results: Results, _: Path) -> Iterator[str]:
    """Tabulate every layer and step, and one small all-reduce."""
    small = pick(comparisons(results.family("sweep")), ["8"], ALL_REDUCE, [KIB], "graph")
    yield work_table(work_comparisons(results) + small)


def new_operations(results: Results, _: Path) -> Iterator[str]:
    """Tabulate dispatch and combine, and the fused norm at its narrower width, on eight ranks."""
    pairs = comparisons(results.family("dispatch")) + comparisons(results.family("norm"))
    yield work_table(p for p in pairs if p.run.ranks == 8 and not p.case.label.endswith("of 8192"))


def one_host(results: Results, folder: Path) -> Iterator[str]:
    """Plot every rank count on one host, and tabulate eight ranks."""
    plain, windows = comparisons(results.family("sweep", "tuned")), window_comparisons(results)
    if not plain:
        return
    import plots  # here, since only pictures need matplotlib

    panels = {
        f"all-reduce, {run.ranks} ranks": [
            plots.Series(OURS, "NCCL", "-", all_reduces(plain, run.shape, "graph")),
            plots.Series(
                f"{OURS}, on windows",
                "NCCL's windows or PyTorch",
                "--",
                all_reduces(windows, run.shape, "graph"),
            ),
        ]
        for run in results.family("sweep")
    }
    plots.draw(panels, folder / PICTURES / "one-host.png")
    yield picture("one-host", "All-reduce on one host: time and speed over the best peer")
    eight, sizes = ["8"], (64 * KIB, MIB, 16 * MIB, LARGE)
    yield comparison_table(
        [row(pair) for pair in pick(plain, eight, ALL_REDUCE, WIRE_SIZES, "graph")]
        + [row(pair, "on windows") for pair in pick(windows, eight, ALL_REDUCE, sizes, "graph")]
        + [row(pair) for pair in pick(plain, eight, MAIN_COLLECTIVES[1:], (MIB, LARGE), "graph")]
    )


def several_hosts(results: Results, folder: Path) -> Iterator[str]:
    """Plot and tabulate eight ranks on two, four and eight emulated hosts."""
    wire, shapes = comparisons(results.family("wire")), ("2x4", "4x2", "8x1")
    if not wire:
        return
    import plots

    panels = {
        "all-reduce, {} hosts of {}".format(*shape.split("x")): [
            plots.Series(OURS, "NCCL", "-", all_reduces(wire, shape, "eager"))
        ]
        for shape in shapes
    }
    plots.draw(panels, folder / PICTURES / "several-hosts.png")
    yield picture("several-hosts", "All-reduce on several hosts: time and speed over NCCL")
    chosen = pick(wire, shapes[:2], ALL_REDUCE, (KIB, MIB, 16 * MIB, LARGE))
    chosen += pick(wire, shapes[:1], MAIN_COLLECTIVES[1:], (MIB, LARGE))
    behind = pick(comparisons(results.family("behind")), shapes[:1], ALL_REDUCE, [KIB])
    rows = [*map(row, chosen), *(row(pair, "behind 100 ms of compute") for pair in behind)]
    yield comparison_table(rows, "Hosts x ranks")


CONDITIONS = {
    "blocks8": "8 blocks a rank",
    "blocks4": "4 blocks a rank",
    "transfers": "NCCL's number of blocks",
    "tcp": "over TCP",
    "hosttcp": "host buffers over TCP",
    "hostshm": "host buffers in shared memory",
}


def other_conditions(results: Results, _: Path) -> Iterator[str]:
    """Tabulate one size under each of the CONDITIONS."""
    rows = [row(pair) for pair in torch_comparisons(results, OURS, OURS)]
    for family, condition in CONDITIONS.items():
        size = LARGE if family.startswith("blocks") else 16 * MIB
        collectives = ("allreduce", "alltoall", "sendrecv")
        chosen = pick(comparisons(results.family(family)), ("2", "8"), collectives, [size])
        rows += [row(pair, condition) for pair in chosen]
    yield comparison_table(rows)


def all_comparisons(results: Results) -> dict[str, list[Comparison]]:
    """Give every case that was timed beside a peer, by its condition."""
    plain = comparisons(results.family("sweep", "tuned", "types", "put", "dispatch", "norm"))
    return {
        "": work_comparisons(results) + plain + list(torch_comparisons(results, OURS, OURS)),
        "on windows": window_comparisons(results),
        "several hosts": comparisons(results.family("wire")),
        "behind 100 ms of compute": comparisons(results.family("behind")),
    } | {condition: comparisons(results.family(family)) for family, condition in CONDITIONS.items()}


def count_losses(results: Results) -> str:
    """Sum up the losses in a sentence."""
    speedups = [pair.speedup for pairs in all_comparisons(results).values() for pair in pairs]
    lost = [speedup for speedup in speedups if speedup < NOISE_FLOOR]
    worst = f", and at worst {1 / min(lost):.2f} times as long" if lost else ""
    share = f"{len(lost)} of {len(speedups):,} timed cases"
    return f"libcomm took over 5% longer than the best peer in {share}{worst}." if speedups else ""


def losses(results: Results, _: Path) -> Iterator[str]:
    """Tabulate the worst case of each kind of work and condition in which a peer is faster."""
    rows = []
    for condition, candidates in all_comparisons(results).items():
        for collective in dict.fromkeys(pair.case.collective for pair in candidates):
            timed = [pair for pair in candidates if pair.case.collective == collective]
            if lost := [pair for pair in timed if pair.speedup < NOISE_FLOOR]:
                worst = min(lost, key=lambda pair: pair.speedup)
                work, ranks, size, algorithm, _ours, peer, _theirs, speed = row(worst, condition)
                case = f"{size}, {worst.case.type}, {worst.case.launch}"
                share = f"{len(lost)} of {len(timed)}"
                rows.append([work, share, case, ranks, algorithm, peer, speed])
    yield count_losses(results)
    heading = ["Work", "Cases lost", "Worst case", "Its ranks", "Algorithm", "Peer", "Speed"]
    yield table(heading, rows)


def headline(results: Results, _: Path) -> Iterator[str]:
    """Tabulate the first case of each kind of real work, and sum up the rest, for the README."""
    first: dict[tuple[str, str], Comparison] = {}
    for pair in work_comparisons(results):
        if pair.case.collective in HEADLINE_WORK:
            first.setdefault((pair.case.collective, pair.case.launch), pair)
    sweeps = targets.with_ranks(results.family("sweep"), 8)
    small = pick(comparisons(sweeps), ["8"], ALL_REDUCE, [KIB], "graph")
    yield work_table([*first.values(), *small])
    for run in sweeps:
        ours, theirs = run.contenders[OURS], run.contenders["nccl"]
        yield (
            f"On 8 ranks, init and a first call took {start_ms(ours):.0f} ms and "
            f"{ours['gpu_mib']:.0f} MiB of GPU memory a rank, where NCCL took "
            f"{start_ms(theirs):.0f} ms and {theirs['gpu_mib']:.0f} MiB."
        )
    yield count_losses(results)


def reproducible(results: Results, _: Path) -> Iterator[str]:
    """Tabulate the time in reproducible mode, divided by the time in the default mode."""
    runs, sizes = results.family("reproducible"), (MIB, 16 * MIB, LARGE)
    candidates = comparisons(runs, targets.variant(REPRODUCIBLE), lambda name: name == OURS)
    rows = [
        [collective_name(collective), shape.replace("x", " x ")]
        + [f"{1 / pair.speedup:.2f}x, {pair.ours.algorithm}" for pair in chosen]
        for collective in REDUCTIONS[:2]
        for shape in ("8", "2x4", "8x1")
        if (chosen := pick(candidates, [shape], [collective], sizes))
    ]
    yield table(["Work", "Ranks", *map(size_text, sizes)], rows)


def start_ms(contender: dict[str, float]) -> float:
    """Give the time of init and a first call."""
    return contender["init_ms"] + contender["first_call_ms"]


def startup(results: Results, _: Path) -> Iterator[str]:
    """Tabulate init time and memory on one host. Between hosts, both would include the NIC's."""
    runs = targets.with_ranks(results.family("sweep"), 8) + results.family("startup")
    rows = [
        [run.shape, "GPU" if facts["gpu_mib"] else "host", library_name(name)]
        + [f"{start_ms(facts):.0f}", f"{facts['gpu_mib']:.0f}"]
        for run in runs
        for name, facts in run.contenders.items()
    ]
    heading = ["Ranks", "Buffers", "Library", "Init and first call, ms", "GPU memory a rank, MiB"]
    yield table(heading, rows)
