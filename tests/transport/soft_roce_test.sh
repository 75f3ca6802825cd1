#!/bin/bash
# The verbs transport against the kernel's real verbs stack, in an emulated guest.
# Runs beside background tests.
set -euo pipefail

if [[ ${1:-} != --in-guest ]]; then
    if [[ $(uname -m) != x86_64 ]] || ! command -v qemu-system-x86_64 >/dev/null ||
        ! apt-cache show linux-image-amd64 &>/dev/null; then
        echo "skipped: it needs Debian on x86-64 and the packages that tests/with-soft-roce lists"
        exit 77
    fi
    tests/with-soft-roce env BUILD="$BUILD" "$0" --in-guest
    SOFT_ROCE_CABLES=2 exec tests/with-soft-roce env COMM_SOCKET_IFNAME=lo TEST_RUNS=2 \
        "$BUILD/tests/transport/net/failover_test"
fi

export COMM_SOCKET_IFNAME=lo TEST_EFFORT=5
COMM_TRANSPORT=verbs "$BUILD/tests/transport_test"
COMM_TRANSPORT=verbs TEST_FILTER=processes_match_the_reference TEST_RANKS=3 TEST_EFFORT=25 \
    "$BUILD/tests/collectives_test"
COMM_TRANSPORT=verbs TEST_FILTER='different_counts*' "$BUILD/tests/mismatch_test"
COMM_TRANSPORT=verbs TEST_FILTER='*killed_mid_operation' "$BUILD/tests/death_test"
COMM_TRANSPORT=verbs TEST_FILTER='small_sends*' "$BUILD/tests/groups_test"

echo "in stages:"
export COMM_TRANSPORT=shm,verbs
TEST_FILTER='four_hosts*' "$BUILD/tests/collectives_test"
TEST_FILTER='*in_stages*' "$BUILD/tests/mismatch_test"
TEST_FILTER='*in_stages' "$BUILD/tests/death_test"
TEST_RUNS=2 TEST_ALGO=hierarchical "$BUILD/tests/chaos_test"
unset COMM_TRANSPORT
"$BUILD/tests/transport/net/verbs_test"
