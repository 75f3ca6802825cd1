"""Runs the code blocks of a page in a scratch copy of the checkout, and reports each as a case.

Usage: manual_blocks.py PAGE

A block in `sh` is run, and stops at the first command that fails. A block in `text` shows what the
one before it prints; there "..." stands for anything. Any other block is a file, which its first
line names and a later command must use. "<!-- needs: gpu torch -->" before a block skips it where
one of those is absent.

Nothing is built or installed. `make` only prints what it would do, and `pip install .` takes the
tools and the Python package from $BUILD. The install test does both for real.
"""

import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from shutil import which
from typing import NamedTuple

BLOCK = re.compile(r"(?ms)^(?:<!-- needs: ([\w ]+) -->\n)?```(\w*)\n(.*?)^```$")
BUILD = Path(os.environ.get("BUILD", "build")).resolve()
PYTHON = which(os.environ.get("TEST_PYTHON", "python3"))
FIND_TORCH = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('torch'))"
NEEDS = {
    "gpu": ("there is no GPU", lambda: os.environ.get("TEST_HAS_GPU") == "1"),
    "torch": ("PyTorch is not installed", lambda: not subprocess.call([PYTHON, "-c", FIND_TORCH])),
}
STAND_INS = {
    "make": f'exec {which("make")} --dry-run --old-file=all -C "{Path.cwd()}" BUILD="{BUILD}" "$@"',
    "pip": f'[ "$*" = "install ." ] && ln -s "{BUILD}"/bin/* "{BUILD}/python/libcomm" "$HOME/bin"',
    "python": f'exec "{PYTHON}" "$@"',
    "torchrun": 'exec python -m torch.distributed.run --local-addr 127.0.0.1 "$@"',
}


class Block(NamedTuple):
    needs: str
    language: str
    text: str


def prepare(home):
    """Gives a folder that looks like a built checkout, and the environment of its user."""
    checkout, programs = home / "libcomm", home / "bin"
    checkout.mkdir()
    programs.mkdir()
    for name, target in {"build": BUILD, "include": Path("include").resolve()}.items():
        (checkout / name).symlink_to(target)
    for name, command in STAND_INS.items():
        (programs / name).write_text(f"#!/bin/sh\n{command}\n")
        (programs / name).chmod(0o755)
    inherited = ("COMM_TUNING_FILE", "XDG_CONFIG_HOME", "MAKEFLAGS", "MFLAGS", "MAKELEVEL")
    environment = {name: value for name, value in os.environ.items() if name not in inherited}
    return checkout, environment | {
        "HOME": str(home),
        "PATH": f"{programs}:{os.environ['PATH']}",
        "PYTHONPATH": str(programs),
        "PYTHONDONTWRITEBYTECODE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def pattern_of(line):
    return ".*".join(map(re.escape, line.strip().split("...")))


def run(commands, shown, checkout, environment):
    """Gives what went wrong, if anything."""
    with socket.socket() as reserved:  # It keeps the kernel from giving the port to another test.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        commands = commands.replace("29500", str(reserved.getsockname()[1]))
        result = subprocess.run(
            ["timeout", "-k", "5", "600", "bash", "-e", "-o", "pipefail", "-c", commands],
            cwd=checkout,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
    if result.returncode:
        return f"{result.stdout}{commands}ended with status {result.returncode}"
    missing = [
        line for line in shown.splitlines() if not re.search(pattern_of(line), result.stdout)
    ]
    return f"{result.stdout}{commands}did not print: {missing[0]}" if missing else None


def save(block, later, checkout):
    name = re.match(r"(?:#|/\*) (\w+\.\w+)", block.text)
    if not name or not any(each.language == "sh" and name[1] in each.text for each in later):
        sys.exit(f"no command runs this block:\n{block.text}")
    (checkout / name[1]).write_text(block.text)


def check(page, checkout, environment):
    blocks = [Block(*parts) for parts in BLOCK.findall(page.read_text())]
    if 2 * len(blocks) != page.read_text().count("```"):
        sys.exit(f"{page} has a block that does not start at the margin")
    failed = False
    for index, block in enumerate(blocks):
        later = blocks[index + 1 :]
        if block.language not in ("sh", "text"):
            save(block, later, checkout)
        if block.language != "sh":
            continue
        name = "_".join([page.stem, *re.findall(r"[\w.-]+", block.text.split("#")[0])[:6]])
        print(f"[ RUN      ] {name}", flush=True)
        reasons = [NEEDS[need][0] for need in block.needs.split() if not NEEDS[need][1]()]
        shown = later[0].text if later and later[0].language == "text" else ""
        if reasons:
            print(f"skipped: {', and '.join(reasons)}\n[  SKIPPED ] {name}")
        elif fault := run(block.text, shown, checkout, environment):
            print(f"{fault}\n[  FAILED  ] {name}")
            failed = True
        else:
            print(f"[       OK ] {name}")
    return failed


with tempfile.TemporaryDirectory() as folder:
    sys.exit(check(Path(sys.argv[1]), *prepare(Path(folder))))
