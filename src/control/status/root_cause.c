#include "control/status/root_cause.h"
#include "control/describe.h"
#include <stdlib.h>

enum {
    LASTING_MS = 200,    /* A rank whose waits are shorter than this counts as working. */
    FULL_PERMILLE = 750, /* Beyond this share, the rest of a GPU may be too scattered to use. */
    LAST_HOP_BYTES = 40,
};

/* The search is breadth-first, so the nearest of several equal root causes is named. */
struct search {
    struct status_client *client;
    struct status_member *last_queued;
    enum root_cause_kind root;
    struct status_member *member;
    const struct status_rank *waiter; /* This rank waits directly for `member`. */
    int wait_kind;
};

int root_cause_longest_wait(const struct rank_report *report) {
    int longest = -1;
    for (int kind = 0; report && kind < REPORT_WAIT_KINDS; kind++)
        if (journal_wait_ms(report->waits[kind]) >
            (longest < 0 ? 0 : journal_wait_ms(report->waits[longest])))
            longest = kind;
    return longest;
}

static struct operation latest_of(const struct rank_report *report) {
    struct operation latest;
    journal_unpack_entry(report->latest, &latest);
    return latest;
}

static struct status_rank *awaited_by(const struct status_rank *place, int kind) {
    return &place->group
                ->ranks[journal_wait_peer(place->report->waits[kind]) % place->group->nranks];
}

void root_cause_describe_wait(const struct status_rank *place, int kind, char *text, size_t bytes) {
    struct operation latest = latest_of(place->report);
    const struct status_member *peer = awaited_by(place, kind)->member;
    if (kind == WAIT_COLLECTIVE)
        describe_operation(&latest, text, bytes);
    else if (kind == WAIT_GATHER)
        text_append(text, bytes, "init, split, grow, suspend or a window's creation");
    else if (kind == WAIT_MEMBERSHIP)
        text_append(text, bytes, place->report->is_growing ? "a grow" : "a shrink");
    else if (kind == WAIT_INIT)
        text_append(text, bytes, "the init of a communicator of %d ranks", place->group->nranks);
    else
        text_append(text, bytes, "%s job rank %d", describe_peer_wait(kind),
                    peer ? peer->identity.job_rank : NO_RANK);
    if (kind != WAIT_INIT) text_append(text, bytes, " on %s", place->report->label);
}

static bool lasts(const struct status_rank *place, int kind) {
    return place->report && journal_wait_ms(place->report->waits[kind]) >= LASTING_MS;
}

static bool waits_at_all(const struct status_member *member) {
    for (const struct status_rank *place = member->ranks; place; place = place->next)
        for (int kind = 0; kind < REPORT_WAIT_KINDS; kind++)
            if (lasts(place, kind)) return true;
    return false;
}

static void propose(struct search *search, enum root_cause_kind root, struct status_member *member,
                    const struct status_rank *waiter, int kind) {
    if (root <= search->root) return;
    search->root = root;
    search->member = member;
    search->waiter = waiter;
    search->wait_kind = kind;
}

static void note_blocker(const struct status_rank *waiter, int kind,
                         struct status_member *blocker) {
    if (waiter->member->blocker) return;
    waiter->member->blocker = blocker;
    waiter->member->waits_in = waiter;
    waiter->member->wait_kind = kind;
}

static void follow(struct search *search, const struct status_rank *waiter, int kind,
                   struct status_member *blocker) {
    enum process_state state = blocker->process->state;
    note_blocker(waiter, kind, blocker);
    if (state == PROCESS_SILENT || state == PROCESS_GONE) {
        propose(search, state == PROCESS_GONE ? ROOT_GONE : ROOT_SILENT, blocker, waiter, kind);
    } else if (state == PROCESS_ANSWERED && !waits_at_all(blocker)) {
        propose(search, ROOT_ABSENT, blocker, waiter, kind);
    } else if (state == PROCESS_ANSWERED && !blocker->is_visited) {
        blocker->is_visited = true;
        search->last_queued = search->last_queued->queued = blocker;
    }
}

bool root_cause_is_behind(const struct rank_report *report, const struct rank_report *waiter,
                          int kind) {
    return kind == WAIT_GATHER ? report->gathers < waiter->gathers
                               : latest_of(report).sequence < latest_of(waiter).sequence;
}

static bool is_missing(const struct status_rank *place, const struct rank_report *waiter,
                       int kind) {
    return place->report ? root_cause_is_behind(place->report, waiter, kind)
                         : place->member != NULL;
}

/* All ranks that wait in one collective miss the same ranks, so only the first of them follows more
 * than one. */
