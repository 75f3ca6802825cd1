/* Packets of Perfetto's trace format. A file is any number of them, with no header, so processes
 * can add to one file, and files can be joined by `cat`. Without memory, a packet is left out. */
#ifndef COMM_COMMUNICATOR_PERFETTO_H
#define COMM_COMMUNICATOR_PERFETTO_H

#include "base/buffer.h"
#include <stdint.h>

enum perfetto_type { PERFETTO_BEGIN = 1, PERFETTO_END = 2, PERFETTO_INSTANT = 3 };

struct perfetto_argument {
    const char *name, *text; /* without a text it is a number */
    uint64_t number;
};

/* `parent` is zero for a track at the top. */
void perfetto_put_track(struct buffer *output, uint64_t track, uint64_t parent, const char *name);

/* `name` may be NULL. `arguments` end with one that has no name. */
void perfetto_put_event(struct buffer *output, uint64_t track, uint64_t time_ns,
                        enum perfetto_type type, const char *name,
                        const struct perfetto_argument *arguments);

#endif
