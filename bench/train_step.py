#!/usr/bin/env python3
"""Time a training step under DDP and FSDP2, with libcomm's drop-in and with NCCL. Needs PyTorch.

PyTorch takes one library for each process, so each library gets its own ranks. They all import
PyTorch at once, and then the libraries take turns. The JSON is allreduce_perf's.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from results import OURS

HERE = Path(__file__).resolve().parent
MOST_LOSS_DIFFERENCE = 0.01  # It is relative. The libraries round their sums differently.
ONE_MACHINE = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
DEFAULTS = {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_RAS_ENABLE": "0", "OMP_NUM_THREADS": "1"}

Row = dict[str, Any]


def emulated_nic_settings(options: argparse.Namespace, rank: int, clocks: Path) -> dict[str, str]:
    """Give what allreduce_perf's --model-wire sets."""
    if not options.model_wire:
        return {}
    each = options.ranks // options.model_wire
    return dict.fromkeys(("COMM_HOST_ID", "NCCL_HOSTID", "WIRE_HOST"), str(rank // each)) | {
        "NCCL_NET_PLUGIN": str(options.build.resolve() / "bench/libnccl-net-model.so"),
        "NCCL_NET": "model",
        "NCCL_NET_GDR_LEVEL": "SYS",
        "WIRE_CLOCKS": str(clocks),
        "WIRE_NICS": str(each),
        "CUDA_DEVICE_MAX_CONNECTIONS": "8",
    }


class Job:
    """The ranks of one library, which wait for the end of their standard input before they train."""

    def __init__(self, contenders: list[str], options: argparse.Namespace, folder: Path) -> None:
        """Start the ranks."""
        self.name, self.output = contenders[0], folder / f"{contenders[0]}.json"
        drop_in = options.build.resolve() / "lib/compat/libnccl.so.2"
        preload = {"LD_PRELOAD": str(drop_in) if self.name == OURS else options.nccl}
        plan = {name: getattr(options, name) for name in ("ranks", "blocks", "steps", "methods")}
        plan |= {"contenders": contenders, "store": str(folder / f"{self.name}.store")}
        plan |= {"output": str(self.output), "model_wire": options.model_wire}
        self.ranks = []
        for rank in range(options.ranks):
            wire = emulated_nic_settings(options, rank, folder / f"{self.name}.clocks")
            command = [sys.executable, str(HERE / "train_rank.py"), str(rank), json.dumps(plan)]
            environment = DEFAULTS | dict(os.environ) | ONE_MACHINE | wire | preload
            self.ranks.append(subprocess.Popen(command, stdin=subprocess.PIPE, env=environment))

    def run(self) -> dict[str, Any]:
        """Let the ranks train, and give their report. The others would wait for one that fails."""
        for process in self.ranks:
            assert process.stdin
            process.stdin.close()
        while (statuses := {process.poll() for process in self.ranks}) != {0}:
            if any(statuses):
                sys.exit(f"A rank of {self.name} has failed.")
            time.sleep(0.05)
        report: dict[str, Any] = json.loads(self.output.read_text())
        return report

    def end(self) -> None:
        """End the ranks that are left."""
        for process in self.ranks:
            process.kill()
            process.wait()


def judge(rows: list[Row]) -> None:
    """Print the rows, and mark as wrong those whose last loss is not NCCL's."""
    print("#  method blocks        ms  nccl/this     loss  contender")
    for peer in (row for row in rows if row["contender"] == "nccl"):
        for row in rows:
            if (row["collective"], row["blocks"]) != (peer["collective"], peer["blocks"]):
                continue
            row["wrong"] = int(not abs(row["loss"] / peer["loss"] - 1) < MOST_LOSS_DIFFERENCE)
            case = f"{row['collective'].split()[0]:>9} {row['blocks'] or '-':>6}"
            figures = f"{row['time_us'] / 1000:9.1f} {peer['time_us'] / row['time_us']:10.3f}"
            verdict = "  DIFFERS" if row["wrong"] else ""
            print(f"{case} {figures} {row['loss']:8.4f}  {row['contender']}{verdict}")


def parse_options() -> argparse.Namespace:
    """Read the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--ranks", type=int, default=2)
    add("--model-wire", type=int, default=0, metavar="HOSTS", help="as in allreduce_perf")
    add("--blocks", type=int, nargs="+", default=[0], help="limits for both libraries; 0 is none")
    add("--methods", nargs="+", choices=["DDP", "FSDP2"], default=["DDP", "FSDP2"])
    add("--steps", type=int, default=9, help="timed steps, of which the median counts")
    add(
        "--with",
        dest="more",
        action="append",
        default=[],
        metavar="NAME=VALUE,...",
        help="libcomm again, with these settings",
    )
    add("--nccl", default="libnccl.so.2", help="a path; 2.32 if ranks share a GPU")
    add("--build", type=Path, default=HERE.parent / "build")
    add("--json", type=Path, default=Path(os.devnull))
    options = parser.parse_args()
    if min(options.ranks, options.steps) < 1 or min(options.model_wire, *options.blocks) < 0:
        parser.error("--ranks and --steps must be positive, and no number may be negative")
    if options.model_wire and options.ranks % options.model_wire:
        parser.error("--model-wire must divide --ranks")
    if not all("=" in word for words in options.more for word in words.split(",")):
        parser.error("--with takes NAME=VALUE, or several joined by commas")
    return options


def main() -> None:
    """Run both libraries, and report."""
    options = parse_options()
    libraries = [OURS, *(f"{OURS},{words}" for words in options.more)], ["nccl"]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        jobs = [Job(contenders, options, Path(folder)) for contenders in libraries]
        for job in jobs:
            cleanup.callback(job.end)
        ours, theirs = (job.run() for job in jobs)
    document = ours | {key: ours[key] + theirs[key] for key in ("contenders", "results")}
    judge(document["results"])
    options.json.write_text(json.dumps(document))
    sys.exit(any(row["wrong"] for row in document["results"]))


if __name__ == "__main__":
    main()
