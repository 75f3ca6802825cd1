/* The memory in which two GPUs show that they can read and write each other. Shared with kernels.
 */
#ifndef COMM_TRANSPORT_PROBE_H
#define COMM_TRANSPORT_PROBE_H

#include <stdint.h>

enum { PROBE_PEERS = 64, PROBE_BYTE = 0x5A };
#define PROBE_VALUE (0x0101010101010101ULL * PROBE_BYTE)

/* The arrays are by index on the host. A word that holds PROBE_VALUE has arrived intact. */
struct probe_area {
    uint64_t beacon;               /* Peers read this word. */
    uint64_t read[PROBE_PEERS];    /* This rank has copied these from the peers' beacons. */
    uint64_t written[PROBE_PEERS]; /* The peers have written these. */
};

struct probe {
    struct probe_area *own, *peer;
    int32_t own_index, peer_index;
};

#endif
