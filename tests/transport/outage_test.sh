#!/bin/bash
# Runs each test of net/outage_test.c, net/failover_test.c and net/membership_test.c among hosts of
# its own. They mostly wait, so nearly all run at once.
# Runs beside other tests.
# Runs under TSan.
set -euo pipefail
tests/with-hosts ipv4 true

logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT
started=() timed=()

# Usage: start NETWORK PROGRAM FILTER
start() {
    TEST_FILTER=$3 tests/with-hosts "$1" "$BUILD/tests/transport/net/$2_test" \
        >"$logs/${#started[@]}" 2>&1 &
    started+=($!)
}

start_all() {
    while read -r name; do
        if [[ $name == links_leave_* ]]; then timed+=("$1 $2 $name"); else start "$1" "$2" "$name"; fi
    done < <(sed -n 's/.*cmocka_unit_test[a-z_]*(\([a-z_]*\).*/\1/p' "tests/transport/net/$2_test.c")
}

start_all ipv4 outage
COMM_TRANSPORT_PLUGIN=$BUILD/examples/checksum_transport.so start ipv4 outage 'a_link_that_vanishes*'
start_all two failover
start_all two membership
if [[ -e $BUILD/tests/sim/libcuda.so.1 ]]; then
    TEST_ENGINE=gpu LD_LIBRARY_PATH=$BUILD/tests/sim TEST_RUNS=2 start two failover 'seeded*'
fi

# The logs of failures come last, where the runner quotes them.
failed=() ended=0
wait_for_all() {
    for (( ; ended < ${#started[@]}; ended++)); do
        if wait "${started[ended]}"; then cat "$logs/$ended"; else failed+=("$logs/$ended"); fi
    done
}
wait_for_all

# These time a round of collectives, which the others' work would slow down.
for test in "${timed[@]}"; do
    read -r network program name <<<"$test"
    start "$network" "$program" "$name"
done
wait_for_all
[ ${#failed[@]} = 0 ] || { cat "${failed[@]}" && exit 1; }
