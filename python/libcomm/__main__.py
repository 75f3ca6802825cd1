"""python -m libcomm: runs the package's benchmarks and tools, and tells where its C library is."""

import argparse

from . import __version__, _tools

names = sorted(_tools.programs())
parser = argparse.ArgumentParser("python -m libcomm", description="Runs a benchmark or a tool.")
parser.add_argument("--version", action="version", version=f"libcomm {__version__}")
parser.add_argument("--prefix", action="store_true", help="print the folder with include/ and lib/")
parser.add_argument("program", nargs="?", choices=names, metavar="PROGRAM", help=", ".join(names))
parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the program's own")
options = parser.parse_args()
if options.prefix:
    print(_tools.PREFIX)
elif options.program:
    _tools.become(options.program, options.arguments)
else:
    parser.error(f"name a program: {', '.join(names)}")
