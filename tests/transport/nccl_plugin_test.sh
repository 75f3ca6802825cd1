#!/usr/bin/env bash
# NCCL's network plug-ins as a user meets them: how they are found, what happens when they are
# unusable, what is logged, and the suites through each interface version.
# Runs beside other tests.
# shellcheck source=tests/support/cases.sh
. tests/support/cases.sh

built=$(realpath "$BUILD")
wire=$built/bench/libnccl-net-model-host.so strict=$built/tests/transport/net/libnccl-net-strict
job=("$BUILD/bench/allreduce_perf" --ranks 2 --hosts 2 --memory host --sizes 64K -n 1)
unset NCCL_NET NCCL_NET_PLUGIN
export WIRE_CLOCKS=$scratch/clocks COMM_TRANSPORT=^verbs
mkdir "$scratch/default"
ln -s "$wire" "$scratch/default/libnccl-net.so"
with_default=LD_LIBRARY_PATH=$scratch/default with_strict=LD_LIBRARY_PATH=${strict%/*}

# Usage: carried_by NETWORK SETTING...
carried_by() { expect 0 "between hosts: $1\$" env COMM_DEBUG=info "${@:2}" "${job[@]}"; }

# Usage: is_unusable CAUSE SETTING...
is_unusable() {
    expect 0 "^libcomm rank 0[ ,].*\): the plugin transport is unusable on rank 0: .*$1.*Falling back" \
        env "${@:2}" "${job[@]}"
    printed 1 '^libcomm'
    expect 3 "NCCL_NET allows no other network.*$1" env NCCL_NET=Strict "${@:2}" "${job[@]}"
}

a_plugin_is_found_by_path_file_suffix_list_or_default() {
    need_emulated_nic
    carried_by model NCCL_NET_PLUGIN="$wire"
    carried_by Strict "$with_strict" NCCL_NET_PLUGIN=libnccl-net-strict9.so
    carried_by Strict "$with_strict" NCCL_NET_PLUGIN=strict9
    carried_by Strict "$with_strict" NCCL_NET_PLUGIN="missing,strict9,$wire"
    carried_by model "$with_default"
    carried_by Strict "$with_default" NCCL_NET_PLUGIN="${strict}9.so"
    carried_by tcp "$with_default" NCCL_NET_PLUGIN=none
    printed 0 'plug-?in'
}

nccl_net_names_the_network_unless_libcomms_settings_do() {
    need_emulated_nic
    carried_by model "$with_default" NCCL_NET=MODEL
    carried_by model NCCL_NET=model NCCL_NET_PLUGIN="${strict}9.so,$wire"
    carried_by tcp "$with_default" NCCL_NET=Socket COMM_TRANSPORT=all
    printed 0 'plug-?in'
    expect 3 'NCCL_NET allows no other network, and the verbs transport is unusable' \
        env "$with_default" NCCL_NET=IB COMM_TRANSPORT=all COMM_IB_HCA==nothing "${job[@]}"
    expect 3 'libnccl-net.so is called model' env "$with_default" NCCL_NET=other "${job[@]}"
    expect 3 'NCCL_NET_PLUGIN names none' env NCCL_NET=model NCCL_NET_PLUGIN=none "${job[@]}"
    carried_by tcp "$with_default" NCCL_NET=model COMM_TRANSPORT=tcp
    carried_by model "$with_default" NCCL_NET=Socket COMM_TRANSPORT=plugin
    carried_by checksum "$with_default" NCCL_NET=model \
        COMM_TRANSPORT_PLUGIN="$built/examples/checksum_transport.so"
}

an_unusable_plugin_gets_one_warning_or_fails_if_it_was_named() {
    local newest=NCCL_NET_PLUGIN=${strict}12.so
    is_unusable 'neither that nor libnccl-net-missing.so' NCCL_NET_PLUGIN=missing
    is_unusable 'it is no NCCL network plug-in' NCCL_NET_PLUGIN=libm.so.6
    is_unusable 'interface version 5, and libcomm speaks 6 to 12' NCCL_NET_PLUGIN="${strict}5.so"
    is_unusable 'init reports a system error: the adapter is on fire' "$newest" TEST_QUIRKS=bad-init
    is_unusable 'wire0 needs kernels that unpack' NCCL_NET_PLUGIN="${strict}7.so" TEST_QUIRKS=unpack
    is_unusable 'it finds no device' "$newest" TEST_QUIRKS=empty
    is_unusable 'a required function' "$newest" TEST_QUIRKS=partial
    is_unusable 'WIRE_NICS=9 is not a number' "$with_default" WIRE_NICS=9
    mkdir "$scratch/broken" && echo text >"$scratch/broken/libnccl-net.so"
    is_unusable 'cannot load libnccl-net.so: .*too short' LD_LIBRARY_PATH="$scratch/broken"
}

log_lines_and_errors_reach_libcomms() {
    need_emulated_nic
    export NCCL_NET_PLUGIN=${strict}11.so
    expect 0 '^libcomm rank 1[ ,].*\): network plug-in: a line of level 2; a line of level 4' \
        env TEST_QUIRKS=chatty "${job[@]}"
    printed 0 'level [35]'
    carried_by Strict TEST_QUIRKS=chatty,gpu
    printed 2 'network plug-in: a line of level 3$'
    printed 0 'level 5'
    printed 2 'NCCL plug-in Strict, interface version 11: wire0, 400000 Mbit/s, host memory, GPU'
    expect 3 'the Strict link from rank [01] failed: irecv reports .*: the cable is on fire' \
        env TEST_QUIRKS=bad-irecv "${job[@]}" -n 100
}

the_drop_in_finds_it_too() {
    need_emulated_nic
    expect 0 'between hosts: model$' env -u COMM_TRANSPORT "$with_default" NCCL_DEBUG=INFO \
        "${job[@]}" --compare nccl --nccl "$BUILD/lib/compat/libnccl.so.2"
    printed 1 'between hosts'
}

# Usage: passes PROGRAM SETTING...
passes() { expect 0 'PASSED +\] [1-9]' env COMM_TRANSPORT=plugin "${@:2}" "$BUILD/tests/$1"; }

every_version_passes_the_suites() {
    need_emulated_nic
    for version in 6 7 8 9 10 11 12; do
        export NCCL_NET_PLUGIN=$strict$version.so TEST_EFFORT=10
        passes transport_test TEST_FILTER='links_to_several*'
        passes collectives_test TEST_FILTER='processes_match*' TEST_RANKS=3 TEST_ALGO=ring
    done
}

collectives_and_faults_cross_the_emulated_nic() {
    need_emulated_nic
    export NCCL_NET_PLUGIN=$wire WIRE_NICS=2 TEST_EFFORT=20
    passes collectives_test TEST_FILTER='processes_match*' TEST_RANKS=2,5
    passes collectives_test TEST_FILTER='hosts_of*' COMM_TRANSPORT=shm,plugin
    passes window_test TEST_FILTER='*put* on two hosts'
    passes mismatch_test TEST_FILTER='different_counts*'
    passes death_test TEST_FILTER='*killed_mid_operation'
}

run_cases a_plugin_is_found_by_path_file_suffix_list_or_default \
    nccl_net_names_the_network_unless_libcomms_settings_do \
    an_unusable_plugin_gets_one_warning_or_fails_if_it_was_named \
    log_lines_and_errors_reach_libcomms the_drop_in_finds_it_too every_version_passes_the_suites \
    collectives_and_faults_cross_the_emulated_nic
