#!/bin/bash
# The PTX of the kernels that were built is safe between GPUs, and planted mistakes are found.
# Runs in the background.
set -euo pipefail
# shellcheck source=tests/support/needs.sh
. tests/support/needs.sh

need "the kernels were not built" grep -s sm_ "$BUILD/obj/kernels/choice"
need_nvcc

for source in kernels/*.cu; do
    python3 tests/cuda/check_ptx.py "$BUILD/obj/kernels/$(basename "$source" .cu)".*ptx
done
python3 tests/cuda/check_ptx.py "$BUILD"/obj/tests/engine/device_header_kernels.*ptx

planted=$BUILD/obj/planted.ptx
"$nvcc" -std=c++17 -Ikernels -arch=compute_90 -ptx tests/cuda/planted.cu -o "$planted"
if complaints=$(python3 tests/cuda/check_ptx.py "$planted"); then
    echo "the planted mistakes passed"
    exit 1
fi
sed -n 's/.*\.entry \(\w*\).*/\1/p' "$planted" | while read -r kernel; do
    complaint=$(sed -n "s/.*: $kernel: \([^:]*\):.*/\1/p" <<<"$complaints" | sort -u)
    if [[ -z $complaint || $kernel != "${complaint//[ -]/_}"* ]]; then
        echo "$kernel drew the complaint '$complaint'"
        exit 1
    fi
    echo "found $kernel"
done
