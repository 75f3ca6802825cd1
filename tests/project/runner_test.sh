#!/usr/bin/env bash
# tests/run schedules and counts made-up tests as its opening comment says.
# Runs beside other tests.
# shellcheck source=tests/support/cases.sh
. tests/support/cases.sh

unset TEST_ENGINE TEST_ENGINES SANITIZE
export BUILD=build

new_tree() {
    tree=$(mktemp -d -p "$scratch")
    install -D -t "$tree/tests" tests/{run,run-one,summarize}
    install -D /dev/stdin "$tree/build/obj/kernels/choice" <<<simulated
    install -D /dev/null "$tree/build/tests/sim/libcuda.so.1"
    run=$tree/tests/run
}

# Usage: add_script NAME COMMENT BODY
add_script() { printf '#!/bin/sh\n# %s\n%s\n' "$2" "$3" | install -D /dev/stdin "$tree/tests/a/$1_test.sh"; }

# Usage: add_program NAME COMMENT BODY. The body reports cases with `pass NAME` and `skip NAME REASON`.
add_program() {
    install -D /dev/stdin "$tree/tests/a/$1_test.c" <<<"/* $2 */"
    install /dev/stdin "$tree/build/tests/$1_test" <<END
#!/bin/sh
pass() { printf '[ RUN      ] %s\n[       OK ] %s\n' "\$1" "\$1"; }
skip() { printf '[ RUN      ] %s\nskipped: %s\n[  SKIPPED ] %s\n' "\$1" "\$2" "\$1"; }
$3
END
}

a_case_is_skipped_only_if_it_ran_nowhere() {
    new_tree
    # shellcheck disable=SC2016 # the made-up test expands it
    add_program one $'Runs on both\n * engines.' 'pass twin; skip twin no-twin; skip never "no ${TEST_ENGINE:-cpu}"
        if [ "${TEST_ENGINE:-}" ]; then pass kernel; else skip kernel "no GPU"; fi'
    add_program two '' 'printf "[ RUN      ] never\n[  SKIPPED ] 1 test(s), listed below:\n[       OK ] never\n"'
    add_script three '' 'echo "skipped: no tool"; exit 77'
    TEST_ENGINES="host sim" expect 0 '^4 passed, 0 failed, 3 skipped$' "$run"
    printed 1 '^one never skipped: no cpu; no gpu$'
    printed 1 '^one twin skipped: no-twin$'
    printed 1 '^three.script skipped: no tool$'
    TEST_ENGINES=host expect 0 '^one kernel skipped: no GPU$' "$run" one
}

every_kind_of_failure_counts() {
    new_tree
    add_program crash '' 'pass first; echo "[ RUN      ] second"; kill -KILL $$'
    add_program leak 'Runs in the background.' 'pass first; echo leaked; exit 1'
    add_script hang 'Runs beside other tests.' 'exec sleep 60'
    TEST_PROGRAM_LIMIT=5 TEST_ENGINES=host expect 1 '^2 passed, 3 failed, 0 skipped$' "$run"
    printed 3 '^FAILED: '
    printed 2 '^    leaked$'
}

only_tests_that_say_so_run_side_by_side() {
    new_tree
    local meet='until [ -e beside ] && [ -e background ]; do sleep 0.1; done'
    add_script beside 'Runs beside other tests.' "touch beside; $meet; rm busy"
    add_script background 'Runs in the background.' "touch busy background; $meet; [ \$(nice) -gt $(nice) ] || [ $(nice) = 19 ]"
    add_script tight 'Runs beside background tests.' 'until [ -e background ]; do sleep 0.1; done; sleep 1; [ ! -e beside ]'
    for name in a z; do add_script $name '' 'mkdir alone && sleep 1 && [ ! -e busy ] && rmdir alone'; done
    TEST_ENGINES=host expect 0 '^5 passed, 0 failed' "$run"
}

sanitizers_run_only_the_scripts_that_ask_for_it() {
    new_tree
    add_script plain '' false
    add_script threads 'Runs under TSan.' true
    SANITIZE=thread expect 0 '^1 passed, 0 failed' "$run"
    SANITIZE=address expect 0 '^0 passed, 0 failed' "$run"
}

run_cases a_case_is_skipped_only_if_it_ran_nowhere every_kind_of_failure_counts \
    only_tests_that_say_so_run_side_by_side sanitizers_run_only_the_scripts_that_ask_for_it
