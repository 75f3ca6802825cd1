#!/usr/bin/env bash
# What a user does, outside the checkout: install from the archive, build with pkg-config and
# CMake, install the wheel from a git URL, and run the README's programs. For speed it is host-only,
# and starts from the objects of $BUILD.
# Runs in the background.
set -Eeuo pipefail
# shellcheck source=tests/support/needs.sh
. tests/support/needs.sh

need_programs git cmake pkg-config python3 script
checkout=$PWD objects=$(realpath "$BUILD/obj")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
trap 'echo "failed: $BASH_COMMAND"' ERR
unset MAKEFLAGS MFLAGS MAKELEVEL BUILD CUDA SANITIZE PYTHONPATH LD_PRELOAD LD_LIBRARY_PATH
export NVCC='' CFLAGS=-O0 LDFLAGS=-s PIP_DISABLE_PIP_VERSION_CHECK=1

sums_up() { [ "$("$@")" = "42 42" ]; }
has_help_and_version() {
    [[ $("$1" --help) == *[Uu]sage* && $("$1" --version) == *"$version"* ]]
}
readme_block() { sed -n "/^\`\`\`$1\$/,/^\`\`\`\$/{//!p}" "$checkout/README.md" | grep .; }

# A repository of the tree as it is now, whether committed or not.
excluded=$(git rev-parse --git-path info/exclude 2>/dev/null || echo /dev/null)
git init -q "$work/repository"
export GIT_DIR=$work/repository/.git
git -c core.excludesFile="$excluded" --work-tree=. add -A
git -c user.name=test -c user.email=test@localhost -c commit.gpgSign=false commit -qm snapshot
unset GIT_DIR
cd "$work"
git -C repository reset -q --hard

version=$(make -s -C repository version)
make -s -C repository dist
tar xf "repository/build/libcomm-$version.tar.gz"

# make must find the copies newer than the sources. It still compiles what depends on nvcc, and fails
# if the archive lacks a source, or a header that the dependency files name.
mkdir -p "libcomm-$version/build/obj"
cp -r "$objects"/{src,tools,bench} "libcomm-$version/build/obj"
install=(make -s -j2 -C "libcomm-$version" DESTDIR="$work/stage" PREFIX=/opt/comm)
"${install[@]}" install >/dev/null
mv "libcomm-$version/build" out-of-reach
prefix=$work/stage/opt/comm
for source in "$checkout"/bench/*_perf.c; do [ -x "$prefix/libexec/libcomm/$(basename "$source" .c)" ]; done
for program in "$prefix"/bin/* "$prefix"/libexec/libcomm/*_perf; do has_help_and_version "$program"; done
[[ $("$prefix/bin/comm-run" cat /proc/self/maps) == *"$prefix/lib/libcomm/libnccl.so.2"* ]]
[ ! -e "$prefix/lib/libnccl.so.2" ]
diff -r "libcomm-$version/docs" "$prefix/share/doc/libcomm/docs"
mapfile -t tools < <(ls "$prefix/bin")
mapfile -t benchmarks < <(basename -a "$prefix"/libexec/libcomm/*_perf)
echo "installed $version from the archive"

export PKG_CONFIG_PATH=$prefix/lib/pkgconfig
read -ra flags <<<"$(pkg-config --cflags --libs "comm = $version") -Wl,-rpath,$prefix/lib"
read -ra static_flags <<<"$(pkg-config --cflags --libs --static comm)"
cc -std=c99 -pedantic -Wall -Werror "$checkout/tests/install/all_reduce.c" "${flags[@]}" -o shared
c++ -Wall -Werror -x c++ "$checkout/tests/install/all_reduce.c" "${static_flags[@]/#-lcomm/-l:libcomm.a}" -o static
sums_up ./shared
sums_up ./static
readme_block c >readme.c
cc -Wall -Werror readme.c "${flags[@]}" -o readme
./readme >/dev/null
echo "built and ran with pkg-config, the README's program too"

cmake -S "$checkout/tests/install" -B cmake -DCMAKE_PREFIX_PATH="$prefix" >/dev/null
cmake --build cmake >/dev/null
sums_up cmake/shared
sums_up cmake/static
echo "built and ran with CMake"

"${install[@]}" uninstall
[ -z "$(find stage/opt/comm -mindepth 1 \( ! -type d -o -name '*comm*' \))" ]
echo "uninstalled"

python3 -m venv venv
venv/bin/pip install -q --no-compile --retries 1 numpy pytest mpi4py ||
    { echo "skipped the wheel: pip cannot reach a package index"; exit 77; }
# pip's clone would be newer than the objects that the installation was made from.
rm -r out-of-reach/{python,bin,lib,bench,obj/libcomm_internal.a}
find out-of-reach -exec touch -h -d tomorrow {} +
LIBCOMM_BUILD=$work/out-of-reach script -qec "venv/bin/pip install --no-compile git+file://$work/repository" terminal >/dev/null ||
    { cat terminal && false; }
grep -q 'nvcc was not found' terminal
grep -q "Successfully installed libcomm-$version+nocuda" terminal
# Nothing lands outside the package, its metadata and its commands.
diff <(cut -d, -f1 venv/lib/python*/site-packages/libcomm-*.dist-info/RECORD |
    grep -v -E "^libcomm(-$version\+nocuda.dist-info)?/" | sort) <(printf '../../../bin/%s\n' "${tools[@]}")
for tool in "${tools[@]}"; do has_help_and_version "venv/bin/$tool"; done
for name in "${benchmarks[@]}"; do [[ $(venv/bin/python -m libcomm "$name" --version) == "$name "* ]]; done
venv/bin/python -m libcomm allreduce_perf --ranks 2 --memory host --sizes 8 -n 1 >/dev/null
package=$(venv/bin/python -m libcomm --prefix)
diff -r repository/include "$package/include"
# The programs and libraries share one copy of the kernels.
for binary in lib/libcomm.so."${version%%.*}" lib/libcomm/libnccl.so.2 bin/comm-tune libexec/libcomm/moe_perf; do
    [[ $(ldd "$package/$binary") == *"libcomm-kernels-$version.so => $package/"* ]]
done
read -ra flags <<<"$(PKG_CONFIG_PATH=$package/lib/pkgconfig pkg-config --cflags --libs comm)"
cc "$checkout/tests/install/all_reduce.c" "${flags[@]}" -Wl,-rpath,"$package/lib" -o from-wheel
sums_up ./from-wheel
[[ $(venv/bin/comm-run cat /proc/self/maps) == *"$work"/venv/*/libnccl.so.2* ]]
[ "$(venv/bin/comm-run grep SigIgn /proc/self/status)" = "$(grep SigIgn /proc/self/status)" ]
[ "$(venv/bin/python -c 'import libcomm; print(libcomm.__version__)')" = "$version" ]
readme_block python >readme.py
venv/bin/python readme.py >/dev/null
venv/bin/python -m pytest -q -rs -p no:cacheprovider repository/tests/python
echo "installed the wheel from a git URL and ran it, the README's program too"
