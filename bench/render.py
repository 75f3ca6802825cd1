#!/usr/bin/env python3
"""Rewrite the tables and plots of docs/performance.md from files that measure.py wrote."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import targets
from results import (
    BESIDE_MATMUL,
    KIB,
    MAIN_COLLECTIVES,
    MIB,
    OURS,
    Comparison,
    Results,
    comparisons,
    load,
    size_text,
)
from sections import REDUCTIONS, REPRODUCIBLE, WIRE_SIZES
from targets import ALL_REDUCE, REGISTERED

PICTURES = "performance"
NOISE_FLOOR = 0.95  # a speedup from here to 1 is within the noise
LARGE = 256 * MIB
NAMES = {
    "allreduce": "All-reduce",
    "allgather": "All-gather",
    "reducescatter": "Reduce-scatter",
    "alltoall": "All-to-all",
    "sendrecv": "Send and receive",
    BESIDE_MATMUL: "All-reduce beside a matrix product",
}
TRANSFERS = ("alltoall", "sendrecv")
LIBRARIES = {"nccl": "NCCL", "torch": "PyTorch", "mpi": "Open MPI"}

Row = list[str]


def table(heading: Sequence[str], rows: Iterable[Row]) -> str:
    """Write a Markdown table, or nothing if it has no rows."""
    lines = [list(heading), ["---"] * len(heading), *rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines) if lines[2:] else ""


def collective_name(collective: str) -> str:
    """Spell a collective's name as the manual does."""
    return NAMES.get(collective, collective.title())


def library_name(contender: str) -> str:
    """Give the library, with the protocol, algorithm or kernel if one was forced."""
    library, *words = contender.replace("registered", "symmetric windows").split(",")
    forced = [word.split("=")[-1] for word in words if not word[-1].isdigit() or "PROTO" in word]
    return ", ".join([LIBRARIES.get(library, library), *forced])


def microseconds(time_us: float) -> str:
    """Format a time with only the digits that repeat from run to run."""
    return f"{time_us:.1f}" if time_us < 100 else f"{time_us:,.0f}"


def pick(
    candidates: Iterable[Comparison],
    shapes: Sequence[str],
    collectives: Sequence[str],
    sizes: Sequence[int],
    launch: str = "eager",
) -> list[Comparison]:
    """Select float32 cases, in the order of the arguments."""
    found = {(pair.run.shape, *pair.case): pair for pair in candidates}
    keys = ((s, c, "float32", launch, size) for s in shapes for c in collectives for size in sizes)
    return [found[key] for key in keys if key in found]


def row(pair: Comparison, condition: str = "") -> Row:
    """Make the table row of a comparison."""
    unnamed = "sends" if pair.case.collective in TRANSFERS else "not recorded"
    return [
        collective_name(pair.case.collective) + (f", {condition}" if condition else ""),
        pair.run.shape.replace("x", " x "),
        size_text(pair.case.size),
        pair.ours.algorithm or unnamed,
        microseconds(pair.ours.time_us),
        library_name(pair.peer),
        microseconds(pair.theirs.time_us),
        f"{pair.speedup:.2f}x",
    ]


def comparison_table(rows: Iterable[Row], shape: str = "Ranks") -> str:
    """Tabulate rows that `row` made."""
    heading = ["Work", shape, "Size", "Algorithm", "libcomm, us", "Best peer", "Peer, us", "Speed"]
    return table(heading, rows)


def all_reduces(candidates: Iterable[Comparison], shape: str, launch: str) -> list[Comparison]:
    """Select the float32 all-reduces of one curve in a plot."""
    return [
        pair
        for pair in candidates
        if pair.run.shape == shape and pair.case[:3] == ("allreduce", "float32", launch)
    ]


def torch_comparisons(results: Results, ours: str) -> Iterator[Comparison]:
    """torch_driver.py cannot see the algorithm, so it comes from the same call in another run."""
    algorithms = {
        (run.shape, case.type, case.size): figure.algorithm
        for run in results.family("sweep", "registered")
        for case, figure in run.of(ours).items()
        if case.collective == "allreduce"
    }
    for pair in comparisons(results.family("torch"), ours):
        algorithm = algorithms.get((pair.run.shape, pair.case.type, pair.case.size))
        yield pair._replace(ours=pair.ours._replace(algorithm=algorithm))


def registered_comparisons(results: Results) -> list[Comparison]:
    """Compare registered buffers with PyTorch's kernels where those were timed, else with NCCL."""
    with_torch = list(torch_comparisons(results, REGISTERED))
    timed = {(pair.run.shape, pair.case) for pair in with_torch}
    others = comparisons(results.family("registered"), REGISTERED)
    return with_torch + [pair for pair in others if (pair.run.shape, pair.case) not in timed]


def picture(name: str, alternative: str) -> str:
    """Link to a plot."""
    return f"![{alternative}]({PICTURES}/{name}.png)"


def provenance(results: Results, _: Path) -> Iterator[str]:
    """Say when the runs were made, on which GPU and with which versions."""
    runs = results.runs.values()
    versions = {
        f"{library_name(name.split(',')[0])} {facts['version']}".replace("Open MPI Open", "Open")
        for run in runs
        for name, facts in run.contenders.items()
        if facts["version"]
    }
    devices = {run.device for run in runs if "host" not in run.device}
    dates, gpus, libraries = (
        ", ".join(sorted(values)) for values in ({run.date for run in runs}, devices, versions)
    )
    yield f"Measured on {dates}, on one {gpus}, with {libraries}."


