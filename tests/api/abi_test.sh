#!/usr/bin/env bash
# The exported names, the prototypes and the public types are those in abi.txt. A line may be
# added there, or a member at a struct's end; any other change breaks programs already built.
# `tests/api/abi_test.sh --update` rewrites the list.
# Runs in the background.
set -euo pipefail
# shellcheck source=tests/support/needs.sh
. tests/support/needs.sh

need_programs gcc gdb
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

names() { nm --extern-only --defined-only "$@" | awk 'NF == 3 { print $3 }' | LC_ALL=C sort; }
# The layouts in include/comm/ are checked at run time, by COMM_DEVICE_LAYOUT.
types() { grep -ohP '\bcomm_\w+_t\b|struct \Kcomm_\w+(?= \{)' include/comm{,_transport}.h | LC_ALL=C sort -u; }

gcc -std=c99 -g -fno-eliminate-unused-debug-types -aux-info "$work/prototypes" \
    -include include/comm_device.h -c -x c include/comm_transport.h -o "$work/headers.o"
{
    echo "# libcomm"
    names -D "$BUILD/lib/libcomm.so"
    echo "# Prototypes"
    sed -n 's/.* extern \(.*\bcomm_[a-z_]* (.*\)/\1/p' "$work/prototypes"
    types | while read -r type; do
        echo "# $type"
        [[ $type == *_t ]] || type="struct $type"
        gdb -nx -batch -ex "ptype /o $type" "$work/headers.o" |
            sed -E '/offset +\||XXX/d; s/ +/ /g; s/^ //; /^$/d; /enum \{/s/, /,\n/g'
    done
    echo "# The drop-in"
    names -D "$BUILD/lib/compat/libnccl.so.2"
} >"$work/abi.txt"

[ "${1:-}" != --update ] || cp "$work/abi.txt" tests/api/abi.txt
diff -u tests/api/abi.txt "$work/abi.txt"
diff -u <(names -D "$BUILD/lib/libcomm.so") <(names "$BUILD/lib/libcomm.a")
echo "names, prototypes and types match tests/api/abi.txt"
