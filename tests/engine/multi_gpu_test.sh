#!/bin/bash
# The collective suite on simulated machines whose GPUs are linked in different ways, with stores
# that tear and arrive late. tests/run covers the plain machine of four GPUs with full access.
# Runs in the background.
set -euo pipefail
# shellcheck source=tests/support/needs.sh
. tests/support/needs.sh

need_simulator
export LD_LIBRARY_PATH=$BUILD/tests/sim TEST_ENGINE=gpu TEST_EFFORT=${TEST_EFFORT:-5} SIM_STRESS=all
export TEST_SEED=${TEST_SEED:-1}

# Usage: on_machine SETTING... Each machine draws other cases.
on_machine() {
    echo "== $*"
    TEST_SEED=$((TEST_SEED + 1))
    for filter in 'threads_match*' 'processes_match*'; do
        env "$@" TEST_FILTER="$filter" "$BUILD/tests/collectives_test"
    done
}

on_machine SIM_PEER_ACCESS=full SIM_DEVICES=8
on_machine SIM_PEER_ACCESS=partial
on_machine SIM_PEER_ACCESS=one-way CUDA_VISIBLE_DEVICES=2,0,3,1
on_machine SIM_PEER_ACCESS=none
on_machine SIM_PEER_ACCESS=broken
on_machine SIM_PEER_ACCESS=yyb,yyy,yny SIM_DEVICES=3
on_machine SIM_DEVICES=1 SIM_MULTIPROCESSORS=16

for access in full partial one-way none broken unreadable yyby,yyyy,ynyy,uyyy; do
    echo "== registered buffers, SIM_PEER_ACCESS=$access"
    SIM_PEER_ACCESS=$access TEST_FILTER='every_algorithm*' "$BUILD/tests/zero_copy_test"
done

for access in partial yyb,yyy,yny; do
    echo "== windows, SIM_PEER_ACCESS=$access"
    SIM_PEER_ACCESS=$access SIM_DEVICES=3 TEST_FILTER='puts_of_any*rank' "$BUILD/tests/window_test"
    SIM_PEER_ACCESS=$access SIM_DEVICES=3 TEST_FILTER='kernels_exchange*' "$BUILD/tests/device_header_test"
done
