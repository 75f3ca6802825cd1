#!/usr/bin/env bash
# comm.h compiles as C99 and as C++ with no CUDA header, takes a cudaStream_t uncast, and links
# against both libraries.
set -eu
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

cat >"$work/user.c" <<'END'
#include <comm.h>
typedef struct CUstream_st *cudaStream_t;
int main(void) {
    comm_config_t config = COMM_CONFIG_INIT;
    comm_unique_id_t id;
    comm_t comm;
    cudaStream_t stream = NULL;
    int in = 7, out = 0;
    config.memory = COMM_MEMORY_HOST;
    return comm_get_unique_id(&id) || comm_init_rank_config(&comm, 1, id, 0, &config) ||
           comm_all_reduce(&in, &out, 1, COMM_INT32, COMM_SUM, comm, stream) ||
           comm_destroy(comm) || out != 7;
}
END

flags=(-Wall -Wextra -pedantic -Werror -Iinclude -o "$work/user")
cc -std=c99 "${flags[@]}" "$work/user.c" "$BUILD/lib/libcomm.a" -lhwloc -lexpat -ldl -lm -pthread
"$work/user"
c++ -std=c++11 "${flags[@]}" -x c++ "$work/user.c" -L"$BUILD/lib" -lcomm
LD_LIBRARY_PATH=$BUILD/lib "$work/user"

# Each library defines what the header declares, and nothing else that a program could see.
declared=$(grep -ohP '^COMM_API [^(]*\b\Kcomm_\w+(?=\()' include/comm{,_device}.h | sort)
diff <(echo "$declared") <(nm -D --defined-only "$BUILD/lib/libcomm.so" | awk '{ print $3 }' | sort)
diff <(echo "$declared") <(nm -g --defined-only "$BUILD/lib/libcomm.a" | awk '$3 { print $3 }' | sort)
