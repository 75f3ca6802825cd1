#!/usr/bin/env bash
# The benchmarks: their flags, their output, their launchers, and that they notice faults.
# Runs beside other tests.
# shellcheck source=tests/support/cases.sh
. tests/support/cases.sh

perf=$BUILD/bench/allreduce_perf faulty=$BUILD/tests/faulty_perf
quick=(--memory host -n 1 -w 0)
simulated=(env "LD_LIBRARY_PATH=$BUILD/tests/sim" SIM_DEVICES=2 SIM_MULTIPROCESSORS=2)
json=$scratch/results.json
right='Out of bounds values : 0 OK'

# Asserts a Python expression over the JSON: `run` is the document, and `rows` its results.
holds() {
    python3 -c 'import json, sys
run = json.load(open(sys.argv[1]))
rows = run["results"]
column = lambda name: [row[name] for row in rows]
sys.exit(not eval(f"({sys.argv[2]})"))' "$json" "$1" || fail "the JSON does not satisfy: $1"
}

# With a GPU in sight, host buffers can neither be registered nor be given to the drop-in.
hide_gpus() { export CUDA_VISIBLE_DEVICES=-1; }

each_program_times_its_own_collective() {
    hide_gpus
    for name in allreduce allgather reduce broadcast reducescatter alltoall sendrecv put; do
        expect 0 "^# $name +eager" "$BUILD/bench/${name}_perf" --ranks 2 "${quick[@]}" --sizes 1K
    done
    expect 0 '^# Buffers in host memory' "$perf" "${quick[@]}" --sizes 1K
    expect 0 '^Usage: reduce_perf' "$BUILD/bench/reduce_perf" --help
    expect 0 '^allreduce_perf \(libcomm\) [0-9]+\.[0-9]+\.[0-9]+$' "$perf" --version
}

table_and_json_follow_the_flags() {
    local figures='( +[0-9.]+){3} +0'
    expect 0 "^ +2048 +256 +half +max +-1$figures$figures\$" "$BUILD/bench/reducescatter_perf" \
        --ranks 4 --memory host -b 8 -e 2K -f 16 -d half -o max -n 3 -J "$json"
    holds 'run["complete"] and run["ranks"] == 4 and run["memory"] == "host"'
    holds 'column("size") == [8, 8, 128, 128, 2048, 2048] and set(column("calls")) == {3}'
    holds 'all(abs(r["bytes"] / r["time_us"] / 1e3 * 3 / 4 / r["busbw"] - 1) < 1e-4 for r in rows)'
    expect 0 "$right" "$BUILD/bench/broadcast_perf" --ranks 3 "${quick[@]}" -b 0 -e 200 -i 100 \
        -r all --placement in -J "$json"
    holds 'column("size") == [0, 100, 200] * 3 and column("root") == sorted([0, 1, 2] * 3)'
    expect 0 'N/A$' "$perf" --memory host --sizes 8 -c 0 --budget 50 -J "$json"
    holds 'set(column("wrong")) == {None} and min(column("calls")) > 1'
}

json_keeps_a_users_text() {
    expect 0 "$right" "$perf" "${quick[@]}" --sizes 8 --with $'NOTE="\xc3\xa9\\\t\xff' -J "$json"
    holds 'run["contenders"][1]["name"] == "libcomm,NOTE=\"\xe9\\\t\xff"'
}

