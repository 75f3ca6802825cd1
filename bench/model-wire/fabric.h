/* The timing of the emulated NICs: how many there are, and when each delivers a message.
 *
 * Each NIC has a clock for each direction, in a file that all ranks share. The switch between them
 * is ideal, and adds only a fixed latency. */
#ifndef BENCH_MODEL_WIRE_FABRIC_H
#define BENCH_MODEL_WIRE_FABRIC_H

#include <stdint.h>

enum { FABRIC_MAX_HOSTS = 64, FABRIC_MAX_NICS = 8 };

struct fabric {
    int host;       /* WIRE_HOST is this process's host, from 0. */
    int nics;       /* WIRE_NICS is the number of NICs of each host. */
    int gigabits_s; /* WIRE_GBITS is the speed of a NIC in each direction. */
    int latency_us; /* WIRE_US is the one-way latency. */
};

/* Set by the first fabric_open that succeeds. */
extern struct fabric fabric;

/* Reads the settings, and maps the file that WIRE_CLOCKS names. */
int fabric_open(void);

/* The number by which all hosts know a NIC of this one. */
static inline int fabric_port(int nic) { return fabric.host * FABRIC_MAX_NICS + nic; }

int64_t fabric_now_ns(void);

/* Books both ports for a message that is sent now, and gives the time of its arrival. */
int64_t fabric_book(int from_port, int to_port, uint64_t bytes);

#endif
