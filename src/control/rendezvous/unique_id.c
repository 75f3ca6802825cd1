#include "control/rendezvous/unique_id.h"
#include <string.h>

static const struct auth_key public_key;

/* Every release keeps this layout, so that ranks of different releases meet and get an error. */
struct encoded_id {
    struct auth_key key;
    uint64_t name;
    union {
        uint64_t machine;
        struct id_stamp stamp; /* An id with a host has this, as its machine is unknown. */
    };
    uint16_t port;
    uint8_t has_host;
    uint8_t location[85]; /* This holds a host name or addresses, as far as they fit. */
    uint64_t checksum;
};
_Static_assert(sizeof(struct encoded_id) == sizeof(comm_unique_id_t), "an id has no padding");

static uint64_t checksum_of(const struct encoded_id *encoded) {
    return auth_hash(public_key, encoded, offsetof(struct encoded_id, checksum));
}

void unique_id_from_settings(struct unique_id *unique_id, const struct settings *settings) {
    int port = 0;
    *unique_id = (struct unique_id){
        .key = auth_derive_key(public_key, settings->secret, strlen(settings->secret))};
    setting_split_host_port(settings->id, unique_id->host, &port);
    unique_id->endpoint.name = unique_id->endpoint.port = port;
}

bool unique_id_has_secret(const struct unique_id *unique_id) {
    struct auth_key without_secret = auth_derive_key(public_key, "", 0);
    return memcmp(&unique_id->key, &without_secret, sizeof without_secret) != 0;
}

void unique_id_encode(const struct unique_id *unique_id, comm_unique_id_t *id) {
    const struct endpoint *endpoint = &unique_id->endpoint;
    struct encoded_id encoded = {.key = unique_id->key,
                                 .name = endpoint->name,
                                 .machine = endpoint->machine,
                                 .port = endpoint->port,
                                 .has_host = unique_id->host[0] != '\0'};
    if (encoded.has_host) encoded.stamp = unique_id->stamp;
    endpoint_copy_addresses(endpoint, encoded.location, sizeof encoded.location);
    memcpy(encoded.location, unique_id->host, strnlen(unique_id->host, sizeof encoded.location));
    encoded.checksum = checksum_of(&encoded);
    memcpy(id, &encoded, sizeof encoded);
}

bool unique_id_decode(struct unique_id *unique_id, const comm_unique_id_t *id) {
    struct encoded_id encoded;
    memcpy(&encoded, id, sizeof encoded);
    if (encoded.checksum != checksum_of(&encoded)) return false;
    *unique_id = (struct unique_id){.key = encoded.key,
                                    .endpoint = {.name = encoded.name, .port = encoded.port}};
    if (encoded.has_host) {
        memcpy(unique_id->host, encoded.location, sizeof encoded.location);
        unique_id->stamp = encoded.stamp;
    } else {
        memcpy(unique_id->endpoint.addresses, encoded.location, sizeof encoded.location);
        unique_id->endpoint.machine = encoded.machine;
    }
    return true;
}
