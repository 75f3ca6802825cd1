#!/usr/bin/env python3
"""Rewrite the figures of docs/performance.md and the README from files that measure.py wrote."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import tables
import targets
from results import Results, load
from sections import SECTIONS, launches_of

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "docs/performance.md", ROOT / "README.md"]
REAL_WORK = ("layer", "decode", "training")
WITHOUT_PEER = ("choice", "reproducible", "shm", "startup")
WITH_PEER = tuple(name for name in SECTIONS if name not in WITHOUT_PEER)

# Gives a part's paragraphs, and may write pictures into the folder.
Writer = Callable[[Results, Path], Iterator[str]]

# For each marked part of a page, its writer and the sections that it needs.
PARTS: dict[str, tuple[Writer, tuple[str, ...]]] = {
    "headline": (tables.headline, WITH_PEER),
    "real work": (tables.real_work, (*REAL_WORK, "sweep")),
    "losses": (tables.losses, WITH_PEER),
    "new operations": (tables.new_operations, ("dispatch", "norm")),
    "one host": (tables.one_host, ("sweep", "windows", "torch")),
    "several hosts": (tables.several_hosts, ("wire",)),
    "other conditions": (tables.other_conditions, ("torch", "capped", "transfers", "tcp", "host")),
    "reproducible": (tables.reproducible, ("reproducible",)),
    "startup": (tables.startup, ("sweep", "startup")),
}


def listed(words: Iterable[str]) -> str:
    """Join words as a sentence does."""
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def caption(results: Results, sections: Iterable[str]) -> str:
    """Say where a part's figures are from, and name its runs that failed or were not made."""
    runs = results.runs.values()
    versions = {
        f"{tables.library_name(name.split(',')[0])} {facts['version'].removeprefix('Open MPI ')}"
        for run in runs
        for name, facts in run.contenders.items()
        if facts["version"]
    }
    gpus = sorted({f"one {run.device}" for run in runs if "host" not in run.device})
    dates, libraries = sorted({run.date for run in runs}), sorted(versions, key=str.lower)
    text = f"Measured on {listed(dates)}, on {listed(gpus or ['host memory'])}"
    text += f", with {listed(libraries)}." if libraries else "."
    missing = [launch.name for launch in launches_of(sections) if launch.name not in results.runs]
    return f"{text} These runs are missing: {listed(missing)}." if missing else text


def rewrite(page: Path, results: Results) -> None:
    """Rewrite each marked part for which there are runs. The others keep their own captions."""
    successful = results.successful()

    def fill(marked: re.Match[str]) -> str:
        name = marked[1]
        write, sections = PARTS[name]
        paragraphs = list(filter(None, write(successful, page.parent)))
        if not paragraphs:
            return marked[0]
        body = "\n\n".join([*paragraphs, caption(successful, sections)])
        return f"<!-- {name}: begin -->\n\n{body}\n\n<!-- {name}: end -->"

    marks = rf"(?s)<!-- ({'|'.join(PARTS)}): begin -->.*?<!-- \1: end -->"
    text, parts = re.subn(marks, fill, page.read_text())
    if not parts:
        sys.exit(f"render.py: {page} has no lines such as <!-- one host: begin -->")
    page.write_text(text)


def main() -> None:
    """Render, and print the summary."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="a later file's runs win")
    parser.add_argument("--page", type=Path, action="append", help="a page to rewrite instead")
    parser.add_argument("--summary", action="store_true", help="only print the summary")
    options = parser.parse_args()
    try:
        results = load(options.files)
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"render.py: not a file from measure.py: {error!r}")
    try:
        for page in [] if options.summary else options.page or PAGES:
            rewrite(page, results)
    except (OSError, ImportError) as error:
        sys.exit(f"render.py: {error}")
    print(targets.summary(results))


if __name__ == "__main__":
    main()
