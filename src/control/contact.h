/* Where a listener can be reached, and the unique id, which says so of a rendezvous. */
#ifndef COMM_CONTROL_CONTACT_H
#define COMM_CONTROL_CONTACT_H

#include "base/settings.h"
#include "control/interfaces.h"
#include "control/proof.h"
#include "control/ticket.h"

enum { CONTACT_MAX_ADDRESSES = MAX_INTERFACES };

/* Travels as it is; any bytes are safe to read as one. */
struct contact {
    uint64_t name;    /* public: tells this listener from another at the same address */
    uint64_t salt;    /* told only to the communicator's ranks; part of the listener's key */
    uint64_t machine; /* contact_machine of its process, or zero if unknown */
    uint16_t port;
    uint8_t addresses[166]; /* best first: a length of 4 or 16, then that many bytes */
};

/* A unique id, decoded. */
struct invitation {
    struct key key;
    struct contact contact;
    char host[SETTING_TEXT_BYTES]; /* from COMM_ID, to be resolved; else empty */
    struct ticket ticket;          /* if it has a host */
};

/* The same for processes that share a kernel and a network namespace. */
uint64_t contact_machine(void);

/* Draws a name and a salt, and lists the interfaces' addresses. */
comm_result_t contact_create(struct contact *contact, const struct interfaces *interfaces);

/* Replaces the addresses by those of `host`. */
comm_result_t contact_resolve(struct contact *contact, const char *host);

/* Appends an address, unless it is listed already or the list is full. */
void contact_add_address(struct contact *contact, union address address);

/* The addresses to try from this process, in order. Gives their number. */
int contact_addresses(const struct contact *contact, union address list[CONTACT_MAX_ADDRESSES]);

/* The listener's abstract unix socket. */
union address contact_local_address(const struct contact *contact);

static inline struct key contact_key(const struct contact *contact, struct key secret) {
    return proof_derive_key(secret, &contact->salt, sizeof contact->salt);
}

/* The invitation that COMM_ID and COMM_SECRET make, but for its ticket. */
void invitation_from_settings(struct invitation *invitation, const struct settings *settings);

/* False for an id that was made under COMM_ID without a COMM_SECRET. */
bool invitation_has_secret(const struct invitation *invitation);

void invitation_encode(const struct invitation *invitation, comm_unique_id_t *id);

/* False if the bytes are no id. */
bool invitation_decode(struct invitation *invitation, const comm_unique_id_t *id);

#endif
