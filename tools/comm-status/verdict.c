#include "verdict.h"
#include "base/text.h"
#include "control/status/root_cause.h"
#include <math.h>
#include <string.h>

#define SAY(...) text_append(job->verdict, sizeof job->verdict, __VA_ARGS__)
#define FOR_EACH_RANK(row)                                                                         \
    for (const struct rank_row *(row) = job->ranks; (row) < job->ranks + job->rank_count; (row)++)

/* A wait is a stall if it is longer than the first time, and than so many steps and usual waits. */
static const float STALL_S = 1, STALL_STEPS = 3, STALL_WAITS = 2.5F;

/* Before a pipeline's bubbles have come twice, one may last this long while the stages work. */
static const float FIRST_BUBBLE_S = 10;

static void blame(struct job *job, const char *kind, const struct status_member *culprit) {
    job->kind = kind;
    job->culprit = culprit;
    identity_describe(&culprit->identity, job->verdict, sizeof job->verdict);
}

static bool blames_state(struct job *job, enum state state, const char *phrase) {
    int count = 0;
    FOR_EACH_RANK(row)
    if (row->state == state && !row->is_former && count++ == 0)
        blame(job, job_state_names[state], row->member);
    if (count > 0) SAY(" %s", phrase);
    if (count > 1) SAY(", and %d more likewise", count - 1);
    return count > 0;
}

/* The rank that has raised an error has all of it, and the others only as much as was sent. */
static const char *whole_text(const struct job *job, const char *text) {
    FOR_EACH_RANK(row) {
        const char *own = row->state == STATE_FAILED ? row->place->report->text : "";
        if (strlen(text) >= WIRE_TEXT_BYTES / 2 && strncmp(own, text, WIRE_TEXT_BYTES / 2) == 0 &&
            strlen(own) > strlen(text))
            text = own;
    }
    return text;
}

/* Ranks that were broken by the first death may have exited since. */
static bool blames_failure(struct job *job) {
    const struct rank_row *failed = NULL;
    int dead = 0;
    FOR_EACH_RANK(row) {
        if (row->is_former) continue;
        if (row->state == STATE_FAILED && !failed) failed = row;
        dead += row->state == STATE_DEAD;
    }
    if (!failed || dead == 1)
        return blames_state(job, STATE_DEAD, "has died, or its host is cut off");
    const char *cause = failed->member->process->report->cause;
    job->kind = "failed";
    SAY("the job has failed: %s", whole_text(job, *cause ? cause : failed->place->report->text));
    return true;
}

static int wait_kind_of(const struct rank_row *row) {
    return root_cause_longest_wait(row->place->report);
}

static bool is_overdue(const struct rank_row *row) {
    return row->operation_s >=
           fmaxf(STALL_S, wait_kind_of(row) >= WAIT_GATHER
                              ? 0
                              : fmaxf(STALL_STEPS * row->step_s, STALL_WAITS * row->usual_wait_s));
}

static bool is_bubble(const struct job *job, const struct rank_row *waiter,
                      const struct root_cause *cause) {
    if (cause->root != ROOT_ABSENT || !cause->member || wait_kind_of(waiter) >= WAIT_GATHER)
        return false;
    const struct rank_row *root = &job->ranks[cause->member->row];
    return waiter->operation_s < FIRST_BUBBLE_S && root->idle_s < STALL_S &&
           (wait_is_for_peer(wait_kind_of(waiter)) || root->has_transfers);
}

/* It looks only at waits of `least_kind` and later kinds. */
static bool blames_stall(struct job *job, struct status_client *client, int least_kind) {
    static const char *const kinds[] = {
        [ROOT_NONE] = "stalled",  [ROOT_DEADLOCK] = "deadlock", [ROOT_STUCK] = "stuck",
        [ROOT_ABSENT] = "absent", [ROOT_GPU_FULL] = "gpu full", [ROOT_SILENT] = "silent",
        [ROOT_GONE] = "left"};
    const struct rank_row *longest = NULL;
    int count = 0;
    FOR_EACH_RANK(row) {
        if (row->state != STATE_WAITING) continue;
        count++;
        if (wait_kind_of(row) >= least_kind && is_overdue(row) &&
            (!longest || row->operation_s > longest->operation_s))
            longest = row;
    }
    if (!longest) return false;
    struct root_cause cause;
    root_cause_find(&cause, client, longest->place, sizeof cause.text);
    if (is_bubble(job, longest, &cause)) return false;
    job->kind = kinds[cause.root];
    job->culprit = cause.member;
    SAY("%d of %d ranks wait, for up to %.1f s%s%s", count, job->rank_count, longest->operation_s,
        *cause.text ? "; the cause: " : "", cause.text);
    return true;
}

