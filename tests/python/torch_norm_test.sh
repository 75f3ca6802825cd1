#!/usr/bin/env bash
# The PyTorch operator of the fused norm, and its example. TEST_PYTHON names a Python with PyTorch.
# Runs beside other tests.
# shellcheck source=tests/support/cases.sh
. tests/support/cases.sh

python=${TEST_PYTHON:-python3}
export PYTHONPATH=$BUILD/python PYTHONDONTWRITEBYTECODE=1 GLOO_SOCKET_IFNAME=lo
ranks=("$python" -m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d
    --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1)

need_torch() {
    need "PyTorch is not installed" "$python" -c \
        'import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))'
}

the_operator_is_right_eager_compiled_and_in_graphs() {
    need_torch
    expect 0 'rank 1 is right' "${ranks[@]}" tests/python/torch_norm_job.py
}

the_example_agrees_with_a_separate_norm() {
    need_torch
    need "torch.distributed needs a GPU for each rank" test "$(nvidia-smi -L 2>&1 | grep -c ^GPU)" != 1
    expect 0 '^fused [0-9]+ us' "${ranks[@]}" examples/tensor_parallel.py --hidden 128 --layers 2 \
        --batch 3 --steps 2
}

run_cases the_operator_is_right_eager_compiled_and_in_graphs the_example_agrees_with_a_separate_norm
