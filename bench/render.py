#!/usr/bin/env python3
"""Rewrite the tables and plots of docs/performance.md from files that measure.py wrote."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import targets
from results import BESIDE_MATMUL, FIVE, KIB, MIB, OURS, Duel, Results, duels, load, size_text
from sections import REDUCTIONS, REPRODUCIBLE, WIRE_SIZES
from targets import ALL_REDUCE, REGISTERED

PICTURES = "performance"
LEVEL = 0.95  # a gain from here to 1 is within the noise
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
    """Spell it as the manual does."""
    return NAMES.get(collective, collective.title())


def rival_name(contender: str) -> str:
    """Give the library, with the protocol, algorithm or kernel if one was forced."""
    library, *words = contender.replace("registered", "symmetric windows").split(",")
    forced = [word.split("=")[-1] for word in words if not word[-1].isdigit() or "PROTO" in word]
    return ", ".join([LIBRARIES.get(library, library), *forced])


def microseconds(time_us: float) -> str:
    """Keep no more digits than repeat."""
    return f"{time_us:.1f}" if time_us < 100 else f"{time_us:,.0f}"


def pick(
    among: Iterable[Duel],
    shapes: Sequence[str],
    collectives: Sequence[str],
    sizes: Sequence[int],
    launch: str = "eager",
) -> list[Duel]:
    """Select float32 cases, in the order of the arguments."""
    found = {(duel.run.shape, *duel.case): duel for duel in among}
    keys = ((s, c, "float32", launch, size) for s in shapes for c in collectives for size in sizes)
    return [found[key] for key in keys if key in found]


def row(duel: Duel, condition: str = "") -> Row:
    """Describe a duel in full."""
    unnamed = "sends" if duel.case.collective in TRANSFERS else "not recorded"
    return [
        collective_name(duel.case.collective) + (f", {condition}" if condition else ""),
        duel.run.shape.replace("x", " x "),
        size_text(duel.case.size),
        duel.ours.algorithm or unnamed,
        microseconds(duel.ours.time_us),
        rival_name(duel.rival),
        microseconds(duel.theirs.time_us),
        f"{duel.gain:.2f}x",
    ]


def duel_table(rows: Iterable[Row], shape: str = "Ranks") -> str:
    """Tabulate rows that `row` made."""
    heading = ["Work", shape, "Size", "Algorithm", "libcomm, us", "Best peer", "Peer, us", "Speed"]
    return table(heading, rows)


def all_reduces(among: Iterable[Duel], shape: str, launch: str) -> list[Duel]:
    """Select a curve."""
    return [
        duel
        for duel in among
        if duel.run.shape == shape and duel.case[:3] == ("allreduce", "float32", launch)
    ]


def torch_duels(results: Results, ours: str) -> Iterator[Duel]:
    """torch_driver.py cannot see the algorithm, so it comes from the same call in another run."""
    algorithms = {
        (run.shape, case.type, case.size): figure.algorithm
        for run in results.family("sweep", "registered")
        for case, figure in run.of(ours).items()
        if case.collective == "allreduce"
    }
    for duel in duels(results.family("torch"), ours):
        algorithm = algorithms.get((duel.run.shape, duel.case.type, duel.case.size))
        yield duel._replace(ours=duel.ours._replace(algorithm=algorithm))


def registered_duels(results: Results) -> list[Duel]:
    """PyTorch's kernels take part at the sizes that they were timed at."""
    with_torch = list(torch_duels(results, REGISTERED))
    timed = {(duel.run.shape, duel.case) for duel in with_torch}
    others = duels(results.family("registered"), REGISTERED)
    return with_torch + [duel for duel in others if (duel.run.shape, duel.case) not in timed]


def picture(name: str, alternative: str) -> str:
    """Link to a plot."""
    return f"![{alternative}]({PICTURES}/{name}.png)"


