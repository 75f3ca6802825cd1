#!/usr/bin/env bash
# Lets a test script skip, with the reason, when something that it needs is absent. They source it.
BUILD=${BUILD:-build}

# Usage: need REASON CONDITION...
need() {
    "${@:2}" >/dev/null && return
    echo "skipped: $1"
    exit 77
}

need_gpu_build() { need "this is a host-only build" grep -v host-only "$BUILD/obj/kernels/choice"; }
need_simulator() {
    need_gpu_build
    need "the simulated GPUs are not built" test -e "$BUILD/tests/sim/libcuda.so.1"
}

# Sets $nvcc.
need_nvcc() {
    nvcc=${NVCC:-$(command -v nvcc || echo "${CUDA_HOME:-/usr/local/cuda}/bin/nvcc")}
    need "there is no CUDA toolkit" command -v "$nvcc"
}

need_programs() {
    local program
    for program; do need "$program is not installed" command -v "$program"; done
}
