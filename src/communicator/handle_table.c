#include "communicator/handle_table.h"
#include "base/system.h"
#include "communicator/state.h"
#include <string.h>

enum {
    PLACES = 1 << 16,
    /* Frameworks abort twice, and poll a handle that another thread is closing. So a communicator's
     * memory is never freed, and is reused only after this many others have been closed. */
    QUARANTINE = 32,
};

#define INHERITED                                                                                  \
    "the communicator belongs to the process that forked this one. A child must create its own."

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct comm *_Atomic table[PLACES];
static unsigned used_places, inherited_places;
static struct comm *oldest_retired, **newest_retired = &oldest_retired;
static int retired_count;

static unsigned place_of(comm_t handle) { return (uintptr_t)handle % PLACES; }

static void lock_table(void) { pthread_mutex_lock(&lock); }
static void unlock_table(void) { pthread_mutex_unlock(&lock); }

/* A group that was open at the fork holds communicators by address. The failure keeps their calls
 * from starting, and the reference keeps the child from releasing what is the parent's. */
static void disown_all_in_child(void) {
    for (; inherited_places < used_places; inherited_places++) {
        struct comm *comm = table[inherited_places];
        comm->references++;
        memcpy(comm->failure.message, INHERITED, sizeof INHERITED);
        comm->failure.claimed = true;
        comm->failure.result = COMM_ERROR_USAGE;
    }
    oldest_retired = NULL;
    newest_retired = &oldest_retired;
    retired_count = 0;
    unlock_table();
}

static void watch_forks(void) { pthread_atfork(lock_table, unlock_table, disown_all_in_child); }

static comm_result_t take_place(struct comm **taken, unsigned *place) {
    if (retired_count > QUARANTINE) {
        *taken = oldest_retired;
        *place = place_of(oldest_retired->handle);
        oldest_retired = oldest_retired->next;
        retired_count--;
        return COMM_SUCCESS;
    }
    if (used_places == PLACES)
        return error_set(COMM_ERROR_SYSTEM, "a process can have at most %d communicators at a time",
                         PLACES - QUARANTINE);
    COMM_TRY(SYSTEM_ALLOCATE(*taken, 1));
    *place = used_places++;
    table[*place] = *taken;
    return COMM_SUCCESS;
}

comm_result_t handle_table_add(comm_t *added) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    uintptr_t random;
    COMM_TRY(system_random(&random, sizeof random));
    struct comm *comm;
    unsigned place;
    lock_table();
    comm_result_t result = take_place(&comm, &place);
    unlock_table();
    COMM_TRY(result);
    /* It is not NULL, and is positive for languages that keep it as a signed integer. */
    comm->handle = (comm_t)((random / 2 / PLACES | 1) * PLACES + place);
    size_t kept_bytes = offsetof(struct comm, initialising);
    memset((char *)comm + kept_bytes, 0, sizeof *comm - kept_bytes);
    comm->closed = false;
    *added = comm;
    return COMM_SUCCESS;
}

void handle_table_retire(comm_t comm) {
    lock_table();
    comm->next = NULL;
    *newest_retired = comm;
    newest_retired = &comm->next;
    retired_count++;
    unlock_table();
}

comm_t handle_table_handle_at(unsigned place) {
    return place < PLACES && table[place] ? table[place]->handle : NULL;
}

bool handle_table_is_inherited(const struct comm *comm) {
    return place_of(comm->handle) < inherited_places;
}

comm_result_t handle_table_find(comm_t handle, comm_t *found) {
    *found = NULL;
    if (!handle) return error_null("communicator");
    struct comm *comm = table[place_of(handle)];
    if (!comm || comm->handle != handle)
        return error_set(COMM_ERROR_ARGUMENT,
                         "%p is no communicator of this process: it was destroyed, comes from "
                         "another process, or was never set",
                         (void *)handle);
    if (handle_table_is_inherited(comm)) return error_set(COMM_ERROR_USAGE, INHERITED);
    *found = comm;
    return COMM_SUCCESS;
}
