#!/usr/bin/env bash
# Runs each fuzzer in tests/fuzz/ for FUZZ_SECONDS (1). An input that fails stays in $BUILD/fuzz/.
# Runs in the background.
set -euo pipefail
BUILD=${BUILD:-build}
mkdir -p "$BUILD/fuzz"

if ! echo 'int LLVMFuzzerTestOneInput(void) { return 0; }' |
    "${FUZZ_CC:-clang}" -fsanitize=fuzzer,address -x c - -o "$BUILD/fuzz/probe" 2>/dev/null; then
    echo "clang with libFuzzer is not installed (Debian: clang libclang-rt-dev)"
    exit 77
fi
make -s -j2 fuzzers BUILD="$BUILD" >/dev/null

for source in tests/fuzz/*.c; do
    fuzzer=$BUILD/fuzz/$(basename "$source" .c)
    if ! "$fuzzer" -max_total_time="${FUZZ_SECONDS:-1}" -len_control=0 -max_len=1500 -print_funcs=0 \
        -artifact_prefix="$fuzzer-" >"$fuzzer.log" 2>&1; then
        tail -n 60 "$fuzzer.log"
        exit 1
    fi
    echo "$source: $(tail -n 1 "$fuzzer.log")"
done
