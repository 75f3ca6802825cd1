#include "links.h"
#include "../driver/collective.h"
#include "../driver/contender.h"
#include "../driver/fatal.h"
#include "../driver/workload.h"
#include "base/system.h"
#include "base/text.h"
#include "checks.h"
#include "progress.h"
#include <math.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

enum {
    PARTNER_HOSTS = 3, /* Each NIC is tried with its twins on this many other hosts. */
    /* Other work on the machine can only slow a try, so the best counts. A link that looks slow
     * gets further tries, spread over a few seconds. */
    TRIES = 5,
    FURTHER_TRIES = 15,
    PAUSE_US = 100 * 1000,
    GPU_MESSAGE_BYTES = 64 << 20,
    HOST_MESSAGE_BYTES = 4 << 20,
    GPU_MESSAGES = 4,
};

void links_find_ranks(struct session *session) {
    struct health *health = &session->health;
    struct health_rank own = {0};
    char host[HEALTH_NAME_BYTES] = "";
    const char *host_id = getenv("COMM_HOST_ID");
    gethostname(host, sizeof host - 1);
    text_append_printable(own.host_name, sizeof own.host_name,
                          host_id && *host_id ? host_id : host);
    internals_describe_rank(session_world(session), session->worker->first_rank, &own);
    health->nranks = session->worker->nranks;
    health->ranks = allocate_or_die(health->nranks, sizeof own);
    _Static_assert(sizeof own <= TEAM_MESSAGE_BYTES, "a rank is described in one message");
    team_gather(session->worker->member, &own, health->ranks, sizeof own);
    for (int rank = 0; rank < health->nranks; rank++)
        health->hosts = MAX(health->hosts, health->ranks[rank].host + 1);
}

/* ---- Which links ---- */

struct hosts {
    int *sizes, *ranks; /* The second has a row of `largest` for each host. */
    int largest;
};

static int rank_at(const struct hosts *hosts, int host, int local_index) {
    return hosts->ranks[host * hosts->largest + local_index % hosts->sizes[host]];
}

static struct hosts list_hosts(const struct health *health) {
    struct hosts hosts = {.sizes = allocate_or_die(health->hosts, sizeof(int))};
    for (int rank = 0; rank < health->nranks; rank++) {
        hosts.sizes[health->ranks[rank].host]++;
        hosts.largest = MAX(hosts.largest, health->ranks[rank].local_index + 1);
    }
    hosts.ranks = allocate_or_die((size_t)health->hosts * hosts.largest, sizeof(int));
    for (int rank = 0; rank < health->nranks; rank++)
        hosts.ranks[health->ranks[rank].host * hosts.largest + health->ranks[rank].local_index] =
            rank;
    return hosts;
}

/* Emulated hosts share one machine, so there each link has a round to itself. */
static void add_link(struct session *session, struct health_link link) {
    struct health *health = &session->health;
    struct twin_group group = internals_describe_link(session_world(session), &link);
    if (group.level == LEVEL_WITHIN_GPU && !group.is_judged) return;
    while (link.group < health->group_count &&
           (strcmp(health->groups[link.group].name, group.name) != 0 ||
            health->groups[link.group].is_judged != group.is_judged))
        link.group++;
    if (link.group == MAX_TWIN_GROUPS) fatal(STATUS_FAILED, "there are too many kinds of link");
    health->groups[link.group] = group;
    health->group_count = MAX(health->group_count, link.group + 1);
    if (session->worker->hosts < health->hosts) link.round = health->link_count;
    health->links[health->link_count++] = link;
}

/* Whom a host meets on one day of a round-robin tournament. The result may be no host. */
static int opponent(int host, int day, int hosts) {
    int circle = (hosts - 1) | 1, other = (2 * day - host + circle) % circle;
    return host == circle ? day : other == host ? circle : other;
}

/* A host has one link in each round, so that its links do not compete for PCIe or a NIC. */
static void list_links(struct session *session, const struct hosts *hosts) {
    int count = session->health.hosts, largest = hosts->largest, round = 0;
    session->health.links = allocate_or_die((size_t)count * largest * (largest + PARTNER_HOSTS),
                                            sizeof(struct health_link));
    for (int i = 0; i < largest; i++)
        for (int j = i; j < largest; j++, round++)
            for (int host = 0; host < count; host++)
                if (j < hosts->sizes[host])
                    add_link(session,
                             (struct health_link){rank_at(hosts, host, i), rank_at(hosts, host, j),
                                                  .round = round});
    for (int day = 0; day < MIN(PARTNER_HOSTS, (count - 1) | 1); day++)
        for (int i = 0; i < largest; i++, round++)
            for (int host = 0; host < count; host++) {
                int other = opponent(host, day, count);
                if (other > host && other < count &&
                    i < MAX(hosts->sizes[host], hosts->sizes[other]))
                    add_link(session,
                             (struct health_link){rank_at(hosts, host, i), rank_at(hosts, other, i),
                                                  .round = round});
            }
    /* With two hosts, only a link to another rail can tell which end of a rail is slow. */
    for (int i = 0; count == 2 && largest > 1 && i < largest; i++, round++)
        add_link(session, (struct health_link){rank_at(hosts, 0, i), rank_at(hosts, 1, i + 1),
                                               .round = round, .only_exonerates = true});
}

