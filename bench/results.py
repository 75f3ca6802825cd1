"""The file that measure.py writes and render.py reads: named runs of the benchmarks."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
MAIN_COLLECTIVES = ("allreduce", "allgather", "reducescatter", "broadcast", "reduce")
OURS = "libcomm"
LIMITS = ("empty-kernel", "zero-copy", "pcie", "no all-reduce")
BESIDE_MATMUL = "allreduce beside matmul"
DISPATCH, NORM = "moe", "allreduce_norm"

# NCCL lacks these calls, so their benchmarks time only its communication in their place.
# For the collective in such a result, this gives the call, and what to add to the contender's name.
SUBSTITUTES = {
    "two_alltoalls": (DISPATCH, "two all-to-alls"),
    "allreduce": (NORM, "all-reduce alone"),
}


class Case(NamedTuple):
    """What was timed. `size` is in bytes, unless there is a `label`, such as "128 tokens"."""

    collective: str
    type: str
    launch: str
    size: int
    label: str = ""

    def size_text(self) -> str:
        """Give the size as the manual writes it."""
        return self.label or size_text(self.size)

    def __str__(self) -> str:
        return f"{self.collective} {self.type} {self.size_text()} {self.launch}"


def identify(row: dict[str, Any]) -> tuple[str, Case]:
    """Give the contender and the case of one result in a benchmark's JSON."""
    contender, collective = row["contender"], row["collective"]
    size, label = row.get("size", 0), ""
    if "batch" in row:
        size, label = row["batch"], f"batch {row['batch']}"
    if "blocks" in row:  # a training step, whose size is that of its float32 gradients
        collective = collective.partition(" on ")[0]
        label = f"{size / 4e9:.1f} G parameters, {row['blocks']} blocks"
    if "tokens" in row:
        size = row["tokens"]
        label = f"{size} token" if size == 1 else f"{size} tokens"
        if collective in SUBSTITUTES:
            collective, substitute = SUBSTITUTES[collective]
            contender += f",{substitute}"
        if collective == NORM:
            label += f" of {row['hidden']}"
    return contender, Case(collective, row["type"], row["launch"], size, label)


class Figure(NamedTuple):
    """What a contender achieved on a case."""

    time_us: float
    host_us: float
    wrong: int | None
    algorithm: str | None = None


Filter = Callable[[Case], bool]


@dataclass
class Run:
    """One launch, named FAMILY-SHAPE[-TUNING]. Figures are comparable only within one run."""

    name: str
    command: str
    date: str
    seconds: float
    status: int
    device: str = ""
    ranks: int = 0
    contenders: dict[str, dict[str, Any]] = field(default_factory=dict)
    figures: dict[str, dict[Case, Figure]] = field(default_factory=dict)

    @property
    def shape(self) -> str:
        """Give the ranks, as "8", or the hosts and ranks a host, as "2x4"."""
        return self.name.split("-")[1]

    def take_driver_output(self, output: dict[str, Any]) -> None:
        """Fill in the results from a benchmark's JSON."""
        self.device, self.ranks = output["device"], output["ranks"]
        self.contenders = {contender["name"]: contender for contender in output["contenders"]}
        for row in output["results"]:
            if row.get("busbw") == 0:  # the size rounded down to a count of zero
                continue
            contender, case = identify(row)
            figure = Figure(*(row.get(name) for name in Figure._fields))
            self.figures.setdefault(contender, {})[case] = figure

    def of(self, contender: str) -> dict[Case, Figure]:
        """Give the figures of a contender, which has none if the run lacked it."""
        return self.figures.get(contender, {})

    def wrong(self) -> int:
        """Count the wrong elements of all contenders."""
        return sum(f.wrong or 0 for cases in self.figures.values() for f in cases.values())


class Comparison(NamedTuple):
    """libcomm and one other contender on a case, in one run."""

    run: Run
    case: Case
    ours: Figure
    peer: str
    theirs: Figure

    @property
    def speedup(self) -> float:
        """Give the peer's time divided by libcomm's."""
        return self.theirs.time_us / self.ours.time_us


def is_peer(contender: str) -> bool:
    """Tell another library from libcomm and from the bare limits."""
    return not contender.startswith(OURS) and contender not in LIMITS


def comparisons(
    runs: Iterable[Run], ours: str = OURS, is_candidate: Callable[[str], bool] = is_peer
) -> list[Comparison]:
    """Compare libcomm with the fastest peer on each case, from the run where that peer did best."""
    best: dict[tuple[str, Case], Comparison] = {}
    for run in runs:
        for peer in filter(is_candidate, run.figures):
            for case, theirs in run.of(peer).items():
                held = best.get((run.shape, case))
                if case in run.of(ours) and (not held or theirs.time_us < held.theirs.time_us):
                    best[run.shape, case] = Comparison(run, case, run.of(ours)[case], peer, theirs)
    return list(best.values())


def layer_comparisons(runs: Iterable[Run]) -> list[Comparison]:
    """Compare expert layers. NCCL's cannot be captured, so its eager time also meets our graph's."""
    found = []
    for run in runs:
        for case, ours in run.of(OURS).items():
            eager = case._replace(launch="eager")
            peer = "nccl" if case == eager else "nccl,eager"
            found.append(Comparison(run, case, ours, peer, run.of("nccl")[eager]))
    return found


@dataclass
class Results:
    """Runs by name, such as "sweep-8", and the size of the library for three architectures."""

    runs: dict[str, Run] = field(default_factory=dict)
    library_bytes: int | None = None

    def family(self, *names: str) -> list[Run]:
        """Give the runs of some families, fewest ranks first, and one host before several."""
        runs = (run for name, run in self.runs.items() if name.split("-")[0] in names)
        return sorted(runs, key=lambda run: (run.ranks, "x" in run.shape, run.name))

    def successful(self) -> Results:
        """Keep only the runs that finished with every result right."""
        runs = {name: run for name, run in self.runs.items() if run.status == 0}
        return Results(runs, self.library_bytes)

    def save(self, path: Path) -> None:
        """Write the file, one run a line."""
        lines = []
        for run in self.runs.values():
            rows = [
                [contender, *case, *figure]
                for contender, cases in run.figures.items()
                for case, figure in cases.items()
            ]
            lines.append(json.dumps(vars(run) | {"figures": rows}, separators=(",", ":")))
        runs = ",\n".join(lines)
        path.write_text(
            f'{{"library_bytes": {json.dumps(self.library_bytes)}, "runs": [\n{runs}]}}\n'
        )


def load(paths: Iterable[Path]) -> Results:
    """Merge files; a later run replaces an earlier one of the same name."""
    results = Results()
    for path in paths:
        document = json.loads(path.read_text())
        results.library_bytes = document["library_bytes"] or results.library_bytes
        for saved in document["runs"]:
            run = results.runs[saved["name"]] = Run(**saved | {"figures": {}})
            for contender, *row in saved["figures"]:
                split = len(Case._fields)
                run.figures.setdefault(contender, {})[Case(*row[:split])] = Figure(*row[split:])
    return results


def size_text(size: int) -> str:
    """Write a size in the largest unit that divides it."""
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size and size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size} B"
