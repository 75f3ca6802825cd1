/* Encodes and decodes a unique id, which holds a secret and the address of a rendezvous. */
#ifndef COMM_CONTROL_RENDEZVOUS_UNIQUE_ID_H
#define COMM_CONTROL_RENDEZVOUS_UNIQUE_ID_H

#include "base/settings.h"
#include "control/rendezvous/id_stamp.h"
#include "control/socket/endpoint.h"

struct unique_id {
    struct auth_key key;
    struct endpoint endpoint;
    char host[SETTING_TEXT_BYTES]; /* This is COMM_ID's host, not yet resolved. It may be empty. */
    struct id_stamp stamp;         /* This is set only if there is a host. */
};

/* Makes the id that COMM_ID and COMM_SECRET describe, except for its stamp. */
void unique_id_from_settings(struct unique_id *unique_id, const struct settings *settings);

/* This is false only for an id that was made under COMM_ID without a COMM_SECRET. */
bool unique_id_has_secret(const struct unique_id *unique_id);

void unique_id_encode(const struct unique_id *unique_id, comm_unique_id_t *id);

/* Returns false if the bytes are not an id. */
bool unique_id_decode(struct unique_id *unique_id, const comm_unique_id_t *id);

#endif
