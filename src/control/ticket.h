/* What tells apart the ids that are made under one COMM_ID: who made each, and in what order. */
#ifndef COMM_CONTROL_TICKET_H
#define COMM_CONTROL_TICKET_H

#include <stdbool.h>
#include <stdint.h>

struct ticket {
    uint32_t process;
    uint16_t thread; /* with `process`, the maker */
    uint16_t serial; /* counts the process's ids, and wraps */
};

/* Where an id was made, as seen by the thread that passes it to init. */
enum origin {
    ORIGIN_ELSEWHERE, /* so it was sent */
    ORIGIN_ANCESTOR,  /* in a process that started this one, directly or through others */
    ORIGIN_PROCESS,
    ORIGIN_THREAD,
};

struct ticket ticket_draw(void);

/* Names the calling thread as a maker is named; its serial is zero. */
struct ticket ticket_of_caller(void);

enum origin ticket_origin(struct ticket ticket);

static inline bool ticket_same_maker(struct ticket a, struct ticket b) {
    return a.process == b.process && a.thread == b.thread;
}

static inline bool ticket_equal(struct ticket a, struct ticket b) {
    return ticket_same_maker(a, b) && a.serial == b.serial;
}

/* Whether one maker made `a` and later `b`. */
static inline bool ticket_precedes(struct ticket a, struct ticket b) {
    return ticket_same_maker(a, b) && (int16_t)(a.serial - b.serial) < 0;
}

#endif
