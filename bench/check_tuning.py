#!/usr/bin/env python3
"""Runs comm-tune, and compares all-reduce with and without its file to the best forced algorithm.

It does so on one host and on two emulated ones at 25 and 400 Gbit/s, and fails if the tuned choice
is over 10% slower at any size. Ranks that share a GPU need tests/with-mps in front.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

LIMIT = 1.1
UNTUNED = "COMM_TUNING_FILE=none"


def measure(options: argparse.Namespace, gigabits: int, folder: Path) -> list[dict[str, float]]:
    """Gives the time of each column for each size. Zero gigabits stand for one host."""
    environment = os.environ | {"COMM_TUNING_FILE": str(folder / "tuning.conf")}
    common = ["--ranks", options.ranks, "--memory", options.memory, "-e", options.largest]
    common += ["--launch", "graph" if options.memory == "gpu" else "eager"]
    families = ["ring", "tree", "direct", "chain"]
    if gigabits:
        environment["WIRE_GBITS"] = str(gigabits)
        # Ranks that spin would compete with the proxies and the emulated NICs for cores.
        common += ["--model-wire", "2", "--sleep"]
        families.append("hierarchical")
    tune = [options.build / "bin/comm-tune", "--steps", "tune", "--layouts", "1"]
    perf = [options.build / "bench/allreduce_perf", "-b", "1K", "-f", "2", "--with", UNTUNED]
    perf += ["--placement", "out", "--budget", "20"]
    for family in families:
        for protocol in ["latency", "bandwidth"]:
            if protocol == "bandwidth" or (options.memory == "gpu" and family != "chain"):
                perf += ["--with", f"{UNTUNED},COMM_ALGO={family},COMM_PROTO={protocol}"]
    for command in [tune + ["--collectives", "allreduce"], perf + ["-J", folder / "times.json"]]:
        subprocess.run(command + common, env=environment, check=True, stdout=subprocess.DEVNULL)
    times: dict[int, dict[str, float]] = {}
    for row in json.loads((folder / "times.json").read_text())["results"]:
        times.setdefault(row["size"], {"size": row["size"]})[row["contender"]] = row["time_us"]
    return list(times.values())


def report(title: str, rows: list[dict[str, float]]) -> float:
    """Prints each size, and gives the tuned choice's worst ratio."""
    print(f"{title}\n{'bytes':>10} {'best us':>10} {'tuned':>6} {'untuned':>8}  best forced")
    ratios = []
    for row in rows:
        best_us, best = min((us, name) for name, us in row.items() if "COMM_ALGO" in name)
        tuned, untuned = row["libcomm"] / best_us, row[f"libcomm,{UNTUNED}"] / best_us
        ratios.append((tuned, untuned))
        forced = best.split(",", 2)[2]
        print(f"{row['size']:>10} {best_us:>10.1f} {tuned:>6.2f} {untuned:>8.2f}  {forced}")
    tuned, untuned = (max(column) for column in zip(*ratios))
    print(f"{title}: at worst {tuned:.2f} with the file, and {untuned:.2f} without\n", flush=True)
    return float(tuned)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--ranks", default="8")
    parser.add_argument("--memory", default="gpu", choices=["gpu", "host"])
    parser.add_argument("--largest", default="64M")
    options = parser.parse_args()
    worst = 0.0
    for gigabits in [0, 25, 400]:
        with tempfile.TemporaryDirectory() as folder:
            rows = measure(options, gigabits, Path(folder))
        worst = max(worst, report(f"{gigabits} Gbit/s" if gigabits else "One host", rows))
    return int(worst > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
