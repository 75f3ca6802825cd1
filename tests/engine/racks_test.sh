#!/bin/bash
# Other suites on simulated NVLink racks, with stores that tear and arrive late. It takes a few of
# their cases, and from TEST_EFFORT=100 all. Runs beside other tests.
set -euo pipefail
# shellcheck source=tests/support/needs.sh
. tests/support/needs.sh

need_simulator
runs_all=$((${TEST_EFFORT:-0} >= 100))
export LD_LIBRARY_PATH=$BUILD/tests/sim TEST_ENGINE=gpu TEST_EFFORT=5 SIM_STRESS=all

# Usage: suite NAME FEW [EXCEPT]. The cases of EXCEPT need hosts that NVLink does not join.
suite() {
    echo "== $1, on $TEST_HOSTS hosts in racks of $SIM_RACK_HOSTS"
    if ((runs_all)); then
        TEST_RUNS=40 TEST_EXCEPT=${3:-} "$BUILD/tests/$1_test"
    elif [ -n "$2" ]; then
        TEST_FILTER=$2 "$BUILD/tests/$1_test"
    fi
}

for machine in 2:4 4:2; do
    export TEST_HOSTS=${machine%:*} SIM_RACK_HOSTS=${machine#*:}
    suite collectives '' 'shm_carries*'
    suite death ''
    suite chaos '*'
    suite window '' 'peer_pointers*'
    suite moe 'a_graph_takes*' '*verbs'
    suite moe_faults ''
    suite all_to_all_v ''
    suite norm '' '*batch_on_two_hosts'
    suite suspension ''
    suite recovery ''
done
TEST_HOSTS=4 SIM_RACK_HOSTS=4 suite zero_copy 'collectives_on_windows*' 'a_transport_that*'
