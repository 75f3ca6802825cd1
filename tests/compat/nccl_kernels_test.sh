#!/usr/bin/env bash
# A program on NCCL's own device headers runs on the drop-in. NCCL_HOME names the headers, and
# TEST_NCCL a libnccl.so.2 of 2.32 or later whose time the drop-in must come within 5% of.
set -euo pipefail
# shellcheck source=tests/support/needs.sh
. tests/support/needs.sh
BUILD=${BUILD:-build}
headers=${NCCL_HOME:-${CUDA_HOME:-/usr/local/cuda}}/include

need "no GPU" nvidia-smi -L
need "NCCL's device headers are not installed" ls "$headers/nccl_device.h"
need_nvcc
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$nvcc" -std=c++17 -O2 -arch=native --expt-relaxed-constexpr -I"$headers" \
    tests/compat/nccl_kernels.cu -L"$BUILD/lib/compat" -l:libnccl.so.2 -o "$work/program"

run=("$BUILD/bin/comm-run")
[ -n "${CUDA_MPS_PIPE_DIRECTORY:-}" ] || run+=(--mps)
for ranks in 2 8; do
    ours=$("${run[@]}" "$work/program" $ranks abort)
    echo "$ranks ranks: $ours"
    [ -n "${TEST_NCCL:-}" ] || continue
    theirs=$("${run[@]}" env LD_PRELOAD="$TEST_NCCL" NCCL_MULTI_RANK_GPU_ENABLE=1 \
        "$work/program" $ranks)
    echo "$ranks ranks on NCCL: $theirs"
    awk "BEGIN { exit !(${ours% us} <= 1.05 * ${theirs% us}) }"
done
