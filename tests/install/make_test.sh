#!/usr/bin/env bash
# make names the package of a missing header before it compiles anything, and make help is true.
# Runs beside other tests.
# shellcheck source=tests/support/cases.sh
. tests/support/cases.sh

unset MAKEFLAGS MFLAGS MAKELEVEL

a_missing_header_stops_make_and_names_its_package() {
    install -D /dev/stdin "$scratch/include/hwloc.h" <<<'#include <absent.h>'
    install -D /dev/stdin "$scratch/include/infiniband/verbs.h" <<<'#include <absent.h>'
    expect 2 'apt-get install libhwloc-dev libibverbs-dev$' \
        make -j4 BUILD="$scratch/build" CPPFLAGS="-I$scratch/include"
    printed 1 'hwloc.h was not found'
    printed 0 '^  (CC|NVCC) '
    expect 2 'apt-get install gcc' make BUILD="$scratch/build" CC=absent-compiler MPICC=
}

help_names_only_targets_that_exist() {
    expect 0 '^  install, uninstall ' make BUILD="$scratch/build" help
    local targets target
    targets=$(grep -oP '^  \K[a-z][a-z, -]*?(?=  )' "$scratch/output" | tr -d ,)
    make BUILD="$scratch/build" --print-data-base --question version >"$scratch/rules"
    for target in $targets; do grep -q "^$target:" "$scratch/rules" || fail "there is no $target"; done
}

run_cases a_missing_header_stops_make_and_names_its_package help_names_only_targets_that_exist
