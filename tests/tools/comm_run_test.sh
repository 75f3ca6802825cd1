#!/usr/bin/env bash
# comm-run preloads the drop-in, passes on signals and the status, and cleans up its MPS daemon,
# for which a script stands in here.
# shellcheck disable=SC2016 # the quoted commands expand their own variables
set -euo pipefail
BUILD=$(realpath "${BUILD:-build}")
run=$BUILD/bin/comm-run
drop_in=$BUILD/lib/compat/libnccl.so.2
if ldd "$drop_in" | grep -q 'lib[at]san'; then
    echo "skipped: a sanitized library cannot be preloaded into a shell"
    exit 77
fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/bin" "$work/tmp"
export TMPDIR=$work/tmp PATH=$work/bin:$PATH CALLS=$work/calls
unset LD_PRELOAD

# Usage: expect STATUS PATTERN COMMAND...
expect() {
    local status=0 output
    output=$("${@:3}" 2>&1) || status=$?
    # shellcheck disable=SC2053 # a pattern
    [[ $status == "$1" && $output == $2 ]] && return
    echo "${*:3}: expected status $1 and \"$2\", got $status and \"$output\""
    exit 1
}

cat >"$work/bin/nvidia-cuda-mps-control" <<'SCRIPT'
#!/bin/sh
[ -z "${BROKEN:-}" ] || { echo "no device"; exit 1; }
touch "$CUDA_MPS_PIPE_DIRECTORY/control"
echo "${1:-$(cat)}${LD_PRELOAD:-}" >>"$CALLS"
SCRIPT
chmod +x "$work/bin/nvidia-cuda-mps-control"

# Sends comm-run a signal once the command is ready for it.
signal_it() {
    rm -f "$work/ready"
    "$run" "${@:2}" bash -c 'trap "echo caught; exit 9" $0; : >"$1"
        for _ in {1..200}; do sleep 0.05; done' "$1" "$work/ready" &
    until [ -e "$work/ready" ] || ! kill -0 $!; do sleep 0.02; done
    kill -s "$1" $!
    wait $!
}

for mps in -- --mps; do
    expect 0 "*$drop_in*" "$run" $mps cat /proc/self/maps
    expect 0 "$drop_in:libm.so.6" env LD_PRELOAD=libm.so.6 "$run" $mps printenv LD_PRELOAD
    expect 0 "--help|a b|" "$run" $mps printf '%s|' --help 'a b'
    expect 0 input "$run" $mps cat <<<input
    expect 42 "" "$run" $mps sh -c 'exit 42'
    expect 137 "*" "$run" $mps sh -c 'kill -KILL $$'
    expect 127 "*cannot run no-such-command: No such file*" "$run" $mps no-such-command
    expect 126 "*Permission denied" "$run" $mps "$work"
    for signal in TERM HUP USR1; do expect 9 caught signal_it $signal $mps; done
done
expect 0 "*" test "$(grep -c '^-d$' "$CALLS")" = "$(grep -c '^quit -t 5$' "$CALLS")"

rm "$CALLS"
expect 0 "control*" "$run" --mps sh -c 'echo ran >>"$CALLS"; ls "$CUDA_MPS_PIPE_DIRECTORY"'
expect 0 $'-d\nran\nquit -t 5' cat "$CALLS"
expect 125 "no device*cannot start MPS*" env BROKEN=1 "$run" --mps echo ran
expect 0 "" ls -A "$TMPDIR"

expect 0 $'0\n1\n0' env TORCH_NCCL_ASYNC_ERROR_HANDLING=1 "$run" --elastic printenv \
    TORCH_NCCL_{ASYNC_ERROR_HANDLING,WAIT_TIMEOUT_DUMP_MILSEC,DUMP_ON_TIMEOUT}
expect 1 "" env -u TORCH_NCCL_DUMP_ON_TIMEOUT "$run" printenv TORCH_NCCL_DUMP_ON_TIMEOUT

expect 0 "Usage: comm-run*" "$run" --help
expect 0 "comm-run (libcomm) [0-9]*" "$run" --version
expect 125 "*no command*" "$run"
expect 125 "*unrecognized option*" "$run" --mp5 true
install -D -t "$work/a b/bin" "$run"
expect 125 "*libnccl.so.2 is in neither*" "$work/a b/bin/comm-run" true
install -D -t "$work/a b/lib/libcomm" "$drop_in"
expect 125 "*a space or a colon*" "$work/a b/bin/comm-run" true
echo "comm-run behaves"
