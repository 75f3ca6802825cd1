#!/bin/bash
# The collective suite over TCP between three hosts, on each of the networks of with-hosts.
# Runs beside other tests.
set -euo pipefail
export TEST_FILTER=processes_match_the_reference TEST_EFFORT=20

TEST_RANKS=3,7 tests/with-hosts ipv4 "$BUILD/tests/collectives_test"
echo "in stages:"
in_stages() {
    TEST_HOSTS="1 1 2 2 3 3" TEST_ALGO=hierarchical TEST_FILTER=$2 \
        tests/with-hosts ipv4 "$BUILD/tests/$1_test"
}
TEST_RANKS=4,6 in_stages collectives "$TEST_FILTER"
in_stages mismatch '*in_stages*'
in_stages death '*in_stages'
TEST_RUNS=6 in_stages chaos '*'
export TEST_RANKS=5 TEST_ALGO=ring,tree
for network in ipv6 decoys ports; do
    echo "$network:"
    tests/with-hosts $network "$BUILD/tests/collectives_test"
done
echo "the example plug-in:"
COMM_TRANSPORT=shm,plugin COMM_TRANSPORT_PLUGIN=$BUILD/examples/checksum_transport.so \
    tests/with-hosts ipv4 "$BUILD/tests/collectives_test"
