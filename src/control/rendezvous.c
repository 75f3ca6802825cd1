#include "control/rendezvous.h"
#include "base/system.h"
#include "control/booking.h"
#include "control/listener.h"
#include "control/matching.h"
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

struct rendezvous {
    struct rendezvous *next;
    struct contact contact;
    int port_range[2];
    bool is_fixed;                        /* at COMM_ID's port */
    struct key secret;                    /* if it is fixed; else each meeting has its own */
    int hosts;                            /* calls of rendezvous_host that have not been released */
    char batch_job[BATCH_JOB_NAME_BYTES]; /* that owns COMM_ID's port; empty until one is named */

    int wakeup; /* an eventfd */
    struct listener *listener;
    bool only_listed;
    struct poller poller;
    struct guest *newcomers; /* have not been given to a meeting */
    int passing_limit;
    struct meeting *meetings; /* oldest first */
};

/* Guards every rendezvous. Their threads hold it except while they sleep. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct rendezvous *places;

static void forget_all_in_child(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    changed = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    places = NULL;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_all_in_child);
}

static bool keys_equal(struct key a, struct key b) { return memcmp(&a, &b, sizeof a) == 0; }

static void append_meeting(struct rendezvous *place, struct meeting *meeting) {
    struct meeting **end = &place->meetings;
    while (*end) end = &(*end)->next;
    *end = meeting;
}

/* ---- The thread ---- */

/* A hello does not say which id it is for, so each open one is tried. */
static bool recognise(void *context, const struct challenge *challenge, const struct hello *hello,
                      struct key *key) {
    const struct rendezvous *place = context;
    for (const struct meeting *meeting = place->meetings; meeting; meeting = meeting->next) {
        *key = meeting->key;
        if (!meeting->is_closed &&
            hello->proof == wire_proof(*key, PROVER_DIALER, challenge, hello))
            return true;
    }
    return false;
}

/* A rank that is hung up on dials again. */
static void admit(void *context, int socket, const struct greeting *greeting, struct key key) {
    struct rendezvous *place = context;
    struct guest *guest;
    if (greeting->purpose != PURPOSE_JOIN || SYSTEM_ALLOCATE(guest, 1) != COMM_SUCCESS) {
        socket_close(&socket);
        return;
    }
    *guest = (struct guest){.next = place->newcomers, .key = key};
    place->newcomers = guest;
    connection_adopt(&guest->connection, socket);
}

static struct meeting *meeting_by_key(const struct rendezvous *place, struct key key) {
    struct meeting *meeting = place->meetings;
    while (meeting && (meeting->is_closed || !keys_equal(meeting->key, key)))
        meeting = meeting->next;
    return meeting;
}

static struct meeting *meeting_by_ticket(struct rendezvous *place, struct join *join) {
    if (!place->hosts) return NULL;
    /* A stand-in chooses only once all the meetings that are opened together are there. */
    if (booking_expects_rank_zero(place->contact.port)) join->has_turn = false;
    struct meeting *meeting = matching_find(place->meetings, join);
    if (meeting || join->rank != 0 || join->version != WIRE_VERSION) return meeting;
    if (meeting_create(&meeting, place->secret) != COMM_SUCCESS) return NULL;
    append_meeting(place, meeting);
    matching_open(place->meetings, meeting, join);
    return meeting;
}

/* A rank that names no job is let in, because launchers that use ssh drop the job's variables. */
static bool refuse_other_job(struct rendezvous *place, struct guest *guest,
                             const struct join *join) {
    if (!place->is_fixed || !*join->batch_job) return false;
    if (!*place->batch_job) memcpy(place->batch_job, join->batch_job, sizeof place->batch_job);
    if (strcmp(place->batch_job, join->batch_job) == 0) return false;
    struct notice refusal = {COMM_ERROR_USAGE, join->rank, ""};
    snprintf(refusal.text, sizeof refusal.text,
             "COMM_ID's port %d is in use by %s, but this rank belongs to %s. Ranks of different "
             "batch jobs join only if they share a COMM_SECRET. Give each job a port of its own, "
             "or set one COMM_SECRET in both if they are meant to join.",
             place->contact.port, place->batch_job, join->batch_job);
    connection_send(&guest->connection, MESSAGE_FAILURE, &refusal);
    guest->is_done = true;
    return true;
}

