#!/usr/bin/env bash
# The examples check their own sums, on host memory, on simulated GPUs and on real ones.
# Runs beside other tests.
# shellcheck source=tests/support/cases.sh
. tests/support/cases.sh

need_toolkit() { need "there is no CUDA toolkit" test -e "$BUILD/examples/multi_gpu"; }
need_gpu() { need_gpu_build && need "there is no GPU" test "${TEST_HAS_GPU:-0}" = 1; }
simulated=(env "LD_LIBRARY_PATH=$BUILD/tests/sim")

mpi_example_sums_host_memory() {
    need_mpi
    expect 0 'rank 2 of 3: all' mpirun -np 3 "$BUILD/examples/mpi_host"
}

mpi_example_sums_on_simulated_gpus() {
    need_mpi && need_toolkit && need_simulator
    expect 0 'rank 2 of 3: all' mpirun -np 3 "${simulated[@]}" "$BUILD/tests/simulated_mpi_gpu"
}

one_thread_example_sums_on_simulated_gpus() {
    need_toolkit && need_simulator
    expect 0 'rank 3 of 4: all' "${simulated[@]}" SIM_DEVICES=4 "$BUILD/tests/simulated_multi_gpu"
    expect 0 'rank 1 of 2: all' "${simulated[@]}" SIM_DEVICES=1 "$BUILD/tests/simulated_multi_gpu"
}

mpi_example_sums_on_gpus() {
    need_gpu && need_mpi && need_toolkit
    expect 0 'rank 1 of 2: all' mpirun -np 2 "$BUILD/examples/mpi_gpu"
}

one_thread_example_sums_on_gpus() {
    need_gpu && need_toolkit
    expect 0 'rank 1 of [0-9]+: all' "$BUILD/examples/multi_gpu"
}

kernel_example_sums_on_gpus() {
    need_gpu
    expect 0 'rank 1 of [0-9]+: all' "$BUILD/examples/ring_sum"
}

training_example_outlives_a_killed_rank() {
    expect 0 'rank 3 has trained all' "$BUILD/examples/recover"
}

run_cases training_example_outlives_a_killed_rank \
    mpi_example_sums_host_memory mpi_example_sums_on_simulated_gpus \
    one_thread_example_sums_on_simulated_gpus mpi_example_sums_on_gpus \
    one_thread_example_sums_on_gpus \
    kernel_example_sums_on_gpus