/* ---- Measuring ---- */

struct outcome {
    double gigabytes_s;
    uint64_t wrong;
};

static void exchange(struct session *session, const struct call *call, int peer, int messages) {
    comm_t comm = session_world(session);
    comm_stream_t stream = session->worker->devices->stream;
    for (int i = 0; i < messages; i++) {
        device_require(comm_group_start());
        device_require(comm_send(call->send, call->count, call->type, peer, comm, stream));
        device_require(comm_recv(call->recv, call->count, call->type, peer, comm, stream));
        device_require(comm_group_end());
    }
    contender_wait(session->contenders);
}

/* The first try checks the data. A short message first brings the two ranks together. */
static struct outcome try_link(struct session *session, const struct health_link *link) {
    struct worker *worker = session->worker;
    bool on_gpu = worker_on_gpu(worker), is_first = worker->first_rank == link->a;
    int peer = is_first ? link->b : link->a, messages = on_gpu ? GPU_MESSAGES : 1;
    size_t bytes = MIN(on_gpu ? GPU_MESSAGE_BYTES : HOST_MESSAGE_BYTES, session->largest_bytes);
    struct call call = {SEND_RECV, COMM_FLOAT32, .rank = !is_first,
                        .nranks = link->a == link->b ? 1 : 2, .count = bytes / sizeof(float)};
    workload_place(&call, worker->buffers->send, worker->buffers->recv);
    watchdog_activity("sending between ranks %d and %d", link->a, link->b);
    uint64_t input_set = link->round;
    if (link->tries == 0) workload_prepare(worker->devices, &call, input_set);
    struct call brief = call;
    brief.count = 1;
    exchange(session, &brief, peer, 1);
    int64_t start_ns = system_machine_ns();
    exchange(session, &call, peer, messages);
    double gigabytes_s = (double)bytes * messages / (double)(system_machine_ns() - start_ns);
    return (struct outcome){
        gigabytes_s, link->tries ? 0 : workload_count_wrong(worker->devices, &call, input_set)};
}

/* The end that starts first waits for the whole transfer, so the slower figure is the true one. */
static void run_round(struct session *session, struct health_link *first, struct health_link *end,
                      bool only_slow, struct outcome *outcomes) {
    struct outcome own = {0};
    int rank = session->worker->first_rank, wanted = 0;
    for (const struct health_link *link = first; link < end; link++) {
        if (only_slow && !link->is_slow) continue;
        wanted++;
        if (link->a == rank || link->b == rank) own = try_link(session, link);
    }
    if (wanted == 0) return;
    team_gather(session->worker->member, &own, outcomes, sizeof own);
    for (struct health_link *link = first; link < end; link++) {
        if (only_slow && !link->is_slow) continue;
        const struct outcome *a = &outcomes[link->a], *b = &outcomes[link->b];
        link->gigabytes_s = fmax(link->gigabytes_s, fmin(a->gigabytes_s, b->gigabytes_s));
        link->wrong += a->wrong + (a == b ? 0 : b->wrong);
        link->tries++;
    }
}

/* Gives whether any link looks slow afterwards. */
static bool run_pass(struct session *session, bool only_slow) {
    struct health *health = &session->health;
    struct outcome *outcomes = allocate_or_die(health->nranks, sizeof *outcomes);
    struct health_link *last = health->links + health->link_count;
    for (struct health_link *first = health->links, *end = first; first < last; first = end) {
        while (end < last && end->round == first->round) end++;
        run_round(session, first, end, only_slow, outcomes);
    }
    free(outcomes);
    health_compare(health);
    bool has_slow = false;
    for (int i = 0; i < health->link_count; i++) has_slow |= health->links[i].is_slow;
    return has_slow;
}

static void record_wrong_links(struct session *session) {
    uint64_t before = session->wrong;
    for (int i = 0; i < session->health.link_count; i++) {
        const struct health_link *link = &session->health.links[i];
        char name[CHECK_NAME_BYTES] = "";
        text_append(name, sizeof name, "the link between rank %d on %s and rank %d on %s", link->a,
                    session->health.ranks[link->a].host_name, link->b,
                    session->health.ranks[link->b].host_name);
        if (link->wrong) checks_record(session, name, link->wrong);
    }
    if (session->wrong == before) checks_record(session, "the data on every link", 0);
}

void links_measure(struct session *session) {
    struct hosts hosts = list_hosts(&session->health);
    list_links(session, &hosts);
    free(hosts.sizes);
    free(hosts.ranks);
    collective_load(session->contenders, &(struct call){SEND_RECV, COMM_FLOAT32, .nranks = 2});
    bool has_slow = false;
    for (int pass = 0; pass < TRIES + (has_slow ? FURTHER_TRIES : 0); pass++) {
        progress_show(session, "timing links", MIN(pass, TRIES - 1) / (double)TRIES);
        if (pass >= TRIES) system_sleep_us(PAUSE_US);
        has_slow = run_pass(session, pass >= TRIES);
    }
    record_wrong_links(session);
    health_judge(&session->health);
}