static void follow_collective(struct search *search, const struct status_rank *waiter, int kind) {
    struct status_group *group = waiter->group;
    uint64_t wait = kind == WAIT_GATHER ? ~0ULL : latest_of(waiter->report).sequence;
    bool is_first = group->followed_wait != wait, misses_any = false;
    group->followed_wait = wait;
    if (is_first) status_client_ask_ranks(search->client, group, 0, group->nranks);
    for (int rank = 0; rank < group->nranks && (is_first || !misses_any); rank++) {
        if (!is_missing(&group->ranks[rank], waiter->report, kind)) continue;
        misses_any = true;
        follow(search, waiter, kind, group->ranks[rank].member);
    }
    if (!misses_any) propose(search, ROOT_STUCK, waiter->member, waiter, kind);
}

static void follow_peer(struct search *search, const struct status_rank *waiter, int kind) {
    struct status_rank *peer = awaited_by(waiter, kind);
    int opposite = kind == WAIT_SEND ? WAIT_RECEIVE : WAIT_SEND;
    status_client_ask_ranks(search->client, waiter->group, peer - waiter->group->ranks, 1);
    if (kind != WAIT_SIGNAL && lasts(peer, opposite) && awaited_by(peer, opposite) == waiter)
        propose(search, ROOT_STUCK, waiter->member, waiter, kind);
    else if (peer->member)
        follow(search, waiter, kind, peer->member);
}

static bool waits_in(const struct status_rank *place, int kind) {
    return place->report && place->report->waits[kind];
}

/* Some ranks of a shrink or a grow know who is missing, and the others only wait for those. */
static void follow_membership(struct search *search, const struct status_rank *waiter) {
    struct status_group *group = waiter->group;
    status_client_ask_ranks(search->client, group, 0, group->nranks);
    for (const struct status_rank *place = group->ranks; place < group->ranks + group->nranks;
         place++) {
        if (!waits_in(place, WAIT_MEMBERSHIP)) continue;
        const struct status_rank *awaited = awaited_by(place, WAIT_MEMBERSHIP);
        if (!awaited->member || waits_in(awaited, WAIT_MEMBERSHIP)) continue;
        follow(search, waiter, WAIT_MEMBERSHIP, awaited->member);
        return;
    }
}

/* The rank of an init whose process has made the id, and so knows who is absent; or NULL. */
static const struct status_rank *find_id_maker(const struct status_group *init) {
    for (const struct status_rank *place = init->ranks; place < init->ranks + init->nranks; place++)
        if (place->report && *place->report->text) return place;
    return NULL;
}

static bool numbers_alike(const struct status_group *init, const struct status_group *older) {
    if (older->is_in_init || older->nranks != init->nranks) return false;
    for (int rank = 0; rank < init->nranks; rank++)
        if (init->ranks[rank].member && init->ranks[rank].member != older->ranks[rank].member)
            return false;
    return true;
}

/* An absent rank is known only by its number. But a second init mostly has the ranks of a first. */
static void follow_init(struct search *search, const struct status_rank *waiter) {
    const struct status_group *init = waiter->group;
    for (const struct status_rank *place = waiter->member->ranks; place; place = place->next) {
        struct status_group *older = place->group;
        if (older->is_in_init || older->nranks != init->nranks) continue;
        status_client_ask_ranks(search->client, older, 0, older->nranks);
        if (!numbers_alike(init, older) || !place->report || place->report->trouble_s > 0) continue;
        for (int rank = 0; rank < init->nranks; rank++) {
            if (init->ranks[rank].member || !older->ranks[rank].member) continue;
            follow(search, waiter, WAIT_INIT, older->ranks[rank].member);
            return;
        }
    }
    propose(search, ROOT_ABSENT, NULL, waiter, WAIT_INIT);
}

static void follow_waits(struct search *search, const struct status_rank *place) {
    for (int kind = 0; kind < REPORT_WAIT_KINDS; kind++) {
        if (!lasts(place, kind)) continue;
        if (wait_is_for_peer(kind))
            follow_peer(search, place, kind);
        else if (kind == WAIT_MEMBERSHIP)
            follow_membership(search, place);
        else if (kind == WAIT_INIT)
            follow_init(search, place);
        else
            follow_collective(search, place, kind);
    }
}

static bool is_held_up(const struct status_member *member, const struct status_group *group) {
    for (const struct status_rank *place = member->ranks; place; place = place->next)
        if (place->group == group && place->report && place->report->is_held_up) return true;
    return false;
}

/* The share of a member's GPU that is held by waiting kernels, of any rank that the member's own
 * communicators show to be on that GPU. */
static unsigned count_held_permille(struct status_client *client,
                                    const struct status_member *member) {
    for (const struct status_rank *place = member->ranks; place; place = place->next)
        status_client_want_members(client, place->group);
    status_client_run(client);
    for (const struct status_member *other = client->members; other; other = other->next)
        if (other->identity.gpu == member->identity.gpu)
            status_client_want_process(client, other->process);
    status_client_run(client);
    unsigned permille = 0;
    for (const struct status_member *other = client->members; other; other = other->next)
        for (const struct status_rank *place = other->ranks; place; place = place->next)
            if (place->report && other->identity.gpu == member->identity.gpu)
                permille += place->report->gpu_permille;
    return permille;
}

