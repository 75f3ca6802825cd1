#!/usr/bin/env bash
# The Python module's handling of streams and of waits, on simulated GPUs.
# shellcheck source=tests/support/needs.sh
. tests/support/needs.sh

need_simulator
unset CUDA_VISIBLE_DEVICES
LD_LIBRARY_PATH=$BUILD/tests/sim PYTHONPATH=$BUILD/python exec timeout 300 python3 -B tests/python/simulated_streams.py