def provenance(results: Results, _: Path) -> Iterator[str]:
    """When, on what and with which versions."""
    runs = results.runs.values()
    versions = {
        f"{rival_name(name.split(',')[0])} {facts['version']}".replace("Open MPI Open", "Open")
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
    """The table has eight ranks, or for registered buffers the most that met PyTorch's kernels."""
    plain, registered = duels(results.family("sweep", "tuned")), registered_duels(results)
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
    yield duel_table(
        [row(duel) for duel in pick(plain, eight, ALL_REDUCE, WIRE_SIZES, "graph")]
        + [row(d, "registered") for d in pick(registered, most, ALL_REDUCE, sizes, "graph")]
        + [row(duel) for duel in pick(plain, eight, FIVE[1:], (MIB, LARGE), "graph")]
    )


def several_hosts(results: Results, folder: Path) -> Iterator[str]:
    """The shapes of eight ranks."""
    wire, shapes = duels(results.family("wire")), ("2x4", "4x2", "8x1")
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
    chosen += pick(wire, shapes[:1], FIVE[1:], (MIB, LARGE))
    behind = pick(duels(results.family("behind")), shapes[:1], ALL_REDUCE, [KIB])
    rows = [*map(row, chosen), *(row(duel, "behind 100 ms of compute") for duel in behind)]
    yield duel_table(rows, "Hosts x ranks")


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
    """One size of each."""
    rows = [row(duel) for duel in torch_duels(results, OURS)]
    for family, condition in CONDITIONS.items():
        size = LARGE if family.startswith("blocks") else 16 * MIB
        collectives = ("allreduce", *TRANSFERS)
        chosen = pick(duels(results.family(family)), ("2", "8"), collectives, [size])
        rows += [row(duel, condition) for duel in chosen]
    yield duel_table(rows)


def losses(results: Results, _: Path) -> Iterator[str]:
    """The worst case of each collective under each condition, if it is lost."""
    groups = {
        "": duels(results.family("sweep", "tuned")),
        "registered": registered_duels(results),
        "several hosts": duels(results.family("wire")),
    } | {condition: duels(results.family(family)) for family, condition in CONDITIONS.items()}
    rows = []
    for condition, among in groups.items():
        for collective in dict.fromkeys(duel.case.collective for duel in among):
            timed = [duel for duel in among if duel.case.collective == collective]
            if lost := [duel for duel in timed if duel.gain < LEVEL]:
                worst = row(min(lost, key=lambda duel: duel.gain), condition)
                rows.append([worst[0], f"{len(lost)} of {len(timed)}", *worst[1:4], *worst[5::2]])
    heading = ["Work", "Cases lost", "The worst: ranks", "Size", "Algorithm", "Peer", "Speed"]
    yield table(heading, rows)


def reproducible(results: Results, _: Path) -> Iterator[str]:
    """Its time over the default's."""
    runs, sizes = results.family("reproducible"), (MIB, 16 * MIB, LARGE)
    among = duels(runs, targets.variant(REPRODUCIBLE), lambda name: name == OURS)
    rows = [
        [collective_name(collective), shape.replace("x", " x ")]
        + [f"{1 / duel.gain:.2f}x, {duel.ours.algorithm}" for duel in chosen]
        for collective in REDUCTIONS[:2]
        for shape in ("8", "2x4", "8x1")
        if (chosen := pick(among, [shape], [collective], sizes))
    ]
    yield table(["Work", "Ranks", *map(size_text, sizes)], rows)


def startup(results: Results, _: Path) -> Iterator[str]:
    """Init time and memory."""
    runs = targets.with_ranks(results.family("sweep"), 8) + results.family("startup")
    runs += [run for run in results.family("wire") if run.name == "wire-2x4-default"]
    rows = [
        [run.shape.replace("x", " x "), "GPU" if facts["gpu_mib"] else "host", rival_name(name)]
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
        body = "\n\n".join(filter(None, PARTS[name](results.sound(), page.parent)))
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
