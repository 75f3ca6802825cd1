#!/usr/bin/env bash
# Runs the cases of a test script, and checks the commands in them. Scripts source it.

# shellcheck source=tests/support/needs.sh
. tests/support/needs.sh
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1
export COMM_SOCKET_IFNAME=lo OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader

fail() {
    echo "$*"
    cat "$scratch/output"
    exit 1
}

# Usage: expect STATUS PATTERN COMMAND...
expect() {
    local status=$1 pattern=$2
    shift 2
    timeout -k 5 120 "$@" >"$scratch/output" 2>&1 </dev/null
    local found=$?
    [ $found = "$status" ] || fail "$*: exit status $found, not $status"
    grep -Eq -- "$pattern" "$scratch/output" || fail "$*: printed nothing like '$pattern'"
}

# Usage: printed COUNT PATTERN
printed() {
    [ "$(grep -Ec -- "$2" "$scratch/output")" = "$1" ] || fail "not $1 line(s) like '$2'"
}

need_mpi() { need "MPI is not installed" test -e "$BUILD/bench/comm-perf-mpi.so"; }

need_emulated_nic() {
    TMPDIR=$scratch "$BUILD/bench/allreduce_perf" --ranks 2 --model-wire 2 --memory host --sizes 8 \
        -n 1 >"$scratch/output" 2>&1 && return
    need "the emulated NIC needs the right to trace other processes" \
        test "$(grep -c 'allowed to trace' "$scratch/output")" = 0
}

# Runs each function, and reports it as cmocka would.
run_cases() {
    local name verdict=0
    for name; do
        echo "[ RUN      ] $name"
        ("$name")
        case $? in
        0) echo "[       OK ] $name" ;;
        77) echo "[  SKIPPED ] $name" ;;
        *) echo "[  FAILED  ] $name" && verdict=1 ;;
        esac
    done
    return $verdict
}
