#include "control/contact.h"
#include "base/error.h"
#include "base/system.h"
#include <inttypes.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const struct key public_key;

uint64_t contact_machine(void) {
    /* Kept, so that running out of descriptors later cannot change the answer. */
    static _Atomic uint64_t known_boot;
    uint64_t boot = known_boot;
    if (!boot) {
        char text[256] = "";
        bool found = system_read_text("/proc/sys/kernel/random/boot_id", text, sizeof text);
        if (!found) gethostname(text, sizeof text - 1);
        boot = proof_hash(public_key, text, strlen(text));
        if (found) known_boot = boot;
    }
    struct stat network = {0};
    if (stat("/proc/thread-self/ns/net", &network) != 0) stat("/proc/self/ns/net", &network);
    uint64_t parts[] = {boot, network.st_ino};
    return proof_hash(public_key, parts, sizeof parts);
}

/* The length of the whole address at `at`, or zero at the end of the list. */
static size_t length_at(const struct contact *contact, size_t at) {
    size_t length = at < sizeof contact->addresses ? contact->addresses[at] : 0;
    return (length == 4 || length == 16) && at + length < sizeof contact->addresses ? length : 0;
}

void contact_add_address(struct contact *contact, union address address) {
    size_t length, at = 0;
    const uint8_t *bytes = address_bytes(&address, &length);
    for (size_t step; (step = length_at(contact, at)); at += 1 + step)
        if (step == length && memcmp(&contact->addresses[at + 1], bytes, length) == 0) return;
    if (at + length >= sizeof contact->addresses) return;
    contact->addresses[at] = length;
    memcpy(&contact->addresses[at + 1], bytes, length);
}

comm_result_t contact_create(struct contact *contact, const struct interfaces *interfaces) {
    *contact = (struct contact){.machine = contact_machine()};
    COMM_TRY(system_random(&contact->name, sizeof contact->name));
    COMM_TRY(system_random(&contact->salt, sizeof contact->salt));
    for (int i = 0; i < interfaces->count; i++)
        contact_add_address(contact, interfaces->list[i].address);
    return COMM_SUCCESS;
}

comm_result_t contact_resolve(struct contact *contact, const char *host) {
    struct addrinfo wanted = {.ai_socktype = SOCK_STREAM}, *found;
    int refusal = getaddrinfo(host, NULL, &wanted, &found);
    if (refusal == EAI_SYSTEM) return error_from_errno("cannot resolve \"%s\"", host);
    if (refusal)
        return error_set(COMM_ERROR_REMOTE, "cannot resolve \"%s\": %s", host,
                         gai_strerror(refusal));
    memset(contact->addresses, 0, sizeof contact->addresses);
    for (const struct addrinfo *entry = found; entry; entry = entry->ai_next)
        if (entry->ai_family == AF_INET || entry->ai_family == AF_INET6)
            contact_add_address(contact, address_from_socket(entry->ai_addr));
    freeaddrinfo(found);
    return COMM_SUCCESS;
}

int contact_addresses(const struct contact *contact, union address list[CONTACT_MAX_ADDRESSES]) {
    static const uint8_t loopback[] = {127, 0, 0, 1};
    int count = 0;
    bool is_here = contact->machine == contact_machine();
    if (is_here) list[count++] = address_from_bytes(loopback, sizeof loopback, contact->port);
    for (size_t at = 0, length; (length = length_at(contact, at)); at += 1 + length) {
        const uint8_t *bytes = &contact->addresses[at + 1];
        bool is_listed = is_here && length == 4 && memcmp(bytes, loopback, length) == 0;
        if (!is_listed && count < CONTACT_MAX_ADDRESSES)
            list[count++] = address_from_bytes(bytes, length, contact->port);
    }
    return count;
}

union address contact_local_address(const struct contact *contact) {
    union address address = {.local = {.family = AF_UNIX}};
    snprintf(address.local.path + 1, sizeof address.local.path - 1, "libcomm-%016" PRIx64,
             contact->name);
    return address;
}

/* Every release must keep this layout, so that ranks of different releases meet and are told. */
struct encoded_id {
    struct key key;
    uint64_t name;
    union {
        uint64_t machine;
        struct ticket ticket; /* with a host, whose machine is not known */
    };
    uint16_t port;
    uint8_t has_host;
    uint8_t place[85]; /* a host name or a contact's addresses, as far as they fit */
    uint64_t checksum;
};
_Static_assert(sizeof(struct encoded_id) == sizeof(comm_unique_id_t), "an id has no padding");

static uint64_t checksum_of(const struct encoded_id *encoded) {
    return proof_hash(public_key, encoded, offsetof(struct encoded_id, checksum));
}

void invitation_from_settings(struct invitation *invitation, const struct settings *settings) {
    int port = 0;
    *invitation = (struct invitation){
        .key = proof_derive_key(public_key, settings->secret, strlen(settings->secret))};
    settings_split_host_port(settings->id, invitation->host, &port);
    invitation->contact.name = invitation->contact.port = port;
}

bool invitation_has_secret(const struct invitation *invitation) {
    struct key without_secret = proof_derive_key(public_key, "", 0);
    return memcmp(&invitation->key, &without_secret, sizeof without_secret) != 0;
}

void invitation_encode(const struct invitation *invitation, comm_unique_id_t *id) {
    const struct contact *contact = &invitation->contact;
    struct encoded_id encoded = {.key = invitation->key,
                                 .name = contact->name,
                                 .machine = contact->machine,
                                 .port = contact->port,
                                 .has_host = invitation->host[0] != '\0'};
    if (encoded.has_host) encoded.ticket = invitation->ticket;
    size_t bytes = 0;
    for (size_t step; (step = length_at(contact, bytes)) && bytes + step < sizeof encoded.place;)
        bytes += 1 + step;
    memcpy(encoded.place, contact->addresses, bytes);
    memcpy(encoded.place, invitation->host, strnlen(invitation->host, sizeof encoded.place));
    encoded.checksum = checksum_of(&encoded);
    memcpy(id, &encoded, sizeof encoded);
}

bool invitation_decode(struct invitation *invitation, const comm_unique_id_t *id) {
    struct encoded_id encoded;
    memcpy(&encoded, id, sizeof encoded);
    if (encoded.checksum != checksum_of(&encoded)) return false;
    *invitation = (struct invitation){.key = encoded.key,
                                      .contact = {.name = encoded.name, .port = encoded.port}};
    if (encoded.has_host) {
        memcpy(invitation->host, encoded.place, sizeof encoded.place);
        invitation->ticket = encoded.ticket;
    } else {
        memcpy(invitation->contact.addresses, encoded.place, sizeof encoded.place);
        invitation->contact.machine = encoded.machine;
    }
    return true;
}
