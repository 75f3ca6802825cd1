#!/bin/bash
# Runs each test of net/outage_test.c, net/failover_test.c and net/membership_test.c among hosts of
# its own. They mostly wait, so all at once.
# Runs beside other tests.
# Runs under TSan.
set -euo pipefail
tests/with-hosts ipv4 true

logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT
started=()

# Usage: start NETWORK PROGRAM FILTER
start() {
    TEST_FILTER=$3 tests/with-hosts "$1" "$BUILD/tests/transport/net/$2_test" \
        >"$logs/${#started[@]}" 2>&1 &
    started+=($!)
}

start_all() {
    while read -r name; do
        start "$1" "$2" "$name"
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
failed=()
for index in "${!started[@]}"; do
    if wait "${started[index]}"; then cat "$logs/$index"; else failed+=("$logs/$index"); fi
done
[ ${#failed[@]} = 0 ] || { cat "${failed[@]}" && exit 1; }