/* Gives the meeting that the guest has asked to join, or NULL. */
static struct meeting *hear_newcomer(struct rendezvous *place, struct guest *guest,
                                     struct message *message) {
    while (connection_receive(&guest->connection, &place->poller, message)) {
        if (message->type != MESSAGE_JOIN || guest->is_done) continue;
        if (refuse_other_job(place, guest, &message->join)) continue;
        struct meeting *meeting = place->is_fixed ? meeting_by_ticket(place, &message->join)
                                                  : meeting_by_key(place, guest->key);
        if (meeting) return meeting;
        connection_send(&guest->connection, MESSAGE_COME_AGAIN, NULL);
        guest->is_done = true;
    }
    guest->is_done |= guest->connection.state == CONNECTION_ENDED;
    return NULL;
}

static void serve_newcomers(struct rendezvous *place) {
    for (struct guest **at = &place->newcomers, *guest; (guest = *at);) {
        struct message message;
        struct meeting *meeting = hear_newcomer(place, guest, &message);
        if (meeting) {
            *at = guest->next;
            meeting_admit(meeting, guest, &message.join);
        } else if (guest->is_done && connection_is_flushed(&guest->connection)) {
            meeting_remove_guest(at);
        } else {
            at = &guest->next;
        }
    }
}

static void fail_those_under_way(struct rendezvous *place) {
    error_format("the rendezvous failed: %s", error_message());
    for (struct meeting *meeting = place->meetings; meeting; meeting = meeting->next)
        if (meeting->arrivals) meeting_fail(meeting, COMM_ERROR_REMOTE);
}

/* False when there is nothing left to do. */
static bool step(struct rendezvous *place) {
    if (place->is_fixed && !place->hosts) { /* the next rank 0 may be of another process */
        listener_close(place->listener);
        place->listener = NULL;
    }
    if (listener_step(place->listener, &place->poller) != COMM_SUCCESS) fail_those_under_way(place);
    serve_newcomers(place);
    for (struct meeting **at = &place->meetings, *meeting; (meeting = *at);) {
        if (meeting_step(meeting, &place->poller)) {
            at = &meeting->next;
        } else {
            *at = meeting->next;
            meeting_free(meeting);
            pthread_cond_broadcast(&changed);
        }
    }
    return place->meetings || place->hosts;
}

static void wait_for_news(struct rendezvous *place) {
    struct poller *poller = &place->poller;
    poller_watch(poller, place->wakeup, POLLIN);
    int passing = 0;
    for (const struct guest *guest = place->newcomers; guest; guest = guest->next, passing++)
        connection_watch(&guest->connection, poller);
    if (passing < place->passing_limit) listener_watch(place->listener, poller);
    for (const struct meeting *meeting = place->meetings; meeting; meeting = meeting->next)
        meeting_watch(meeting, poller);
    pthread_mutex_unlock(&lock);
    poller_wait(poller);
    if (poller_is_ready(poller, place->wakeup)) eventfd_read(place->wakeup, &(eventfd_t){0});
    pthread_mutex_lock(&lock);
}

static void free_place(struct rendezvous *place) {
    while (place->newcomers) meeting_remove_guest(&place->newcomers);
    listener_close(place->listener);
    poller_free(&place->poller);
    if (place->wakeup >= 0) close(place->wakeup);
    free(place);
}

static void *run(void *argument) {
    struct rendezvous *place = argument, **at = &places;
    pthread_mutex_lock(&lock);
    while (step(place)) wait_for_news(place);
    while (*at != place) at = &(*at)->next;
    *at = place->next;
    free_place(place);
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
    return NULL;
}

/* ---- Its users ---- */

