#include "options.h"

const char *const launch_names[] = {"eager", "graph"};
const char *const op_names[] = {"sum", "prod", "max", "min", "avg"};
const char *const short_type_names[] = {"int8", "uint8", "int32",  "uint32",   "int64",  "uint64",
                                        "half", "float", "double", "bfloat16", "f8e4m3", "f8e5m2"};
