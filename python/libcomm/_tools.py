"""The wheel's commands, which hand over to the programs in the package."""

import os
import signal
import sys
from pathlib import Path

PREFIX = Path(__file__).parent


def programs() -> dict[str, Path]:
    """The tools and the benchmarks, by name."""
    benchmarks = PREFIX / "libexec" / "libcomm"
    found = {path.name: path for path in (*PREFIX.glob("bin/*"), *benchmarks.glob("*_perf"))}
    for names in benchmarks.glob("*.names"):  # one program that acts by the name that it is given
        found.update(dict.fromkeys(names.read_text().split(), names.with_suffix("")))
    return found


def become(name: str, arguments: list[str]) -> None:
    # Python ignores these two, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execv(programs()[name], [name, *arguments])


def main() -> None:
    """Every command that pip installs calls this."""
    become(Path(sys.argv[0]).resolve().name, sys.argv[1:])
