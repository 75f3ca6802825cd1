"""Builds the wheel's contents, and learns its version and commands, by running make.

LIBCOMM_BUILD names a build folder to keep. LIBCOMM_DEPENDENCIES names the folder in which
build-dependencies has put hwloc and expat, which are then linked in. `make wheel` sets both.
"""

import os
import subprocess
import sysconfig
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

# Where the build sees no GPU, the wheel is for other machines: it gets machine code for every
# generation from Turing on, so that no driver has to compile PTX.
COMMON_ARCHS = "75 80 90 100 120"
DEPENDENCIES = os.environ.get("LIBCOMM_DEPENDENCIES")
NO_NVCC = """
libcomm: nvcc was not found, so this build has no GPU support and works on host memory only.
For GPUs, put nvcc on the PATH or set CUDA_HOME, and install again with --no-cache-dir.
"""


def make_variable(root: str, name: str) -> str:
    command = ["make", "--no-print-directory", f"--eval=value:;@echo $({name})", "value"]
    return subprocess.check_output(command, cwd=root, text=True).strip()


class Metadata(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        # pip hides a build's output, but it prints the version that it has installed.
        label = "" if make_variable(self.root, "CUDA") == "1" else "+nocuda"
        metadata["version"] = make_variable(self.root, "VERSION") + label
        metadata["license"] = "Apache-2.0" + (" AND BSD-3-Clause AND MIT" if DEPENDENCIES else "")
        tools = make_variable(self.root, "TOOLS").split()
        metadata["scripts"] = {Path(tool).name: "libcomm._tools:main" for tool in tools}


class Build(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if "CUDA" not in os.environ and make_variable(self.root, "CUDA") == "0":
            with suppress(OSError), open("/dev/tty", "w") as terminal:
                terminal.write(NO_NVCC)
        self.temporary = tempfile.TemporaryDirectory()  # lives until the wheel is written
        build = os.environ.get("LIBCOMM_BUILD", self.temporary.name)
        variables = [f"BUILD={build}", f"COMMON_ARCHS={COMMON_ARCHS}", "SHARED_KERNELS=1"]
        if DEPENDENCIES:
            variables += [
                "local_archs=",  # such a wheel is for other machines, whatever GPU this one has
                "MPICC=",  # and may not depend on their MPI
                f"CPPFLAGS=-I{DEPENDENCIES}/include {os.environ.get('CPPFLAGS', '')}",
                f"LDFLAGS=-L{DEPENDENCIES}/lib -Wl,--exclude-libs,ALL -Wl,--strip-debug "
                + os.environ.get("LDFLAGS", ""),
            ]
            licenses = f"libcomm-{self.metadata.version}.dist-info/licenses"
            build_data["force_include"][f"{DEPENDENCIES}/licenses"] = licenses
        command = ["make", f"-j{len(os.sched_getaffinity(0))}", *variables, "python-package"]
        subprocess.run(command, cwd=self.root, check=True)
        build_data["force_include"][str(Path(self.root, build, "python/libcomm"))] = "libcomm"
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_")
