/* Which pumps get a turn in a pass.
 *
 * The collectives' links are few, and always listed. Those of sends may number thousands, so each
 * is listed only while it is busy. Kernels tell nobody what they publish, so every pass also visits
 * a few of the unlisted ones, the more the less else there is to do. */
#include "transport/net/proxy/connection.h"

#include "base/system.h"
#include <sys/param.h>

enum {
    BUSY_PASSES = 2048, /* for which a receiving end that has moved is looked at in each */
    QUIET_INTERVAL = 8, /* and the passes between two looks after that */
    /* A quiet link of sends stays listed for so many passes, of which one that serves a collective
     * counts as many. */
    LISTED_AGE = 256,
    COLLECTIVE_AGE = 32,
    FEWEST_VISITS = 2,
    MOST_VISITS = 16,
    IDLE_PASSES_A_VISIT = 16,
    VISIT_EVERY_NS = 1000, /* on top of those, which makes up for a nap */
};

#define PEEK(word) atomic_load_explicit(&(word), memory_order_relaxed)
#define POKE(word, value) atomic_store_explicit(&(word), value, memory_order_relaxed)

static bool serves_collectives(const struct pump *pump) {
    return pump->link.channel < pump->all->owner.plan->channels;
}

static void list(struct pump *pump) {
    struct pumps *pumps = pump->all;
    POKE(pump->busy_at_age, PEEK(pumps->age));
    if (PEEK(pump->is_listed)) return;
    pthread_mutex_lock(&pumps->list_lock);
    if (!atomic_exchange(&pump->is_listed, true)) {
        pump->next_listed = pumps->listed;
        pumps->listed = pump;
        pumps->unlisted_count--;
    }
    pthread_mutex_unlock(&pumps->list_lock);
}

static bool is_stale(const struct pump *pump, uint64_t age) {
    return PEEK(pump->busy_at_age) + LISTED_AGE < age && !serves_collectives(pump) &&
           pump->state == PUMP_RUNNING && !pump->wanted;
}

/* A pump keeps its `next_listed`, for a thread that is just there. */
static void unlist_stale(struct pumps *pumps, uint64_t age) {
    if (pthread_mutex_trylock(&pumps->list_lock) != 0) return;
    for (struct pump *_Atomic *place = &pumps->listed, *pump; (pump = *place);) {
        if (is_stale(pump, age)) {
            *place = pump->next_listed;
            pump->is_listed = false;
            pumps->unlisted_count++;
        } else {
            place = &pump->next_listed;
        }
    }
    pthread_mutex_unlock(&pumps->list_lock);
}

void pump_want(struct pump *pump) {
    if (!pump->link.sending) POKE(pump->wanted, true);
    list(pump);
}

comm_result_t pumps_add(struct pumps *pumps, const struct network_link *link, struct pump **added) {
    if (link->payload_dma_buf >= 0 && !(pumps->carrier.traits & COMM_TRANSPORT_DMA_BUF))
        return error_set(COMM_ERROR_INTERNAL, "%s cannot reach GPU memory",
                         pumps->carrier.table->name);
    struct pump *pump;
    COMM_TRY(SYSTEM_ALLOCATE(pump, 1));
    pump_open(pump, pumps, link);
    /* The sender dials, so that it need not wait for the receiver to add its end. */
    comm_result_t result = link->sending ? bootstrap_dial(pumps->owner.peers, link->peer,
                                                          link->channel, pump_path(pump, 0))
                                         : COMM_SUCCESS;
    if (result != COMM_SUCCESS) {
        free(pump);
        return result;
    }
    pump->older = pumps->newest;
    pumps->newest = *added = pump;
    pumps->unlisted_count++;
    list(pump);
    return COMM_SUCCESS;
}

void pumps_destroy(struct pumps *pumps) {
    for (struct pump *pump = pumps->newest, *older; pump; pump = older) {
        older = pump->older;
        pump_close(pump);
        free(pump);
    }
    pumps->newest = pumps->listed = pumps->next_visited = NULL;
    pumps->unlisted_count = 0;
}

/* Asking a transport costs a call for each link, and most links serve only large operations. */
static bool is_due(const struct pump *pump, uint64_t pass) {
    return pump->link.channel == 0 || !serves_collectives(pump) ||
           pass - pump->moved_in_pass < BUSY_PASSES ||
           (pass + pump->link.channel) % QUIET_INTERVAL == 0;
}

/* `pass` is zero unless it is over all receivers. */
static bool has_work(const struct pump *pump, uint64_t pass) {
    if (!pump_has_connected(pump)) return system_now_ns() >= pump->not_before_ns;
    if (pump->link.sending) return pump_has_unsent(pump);
    return (pump->wanted || (pass && is_due(pump, pass))) &&
           fifo_has_room(__atomic_load_n(pump->link.end.credit, __ATOMIC_ACQUIRE), pump->done,
                         pump->ring.depth);
}

static bool offer_turn(struct pump *pump, uint64_t pass) {
    if (pump->locked || !has_work(pump, pass) || !pump_try_lock(pump)) return false;
    bool is_needed = pump->link.sending || pump->wanted, moved = pump_take_turn(pump);
    if (moved && pass) pump->moved_in_pass = pass;
    pump_unlock(pump);
    if ((moved || is_needed || pump->state != PUMP_RUNNING) && !serves_collectives(pump))
        list(pump);
    return moved;
}

static int64_t count_visits(struct pumps *pumps) {
    /* The host engine names every link that it uses. */
    if (!pumps->owner.threaded) return 1;
    int64_t now_ns = system_now_ns(), passed_ns = now_ns - PEEK(pumps->visited_ns);
    POKE(pumps->visited_ns, now_ns);
    return MIN(FEWEST_VISITS + PEEK(pumps->idle_passes) / IDLE_PASSES_A_VISIT, MOST_VISITS) +
           MAX(passed_ns, 0) / VISIT_EVERY_NS;
}

/* Where one has work, as in an all-to-all, its neighbours are likely to. */
static bool visit_unlisted(struct pumps *pumps, uint64_t pass) {
    bool moved = false;
    struct pump *first = pumps->next_visited;
    if (!first) first = pumps->newest;
    struct pump *pump = first;
    for (int64_t visits = count_visits(pumps); visits > 0; visits--) {
        if (!PEEK(pump->is_listed) && offer_turn(pump, pass)) {
            moved = true;
            visits += MOST_VISITS;
        }
        pump = pump->older ? pump->older : pumps->newest;
        if (pump == first) break;
    }
    atomic_store_explicit(&pumps->next_visited, pump, memory_order_release);
    return moved;
}

bool pumps_run(struct pumps *pumps, bool all_receivers) {
    if (failure_result(pumps->owner.failure) != COMM_SUCCESS) return false;
    uint64_t pass = all_receivers ? ++pumps->passes : 0, age = PEEK(pumps->age), aging = 1;
    bool moved = false, has_stale = false;
    for (struct pump *pump = pumps->listed; pump; pump = pump->next_listed) {
        if (!offer_turn(pump, pass)) {
            has_stale |= is_stale(pump, age);
            continue;
        }
        moved = true;
        if (serves_collectives(pump)) aging = COLLECTIVE_AGE;
    }
    if (has_stale) unlist_stale(pumps, age);
    if (PEEK(pumps->unlisted_count) > 0) moved |= visit_unlisted(pumps, pass);
    POKE(pumps->age, age + aging);
    POKE(pumps->idle_passes, moved ? 0 : PEEK(pumps->idle_passes) + 1);
    return moved;
}
