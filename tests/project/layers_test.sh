#!/usr/bin/env bash
# Dependencies point one way: each folder of src/ uses only itself and the folders below it, and no
# two modules of src/, bench/ or tools/ need each other. layers.py makes the check.
# Runs in the background.
# shellcheck source=tests/support/cases.sh
. tests/support/cases.sh

layers=(python3 -B "$PWD/tests/project/layers.py")

# Usage: plant STATUS PATTERN FILE=TEXT... Builds and checks a tree of these files.
plant() {
    local file source
    cd "$(mktemp -d -p "$scratch")" || exit
    for file in 'src/base/log.h=int log_level(void);' 'src/base/log.c=int log_level(void) { return 0; }' "${@:3}"; do
        install -D /dev/stdin "${file%%=*}" <<<"${file#*=}"
    done
    while read -r source; do
        mkdir -p "obj/${source%/*}" && cc -Isrc -c "$source" -o "obj/${source%.c}.o" || exit
    done < <(find . -name '*.c')
    expect "$1" "$2" "${layers[@]}" obj
}

planted_cycles_are_found() {
    plant 0 '3 modules, 0 faults' 'src/api/a.h=#include "api/b.h"' 'src/api/b.h=#include "base/log.h"'
    plant 1 'a cycle of 3' 'src/api/a.h=#include "api/x/y/b.h"' 'src/api/x/y/b.h=#include "c.h"' \
        'src/api/x/y/c.h=#include "../../a.h"'
    plant 1 'a cycle of 2' 'bench/shared.h=void a(void), b(void);' \
        'bench/a.c=#include "shared.h"'$'\n''void a(void) { b(); }' \
        'bench/b.c=#include "shared.h"'$'\n''void b(void) { a(); }'
    plant 1 'tools/one/a needs tools/one/b: table' 'tools/one/a.h=' \
        'tools/one/a.c=extern int table; int *a = &table;' \
        'tools/one/b.c=#include "a.h"'$'\n''int table = 1;' 'tools/two/b.c=int table = 2;'
}

planted_uses_of_higher_layers_are_found() {
    plant 1 'layers: src/engine/gpu/a needs src/api/b' 'src/engine/gpu/a.h=#include "api/b.h"' src/api/b.h=
    plant 1 'layers: src/device/a needs src/api/b: b' 'src/device/a.c=extern int b; int *a = &b;' \
        'src/api/b.c=int b = 1;'
    plant 1 'layers: src/compat/a needs src/api/b' 'src/compat/a.h=#include "api/b.h"' src/api/b.h=
    plant 1 'layers: src/new/a needs src/base/log' 'src/new/a.h=#include "base/log.h"'
}

the_project_has_no_cycle_and_keeps_its_layers() {
    expect 0 '^[0-9]{3,} modules, 0 faults' "${layers[@]}" "$BUILD/obj"
}

run_cases planted_cycles_are_found planted_uses_of_higher_layers_are_found \
    the_project_has_no_cycle_and_keeps_its_layers
