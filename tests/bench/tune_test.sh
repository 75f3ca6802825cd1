#!/usr/bin/env bash
# comm-tune, and how jobs follow its file. No case depends on what is measured.
# Runs beside other tests.
# shellcheck source=tests/support/cases.sh
. tests/support/cases.sh

tune=$BUILD/bin/comm-tune perf=$BUILD/bench/allreduce_perf
file=$scratch/tuning.conf json=$scratch/results.json
quick=(--collectives allreduce -e 1K --budget 1)
job=("$perf" --memory host --ranks 4 -n 1 -w 0 --placement out --sizes "1K,64K,2M" -J "$json")
simulated=(env "LD_LIBRARY_PATH=$BUILD/tests/sim" SIM_DEVICES=2 SIM_MULTIPROCESSORS=2)
export COMM_TUNING_FILE=$file

# Usage: chose ALGORITHM..., for the sizes of the last job.
chose() {
    local found
    found=$(grep -o '"algorithm": *"[^"]*"' "$json" | cut -d '"' -f 4 | xargs)
    [ "$found" = "$*" ] || fail "the job chose $found, not $*"
}

# Writes the sample for this machine's processor, edited by the arguments of sed.
write_sample() {
    local device
    expect 0 'with host memory' "$tune" --memory host --steps tune "${quick[@]}"
    device=$(grep '^device' "$file")
    sed -e "s|^device.*|$device|" tests/bench/tuning-version-1.conf >"$scratch/sample"
    edit_sample ''
}
edit_sample() { sed "$@" "$scratch/sample" >"$file"; }

jobs_follow_what_it_writes_at_the_default_place() {
    local home=(env -u COMM_TUNING_FILE -u XDG_CONFIG_HOME "HOME=$scratch/home")
    expect 0 '^Verdict: healthy' "${home[@]}" "$tune" --memory host --ranks 4 --hosts 2 \
        --steps tune --layouts 2 "${quick[@]}" -J "$json"
    python3 -m json.tool "$json" >/dev/null || fail "the JSON is not valid"
    [ "$(ls "$scratch/home/.config/libcomm")" = tuning.conf ] || fail "not just the file is there"
    expect 0 'is followed, by its table for 2 x 2' "${home[@]}" COMM_DEBUG=info "${job[@]}" --hosts 2
    expect 0 'is followed, by its table for 1 x 2' "${home[@]}" COMM_DEBUG=info "${job[@]}"
}

jobs_follow_version_1_however_it_was_saved() {
    write_sample
    for edit in '' '1s/^/\xef\xbb\xbf/; s/$/ \r/' 's/ = /=/; s/all-reduce/AllReduce/; s/4K/4 kiB/' \
        's/^release.*/release = 99.0.0\nnew = 1/; s/^links.*/&\nall-reduce = 0 to max, new, latency/'; do
        edit_sample "$edit"
        expect 0 '0 OK' "${job[@]}"
        printed 0 'tuning file'
        chose tree chain ring
    done
}

settings_win_over_the_file() {
    write_sample
    expect 0 '0 OK' env COMM_ALGO=ring "${job[@]}"
    chose ring ring ring
    expect 0 '0 OK' env COMM_REPRODUCIBLE=1 "${job[@]}"
    ! grep -Eq '"(tree|ring)"' "$json" || fail "reproducible mode left the order of the ranks"
}

a_bad_file_gets_one_warning_and_is_not_followed() {
    write_sample
    while IFS='|' read -r edit reason; do
        edit_sample "$edit"
        expect 0 "$file is not followed: .*$reason" "${job[@]}" --with COMM_PROTO=auto
        printed 1 'tuning file'
        ! grep -q '"chain"' "$json" || fail "$edit: the file was followed"
    done <<'END'
s/^device.*/device = NVIDIA A100/|another machine, with NVIDIA A100
s/shared memory/NVLink/|whose links are NVLink
$d|cut short
s/^version = 1/version = 2/|version 2
s/, ring,/, rung,/|line 13: "rung"
END
}

a_wrong_result_leaves_the_old_file() {
    echo old >"$file"
    expect 1 '^Verdict: wrong' env FAULT=one-bit "$BUILD/tests/faulty_tune" --memory host \
        --steps tune "${quick[@]}"
    [ "$(cat "$file")" = old ] || fail "the file was replaced"
    expect 1 '^WRONG  every collective' env FAULT=one-bit "$BUILD/tests/faulty_tune" --memory host \
        --steps check,links "${quick[@]}"
}

# It lies below the ephemeral ports, so that no other test's connection takes it meanwhile.
free_port() {
    python3 -c 'import random, socket
while True:
    try:
        print(socket.create_server(("127.0.0.1", random.randrange(10000, 15000))).getsockname()[1])
        break
    except OSError:
        pass'
}

it_starts_under_torchrun_and_srun() {
    local port launcher rank
    for launcher in torchrun srun; do
        port=$(free_port)
        local -a variables=(WORLD_SIZE=2 LOCAL_RANK=0 MASTER_ADDR=127.0.0.1 "MASTER_PORT=$((port - 1))")
        rank=RANK
        if [ $launcher = srun ]; then
            variables=(SLURM_STEP_NUM_TASKS=2 "COMM_ID=127.0.0.1:$port") rank=SLURM_PROCID
        fi
        timeout 120 env "${variables[@]}" $rank=1 "$tune" --memory host --steps links -e 1K &
        expect 0 '2 ranks on 1 host' env "${variables[@]}" $rank=0 "$tune" --memory host \
            --steps links -e 1K
        wait $! || fail "rank 1 failed under $launcher"
    done
}

simulated_gpus_are_tuned_and_follow_the_file() {
    need_simulator
    expect 0 '^Wrote' "${simulated[@]}" "$tune" -t 2 --steps tune "${quick[@]}"
    sed -i 's/^all-reduce.*/all-reduce = 0 to max, tree, bandwidth, 1 block/' "$file"
    expect 0 '0 OK' "${simulated[@]}" "$perf" -t 2 -n 1 -w 0 --placement out --sizes 64K -G 1 \
        -J "$json"
    chose tree
}

a_fault_in_multicast_leaves_a_file_without_it() {
    need_simulator
    local with=("${simulated[@]}" SIM_MULTICAST=on)
    expect 3 '^Wrote' "${with[@]}" FAULT=multicast "$BUILD/tests/faulty_tune" -t 2 --steps tune \
        "${quick[@]}"
    ! grep -q nvls "$file" || fail "the file names nvls"
    expect 0 'is followed' "${with[@]}" COMM_DEBUG=info "$perf" -t 2 -n 1 -w 0 --sizes 8
}

run_cases jobs_follow_what_it_writes_at_the_default_place jobs_follow_version_1_however_it_was_saved \
    settings_win_over_the_file a_bad_file_gets_one_warning_and_is_not_followed \
    a_wrong_result_leaves_the_old_file it_starts_under_torchrun_and_srun \
    simulated_gpus_are_tuned_and_follow_the_file a_fault_in_multicast_leaves_a_file_without_it
