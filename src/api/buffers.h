/* Checks a buffer that an operation will use. */
#ifndef COMM_API_BUFFERS_H
#define COMM_API_BUFFERS_H

#include "base/types.h"
#include "engine/engine.h"

static inline comm_result_t buffers_check(const struct engine *engine, const void *buffer,
                                          comm_type_t type, const char *name,
                                          comm_stream_t stream) {
    if (!buffer) return error_null(name);
    if ((uintptr_t)buffer & (type_bytes(type) - 1))
        return error_set(COMM_ERROR_ARGUMENT, "the %s, %p, is not aligned for %s", name, buffer,
                         type_name(type));
    return engine_check_pointer(engine, buffer, name, &stream);
}

#endif
