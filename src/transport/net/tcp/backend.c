#include "transport/net/tcp/backend.h"

#include "transport/net/tcp/link.h"

static comm_result_t open_backend(struct backend *backend) {
    backend->table = &tcp_transport;
    backend->traits = COMM_TRANSPORT_ON_SOCKET;
    return COMM_SUCCESS;
}

/* The ranks of a host, and the channels of each, take the equally fast paths in turn. After one
 * attempt on each of those, the next takes any path that works. */
static int pick_socket_path(const struct backend *backend, const struct network_link *link,
                            unsigned attempt) {
    const struct network_owner *owner = backend->owner;
    unsigned count = bootstrap_count_paths(owner->peers, link->peer), turn = attempt % (count + 1);
    if (turn == count) return BOOTSTRAP_ANY_PATH;
    return (int)((owner->plan->hosts.index[owner->rank] + link->channel + turn) % count);
}

static void name_path(const struct backend *backend, const comm_transport_ring_t *ring, int socket,
                      char *name) {
    (void)ring;
    bootstrap_name_socket(backend->owner->peers, socket, name);
}

static bool is_on_usual_path(const struct backend *backend, const struct network_link *link,
                             unsigned attempt, int socket) {
    (void)attempt;
    return bootstrap_takes_path(backend->owner->peers, link->peer,
                                pick_socket_path(backend, link, 0), socket);
}

static const struct failover_ops failover = {
    .paths_are_end_to_end = true,
    .halt = tcp_link_halt,
    .reopen = tcp_link_reopen,
    .name_path = name_path,
    .is_on_usual_path = is_on_usual_path,
    .check_health = tcp_link_check_health,
    .has_unacknowledged = tcp_link_has_unacknowledged,
    .abandon = tcp_link_abandon,
};

const struct backend_ops tcp_backend = {
    .kind = TRANSPORT_TCP,
    .failover = &failover,
    .open = open_backend,
    .pick_socket_path = pick_socket_path,
    .set_user_buffers = tcp_link_set_user_buffers,
    .has_partial_slot = tcp_link_has_partial_slot,
};