static bool sends_slowly(const struct job *job, const struct status_member *member) {
    for (const struct link_row *link = job->links; link < job->links + job->link_count; link++)
        if (link->is_slow && link->from == member) return true;
    return false;
}

/* Slots back up behind a slow link, so the links that lead to it can seem slow too. */
static bool blames_link(struct job *job) {
    const struct link_row *slowest = NULL;
    for (const struct link_row *link = job->links; link < job->links + job->link_count; link++) {
        if (!link->is_slow) continue;
        bool is_last = !link->report->is_sending || !sends_slowly(job, link->to);
        if (!slowest || is_last) slowest = link;
        if (is_last) break;
    }
    if (!slowest) return false;
    SAY("the %s link from ", slowest->report->transport);
    blame(job, "slow link", slowest->from);
    SAY(" to ");
    identity_describe(&slowest->to->identity, job->verdict, sizeof job->verdict);
    SAY(" runs at %.0f MB/s, where the usual one has %.0f", slowest->report->speed / 1e6,
        slowest->usual_speed / 1e6);
    return true;
}

static void say_where_others_wait(struct job *job, const struct rank_row *usual) {
    const struct rank_report *most = NULL;
    for (const struct status_rank *place = usual->member->ranks; place; place = place->next)
        if (place->report && !place->group->is_left_over &&
            (!most || place->report->waited_s > most->waited_s))
            most = place->report;
    if (most)
        SAY(", mostly %son %s",
            most->transfers > most->collectives ? "in point-to-point calls " : "", most->label);
}

static bool blames_late_rank(struct job *job) {
    const struct rank_row *latest = NULL;
    int count = 0;
    FOR_EACH_RANK(row) {
        count += row->is_late;
        if (row->is_late && (!latest || row->late_share > latest->late_share)) latest = row;
    }
    if (!latest) return false;
    blame(job, "slow rank", latest->member);
    SAY(" keeps the others waiting for ");
    if (latest->step_s > 0)
        SAY("%.1f ms of each %.1f ms step", latest->late_share * latest->step_s * 1e3,
            latest->step_s * 1e3);
    else
        SAY("%.0f%% of the time", latest->late_share * 100);
    say_where_others_wait(job, latest->usual);
    if (count > 1) SAY(", and %d more are late by less", count - 1);
    return true;
}

/* Several ranks may each have made one, or have been sent it. Then the first in the job is named.
 */
static void mention_nan(struct job *job) {
    int count = 0;
    FOR_EACH_RANK(row)
    for (const struct status_rank *place = row->member->ranks; place; place = place->next) {
        if (!place->report || !*place->report->nan || count++) continue;
        if (job->kind) {
            SAY("; before that, ");
            identity_describe(&row->member->identity, job->verdict, sizeof job->verdict);
        } else {
            blame(job, "nan", row->member);
        }
        SAY(" was the first to pass on a value that is not finite: it had %s on %s",
            place->report->nan, place->report->label);
    }
    if (count > 1) SAY(", and %d more had one that no reduction gave them", count - 1);
}

void verdict_decide(struct job *job, struct status_client *client) {
    /* Ranks in a shrink or an init have seen any failure, and now wait for something else. */
    if (blames_stall(job, client, WAIT_MEMBERSHIP) || blames_failure(job) ||
        blames_state(job, STATE_SILENT,
                     "does not respond: it is stopped, or its host is cut off") ||
        blames_stall(job, client, 0)) {
        /* In a job that has halted, shares of time only show who halted first. */
        for (int i = 0; i < job->rank_count; i++) job->ranks[i].is_late = false;
    }
    mention_nan(job);
    if (job->kind || blames_link(job) || blames_late_rank(job) ||
        blames_state(job, STATE_UNKNOWN, "could not be asked in time"))
        return;
    job->kind = "healthy";
    SAY("nothing is wrong");
    int former = 0;
    FOR_EACH_RANK(row) former += row->is_former;
    if (former && former < job->rank_count) SAY("; the job has gone on without %d rank(s)", former);
}