command_lines_of_nccl_tests_work() {
    expect 0 "$right" "$perf" --memory host -b 0.5k -e '2 KiB' -f 2 -g 2 -n 2 -m 3 -N 2 -z 1 -u 1 \
        -d Float -o Sum -p 0 -a 3 --memory 0 --placement out --output_file "$json"
    printed 1 'has no meaning'
    holds 'column("size") == [512, 1024, 2048] * 2 and set(column("calls")) == {6}'
    expect 0 "$right" "$perf" "${quick[@]}" --minbytes=1MB --maxbytes 1e7 --stepfactor 4 -p 1 -y 1 \
        -S 1 -a 1 -x 1 -D 1 -V 8 -I 1 -K 2 -M 1 -o mulsum -C 1 -J "$json"
    printed 11 '^# -. has no meaning here: '
    holds 'column("time_us") == column("host_us")'
    expect 0 "$right" "$perf" "${quick[@]}" --sizes 8 --agg_iters 1 --run_cycles 1 --blocking 2 \
        --parallel_init 1 --stream_null 1 --report_timestamps 1 --average 0 --cta_policy 2 \
        --device_implementation 1 --device_cta_count 4 --per_iter_timing 1 --per_iter_skip 1 \
        --report_cputime 0 --unalign 0 --memory 1
    printed 10 'has no meaning'
}

every_type_and_operator_is_checked() {
    expect 0 "$right" "$perf" --ranks 3 "${quick[@]}" --sizes 70001 -d all -o all --offset 1 -J "$json"
    holds 'len(rows) == 12 * 5 * 2 and set(column("wrong")) == {0}'
    expect 0 "$right" "$perf" -g 11 "${quick[@]}" --sizes 999 -d int8,f8e5m2 -o all
}

ranks_may_be_processes_threads_and_groups() {
    expect 0 'Ranks: 8, processes: 2' "$perf" --ranks 2 -t 2 -g 2 "${quick[@]}" --sizes 4K \
        --collectives all
}

variants_get_their_own_settings() {
    hide_gpus
    expect 0 '^# size +libcomm +ring,latency +hosts=2 +reg$' "$perf" --ranks 2 "${quick[@]}" \
        --sizes 4K --with COMM_ALGO=ring,COMM_PROTO=latency --with hosts=2 --with registered
    expect 0 '^# size +libcomm +nccl,LL +x +nccl +x$' "$perf" --ranks 2 "${quick[@]}" --sizes 8 \
        --compare nccl,NCCL_PROTO=LL --compare nccl --nccl "$BUILD/lib/compat/libnccl.so.2"
    expect 3 'libcomm,COMM_ALGO=star' "$perf" "${quick[@]}" --sizes 8 --with COMM_ALGO=star
    expect 3 'opening libcomm,hosts=2' "$perf" --ranks 2 "${quick[@]}" --sizes 8 \
        --with COMM_TRANSPORT=shm,p2p --with hosts=2,COMM_TRANSPORT=shm
}

# At 1 Gbit/s a megabyte takes 8.4 ms, and four ranks' all-to-all sends two to the other host.
emulated_hosts_run_at_their_nics_speed() {
    need_emulated_nic
    hide_gpus
    export TMPDIR=$scratch/temporary WIRE_GBITS=1 COMM_DEBUG=info
    mkdir "$TMPDIR"
    expect 0 '^# On emulated NICs, as 2 emulated hosts' "$BUILD/bench/alltoall_perf" --ranks 4 \
        --model-wire 2 "${quick[@]}" --sizes 4M --compare nccl \
        --nccl "$BUILD/lib/compat/libnccl.so.2" -J "$json"
    [ "$(grep -c 'between hosts: model' "$scratch/output")" = 2 ] || fail "not both on the wire"
    grep -q 'wire1, 1000 Mbit/s' "$scratch/output" || fail "there is no NIC for each rank"
    holds 'run["model_wire_hosts"] == 2 and column("wrong") == [0, 0]'
    holds 'min(column("time_us")) > 16000'
    rmdir "$TMPDIR" || fail "a scratch file was left behind"
    expect 0 "$right" env -u TMPDIR WIRE_US=5000 "$perf" --ranks 2 --model-wire 2 "${quick[@]}" --sizes 8 \
        -J "$json"
    holds 'min(column("time_us")) > 5000'
}

mpirun_starts_ranks_and_mpi_is_a_peer() {
    need_mpi
    expect 0 '^# size +libcomm +mpi +x' mpirun -np 3 "$perf" "${quick[@]}" --sizes 8,100K \
        --collectives all -r 1 --placement out,in --compare mpi -J "$json"
    holds 'run["ranks"] == 3 and set(column("wrong")) == {0} and column("contender").count("mpi") == 22'
}

