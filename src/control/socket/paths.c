#include "control/socket/paths.h"
#include "base/system.h"
#include "control/socket/socket.h"
#include <errno.h>
#include <string.h>
#include <unistd.h>

static bool is_free(const struct paths *paths, const struct interface *from,
                    const union address *to) {
    for (int i = 0; i < paths->count; i++)
        if (strcmp(paths->list[i].from->name, from->name) == 0 ||
            address_same_host(&paths->list[i].to, to))
            return false;
    return true;
}

static void insert(struct paths *paths, struct interface_pair path) {
    int at = paths->count++;
    for (; at > 0 && interfaces_compare(path.from, paths->list[at - 1].from) > 0; at--)
        paths->list[at] = paths->list[at - 1];
    paths->list[at] = path;
}

/* Gives the interface that the routing table chooses for `to`, or NULL if that one is not allowed.
 * Connecting a datagram socket sends nothing. */
static const struct interface *find_routed(const struct interfaces *interfaces,
                                           const union address *to) {
    union address source = {0};
    int probe = socket(to->any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (probe < 0) return NULL;
    if (connect(probe, &to->any, sizeof *to) == 0)
        getsockname(probe, &source.any, &(socklen_t){sizeof source});
    close(probe);
    return interfaces_find(interfaces, &source);
}

static void add_on_link(struct paths *paths, const struct interfaces *interfaces,
                        const union address *to) {
    struct interface_pair path = {.to = *to, .is_on_link = true};
    const struct interface *first = NULL;
    for (const struct interface *from = interfaces->list;
         from < interfaces->list + interfaces->count; from++) {
        if (!interfaces_is_on_subnet(from, to)) continue;
        if (!first) first = from;
        path.is_pinned |= strcmp(first->name, from->name) != 0;
        if (!path.from && is_free(paths, from, to)) path.from = from;
    }
    if (!path.from) return;
    path.is_pinned |= !find_routed(interfaces, to);
    insert(paths, path);
}

static void add_routed(struct paths *paths, const struct interfaces *interfaces,
                       const union address *to) {
    const struct interface *from = find_routed(interfaces, to);
    if (from && is_free(paths, from, to))
        insert(paths, (struct interface_pair){.from = from, .to = *to});
}

comm_result_t paths_find(struct paths **found, const struct interfaces *interfaces,
                         const struct endpoint *endpoint) {
    union address addresses[ENDPOINT_MAX_ADDRESSES];
    int count =
        endpoint->machine == endpoint_machine() ? 0 : endpoint_addresses(endpoint, addresses);
    struct paths *paths = calloc(1, sizeof *paths + count * sizeof *paths->list);
    if (!paths) return system_out_of_memory(count, sizeof *paths->list), COMM_ERROR_SYSTEM;
    for (int pass = 0; pass < 2; pass++)
        for (int i = 0; i < count; i++)
            if (!interfaces_find(interfaces,
                                 &addresses[i])) /* Docker's bridge has one address on all hosts. */
                (pass == 0 ? add_on_link : add_routed)(paths, interfaces, &addresses[i]);
    while (paths->fastest_count < paths->count &&
           interfaces_compare(paths->list[paths->fastest_count].from, paths->list[0].from) == 0)
        paths->fastest_count++;
    /* A default route seems to lead everywhere, so a single routed path is only a guess. */
    if (paths->fastest_count == 1 && !paths->list[0].is_on_link) paths->fastest_count = 0;
    *found = paths;
    return COMM_SUCCESS;
}

int paths_pin_socket(const struct interface_pair *path, int socket) {
    if (!path->is_pinned) return 0;
    /* Before Linux 5.7 this needs a privilege. Routing by source needs only the address. */
    setsockopt(socket, SOL_SOCKET, SO_BINDTODEVICE, path->from->name, strlen(path->from->name));
    socket_set_option(socket, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
    return bind(socket, &path->from->address.any, sizeof path->from->address) ? errno : 0;
}
