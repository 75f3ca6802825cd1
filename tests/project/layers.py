"""Checks that dependencies point one way, between the folders of src/ and between modules.

A module is X.c with X.h, or either alone. It needs another if it includes the other's header, or
if its object file uses a symbol that the other's defines. The symbols matter because a header that
several files share hides which of them calls which.

Usage: layers.py OBJECT_FOLDER, from the root of a tree that is built. It prints each fault.
"""

import os
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

# The folders of src/, from the bottom up.
LAYERS = [
    "base",
    "device",
    "topology",
    "collectives",
    "control",
    "transport",
    "engine",
    "communicator",
    "api",
    "compat",
]
SUFFIXES = {".c", ".h", ".cu", ".cuh"}

# For each module, the modules that it needs, and the headers and symbols that it takes from them.
Needs = dict[Path, dict[Path, list[str]]]
Use = tuple[Path, Path, str]


def includes(sources: list[Path]) -> Iterator[Use]:
    known = set(sources)
    for source in sources:
        for name in re.findall(
            r'^\s*#\s*include\s*["<](.+?)[">]', source.read_text(), re.MULTILINE
        ):
            places = (
                Path(os.path.normpath(folder / name)) for folder in (source.parent, Path("src"))
            )
            if header := next((place for place in places if place in known), None):
                yield source, header, header.name


def symbol_uses(sources: list[Path], object_folder: Path) -> Iterator[Use]:
    objects = {str(object_folder / s.with_suffix(".o")): s for s in sources if s.suffix == ".c"}
    # Only the benchmark has files that mpicc or nvcc compiles without leaving an object.
    built = [o for o, source in objects.items() if source.parts[0] != "bench" or os.path.exists(o)]
    definers, users = defaultdict(list), []
    for line in subprocess.check_output(["nm", "-APg", *built], text=True).splitlines():
        file, symbol, kind = line.split()[:3]
        source = objects[file.removesuffix(":")]
        if kind in "Uvw":
            users.append((source, symbol))
        else:
            definers[symbol].append(source)
    for user, symbol in users:
        # Several programs may define one name. Each then uses the definition that lies nearest.
        nearness = {d: len(os.path.commonpath([user, d])) for d in definers[symbol]}
        yield from ((user, d, symbol) for d in nearness if nearness[d] == max(nearness.values()))


def find_needs(object_folder: Path) -> Needs:
    files = (file for top in ("src", "bench", "tools") for file in Path(top).rglob("*"))
    sources = sorted(file for file in files if file.suffix in SUFFIXES)
    needs: Needs = {source.with_suffix(""): defaultdict(list) for source in sources}
    for user, used, what in (*includes(sources), *symbol_uses(sources, object_folder)):
        if user.with_suffix("") != used.with_suffix(""):
            needs[user.with_suffix("")][used.with_suffix("")].append(what)
    return needs


def describe(needs: Needs, user: Path, used: Path) -> str:
    return f"{user} needs {used}: {' '.join(dict.fromkeys(needs[user][used]))}"


def may_need(user: Path, used: Path, taken: list[str]) -> bool:
    if used.parts[0] != "src" or not {user.parts[1], used.parts[1]} <= set(LAYERS):
        return False
    # Above base/, the drop-in has only the functions of comm.h and of its own header in api/.
    if user.parts[1] == "compat" and used.parts[1] not in ("compat", "base"):
        is_api = all(name.startswith("comm_") and "." not in name for name in taken)
        return is_api or used == Path("src/api/for_drop_in")
    return LAYERS.index(used.parts[1]) <= LAYERS.index(user.parts[1])


def layer_faults(needs: Needs) -> Iterator[str]:
    for user in (module for module in needs if module.parts[0] == "src"):
        for used, taken in needs[user].items():
            if not may_need(user, used, taken):
                yield f"against the layers: {describe(needs, user, used)}"


def reachable(needs: Needs, start: Path) -> set[Path]:
    found, fresh = set[Path](), set(needs[start])
    while fresh:
        found |= fresh
        fresh = {used for user in fresh for used in needs[user]} - found
    return found


def cycle_faults(needs: Needs) -> Iterator[str]:
    reach = {module: reachable(needs, module) for module in needs}
    cycles = {tuple(sorted(m for m in reach[start] if start in reach[m])) for start in needs}
    for cycle in sorted(cycles - {()}):
        steps = (
            describe(needs, user, used) for user in cycle for used in needs[user] if used in cycle
        )
        yield "\n    ".join([f"a cycle of {len(cycle)} modules:", *steps])


if __name__ == "__main__":
    needs = find_needs(Path(sys.argv[1]))
    faults = [*layer_faults(needs), *cycle_faults(needs)]
    print(*faults, f"{len(needs)} modules, {len(faults)} faults", sep="\n")
    sys.exit(bool(faults))
