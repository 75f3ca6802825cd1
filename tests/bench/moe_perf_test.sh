#!/usr/bin/env bash
# moe_perf: its layouts, its launchers, and that it notices faults. Runs beside other tests.
# shellcheck source=tests/support/cases.sh
. tests/support/cases.sh

perf=$BUILD/bench/moe_perf
small=(-n 1 -w 0 --hidden 128 --experts 7 --top-k 3)
right='Out of bounds values : 0 OK'

every_layout_is_timed_and_checked() {
    expect 0 "$right" "$perf" --memory host "${small[@]}" --ranks 3 --hosts 2 --tokens 1,20 \
        -J "$scratch/results.json"
    grep -q '"collective": *"moe"' "$scratch/results.json" || fail "the JSON has no result"
    expect 0 "$right" "$perf" --memory host "${small[@]}" -g 2 --tokens 9 --layout rank -d float
    expect 0 "$right" "$perf" --memory host "${small[@]}" -t 2 --tokens 9 --layout expert \
        --quantise 1 --hot 50
    expect 2 'none of window, rank and expert' "$perf" --layout rows
    expect 2 'more than the 7 experts' "$perf" "${small[@]}" --top-k 8
}

simulated_gpus_run_it_in_a_graph() {
    need_simulator
    expect 0 "$right" env "LD_LIBRARY_PATH=$BUILD/tests/sim" SIM_DEVICES=2 "$perf" "${small[@]}" \
        -t 2 -G 1 --tokens 3
}

a_wrong_result_fails_the_run() {
    local fault
    for fault in row count scale token; do
        expect 1 FAILED env FAULT=$fault "$BUILD/tests/faulty_moe_perf" --memory host "${small[@]}" \
            --tokens 3 --quantise 1
    done
}

the_first_all_to_all_of_a_size_runs_alone() {
    expect 0 "$right" env FAULT=connecting "$BUILD/tests/faulty_moe_perf" --memory host \
        "${small[@]}" --ranks 2 --tokens 1,20 -T 5
}

run_cases every_layout_is_timed_and_checked simulated_gpus_run_it_in_a_graph \
    a_wrong_result_fails_the_run the_first_all_to_all_of_a_size_runs_alone
