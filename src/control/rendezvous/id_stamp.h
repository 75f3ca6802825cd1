/* Tells apart the ids that are made under one COMM_ID, by who made each and in what order. */
#ifndef COMM_CONTROL_RENDEZVOUS_ID_STAMP_H
#define COMM_CONTROL_RENDEZVOUS_ID_STAMP_H

#include <stdbool.h>
#include <stdint.h>

struct id_stamp {
    uint32_t process;
    uint16_t thread; /* Together with `process`, this names the id's maker. */
    uint16_t serial; /* This counts the process's ids, and wraps around. */
};

/* Where an id was made, as seen by the thread that passes it to init. */
enum id_origin {
    ORIGIN_ELSEWHERE, /* An unrelated process made it, so it was sent. */
    ORIGIN_ANCESTOR,  /* A process that started this one, directly or through others, made it. */
    ORIGIN_PROCESS,
    ORIGIN_THREAD,
};

struct id_stamp id_stamp_create(void);

/* Names the calling thread in the same way as a maker. Its serial is zero. */
struct id_stamp id_stamp_of_caller(void);

enum id_origin id_stamp_origin(struct id_stamp stamp);

static inline bool id_stamp_same_maker(struct id_stamp a, struct id_stamp b) {
    return a.process == b.process && a.thread == b.thread;
}

static inline bool id_stamp_equal(struct id_stamp a, struct id_stamp b) {
    return id_stamp_same_maker(a, b) && a.serial == b.serial;
}

/* Whether one maker made `a` and later `b`. */
static inline bool id_stamp_precedes(struct id_stamp a, struct id_stamp b) {
    return id_stamp_same_maker(a, b) && (int16_t)(a.serial - b.serial) < 0;
}

#endif