def one_host(results: Results, folder: Path) -> Iterator[str]:
    """Plot and tabulate one host: eight ranks, or as many as PyTorch's kernels were timed with."""
    plain, registered = (
        comparisons(results.family("sweep", "tuned")),
        registered_comparisons(results),
    )
    if not plain:
        return
    import plots  # here, since only pictures need matplotlib

    panels = {
        f"all-reduce, {run.ranks} ranks": [
            plots.Series(OURS, "NCCL", "-", all_reduces(plain, run.shape, "graph")),
            plots.Series(
                f"{OURS}, registered",
                "NCCL's windows or PyTorch",
                "--",
                all_reduces(registered, run.shape, "graph"),
            ),
        ]
        for run in results.family("sweep")
    }
    plots.draw(panels, folder / PICTURES / "one-host.png")
    yield picture("one-host", "All-reduce on one host: time and speed over the best peer")
    eight, sizes = ["8"], (64 * KIB, MIB, 16 * MIB, LARGE)
    most = [run.shape for run in results.family("torch")][-1:] or eight
    yield comparison_table(
        [row(pair) for pair in pick(plain, eight, ALL_REDUCE, WIRE_SIZES, "graph")]
        + [row(d, "registered") for d in pick(registered, most, ALL_REDUCE, sizes, "graph")]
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
    "ring": "ring forced",
    "tree": "tree forced",
    "tcp": "over TCP",
    "hosttcp": "host buffers over TCP",
    "hostshm": "host buffers in shared memory",
}


def other_conditions(results: Results, _: Path) -> Iterator[str]:
    """Tabulate one size under each of the CONDITIONS."""
    rows = [row(pair) for pair in torch_comparisons(results, OURS)]
    for family, condition in CONDITIONS.items():
        size = LARGE if family.startswith("blocks") else 16 * MIB
        collectives = ("allreduce", *TRANSFERS)
        chosen = pick(comparisons(results.family(family)), ("2", "8"), collectives, [size])
        rows += [row(pair, condition) for pair in chosen]
    yield comparison_table(rows)


def losses(results: Results, _: Path) -> Iterator[str]:
    """Tabulate the worst case of each collective and condition in which a peer is faster."""
    groups = {
        "": comparisons(results.family("sweep", "tuned")),
        "registered": registered_comparisons(results),
        "several hosts": comparisons(results.family("wire")),
    } | {condition: comparisons(results.family(family)) for family, condition in CONDITIONS.items()}
    rows = []
    for condition, candidates in groups.items():
        for collective in dict.fromkeys(pair.case.collective for pair in candidates):
            timed = [pair for pair in candidates if pair.case.collective == collective]
            if lost := [pair for pair in timed if pair.speedup < NOISE_FLOOR]:
                worst = row(min(lost, key=lambda pair: pair.speedup), condition)
                rows.append([worst[0], f"{len(lost)} of {len(timed)}", *worst[1:4], *worst[5::2]])
    heading = ["Work", "Cases lost", "The worst: ranks", "Size", "Algorithm", "Peer", "Speed"]
    yield table(heading, rows)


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


def startup(results: Results, _: Path) -> Iterator[str]:
    """Tabulate init time and memory."""
    runs = targets.with_ranks(results.family("sweep"), 8) + results.family("startup")
    runs += [run for run in results.family("wire") if run.name == "wire-2x4-default"]
    rows = [
        [run.shape.replace("x", " x "), "GPU" if facts["gpu_mib"] else "host", library_name(name)]
        + [f"{facts['init_ms'] + facts['first_call_ms']:.0f}", f"{facts['gpu_mib']:.0f}"]
        for run in runs
        for name, facts in run.contenders.items()
    ]
    heading = ["Ranks", "Buffers", "Library", "Init and first call, ms", "GPU memory a rank, MiB"]
    yield table(heading, rows)


PARTS: dict[str, Callable[[Results, Path], Iterator[str]]] = {
    part.__name__.replace("_", " "): part
    for part in (
        provenance,
        one_host,
        several_hosts,
        other_conditions,
        losses,
        reproducible,
        startup,
    )
}


def rewrite(page: Path, results: Results) -> None:
    """Rewrite each marked part of the page for which there are runs."""

    def fill(marked: re.Match[str]) -> str:
        name = marked[1]
        body = "\n\n".join(filter(None, PARTS[name](results.successful(), page.parent)))
        return f"<!-- {name}: begin -->\n\n{body}\n\n<!-- {name}: end -->" if body else marked[0]

    marks = rf"(?s)<!-- ({'|'.join(PARTS)}): begin -->.*?<!-- \1: end -->"
    text, parts = re.subn(marks, fill, page.read_text())
    if not parts:
        sys.exit(f"render.py: {page} has no lines such as <!-- one host: begin -->")
    page.write_text(text)


def main() -> None:
    """Render, and print the summary."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="a later file's runs win")
    default_page = Path(__file__).resolve().parent.parent / "docs/performance.md"
    parser.add_argument("--page", type=Path, default=default_page, help="the page to rewrite")
    parser.add_argument("--summary", action="store_true", help="only print the summary")
    options = parser.parse_args()
    try:
        results = load(options.files)
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"render.py: not a file from measure.py: {error!r}")
    try:
        if not options.summary:
            rewrite(options.page, results)
    except (OSError, ImportError) as error:
        sys.exit(f"render.py: {error}")
    print(targets.summary(results))


if __name__ == "__main__":
    main()
