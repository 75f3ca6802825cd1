/* The memory in which two GPUs show that they can read and write each other. Shared with kernels.
 */
#ifndef COMM_TRANSPORT_PROBE_H
#define COMM_TRANSPORT_PROBE_H

#include <stdint.h>

enum { PROBE_BYTE = 0x5A };
#define PROBE_VALUE (0x0101010101010101ULL * PROBE_BYTE)

/* A rank has one for each rank of its domain. A word that holds PROBE_VALUE has arrived intact. */
struct probe_words {
    uint64_t read;    /* This rank has copied it from the peer's beacon. */
    uint64_t written; /* The peer has written it. */
};

struct probe {
    const uint64_t *beacon;         /* the peer's */
    struct probe_words *own, *peer; /* each one's for the other */
};

#endif
