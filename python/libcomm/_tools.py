"""The wheel's commands, which hand over to the programs in the package."""

import os
import signal
import sys
from pathlib import Path


def _become(name: str) -> None:
    # Python ignores these two, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execv(Path(__file__).parent / "bin" / name, [name, *sys.argv[1:]])


def comm_run() -> None:
    _become("comm-run")


def comm_status() -> None:
    _become("comm-status")


def comm_topo() -> None:
    _become("comm-topo")
