/* A multicast object: addresses that stand for memory on every GPU of a team at once.
 *
 * Memory is never unbound, since a peer's kernel may still be reading it. The driver lets go of it
 * with the object, once all ranks have released that. So ranks leave with no handshake. */
#ifndef COMM_DEVICE_MULTICAST_H
#define COMM_DEVICE_MULTICAST_H

#include "device/region.h"

/* One rank's hold on an object. Starts zeroed. */
struct multicast {
    char *base; /* Only multimem instructions may use these addresses. */
    size_t bytes;

    /* The rest is private. */
    struct multicast_object *object;
    bool is_mapped;
};

struct multicast_team {
    int devices;
    int handle_type; /* by which other processes get the object; zero if there are none */
};

/* What the driver says, which does not prove that the fabric will do it. */
bool multicast_is_supported(int device);

/* An object's size is a multiple of this. */
comm_result_t multicast_granularity(struct multicast_team team, size_t *bytes);

/* One rank makes the object. The others of its process share it by `key`, and the rest import it.
 */
comm_result_t multicast_create(struct multicast *multicast, struct multicast_team team,
                               size_t bytes, uint64_t *key);
comm_result_t multicast_share(struct multicast *multicast, uint64_t key);

/* The exported descriptor is the caller's, and an import takes it over. */
comm_result_t multicast_export(const struct multicast *multicast, struct multicast_team team,
                               struct region_handle *handle);
comm_result_t multicast_import(struct multicast *multicast, struct region_handle handle);

comm_result_t multicast_add_device(const struct multicast *multicast, int device);

/* These two block, for ever if need be, until all devices have been added. The first sets
 * `*may_pass` if its error is one that goes away once the fabric has started. */
comm_result_t multicast_bind(const struct multicast *multicast, const struct region *region,
                             bool *may_pass);
comm_result_t multicast_map(struct multicast *multicast, struct multicast_team team, size_t bytes,
                            int device);

/* The first keeps the addresses for another object of the same size. Both may be called at any
 * stage, and again. */
void multicast_release(struct multicast *multicast);
void multicast_free(struct multicast *multicast);

#endif
