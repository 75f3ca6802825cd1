#!/usr/bin/env bash
# Includes point one way: each file in src/ uses its own layer and those below it.
set -eu

# Lowest first. src/core has the utilities, and also a communicator's life cycle, which is API.
layer_of() {
    case $1 in
    core/communicator.* | core/creat*.* | core/init.* | core/lifecycle.* | core/memory.*) echo 4 ;;
    core/*) echo 0 ;;
    bootstrap/*) echo 1 ;;
    topology/*) echo 2 ;;
    transport/*) echo 3 ;;
    collectives/*) echo 4 ;;
    compat/*) echo 5 ;;
    esac
}

# Reads lines of "file header", and prints those that point the wrong way.
find_faults() {
    while read -r file header; do
        if [ "$(layer_of "$header")" -gt "$(layer_of "$file")" ] ||
            [[ $file == compat/* && $header != compat/* ]]; then
            echo "$file includes $header"
        fi
    done
}

planted=$'core/log.c topology/plan.h\ncompat/errors.c core/log.h\ntransport/tcp.c core/log.h'
[ "$(find_faults <<<"$planted" | wc -l)" = 2 ]

includes=$(cd src && grep -r '^#include "[a-z]*/' -- * | sed 's/:#include "/ /; s/".*//')
faults=$(find_faults <<<"$includes")
echo "$(wc -l <<<"$includes") includes${faults:+, of which these point the wrong way:$'\n'$faults}"
[ -n "$includes" ] && [ -z "$faults" ]