a_copy_runs_without_mpi() {
    cp "$perf" "$scratch"
    ! ldd "$perf" | grep libmpi || fail "the driver is linked with MPI"
    expect 0 "$right" "$scratch/allreduce_perf" --ranks 2 "${quick[@]}" --sizes 8
    expect 3 'Build with mpicc' env PMI_SIZE=2 "$scratch/allreduce_perf"
}

simulated_gpus_run_graphs_peers_and_limits() {
    need_simulator
    expect 0 '^# Buffers in GPU memory' "${simulated[@]}" "$perf" --ranks 2 -n 2 -w 0 --sizes 4K \
        --collectives allreduce,alltoall --launch all -R 1 --compare nccl \
        --nccl "$BUILD/lib/compat/libnccl.so.2" --compare empty-kernel --compare zero-copy \
        --compare pcie -J "$json"
    holds 'len(rows) == 18 and column("wrong").count(0) == 8'
    expect 0 "$right" "${simulated[@]}" "$perf" -g 2 -n 2 -G 3 --sleep --sizes 1K -J "$json"
    holds 'set(column("launch")) == {"graph"} and set(column("calls")) == {6}'
}

# The direct kernels take ranks eight at a time, and the collective suite stops at eight.
more_than_eight_simulated_ranks_fold_directly() {
    need_simulator
    for ranks in 9 19; do
        expect 0 ': 0 OK' "${simulated[@]}" SIM_DEVICES=10 COMM_ALGO=direct "$perf" -t $ranks -n 1 \
            --collectives allreduce,allgather,reducescatter,broadcast,reduce --sizes 1000,90000 \
            --with COMM_PROTO=latency --with COMM_PROTO=bandwidth
    done
}

a_wrong_result_fails_the_run() {
    local flags=(--ranks 2 "${quick[@]}" --sizes 100K --placement in)
    expect 0 "$right" "$faulty" "${flags[@]}"
    expect 1 ': 1 FAILED' env FAULT=one-bit "$faulty" "${flags[@]}"
    expect 1 FAILED env FAULT=same-block "$faulty" "${flags[@]}" --collectives allgather -d int8
    expect 1 FAILED env FAULT=operator "$faulty" "${flags[@]}" -d all -o all -J "$json"
    holds 'len(rows) == 60 and min(column("wrong")) > 0'
}

a_wire_type_is_checked_within_its_error() {
    local flags=(--ranks 2 --hosts 2 "${quick[@]}" --sizes 1M -d "float,half" --placement out
        --with COMM_WIRE_TYPE=bfloat16 --with COMM_WIRE_TYPE=int8 -J "$json")
    expect 0 "$right" "$faulty" "${flags[@]}"
    holds 'sum("wire type" in name for name in column("algorithm")) == 3'
    for fault in last-element operator; do
        expect 1 FAILED env FAULT=$fault "$faulty" "${flags[@]}"
        holds 'min(column("wrong")) > 0'
    done
}

a_wrong_result_on_a_gpu_fails_the_run() {
    local where=("${simulated[@]}")
    if [ "${TEST_HAS_GPU:-0}" = 1 ]; then need_gpu_build && where=(env); else need_simulator; fi
    # Two ranks each miss one element, in the single call and in the last batch.
    expect 1 ': 4 FAILED' "${where[@]}" FAULT=last-element "$faulty" -t 2 -n 1 -G 1 --sizes 4K \
        --placement out
}

a_hang_or_a_crash_ends_the_run() {
    local flags=(--ranks 2 "${quick[@]}" --sizes "4,8" -J "$json")
    expect 3 'process [01]' env FAULT=crash "$faulty" "${flags[@]}"
    expect 4 'allreduce of 8 bytes .*no progress for 1 s' env FAULT=hang "$faulty" "${flags[@]}" -T 1
    holds 'not run["complete"] and set(column("size")) == {4}'
}

