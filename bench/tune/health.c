#include "health.h"
#include "../../tools/comm-status/median.h"
#include "../driver/fatal.h"
#include "base/text.h"
#include <math.h>

/* Healthy twins differ by a few percent, and a link that has lost half of its lanes by half. */
static const double SLOW_SHARE = 0.7;

/* The median of the values above zero. It reorders them. */
static double median_of_known(float *values, int count) {
    int known = 0;
    for (int i = 0; i < count; i++)
        if (values[i] > 0) values[known++] = values[i];
    return median(values, known);
}

/* One slow rank slows a link of every other, but not their best. */
void health_compare(struct health *health) {
    struct health_link *end = health->links + health->link_count;
    for (int index = 0; index < health->group_count; index++) {
        float *best = allocate_or_die(health->nranks, sizeof *best);
        for (const struct health_link *link = health->links; link < end; link++) {
            if (link->group != index) continue;
            best[link->a] = fmaxf(best[link->a], (float)link->gigabytes_s);
            best[link->b] = fmaxf(best[link->b], (float)link->gigabytes_s);
        }
        health->groups[index].gigabytes_s = median_of_known(best, health->nranks);
        free(best);
    }
    for (struct health_link *link = health->links; link < end; link++) {
        const struct twin_group *group = &health->groups[link->group];
        link->is_slow = group->is_judged && link->gigabytes_s < SLOW_SHARE * group->gigabytes_s;
    }
}

/* What the links of one level say of a rank. */
struct evidence {
    double gigabytes_s, twins_gigabytes_s; /* of its best slow link */
    bool has_slow_link, has_fast_link;
    bool has_fast_partner; /* The other end of one of its slow links is not the cause. */
    bool reports_slow;     /* Its NIC says so itself. */
    bool is_named;
};

static bool is_at(const struct health *health, const struct health_link *link,
                  enum link_level level) {
    return health->groups[link->group].level == level && health->groups[link->group].is_judged;
}

static bool is_suspect(const struct evidence *rank) {
    return rank->has_slow_link && !rank->has_fast_link;
}

static void weigh_links(const struct health *health, enum link_level level, struct evidence *all) {
    for (int end = 0; end < 2 * health->link_count; end++) {
        const struct health_link *link = &health->links[end / 2];
        struct evidence *own = &all[end % 2 ? link->a : link->b];
        if (!is_at(health, link, level)) continue;
        own->has_fast_link |= !link->is_slow;
        if (!link->is_slow || link->only_exonerates || link->gigabytes_s < own->gigabytes_s)
            continue;
        own->has_slow_link = true;
        own->gigabytes_s = link->gigabytes_s;
        own->twins_gigabytes_s = health->groups[link->group].gigabytes_s;
    }
    for (int i = 0; i < health->link_count; i++) {
        const struct health_link *link = &health->links[i];
        if (!is_at(health, link, level) || link->only_exonerates) continue;
        all[link->a].has_fast_partner |= all[link->b].has_fast_link || link->a == link->b;
        all[link->b].has_fast_partner |= all[link->a].has_fast_link;
    }
    for (int rank = 0; rank < health->nranks; rank++)
        all[rank].is_named = is_suspect(&all[rank]) && all[rank].has_fast_partner;
}

/* This names a NIC even between two hosts, where a link cannot tell which of its ends is slow. */
static void weigh_reported_speeds(const struct health *health, struct evidence *all) {
    float *speeds = allocate_or_die(health->nranks, sizeof *speeds);
    for (int rank = 0; rank < health->nranks; rank++)
        speeds[rank] = (float)health->ranks[rank].nic_gigabytes_s;
    double usual = median_of_known(speeds, health->nranks);
    free(speeds);
    for (int rank = 0; rank < health->nranks; rank++) {
        double own = health->ranks[rank].nic_gigabytes_s;
        if (own > 0 && own < SLOW_SHARE * usual)
            all[rank] = (struct evidence){own, usual, .reports_slow = true, .is_named = true};
    }
}

