#!/usr/bin/env bash
# Checks the manual's links, and runs the blocks of the README and the tutorial as they are written.
# TEST_PYTHON names a Python with PyTorch. Runs beside other tests.
# shellcheck source=tests/support/cases.sh
. tests/support/cases.sh

need_programs python3 make cc
unset MAKEFLAGS MFLAGS MAKELEVEL
links=(python3 tests/project/manual_links.py)
blocks=(python3 tests/project/manual_blocks.py)

every_link_leads_somewhere() { expect 0 '^[1-9][0-9]+ links, 0 broken' "${links[@]}" .; }

# Only the installation's rule runs, and leaves out the modules that this build may lack.
every_link_of_the_installed_manual_leads_somewhere() {
    expect 0 Installed make install --old-file=all BUILD="$BUILD" BENCH_MODULES= PREFIX="$scratch/prefix"
    expect 0 '^[1-9][0-9]+ links, 0 broken' "${links[@]}" "$scratch/prefix/share/doc/libcomm"
}

broken_links_are_found() {
    mkdir -p "$scratch/manual/docs"
    echo '# A page, titled' >"$scratch/manual/docs/page.md"
    echo '[a](docs/page.md#a-page-titled) [b](docs/page.md#gone) [c](docs/gone.md) [d](..)' \
        >"$scratch/manual/README.md"
    expect 1 '^4 links, 3 broken' "${links[@]}" "$scratch/manual"
    printed 0 a-page-titled
}

# Usage: refuses PATTERN LINE...
refuses() {
    printf '%s\n' "${@:2}" >"$scratch/page.md"
    expect 1 "$1" "${blocks[@]}" "$scratch/page.md"
}

wrong_blocks_are_found() {
    local fence='```'
    refuses 'status 125' "${fence}sh" 'pip install .' 'comm-run --elastik true' true "$fence"
    refuses 'No rule to make target' "${fence}sh" 'make tset' "$fence"
    refuses 'did not print: 1 3' "${fence}sh" 'echo 1 2' "$fence" "${fence}text" '1 3' "$fence"
    refuses 'no command runs' "${fence}python" '# unused.py' "$fence"
}

verdict=0
run_cases every_link_leads_somewhere every_link_of_the_installed_manual_leads_somewhere \
    broken_links_are_found wrong_blocks_are_found || verdict=1
for page in README.md docs/tutorial.md; do "${blocks[@]}" "$page" || verdict=1; done
[ $verdict = 0 ]