static comm_result_t start(struct rendezvous *place) {
    place->passing_limit = socket_budget(16, MAX_PASSING);
    place->wakeup = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    if (place->wakeup < 0) return error_from_errno("cannot open an eventfd");
    struct listener_options options = {.secret = place->secret,
                                       .recognise = place->is_fixed ? NULL : recognise,
                                       .port_range = place->port_range,
                                       .only_listed = place->only_listed,
                                       .admit = admit,
                                       .context = place};
    COMM_TRY(listener_open(&place->listener, &place->contact, &options));
    pthread_t thread;
    COMM_TRY(system_start_thread(&thread, "comm-rendezvous", run, place));
    pthread_detach(thread);
    return COMM_SUCCESS;
}

static bool has_same_addresses(const struct rendezvous *a, const struct rendezvous *b) {
    return a->only_listed == b->only_listed &&
           (!a->only_listed ||
            memcmp(a->contact.addresses, b->contact.addresses, sizeof a->contact.addresses) == 0);
}

/* Shares a rendezvous that listens as `wanted` would, or starts one. The caller gives it something
 * to do before it lets go of the lock. */
static comm_result_t find_or_start(struct rendezvous **found, const struct rendezvous *wanted) {
    for (struct rendezvous *place = places; (*found = place); place = place->next)
        if (place->listener && place->is_fixed == wanted->is_fixed &&
            place->contact.machine == wanted->contact.machine &&
            keys_equal(place->secret, wanted->secret) && has_same_addresses(place, wanted) &&
            memcmp(place->port_range, wanted->port_range, sizeof place->port_range) == 0)
            return COMM_SUCCESS;
    struct rendezvous *place;
    COMM_TRY(SYSTEM_ALLOCATE(place, 1));
    *place = *wanted;
    comm_result_t result = start(place);
    if (result != COMM_SUCCESS) {
        free_place(place);
        return result;
    }
    place->next = places;
    *found = places = place;
    return COMM_SUCCESS;
}

static comm_result_t explain(comm_result_t result) {
    if (result == COMM_SUCCESS) return result;
    return error_set(result, "cannot open the rendezvous: %s", error_message());
}

static comm_result_t invite(struct invitation *invitation, const struct settings *settings) {
    struct contact *contact = &invitation->contact;
    COMM_TRY(system_random(&invitation->key, sizeof invitation->key));
    struct interfaces interfaces;
    COMM_TRY(interfaces_list(&interfaces, settings->socket_ifname));
    COMM_TRY(contact_create(contact, &interfaces));
    contact->salt = 0; /* an id has no room for it */
    struct meeting *meeting;
    COMM_TRY(meeting_create(&meeting, invitation->key));
    struct rendezvous *place,
        wanted = {.contact = *contact, .only_listed = *settings->socket_ifname};
    memcpy(wanted.port_range, settings->port_range, sizeof wanted.port_range);
    pthread_mutex_lock(&lock);
    comm_result_t result = find_or_start(&place, &wanted);
    if (result == COMM_SUCCESS) {
        append_meeting(place, meeting);
        contact->name = place->contact.name;
        contact->port = place->contact.port;
    } else {
        meeting_free(meeting);
    }
    pthread_mutex_unlock(&lock);
    return result;
}

comm_result_t rendezvous_invite(struct invitation *invitation, const struct settings *settings) {
    return explain(invite(invitation, settings));
}

/* Whether `host` means loopback on every host. A host's own name does not, even where that host
 * resolves it to a loopback address, as Debian does with 127.0.1.1. */
static bool is_loopback_everywhere(const char *host, const union address *addresses, int count) {
    for (int i = 0; i < count; i++)
        if (!address_is_loopback(&addresses[i])) return false;
    bool is_numeric = strchr(host, ':') || !host[strspn(host, "0123456789.")];
    return is_numeric || strcasestr(host, "localhost") || strcasecmp(host, "ip6-loopback") == 0;
}

/* Chooses where to listen. COMM_ID's own addresses are always included, since that is where the
 * ranks come. */
