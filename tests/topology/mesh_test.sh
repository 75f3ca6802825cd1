#!/bin/bash
# On eight simulated GPUs in a cube mesh, a checked all-reduce runs on the six planned rings. Between
# two that no NVLink joins, the library takes the transport that comm-topo shows.
# Runs in the background.
set -euo pipefail
# shellcheck source=tests/support/needs.sh
. tests/support/needs.sh

need_simulator
export LD_LIBRARY_PATH=$BUILD/tests/sim
log=$(mktemp)
trap 'rm -f "$log"' EXIT
trap 'cat "$log"' ERR

# Peer access exists only along the NVLinks, and a hop by shm would show in the log.
SIM_DEVICES=8 SIM_PEER_ACCESS=yyyyynnn,yyyynynn,yyyynnyn,yyyynnny,ynnnyyyy,nynnyyyy,nnynyyyy,nnnyyyyy \
    COMM_TOPO_FILE=$BUILD/tests/machines/simulated_mesh.xml COMM_ALGO=ring COMM_DEBUG=info \
    "$BUILD/bench/allreduce_perf" -t 8 --sizes 2M -n 1 -w 0 --placement out >"$log" 2>&1
[ "$(grep -c 'ring [0-5]: .* by p2p (NVLink)' "$log")" = 48 ]

export SIM_DEVICES=8 CUDA_VISIBLE_DEVICES=0,5 COMM_TOPO_FILE=$BUILD/tests/machines/simulated_mesh.xml
for case in :shm socket:p2p; do
    export COMM_P2P_LEVEL=${case%:*}
    "$BUILD/bin/comm-topo" >"$log"
    grep -q "host bridge, by ${case#*:}" "$log"
    COMM_DEBUG=info "$BUILD/bench/allreduce_perf" -t 2 --sizes 64K -n 1 -w 0 >"$log" 2>&1
    grep -q "ring 0: .* by ${case#*:} (host bridge)" "$log"
done
