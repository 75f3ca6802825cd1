#include "control/rendezvous/matching.h"
#include "base/system.h"

static bool is_undecided(const struct session *session) {
    return !session->is_closed && !session_has_result(session);
}

/* A failed session still takes late ranks, to tell them. A rank that it has seen is trying anew. */
static bool awaits(const struct session *session, int rank) {
    return !session->is_closed && rank != 0 && !session_has_rank(session, rank) &&
           (session->failure.result || !session_has_result(session));
}

static bool has_stamp(const struct session *session, struct id_stamp stamp,
                      bool (*are_alike)(struct id_stamp, struct id_stamp)) {
    if (are_alike(session->stamp, stamp)) return true;
    for (int rank = 0; rank < session->nranks; rank++)
        if (session_has_rank(session, rank) && are_alike(session->stamps[rank], stamp)) return true;
    return false;
}

/* If a thread has joined a session with somebody else's id, its own id means another session. */
static bool came_with_sent_id(const struct session *session, const struct join_request *join) {
    for (int rank = 0; rank < session->nranks; rank++)
        if (session_has_rank(session, rank) &&
            id_stamp_same_maker(session->callers[rank], join->caller) &&
            !id_stamp_same_maker(session->stamps[rank], join->stamp))
            return true;
    return false;
}

/* Two ids of one maker mean two communicators, unless the maker itself uses each for a rank. */
static bool may_match_by_order(const struct session *session, const struct join_request *join) {
    return session->accepts_own_ids && !came_with_sent_id(session, join) &&
           (join->origin == ORIGIN_THREAD || !has_stamp(session, join->stamp, id_stamp_same_maker));
}

static void fail_both(struct session *one, struct session *other, const char *reason) {
    error_format(
        "ranks that made their own ids cannot tell two communicators at COMM_ID apart: %s. "
        "Create them one after another, or make each id once and send it.",
        reason);
    session_fail(one, COMM_ERROR_USAGE);
    session_fail(other, COMM_ERROR_USAGE);
}

/* Only the sessions of one maker have an order that the other ranks know. */
static void fail_if_ambiguous(struct session *one, struct session *other) {
    if (one->accepts_own_ids && other->accepts_own_ids && is_undecided(one) &&
        is_undecided(other) && !id_stamp_same_maker(one->stamp, other->stamp))
        fail_both(one, other, "there is a second rank 0, or another job uses the port");
}

static bool fits(const struct session *session, const struct join_request *join) {
    return awaits(session, join->rank) && session->nranks == join->nranks &&
           may_match_by_order(session, join);
}

/* A rank that fits no session goes to one where it fails with a clear error: for a wrong number of
 * ranks, or as a duplicate rank. */
static bool collides(const struct session *session, const struct join_request *join) {
    if (!may_match_by_order(session, join)) return false;
    if (!session_has_rank(session, join->rank)) return awaits(session, join->rank);
    return is_undecided(session) && !id_stamp_same_maker(session->stamps[join->rank], join->stamp);
}

static bool knows(const struct session *session, const struct join_request *join) {
    return (is_undecided(session) || awaits(session, join->rank)) &&
           has_stamp(session, join->stamp, id_stamp_equal);
}

static struct session *oldest(struct session *session, const struct join_request *join,
                              bool (*suits)(const struct session *, const struct join_request *)) {
    while (session && !suits(session, join)) session = session->next;
    return session;
}

static struct session *match_by_order(struct session *sessions, const struct join_request *join) {
    struct session *chosen = oldest(sessions, join, fits);
    if (!chosen) return oldest(sessions, join, collides);
    chosen->has_own_ids = true;
    bool is_makers_second_rank = has_stamp(chosen, join->stamp, id_stamp_same_maker);
    for (struct session *other = sessions; other; other = other->next) {
        fail_if_ambiguous(chosen, other);
        if (is_makers_second_rank && fits(other, join) &&
            !has_stamp(other, join->stamp, id_stamp_same_maker))
            fail_both(chosen, other, "a thread passes different ranks with different ids");
    }
    return chosen;
}

struct session *matching_find(struct session *sessions, const struct join_request *join) {
    /* The request of another release has no stamp that can be read. Any session will report that.
     */
    if (join->version != WIRE_VERSION) {
        while (sessions && !awaits(sessions, NO_RANK)) sessions = sessions->next;
        return sessions;
    }
    struct session *known = oldest(sessions, join, knows);
    return known || join->rank == 0 || !join->has_turn ? known : match_by_order(sessions, join);
}

void matching_open(struct session *sessions, struct session *session,
                   const struct join_request *join) {
    session->is_fixed = true;
    session->is_rank_zero_local = join->process == system_process_token();
    session->stamp = join->stamp;
    session->accepts_own_ids = join->origin != ORIGIN_ELSEWHERE;
    for (struct session *other = sessions; other; other = other->next)
        if (other->has_own_ids) fail_if_ambiguous(session, other);
}
