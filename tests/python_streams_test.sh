#!/usr/bin/env bash
# The Python module's handling of streams, on simulated GPUs.
BUILD=${BUILD:-build}
[ -e "$BUILD/tests/sim/libcuda.so.1" ] || { echo "skipped: the simulated GPUs are not built"; exit 77; }
unset CUDA_VISIBLE_DEVICES
LD_LIBRARY_PATH=$BUILD/tests/sim PYTHONPATH=$BUILD/python exec python3 -B tests/python/simulated_streams.py
