#!/usr/bin/env python3
"""Run the benchmarks into a JSON file for render.py, and print which speed targets are met."""

from __future__ import annotations

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import targets
from results import Results, Run, size_text
from sections import SECTIONS, Launch, launches_of

ROOT = Path(__file__).resolve().parent.parent
SIZE_SECTION = "size"
MAX_RANKS = 8
MAX_FAILURES_IN_A_ROW = 3
STALL_SECONDS, TORCH_SECONDS = 15, 90
COMMON_ENVIRONMENT = {
    "COMM_SOCKET_IFNAME": "lo",
    "COMM_TUNING_FILE": "none",
    "OMP_NUM_THREADS": "1",  # as under torchrun
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
}


def count_gpus() -> int:
    """Ask nvidia-smi, without which there are none."""
    if not shutil.which("nvidia-smi"):
        return 0
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False)
    return sum(line.startswith("GPU ") for line in listing.stdout.splitlines())


@contextmanager
def shared_gpu() -> Iterator[dict[str, str]]:
    """Hold an MPS daemon, if ranks must share a GPU and none runs; give its clients' settings."""
    pipes = "CUDA_MPS_PIPE_DIRECTORY"
    if pipes in os.environ or not 0 < count_gpus() < MAX_RANKS:
        yield {}
        return
    holder = [str(ROOT / "tests/with-mps"), "sh", "-c", f'echo "${pipes}"; cat']
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as mps:
        directory = mps.stdout.readline().strip() if mps.stdout else ""
        if not directory:
            sys.exit("measure.py: ranks must share a GPU, and MPS did not start")
        yield {pipes: directory}
        mps.communicate()


def command_for(launch: Launch, options: argparse.Namespace, root: Path, build: Path) -> list[str]:
    """Spell out a launch, less the flags that are the same for all."""
    sizes = [size for size in launch.sizes if size <= options.largest]
    if launch.sizes and not sizes:
        sizes = [options.largest]
    ranks, flags = ["--ranks", str(launch.ranks)], launch.flags.split()
    if launch.uses_torch:
        return [str(root / "bench" / launch.program), *ranks, *map(str, sizes), *flags]
    program = str(build / "bench" / launch.program)
    if launch.mpirun is None:
        start = [program, *ranks]
    else:
        start = ["mpirun", "-np", str(launch.ranks), *launch.mpirun.split(), program]
    if sizes:
        listed = ",".join(size_text(size).replace(" ", "").rstrip("iB") for size in sizes)
        flags = ["--sizes", listed, *flags]
    return [*start, "--budget", str(options.budget), *flags]


def make_run(launch: Launch, options: argparse.Namespace, environment: dict[str, str]) -> Run:
    """Run the benchmark, add its table to the log, and show the end of it if it failed."""
    settings = [f"{name}={value}" for name, value in launch.environment.items()]
    shown = shlex.join(settings + command_for(launch, options, Path(), Path()))
    command = command_for(launch, options, ROOT, options.build)
    if launch.uses_torch:
        python = ["timeout", str(TORCH_SECONDS), sys.executable]
        command = [*python, *command, "--build", str(options.build)]
    else:
        command += ["-T", str(STALL_SECONDS)]
    began = time.monotonic()
    with tempfile.NamedTemporaryFile("r") as output:
        ended = subprocess.run(
            [*command, "--nccl", options.nccl, "--json", output.name],
            env=os.environ | COMMON_ENVIRONMENT | environment | launch.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            check=False,
        )
        seconds = round(time.monotonic() - began, 1)
        run = Run(launch.name, shown, time.strftime("%Y-%m-%d"), seconds, ended.returncode)
        try:
            run.take_driver_output(json.load(output))
        except json.JSONDecodeError:
            run.status = run.status or 1
    with options.output.with_suffix(".log").open("a") as log:
        log.write(f"$ {shown}\n{ended.stdout}\n")
    print(
        f"{run.name}: {seconds} s" + (f", FAILED ({run.status})" if run.status else ""), flush=True
    )
    if run.status:
        print("\n".join(f"    {line[:240]}" for line in ended.stdout.splitlines()[-4:]))
    return run


def make_runs(launches: list[Launch], options: argparse.Namespace, results: Results) -> None:
    """Save after every run, so that an interrupted measurement keeps what it had."""
    deadline = time.monotonic() + options.deadline
    failures = 0
    with ExitStack() as daemon:
        environment = daemon.enter_context(shared_gpu())
        for done, launch in enumerate(launches):
            if time.monotonic() > deadline or failures == MAX_FAILURES_IN_A_ROW:
                print("not run:", *(left.name for left in launches[done:]))
                return
            run = results.runs[launch.name] = make_run(launch, options, environment)
            results.save(options.output)
            failures = failures + 1 if run.status else 0
            if run.status:  # clients that die with kernels running can leave the daemon unusable
                daemon.close()
                environment = daemon.enter_context(shared_gpu())


def measure_library_bytes(build: Path) -> int:
    """Build the library for three architectures, and give its size as installed."""
    library = build / "three-architectures/lib/libcomm.so"
    variables = [f"BUILD={library.parents[1]}", "CUDA=1", "ARCHS=80 90 100"]
    subprocess.run(["make", "-s", "-j2", "-C", str(ROOT), *variables, str(library)], check=True)
    return library.stat().st_size


def parse_arguments() -> argparse.Namespace:
    """Read the command line."""
    sections = [f"  {name:13} {section.launches.__doc__}" for name, section in SECTIONS.items()]
    sections.append(f"  {SIZE_SECTION:13} The library's size. It compiles, so only when named.")
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="sections:\n" + "\n".join(sections),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("sections", nargs="*", help="default: all that this machine can run")
    add("-o", "--output", type=Path, required=True, help="the tables go beside it, in a .log")
    add("--nccl", default="libnccl.so.2", help="the NCCL to compare with")
    add("--build", type=Path, default=ROOT / "build", help="where make left its outputs")
    add("--ranks", type=int, action="append", help="a rank count in place of the sections' own")
    add("--largest", type=int, default=sys.maxsize, metavar="BYTES", help="skip larger sizes")
    add("--budget", type=int, default=5, metavar="MS", help="time for one figure on a GPU (5)")
    add("--deadline", type=float, default=sys.maxsize, metavar="S", help="start no run after it")
    options = parser.parse_args()
    options.build = options.build.resolve()
    for name in set(options.sections) - {*SECTIONS, SIZE_SECTION}:
        parser.error(f"no section '{name}'")
    if not options.sections:
        has_gpu = count_gpus() > 0
        options.sections = [name for name, s in SECTIONS.items() if has_gpu or not s.needs_gpu]
    return options


def main() -> int:
    """Exit with 1 if a run failed; a missed target is no failure."""
    options = parse_arguments()
    sections = [name for name in options.sections if name != SIZE_SECTION]
    launches = launches_of(sections, options.ranks or ())
    results = Results()
    try:
        options.output.with_suffix(".log").write_text("")
        if SIZE_SECTION in options.sections:
            results.library_bytes = measure_library_bytes(options.build)
        results.save(options.output)
        make_runs(launches, options, results)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"measure.py: {error}")
    print(targets.summary(results))
    return int(any(run.status for run in results.runs.values()))


if __name__ == "__main__":
    sys.exit(main())