bad_usage_is_explained() {
    local message flags
    while IFS='|' read -r message flags; do
        # shellcheck disable=SC2086 # the flags are several words
        expect 2 "$message" "$perf" --memory host $flags
    done <<'END'
-b: '1X' is not a number|-b 1X
-n: '-1' is not a number|-n -1
-e: '99999999999999999999G' is not|-e 99999999999999999999G
-b 2048 is above -e 1024|-b 2K -e 1K
more than 4096 sizes|-b 0 -i 1
unknown value 'quad'|-d float,quad
unrecognized option|--fast
unexpected argument '8'|8
beyond the last|-r 1
graphs need a GPU|-G 1
needs mpirun|--compare mpi
'gloo' is none of|--compare gloo
'ring' is none of NAME=VALUE|--with ring
a process for each|--hosts 2
a process for each|--model-wire 2
the same hosts|--model-wire 2 --with hosts=3
exceed this host's memory|--sizes 60000G
need separate runs|--compare nccl --compare nccl,NCCL_ALGO=Ring
END
    expect 3 'cannot load NCCL' "$perf" --memory host --compare nccl --nccl "$scratch/none.so"
    expect 3 'cannot write' "$perf" --memory host --sizes 8 -J "$scratch/none/results.json"
}

the_norm_is_timed_and_checked() {
    local norm=$BUILD/bench/allreduce_norm_perf fault
    expect 0 "$right" "$norm" --ranks 3 "${quick[@]}" --tokens 1,5 --hidden 100,264 -d all \
        --with offset=1,hosts=3 -J "$json"
    holds 'len(rows) == 48 and set(column("wrong")) == {0} and set(column("tokens")) == {1, 5}'
    expect 0 "$right" "$norm" -g 2 "${quick[@]}" --tokens 3 --hidden 64 --float8 fixed
    for fault in residual last-token epsilon scale; do
        expect 1 FAILED env FAULT=$fault "$BUILD/tests/faulty_norm_perf" "${quick[@]}" --tokens 3 \
            --hidden 256 --float8 token
    done
    expect 2 'from 1 to 16384' "$norm" --hidden 16385
    expect 2 'takes bfloat16, half or float' "$norm" -d int8
    expect 2 'cannot be chosen here' "$norm" -b 8
    need_simulator
    expect 0 ' 0  one-shot, fused' "${simulated[@]}" "$norm" -t 2 -n 1 -w 0 -G 1 --tokens 2 \
        --hidden 512 --float8 token
}

targets_are_judged_and_rendered() {
    hide_gpus
    expect 0 '^OK' env PYTHONPATH=bench PYTHONDONTWRITEBYTECODE=1 python3 tests/bench/report_test.py
}

one_command_measures_and_one_renders() {
    need_mpi
    expect 0 'Host buffers, TCP, below 1 MiB' bench/measure.py host --build "$BUILD" --largest 8 \
        -o "$json"
    expect 0 'Host buffers, TCP, below 1 MiB' bench/render.py --summary "$json"
}

run_cases each_program_times_its_own_collective table_and_json_follow_the_flags \
    json_keeps_a_users_text command_lines_of_nccl_tests_work \
    every_type_and_operator_is_checked ranks_may_be_processes_threads_and_groups \
    variants_get_their_own_settings emulated_hosts_run_at_their_nics_speed \
    mpirun_starts_ranks_and_mpi_is_a_peer a_copy_runs_without_mpi \
    simulated_gpus_run_graphs_peers_and_limits more_than_eight_simulated_ranks_fold_directly \
    a_wrong_result_fails_the_run a_wire_type_is_checked_within_its_error \
    a_wrong_result_on_a_gpu_fails_the_run a_hang_or_a_crash_ends_the_run bad_usage_is_explained \
    the_norm_is_timed_and_checked targets_are_judged_and_rendered one_command_measures_and_one_renders
