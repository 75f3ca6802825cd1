#!/usr/bin/env bash
# PyTorch, JAX, CuPy and Numba on a GPU. TEST_NCCL names a libnccl.so.2 of 2.32 or later to compare
# with. Arguments go to pytest; each job's log stays in $BUILD/frameworks.
set -eu
export BUILD=${BUILD:-build}
nvidia-smi -L 2>/dev/null | grep -q GPU || { echo "skipped: no GPU"; exit 77; }
python3 - <<'PYTHON' || exit 77
import importlib.util, sys
for name in ("pytest", "psutil", "torch", "jax", "cupy", "numba"):
    importlib.util.find_spec(name) or sys.exit(f"skipped: Python has no {name}")
PYTHON

mps=()
[ -n "${CUDA_MPS_PIPE_DIRECTORY:-}" ] || mps=("$BUILD/bin/comm-run" --mps)
PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 exec "${mps[@]}" \
    python3 -m pytest -q --tb=no -rEs -p no:cacheprovider tests/frameworks "$@"