/* If there is no other root cause, every rank that was reached waits for another that waits. */
static void describe_deadlock(struct root_cause *cause, struct status_member *member, size_t room) {
    for (; member && !member->is_on_path; member = member->blocker) member->is_on_path = true;
    if (!member) return;
    cause->root = ROOT_DEADLOCK;
    cause->member = member;
    text_append(cause->text, sizeof cause->text, "a deadlock");
    int hops = 0, described = 0;
    do {
        char hop[WIRE_TEXT_BYTES / 2] = "";
        identity_describe(&member->identity, hop, sizeof hop);
        text_append(hop, sizeof hop, " waits for job rank %d in ",
                    member->blocker->identity.job_rank);
        root_cause_describe_wait(member->waits_in, member->wait_kind, hop, sizeof hop);
        if (hops++ == described && strlen(cause->text) + strlen(hop) + LAST_HOP_BYTES < room)
            text_append(cause->text, sizeof cause->text, "%s%s", described++ ? "; " : ": ", hop);
    } while ((member = member->blocker) != cause->member);
    if (hops > described)
        text_append(cause->text, sizeof cause->text, "; and so on round %d ranks", hops);
}

static void describe_init(struct root_cause *cause, const struct status_group *init) {
    const struct status_rank *maker = find_id_maker(init);
    uint8_t *seen = maker ? NULL : calloc(init->nranks, 1);
    cause->root = ROOT_ABSENT;
    if (!maker && !seen) return;
    for (int rank = 0; seen && rank < init->nranks; rank++)
        seen[rank] = init->ranks[rank].member != NULL;
    if (maker) {
        text_append(cause->text, sizeof cause->text,
                    "the init of a communicator of %d ranks still lacks %s", init->nranks,
                    maker->report->text);
    } else if (memchr(seen, 0, init->nranks)) {
        char unseen[WIRE_TEXT_BYTES / 4];
        describe_absent_ranks(seen, init->nranks, unseen, sizeof unseen);
        text_append(cause->text, sizeof cause->text,
                    "the init of a communicator of %d ranks waits, and of %s nothing is seen from "
                    "here. The host that has made its id knows who is absent",
                    init->nranks, unseen);
    } else {
        cause->root = ROOT_STUCK;
        text_append(
            cause->text, sizeof cause->text,
            "all %d ranks of a new communicator are in init, but have not reached each other",
            init->nranks);
    }
    free(seen);
}

static void describe_root(struct root_cause *cause, const struct search *search) {
    static const char *const phrases[] = {
        [ROOT_STUCK] = "gets no data although every rank has come",
        [ROOT_ABSENT] = "waits for no one and is busy elsewhere",
        [ROOT_GPU_FULL] = "shares a GPU that is full of waiting blocks (lower COMM_MAX_BLOCKS)",
        [ROOT_SILENT] = "does not respond and may be stopped",
        [ROOT_GONE] = "has died or left"};
    bool is_queued =
        search->root == ROOT_ABSENT && is_held_up(search->member, search->waiter->group);
    cause->root = search->root;
    cause->member = search->member;
    identity_describe(&search->member->identity, cause->text, sizeof cause->text);
    text_append(cause->text, sizeof cause->text, " %s, which holds up job rank %d in ",
                is_queued ? "has made the call but its stream has earlier work to finish"
                          : phrases[search->root],
                search->waiter->member->identity.job_rank);
    root_cause_describe_wait(search->waiter, search->wait_kind, cause->text, sizeof cause->text);
}

void root_cause_find(struct root_cause *cause, struct status_client *client,
                     const struct status_rank *start, size_t room) {
    *cause = (struct root_cause){0};
    struct search search = {client, .last_queued = start->member};
    start->member->is_visited = true;
    follow_waits(&search, start);
    for (const struct status_member *member = start->member->queued; member;
         member = member->queued)
        for (const struct status_rank *place = member->ranks; place; place = place->next)
            follow_waits(&search, place);
    bool may_lack_room = search.root == ROOT_ABSENT || search.root == ROOT_STUCK;
    if (may_lack_room && search.member && search.wait_kind < WAIT_KINDS &&
        search.member->identity.gpu && count_held_permille(client, search.member) >= FULL_PERMILLE)
        search.root = ROOT_GPU_FULL;
    if (search.root == ROOT_NONE)
        describe_deadlock(cause, start->member, room);
    else if (!search.member)
        describe_init(cause, search.waiter->group);
    else
        describe_root(cause, &search);
}
