#include "control/status/culprit.h"
#include "control/describe.h"

enum {
    LASTING_MS = 200,    /* a rank with shorter waits is at work */
    FULL_PERMILLE = 750, /* beyond this, the room that is left may be in no one piece */
    MOST_HOPS_TOLD = 4,
};

/* A breadth-first search, so the nearest of equal roots is named. */
struct search {
    struct survey *survey;
    struct surveyed_member *last_queued;
    enum root root;
    struct surveyed_member *culprit;
    const struct place_in_group *victim; /* which waits for the culprit itself */
    int victim_kind;
};

int culprit_longest_wait(const struct rank_report *report) {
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

static struct place_in_group *awaited_by(const struct place_in_group *place, int kind) {
    return &place->group
                ->places[journal_wait_peer(place->report->waits[kind]) % place->group->nranks];
}

void culprit_describe_wait(const struct place_in_group *place, int kind, char *text, size_t bytes) {
    struct operation latest = latest_of(place->report);
    const struct surveyed_member *peer = awaited_by(place, kind)->member;
    if (kind == WAIT_COLLECTIVE)
        describe_operation(&latest, text, bytes);
    else if (kind == WAIT_GATHER)
        text_append(text, bytes, "init, split or suspend");
    else
        text_append(text, bytes, "a %s job rank %d", kind == WAIT_SEND ? "send to" : "receive from",
                    peer ? peer->actor.job_rank : NO_RANK);
    text_append(text, bytes, " on %s", place->report->label);
}

static bool lasts(const struct place_in_group *place, int kind) {
    return place->report && journal_wait_ms(place->report->waits[kind]) >= LASTING_MS;
}

static bool waits_at_all(const struct surveyed_member *member) {
    for (const struct place_in_group *place = member->places; place; place = place->next)
        for (int kind = 0; kind < REPORT_WAIT_KINDS; kind++)
            if (lasts(place, kind)) return true;
    return false;
}

static void propose(struct search *search, enum root root, struct surveyed_member *culprit,
                    const struct place_in_group *victim, int kind) {
    if (root <= search->root) return;
    search->root = root;
    search->culprit = culprit;
    search->victim = victim;
    search->victim_kind = kind;
}

static void note_blocker(const struct place_in_group *victim, int kind,
                         struct surveyed_member *blocker) {
    if (victim->member->blocker) return;
    victim->member->blocker = blocker;
    victim->member->waits_in = victim;
    victim->member->wait_kind = kind;
}

static void follow(struct search *search, const struct place_in_group *victim, int kind,
                   struct surveyed_member *blocker) {
    enum standing standing = blocker->process->standing;
    note_blocker(victim, kind, blocker);
    if (standing == STANDING_SILENT || standing == STANDING_GONE) {
        propose(search, standing == STANDING_GONE ? ROOT_GONE : ROOT_SILENT, blocker, victim, kind);
    } else if (standing == STANDING_ANSWERED && !waits_at_all(blocker)) {
        propose(search, ROOT_ABSENT, blocker, victim, kind);
    } else if (standing == STANDING_ANSWERED && !blocker->mark) {
        blocker->mark = 1;
        search->last_queued = search->last_queued->queued = blocker;
    }
}

static void ask(struct survey *survey, struct surveyed_group *group, struct place_in_group *first,
                int count) {
    survey_want_register(survey, group);
    survey_run(survey);
    for (struct place_in_group *place = first; place < first + count; place++)
        if (place->member) survey_want_process(survey, place->member->process);
    survey_run(survey);
}

static bool is_missing(const struct place_in_group *place, const struct rank_report *waiter,
                       int kind) {
    if (!place->report) return place->member;
    return kind == WAIT_GATHER ? place->report->gathers < waiter->gathers
                               : latest_of(place->report).sequence < latest_of(waiter).sequence;
}

/* All who wait in one collective miss the same ranks, so only the first follows more than one. */
static void follow_collective(struct search *search, const struct place_in_group *victim,
                              int kind) {
    struct surveyed_group *group = victim->group;
    uint64_t mark = kind == WAIT_GATHER ? ~0ULL : latest_of(victim->report).sequence;
    bool is_first = group->mark != mark, misses_any = false;
    group->mark = mark;
    if (is_first) ask(search->survey, group, group->places, group->nranks);
    for (int rank = 0; rank < group->nranks && (is_first || !misses_any); rank++) {
        if (!is_missing(&group->places[rank], victim->report, kind)) continue;
        misses_any = true;
        follow(search, victim, kind, group->places[rank].member);
    }
    if (!misses_any) propose(search, ROOT_STUCK, victim->member, victim, kind);
}

static void follow_transfer(struct search *search, const struct place_in_group *victim, int kind) {
    struct place_in_group *peer = awaited_by(victim, kind);
    int opposite = kind == WAIT_SEND ? WAIT_RECEIVE : WAIT_SEND;
    ask(search->survey, victim->group, peer, 1);
    if (lasts(peer, opposite) && awaited_by(peer, opposite) == victim)
        propose(search, ROOT_STUCK, victim->member, victim, kind);
    else if (peer->member)
        follow(search, victim, kind, peer->member);
}

static void follow_waits(struct search *search, const struct place_in_group *place) {
    for (int kind = 0; kind < REPORT_WAIT_KINDS; kind++)
        if (lasts(place, kind))
            (kind == WAIT_SEND || kind == WAIT_RECEIVE ? follow_transfer
                                                       : follow_collective)(search, place, kind);
}

static bool is_held_up(const struct surveyed_member *member, const struct surveyed_group *group) {
    for (const struct place_in_group *place = member->places; place; place = place->next)
        if (place->group == group && place->report && place->report->is_held_up) return true;
    return false;
}

/* How much of a member's GPU the waiting kernels of all who share it hold, as far as its own
 * communicators show them. */
static unsigned count_held_permille(struct survey *survey, const struct surveyed_member *member) {
    for (const struct place_in_group *place = member->places; place; place = place->next)
        survey_want_register(survey, place->group);
    survey_run(survey);
    for (const struct surveyed_member *other = survey->members; other; other = other->next)
        if (other->actor.gpu == member->actor.gpu) survey_want_process(survey, other->process);
    survey_run(survey);
    unsigned permille = 0;
    for (const struct surveyed_member *other = survey->members; other; other = other->next)
        for (const struct place_in_group *place = other->places; place; place = place->next)
            if (place->report && other->actor.gpu == member->actor.gpu)
                permille += place->report->gpu_permille;
    return permille;
}

/* With no other root, everyone who was reached waits for one who waits. */
static void describe_deadlock(struct culprit *culprit, struct surveyed_member *member) {
    for (; member && member->mark != 2; member = member->blocker) member->mark = 2;
    if (!member) return;
    culprit->root = ROOT_DEADLOCK;
    culprit->member = member;
    text_append(culprit->text, sizeof culprit->text, "a deadlock");
    int hops = 0;
    do {
        if (hops++ >= MOST_HOPS_TOLD) continue;
        text_append(culprit->text, sizeof culprit->text, hops == 1 ? ": " : "; ");
        actor_describe(&member->actor, culprit->text, sizeof culprit->text);
        text_append(culprit->text, sizeof culprit->text, " waits for job rank %d in ",
                    member->blocker->actor.job_rank);
        culprit_describe_wait(member->waits_in, member->wait_kind, culprit->text,
                              sizeof culprit->text);
    } while ((member = member->blocker) != culprit->member);
    if (hops > MOST_HOPS_TOLD)
        text_append(culprit->text, sizeof culprit->text, "; and so on round %d ranks", hops);
}

static void describe_root(struct culprit *culprit, const struct search *search) {
    static const char *const phrases[] = {
        [ROOT_STUCK] = "gets no data although every rank has come",
        [ROOT_ABSENT] = "waits for no one and is busy elsewhere",
        [ROOT_GPU_FULL] = "shares a GPU that is full of waiting blocks (lower COMM_MAX_BLOCKS)",
        [ROOT_SILENT] = "does not respond and may be stopped",
        [ROOT_GONE] = "has died or left"};
    bool is_queued =
        search->root == ROOT_ABSENT && is_held_up(search->culprit, search->victim->group);
    culprit->root = search->root;
    culprit->member = search->culprit;
    actor_describe(&search->culprit->actor, culprit->text, sizeof culprit->text);
    text_append(culprit->text, sizeof culprit->text, " %s, which holds up job rank %d in ",
                is_queued ? "has made the call but its stream has earlier work to finish"
                          : phrases[search->root],
                search->victim->member->actor.job_rank);
    culprit_describe_wait(search->victim, search->victim_kind, culprit->text, sizeof culprit->text);
}

void culprit_find(struct culprit *culprit, struct survey *survey,
                  const struct place_in_group *start) {
    *culprit = (struct culprit){0};
    struct search search = {survey, .last_queued = start->member};
    start->member->mark = 1;
    follow_waits(&search, start);
    for (const struct surveyed_member *member = start->member->queued; member;
         member = member->queued)
        for (const struct place_in_group *place = member->places; place; place = place->next)
            follow_waits(&search, place);
    bool may_lack_room = search.root == ROOT_ABSENT || search.root == ROOT_STUCK;
    if (may_lack_room && search.culprit->actor.gpu &&
        count_held_permille(survey, search.culprit) >= FULL_PERMILLE)
        search.root = ROOT_GPU_FULL;
    if (search.root == ROOT_NONE)
        describe_deadlock(culprit, start->member);
    else
        describe_root(culprit, &search);
}
