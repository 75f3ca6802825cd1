#include "control/socket/endpoint.h"
#include "base/error.h"
#include "base/system.h"
#include <inttypes.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const struct auth_key public_key;

uint64_t endpoint_machine(void) {
    /* The value is kept, so that running out of descriptors later cannot change the answer. */
    static _Atomic uint64_t known_boot;
    uint64_t boot = known_boot;
    if (!boot) {
        char text[256] = "";
        bool found = system_read_text("/proc/sys/kernel/random/boot_id", text, sizeof text);
        if (!found) gethostname(text, sizeof text - 1);
        boot = auth_hash(public_key, text, strlen(text));
        if (found) known_boot = boot;
    }
    struct stat network = {0};
    if (stat("/proc/thread-self/ns/net", &network) != 0) stat("/proc/self/ns/net", &network);
    uint64_t parts[] = {boot, network.st_ino};
    return auth_hash(public_key, parts, sizeof parts);
}

/* The length of the whole address at `at`, or zero at the end of the list. */
static size_t length_at(const struct endpoint *endpoint, size_t at) {
    size_t length = at < sizeof endpoint->addresses ? endpoint->addresses[at] : 0;
    return (length == 4 || length == 16) && at + length < sizeof endpoint->addresses ? length : 0;
}

void endpoint_add_address(struct endpoint *endpoint, union address address) {
    size_t length, at = 0;
    const uint8_t *bytes = address_bytes(&address, &length);
    for (size_t step; (step = length_at(endpoint, at)); at += 1 + step)
        if (step == length && memcmp(&endpoint->addresses[at + 1], bytes, length) == 0) return;
    if (at >= sizeof endpoint->addresses || length >= sizeof endpoint->addresses - at) return;
    endpoint->addresses[at] = length;
    memcpy(&endpoint->addresses[at + 1], bytes, length);
}

comm_result_t endpoint_create(struct endpoint *endpoint, const struct interfaces *interfaces) {
    *endpoint = (struct endpoint){.machine = endpoint_machine()};
    COMM_TRY(system_random(&endpoint->name, sizeof endpoint->name));
    COMM_TRY(system_random(&endpoint->salt, sizeof endpoint->salt));
    for (int i = 0; i < interfaces->count; i++)
        endpoint_add_address(endpoint, interfaces->list[i].address);
    return COMM_SUCCESS;
}

comm_result_t endpoint_resolve(struct endpoint *endpoint, const char *host) {
    struct addrinfo wanted = {.ai_socktype = SOCK_STREAM}, *found;
    int refusal = getaddrinfo(host, NULL, &wanted, &found);
    if (refusal == EAI_SYSTEM) return error_from_errno("cannot resolve \"%s\"", host);
    if (refusal)
        return error_set(COMM_ERROR_REMOTE, "cannot resolve \"%s\": %s", host,
                         gai_strerror(refusal));
    memset(endpoint->addresses, 0, sizeof endpoint->addresses);
    for (const struct addrinfo *entry = found; entry; entry = entry->ai_next)
        if (entry->ai_family == AF_INET || entry->ai_family == AF_INET6)
            endpoint_add_address(endpoint, address_from_socket(entry->ai_addr));
    freeaddrinfo(found);
    return COMM_SUCCESS;
}

void endpoint_copy_addresses(const struct endpoint *endpoint, uint8_t *copy, size_t bytes) {
    size_t used = 0;
    for (size_t length; (length = length_at(endpoint, used)) && used + length < bytes;)
        used += 1 + length;
    memcpy(copy, endpoint->addresses, used);
}

int endpoint_addresses(const struct endpoint *endpoint,
                       union address list[ENDPOINT_MAX_ADDRESSES]) {
    static const uint8_t loopback[] = {127, 0, 0, 1};
    int count = 0;
    bool is_here = endpoint->machine == endpoint_machine();
    if (is_here) list[count++] = address_from_bytes(loopback, sizeof loopback, endpoint->port);
    for (size_t at = 0, length; (length = length_at(endpoint, at)); at += 1 + length) {
        const uint8_t *bytes = &endpoint->addresses[at + 1];
        bool is_listed = is_here && length == 4 && memcmp(bytes, loopback, length) == 0;
        if (!is_listed && count < ENDPOINT_MAX_ADDRESSES)
            list[count++] = address_from_bytes(bytes, length, endpoint->port);
    }
    return count;
}

union address endpoint_local_address(const struct endpoint *endpoint) {
    union address address = {.local = {.family = AF_UNIX}};
    snprintf(address.local.path + 1, sizeof address.local.path - 1, "libcomm-%016" PRIx64,
             endpoint->name);
    return address;
}
