/* Made-up hosts with RDMA devices, for the stand-in libibverbs of fake_verbs.c.
 *
 * A host is a sysfs tree, which the stand-in reads whenever it is asked something. So writing to a
 * device's files changes it, in mid-operation too. Besides the kernel's own (ports/1/state, rate,
 * lid, gids/N, gid_attrs/types/N, pkeys/N and device/vpd), a device has these:
 *
 *   ports/1/plane   packets pass only between ports with the same number
 *   silent          if 1, requests never complete
 *   fatal           if 1, the driver gives up the contexts that are open
 *   slow_routes     a queue pair's step to RTR times out this many times
 *   deaf            if 1, writes to registered GPU memory vanish
 *
 * With 1 in a host's file one_gpu, a process can register the memory of only one GPU. */
#ifndef TESTS_TRANSPORT_NET_FABRIC_H
#define TESTS_TRANSPORT_NET_FABRIC_H

#include <stdbool.h>

enum { FABRIC_USUAL_HOSTS = 3, FABRIC_ALL_HOSTS = -1 /* the usual ones */ };

#define FABRIC_UP "4: ACTIVE"
#define FABRIC_DOWN "1: DOWN"

struct fabric_device {
    int number; /* of its name, mlx5_N */
    int gigabits_s;
    bool is_roce; /* with a link-local address at GID 0 and 1, and IPv4 at 2 and 3; v2 at 1 and 3 */
    int plane;
    int subnet;      /* of its IPv4 address; zero for one that all ports of its host are in */
    const char *pci; /* NULL for an address of its own */
};

/* For cmocka's setup and teardown. The hosts start without devices. */
int fabric_create(void **state);
int fabric_destroy(void **state);

/* These give the device to the first FABRIC_USUAL_HOSTS hosts, or to any one. */
void fabric_add(struct fabric_device device);
void fabric_add_to(int host, struct fabric_device device);

/* Writes a file of device mlx5_`number`, or with a number of -1, of the host's sysfs. */
void fabric_write(int host, int number, const char *file, const char *text);

/* Puts this process on a host, and the stand-in in the place of libibverbs. */
void fabric_enter(int host);

/* Counts the lines of the stand-in's log that match a shell pattern. They are:
 *
 *   host0 open mlx5_0
 *   host0 connect mlx5_0 to host1 mlx5_2 gid=3 global=1 class=41 level=5 key=0xffff
 *   host0 carried mlx5_0 to host1 mlx5_2   by a queue pair that has written payload
 *   host0 flush mlx5_0                     by one that has read
 *   host0 gpu mlx5_0                       for a registration of GPU memory
 *   host0 maps mlx5_0 gpu2                 for the same, with the ordinal of its GPU */
int fabric_count(const char *pattern);
void fabric_forget(void);

#endif
