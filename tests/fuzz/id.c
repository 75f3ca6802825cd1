/* Any bytes as a unique id, also with a right checksum, and as an endpoint. Nothing connects. */
#include "control/rendezvous/unique_id.h"
#include "fuzzer.h"
#include <string.h>
#include <sys/param.h>

static void read_endpoint(const struct endpoint *endpoint) {
    union address addresses[ENDPOINT_MAX_ADDRESSES];
    char text[ADDRESS_TEXT_BYTES];
    for (int count = endpoint_addresses(endpoint, addresses); count > 0; count--)
        address_format(&addresses[count - 1], text);
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t bytes) {
    struct unique_id unique_id = {0}, decoded;
    comm_unique_id_t id = {0};
    memcpy(&id, input, MIN(bytes, sizeof id));
    unique_id_decode(&decoded, &id);
    uint64_t checksum = auth_hash((struct auth_key){0}, &id, sizeof id - sizeof checksum);
    memcpy(id.bytes + sizeof id - sizeof checksum, &checksum, sizeof checksum);
    require(unique_id_decode(&decoded, &id) && strlen(decoded.host) < sizeof id);
    read_endpoint(&decoded.endpoint);

    memcpy(&unique_id.endpoint, input, MIN(bytes, sizeof unique_id.endpoint));
    read_endpoint(&unique_id.endpoint);
    unique_id_encode(&unique_id, &id);
    require(unique_id_decode(&decoded, &id));
    require(decoded.endpoint.port == unique_id.endpoint.port);
    return 0;
}