static void append_part(char *text, const struct health *health, enum link_level level, int rank) {
    const struct health_rank *own = &health->ranks[rank];
    if (level != LEVEL_NETWORK)
        text_append(text, FINDING_BYTES, "GPU %d", own->device);
    else
        text_append(text, FINDING_BYTES, "%s%s", *own->nic ? "NIC " : "the NIC", own->nic);
    text_append(text, FINDING_BYTES, " of %s (rank %d)", own->host_name, rank);
}

static char *add_finding(struct health *health, const char *part, int rank, int peer) {
    struct finding *finding = &health->findings[health->finding_count++];
    *finding = (struct finding){part, rank, peer, ""};
    return finding->text;
}

static void append_speeds(char *text, const struct evidence *evidence) {
    text_append(text, FINDING_BYTES, ": %.3g GB/s%s, against %.3g for its twins",
                evidence->gigabytes_s, evidence->reports_slow ? " by its own report" : "",
                evidence->twins_gigabytes_s);
}

static void name_rank(struct health *health, enum link_level level, int rank,
                      const struct evidence *evidence) {
    static const char *const symptoms[] = {" copies its own memory slowly",
                                           " has slow links to all other GPUs", " is slow"};
    char *text = add_finding(health, level == LEVEL_NETWORK ? "NIC" : "GPU", rank, -1);
    append_part(text, health, level, rank);
    text_append(text, FINDING_BYTES, "%s", symptoms[level]);
    append_speeds(text, evidence);
}

/* Names the host if all of its ranks are slow, and else those that are. */
static void name_on_host(struct health *health, enum link_level level, int host,
                         struct evidence *all) {
    static const char *const parts[] = {"GPUs", "links between GPUs", "NICs"};
    int count = 0, slow = 0, first = -1;
    for (int rank = 0; rank < health->nranks; rank++) {
        if (health->ranks[rank].host != host) continue;
        if (count++ == 0) first = rank;
        slow += all[rank].is_named || (level == LEVEL_WITHIN_HOST && is_suspect(&all[rank]));
    }
    bool is_whole = count > 1 && slow == count;
    if (is_whole) {
        char *text = add_finding(health, "host", first, -1);
        text_append(text, FINDING_BYTES, "host %s is slow on all of its %s",
                    health->ranks[first].host_name, parts[level]);
        append_speeds(text, &all[first]);
    }
    for (int rank = 0; rank < health->nranks; rank++) {
        if (health->ranks[rank].host != host) continue;
        if (all[rank].is_named && !is_whole) name_rank(health, level, rank, &all[rank]);
        all[rank].is_named |= is_whole;
    }
}

static void name_link(struct health *health, const struct health_link *link) {
    const struct twin_group *group = &health->groups[link->group];
    char *text = add_finding(health, "link", link->a, link->b);
    text_append(text, FINDING_BYTES, "the link between ");
    append_part(text, health, group->level, link->a);
    text_append(text, FINDING_BYTES, " and ");
    append_part(text, health, group->level, link->b);
    text_append(text, FINDING_BYTES, " is slow");
    append_speeds(text, &(struct evidence){.gigabytes_s = link->gigabytes_s,
                                           .twins_gigabytes_s = group->gigabytes_s});
}

void health_judge(struct health *health) {
    health_compare(health);
    health->findings = allocate_or_die((size_t)LEVEL_COUNT * health->nranks + health->link_count,
                                       sizeof *health->findings);
    for (enum link_level level = 0; level < LEVEL_COUNT; level++) {
        struct evidence *all = allocate_or_die(health->nranks, sizeof *all);
        weigh_links(health, level, all);
        if (level == LEVEL_NETWORK) weigh_reported_speeds(health, all);
        for (int host = 0; host < health->hosts; host++) name_on_host(health, level, host, all);
        for (int i = 0; i < health->link_count; i++) {
            const struct health_link *link = &health->links[i];
            if (is_at(health, link, level) && link->is_slow && !link->only_exonerates &&
                !all[link->a].is_named && !all[link->b].is_named)
                name_link(health, link);
        }
        free(all);
    }
}

void health_free(struct health *health) {
    free(health->ranks);
    free(health->links);
    free(health->findings);
}
