#include "control/socket/interfaces.h"
#include "base/error.h"
#include "base/settings.h"
#include "base/system.h"
#include <ifaddrs.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

static enum interface_class classify(const struct ifaddrs *entry, const char *allowed) {
    const struct sockaddr *any = entry->ifa_addr;
    if (!any || !(entry->ifa_flags & IFF_UP) || !setting_list_matches(allowed, entry->ifa_name, 0))
        return INTERFACE_UNUSABLE;
    bool is_v4 = any->sa_family == AF_INET;
    /* An IPv6 link-local address means nothing without the connecting host's interface. */
    if (!is_v4 && (any->sa_family != AF_INET6 ||
                   IN6_IS_ADDR_LINKLOCAL(&((const struct sockaddr_in6 *)any)->sin6_addr)))
        return INTERFACE_UNUSABLE;
    union address address = address_from_socket(any);
    if (address_is_loopback(&address)) return INTERFACE_LOOPBACK;
    bool is_self_assigned = is_v4 && ntohl(address.v4.sin_addr.s_addr) >> 16 == (169 << 8 | 254);
    if (is_self_assigned || !(entry->ifa_flags & IFF_RUNNING) ||
        setting_list_matches("lo,docker,br-,virbr,cni,flannel,kube", entry->ifa_name, 0))
        return INTERFACE_UNLIKELY;
    return is_v4 ? INTERFACE_IPV4 : INTERFACE_IPV6;
}

static long speed_of(const char *name) {
    char path[64], text[32] = "0";
    snprintf(path, sizeof path, "/sys/class/net/%s/speed", name);
    system_read_text(path, text, sizeof text);
    long megabits = strtol(text, NULL, 10);
    return MAX(0, megabits);
}

int interfaces_compare(const struct interface *a, const struct interface *b) {
    if (a->preference != b->preference) return a->preference > b->preference ? 1 : -1;
    return (a->megabits > b->megabits) - (a->megabits < b->megabits);
}

/* An interface goes behind those that are as good. A full list drops its worst. */
static void insert(struct interfaces *interfaces, const struct interface *interface) {
    int at = interfaces->count;
    if (interfaces->count < MAX_INTERFACES) interfaces->count++;
    for (; at > 0 && interfaces_compare(interface, &interfaces->list[at - 1]) > 0; at--)
        if (at < MAX_INTERFACES) interfaces->list[at] = interfaces->list[at - 1];
    if (at < MAX_INTERFACES) interfaces->list[at] = *interface;
}

static void consider(struct interfaces *interfaces, const struct ifaddrs *entry,
                     const char *allowed) {
    struct interface interface = {.preference = classify(entry, allowed)};
    if (interface.preference == INTERFACE_UNUSABLE) return;
    interface.address = address_from_socket(entry->ifa_addr);
    if (entry->ifa_netmask) interface.netmask = address_from_socket(entry->ifa_netmask);
    if (interfaces_find(interfaces, &interface.address)) return;
    /* "eth0:1" labels a further address of eth0. */
    snprintf(interface.name, sizeof interface.name, "%.*s", (int)strcspn(entry->ifa_name, ":"),
             entry->ifa_name);
    if (interface.preference > INTERFACE_UNLIKELY) interface.megabits = speed_of(interface.name);
    insert(interfaces, &interface);
}

comm_result_t interfaces_list(struct interfaces *interfaces, const char *allowed) {
    struct ifaddrs *entries;
    if (getifaddrs(&entries) != 0) return error_from_errno("cannot list the network interfaces");
    *interfaces = (struct interfaces){0};
    for (const struct ifaddrs *entry = entries; entry; entry = entry->ifa_next)
        consider(interfaces, entry, allowed);
    freeifaddrs(entries);
    const struct interface *list = interfaces->list;
    while (list[0].preference > INTERFACE_LOOPBACK &&
           list[interfaces->count - 1].preference == INTERFACE_LOOPBACK)
        interfaces->count--;
    if (interfaces->count > 0) return COMM_SUCCESS;
    if (!*allowed) return error_set(COMM_ERROR_SYSTEM, "no network interface is up, not even lo");
    return error_set(COMM_ERROR_ARGUMENT,
                     "COMM_SOCKET_IFNAME=\"%s\" matches no interface that is up and has an address",
                     allowed);
}

bool interfaces_is_on_subnet(const struct interface *interface, const union address *address) {
    size_t length, own_length, mask_length;
    const uint8_t *bytes = address_bytes(address, &length);
    const uint8_t *own = address_bytes(&interface->address, &own_length);
    const uint8_t *mask = address_bytes(&interface->netmask, &mask_length);
    if (length != own_length || length != mask_length) return false;
    for (size_t i = 0; i < length; i++)
        if ((bytes[i] ^ own[i]) & mask[i]) return false;
    return true;
}

const struct interface *interfaces_find(const struct interfaces *interfaces,
                                        const union address *address) {
    for (int i = 0; i < interfaces->count; i++)
        if (address_same_host(&interfaces->list[i].address, address)) return &interfaces->list[i];
    return NULL;
}