static void choose_addresses(struct rendezvous *wanted, const struct invitation *invitation,
                             const char *allowed_interfaces) {
    union address named[CONTACT_MAX_ADDRESSES];
    int count = contact_addresses(&invitation->contact, named);
    for (int i = 0; i < count; i++)
        contact_add_address(&wanted->contact, address_as_destination(named[i]));
    bool is_loopback = is_loopback_everywhere(invitation->host, named, count);
    wanted->only_listed = is_loopback || *allowed_interfaces;
    /* A rank 0 whose setting matches nothing has failed, and listens only to tell the others. */
    struct interfaces interfaces;
    if (is_loopback || !*allowed_interfaces || interfaces_list(&interfaces, allowed_interfaces))
        return;
    for (int i = 0; i < interfaces.count; i++)
        contact_add_address(&wanted->contact, interfaces.list[i].address);
}

comm_result_t rendezvous_host(const struct invitation *invitation, const char *allowed_interfaces,
                              const char batch_job[BATCH_JOB_NAME_BYTES]) {
    int port = invitation->contact.port;
    struct rendezvous *place, wanted = {.contact = {.name = invitation->contact.name, .port = port},
                                        .port_range = {port, port},
                                        .is_fixed = true,
                                        .secret = invitation->key};
    wanted.contact.machine = contact_machine();
    memcpy(wanted.batch_job, batch_job, sizeof wanted.batch_job);
    choose_addresses(&wanted, invitation, allowed_interfaces);
    pthread_mutex_lock(&lock);
    comm_result_t result = find_or_start(&place, &wanted);
    if (result == COMM_SUCCESS) place->hosts++;
    pthread_cond_broadcast(&changed); /* one that was winding up may now go on */
    pthread_mutex_unlock(&lock);
    return explain(result);
}

static bool is_place_of(const struct rendezvous *place, const struct invitation *invitation) {
    return place->contact.name == invitation->contact.name &&
           (!place->is_fixed || (keys_equal(place->secret, invitation->key) &&
                                 place->contact.machine == contact_machine()));
}

static bool is_meeting_of(const struct meeting *meeting, const struct invitation *invitation) {
    if (!meeting->is_fixed) return keys_equal(meeting->secret, invitation->key);
    return meeting->is_rank_zero_local && ticket_equal(meeting->ticket, invitation->ticket);
}

static bool is_winding_up(const struct invitation *invitation) {
    for (const struct rendezvous *place = places; place; place = place->next) {
        if (!is_place_of(place, invitation)) continue;
        if (place->is_fixed && !place->hosts) return true;
        for (const struct meeting *meeting = place->meetings; meeting; meeting = meeting->next)
            if (meeting->stop_ms != NEVER && is_meeting_of(meeting, invitation)) return true;
    }
    return false;
}

/* The newest, which is the one that listens. */
static struct rendezvous *place_of(const struct invitation *invitation) {
    struct rendezvous *place = places;
    while (place && !is_place_of(place, invitation)) place = place->next;
    return place;
}

void rendezvous_release(const struct invitation *invitation) {
    pthread_mutex_lock(&lock);
    struct rendezvous *place = place_of(invitation);
    bool is_last_host = place && place->is_fixed && --place->hosts == 0;
    for (struct meeting *meeting = place ? place->meetings : NULL; meeting; meeting = meeting->next)
        if (is_last_host ||
            (is_meeting_of(meeting, invitation) && (meeting->is_fixed || meeting->is_closed)))
            meeting_stop(meeting);
    if (place) eventfd_write(place->wakeup, 1);
    while (is_winding_up(invitation)) pthread_cond_wait(&changed, &lock);
    pthread_mutex_unlock(&lock);
}

void rendezvous_abandon(const struct invitation *invitation, const char *reason) {
    pthread_mutex_lock(&lock);
    struct rendezvous *place = place_of(invitation);
    for (struct meeting *meeting = place ? place->meetings : NULL; meeting; meeting = meeting->next)
        if (is_meeting_of(meeting, invitation)) meeting_abandon(meeting, reason);
    if (place) eventfd_write(place->wakeup, 1);
    pthread_mutex_unlock(&lock);
}
