/* Says in one sentence what is wrong with a job. Of several things, it is the likeliest cause of
 * the others. */
#include "base/text.h"
#include "control/status/culprit.h"
#include "picture.h"
#include <math.h>

#define SAY(...) text_append(picture->verdict, sizeof picture->verdict, __VA_ARGS__)
#define FOR_EACH_RANK(row)                                                                         \
    for (const struct rank_row *(row) = picture->ranks;                                            \
         (row) < picture->ranks + picture->rank_count; (row)++)

static const float STALL_S = 1, STALL_STEPS = 3;

static void blame(struct picture *picture, const char *kind,
                  const struct surveyed_member *culprit) {
    picture->kind = kind;
    picture->culprit = culprit;
    actor_describe(&culprit->actor, picture->verdict, sizeof picture->verdict);
}

static bool blames_state(struct picture *picture, enum state state, const char *phrase) {
    int count = 0;
    FOR_EACH_RANK(row)
    if (row->state == state && count++ == 0) blame(picture, state_names[state], row->member);
    if (count > 0) SAY(" %s", phrase);
    if (count > 1) SAY(", and %d more likewise", count - 1);
    return count > 0;
}

/* Ranks that were broken by the first death may have exited since. */
static bool blames_failure(struct picture *picture) {
    const struct rank_row *failed = NULL;
    int dead = 0;
    FOR_EACH_RANK(row) {
        if (row->state == STATE_FAILED && !failed) failed = row;
        dead += row->state == STATE_DEAD;
    }
    if (!failed || dead == 1)
        return blames_state(picture, STATE_DEAD, "has died, or its host is cut off");
    const char *cause = failed->member->process->report->cause;
    picture->kind = "failed";
    SAY("the job has failed: %s", *cause ? cause : failed->place->report->failure_text);
    return true;
}

static bool blames_stall(struct picture *picture, struct survey *survey) {
    static const char *const kinds[] = {
        [ROOT_NONE] = "stalled",  [ROOT_DEADLOCK] = "deadlock", [ROOT_STUCK] = "stuck",
        [ROOT_ABSENT] = "absent", [ROOT_GPU_FULL] = "gpu full", [ROOT_SILENT] = "silent",
        [ROOT_GONE] = "left"};
    const struct rank_row *longest = NULL;
    int count = 0;
    FOR_EACH_RANK(row) {
        if (row->state != STATE_WAITING) continue;
        count++;
        if (!longest || row->operation_s > longest->operation_s) longest = row;
    }
    if (!longest || longest->operation_s < fmaxf(STALL_S, STALL_STEPS * picture->step_s))
        return false;
    struct culprit culprit;
    culprit_find(&culprit, survey, longest->place);
    picture->kind = kinds[culprit.root];
    picture->culprit = culprit.member;
    SAY("%d of %d ranks wait, for up to %.1f s%s%s", count, picture->rank_count,
        longest->operation_s, *culprit.text ? "; the cause: " : "", culprit.text);
    return true;
}

static bool sends_slowly(const struct picture *picture, const struct surveyed_member *member) {
    for (const struct link_row *link = picture->links; link < picture->links + picture->link_count;
         link++)
        if (link->is_slow && link->from == member) return true;
    return false;
}

/* Slots back up behind a slow link, so the links that lead to it can seem slow too. */
static bool blames_link(struct picture *picture) {
    const struct link_row *slowest = NULL;
    for (const struct link_row *link = picture->links; link < picture->links + picture->link_count;
         link++) {
        if (!link->is_slow) continue;
        bool is_last = !link->report->is_sending || !sends_slowly(picture, link->to);
        if (!slowest || is_last) slowest = link;
        if (is_last) break;
    }
    if (!slowest) return false;
    SAY("the %s link from ", slowest->report->transport);
    blame(picture, "slow link", slowest->from);
    SAY(" to ");
    actor_describe(&slowest->to->actor, picture->verdict, sizeof picture->verdict);
    SAY(" runs at %.0f MB/s, where the usual one has %.0f", slowest->report->speed / 1e6,
        slowest->usual_speed / 1e6);
    return true;
}

static bool blames_late_rank(struct picture *picture) {
    const struct rank_row *latest = NULL;
    int count = 0;
    FOR_EACH_RANK(row) {
        count += row->is_late;
        if (row->is_late && (!latest || row->late_share > latest->late_share)) latest = row;
    }
    if (!latest) return false;
    blame(picture, "slow rank", latest->member);
    SAY(" keeps the others waiting for ");
    if (picture->step_s > 0)
        SAY("%.1f ms of each %.1f ms step", latest->late_share * picture->step_s * 1e3,
            picture->step_s * 1e3);
    else
        SAY("%.0f%% of the time", latest->late_share * 100);
    if (count > 1) SAY(", and %d more are late by less", count - 1);
    return true;
}

void verdict_reach(struct picture *picture, struct survey *survey) {
    if (blames_failure(picture) ||
        blames_state(picture, STATE_SILENT,
                     "does not respond: it is stopped, or its host is cut off") ||
        blames_stall(picture, survey)) {
        /* In a job that has halted, shares of time only show who halted first. */
        for (int i = 0; i < picture->rank_count; i++) picture->ranks[i].is_late = false;
        return;
    }
    if (blames_link(picture) || blames_late_rank(picture) ||
        blames_state(picture, STATE_UNKNOWN, "could not be asked in time"))
        return;
    picture->kind = "healthy";
    SAY("nothing is wrong");
}
