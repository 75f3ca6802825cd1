#include "base/types.h"

#define NAME_AT(names, index)                                                                      \
    ((size_t)(index) < sizeof(names) / sizeof *(names) ? (names)[index] : "unknown")

const char *type_name(int type) {
    static const char *const names[] = {"int8",    "uint8",    "int32",       "uint32",
                                        "int64",   "uint64",   "float16",     "float32",
                                        "float64", "bfloat16", "float8_e4m3", "float8_e5m2"};
    return NAME_AT(names, type);
}

const char *op_name(int op) {
    static const char *const names[] = {"sum", "product", "max",
                                        "min", "average", "pre-multiplied sum"};
    return NAME_AT(names, op);
}

const char *kind_name(int kind) {
    static const char *const names[] = {"all-reduce", "all-gather", "reduce-scatter", "reduce",
                                        "broadcast",  "transfer",   "all-reduce-norm"};
    return NAME_AT(names, kind);
}
