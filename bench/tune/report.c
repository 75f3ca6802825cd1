#include "report.h"
#include "../../tools/json_writer.h"
#include "../driver/fatal.h"
#include "../driver/workload.h"
#include "base/text.h"
#include "comparison.h"
#include "progress.h"
#include <errno.h>
#include <string.h>

enum { LINE_BYTES = 2048 };

/* ---- Text ---- */

static void print_group(const struct session *session, int index) {
    const struct health *health = &session->health;
    const struct twin_group *group = &health->groups[index];
    int through_host = 0, count = 0;
    for (int i = 0; i < health->link_count; i++) {
        count += health->links[i].group == index;
        through_host += health->links[i].group == index && worker_on_gpu(session->worker) &&
                        strcmp(health->links[i].transport, "shm") == 0;
    }
    char notes[LINE_BYTES] = "";
    if (group->level == LEVEL_NETWORK && health->ranks->nic_gigabytes_s)
        text_append(notes, sizeof notes, "; rank 0's NIC reports %d GB/s",
                    health->ranks->nic_gigabytes_s);
    if (through_host) text_append(notes, sizeof notes, "; %d use shm and not p2p", through_host);
    if (!group->is_judged)
        text_append(notes, sizeof notes, "; not judged, since the scheduler sets their speed");
    progress_print(session, "\n%s: %d link%s, and 100%% is %.3g GB/s each way%s\n", group->name,
                   count, count == 1 ? "" : "s", group->gigabytes_s, notes);
    progress_print(session, "%6s  %-16s %-10s to rank: speed\n", "rank", "host",
                   group->level == LEVEL_NETWORK ? "NIC" : "GPU");
}

static void print_rank(const struct session *session, int group, int rank) {
    const struct health *health = &session->health;
    const struct health_rank *own = &health->ranks[rank];
    char line[LINE_BYTES] = "", part[HEALTH_NAME_BYTES] = "";
    for (int i = 0; i < health->link_count; i++) {
        const struct health_link *link = &health->links[i];
        if (link->group == group && (link->a == rank || link->b == rank))
            text_append(line, sizeof line, " %4d:%4.0f%%%c", link->a + link->b - rank,
                        100 * link->gigabytes_s / health->groups[group].gigabytes_s,
                        link->is_slow ? '!' : ' ');
    }
    if (health->groups[group].level == LEVEL_NETWORK)
        text_append(part, sizeof part, "%s", own->nic);
    else if (own->device >= 0)
        text_append(part, sizeof part, "%d", own->device);
    if (*line) progress_print(session, "%6d  %-16s %-10s%s\n", rank, own->host_name, part, line);
}

void report_links(const struct session *session) {
    for (int group = 0; session->reports && group < session->health.group_count; group++) {
        print_group(session, group);
        for (int rank = 0; rank < session->health.nranks; rank++) print_rank(session, group, rank);
    }
    progress_print(session, "\n");
    for (int i = 0; i < session->health.finding_count; i++)
        progress_print(session, "SLOW   %s\n", session->health.findings[i].text);
}

static const char *verdict_of(const struct session *session) {
    return session->wrong ? "wrong" : session->health.finding_count ? "slow" : "healthy";
}

void report_verdict(const struct session *session) {
    const struct health *health = &session->health;
    progress_print(session, "\nVerdict: %s.", verdict_of(session));
    if (!session->wrong)
        progress_print(session, " Every result was right%s.",
                       health->links && !health->finding_count
                           ? ", and no link is slower than its twins"
                           : "");
    progress_print(session, "\n");
    for (int i = 0; i < session->check_count; i++)
        if (session->checks[i].wrong)
            progress_print(session, "  wrong results in %s\n", session->checks[i].name);
    for (int i = 0; i < health->finding_count; i++)
        progress_print(session, "  %s\n", health->findings[i].text);
}

/* ---- JSON ---- */

static void write_boolean(const char *key, bool value) {
    json_literal(key, "%s", value ? "true" : "false");
}

static void write_figure(const char *key, double value) { json_literal(key, "%.4g", value); }

static void write_health(const struct health *health) {
    json_begin("ranks", '[');
    for (const struct health_rank *rank = health->ranks; rank < health->ranks + health->nranks;
         rank++) {
        json_begin(NULL, '{');
        json_string("host", rank->host_name);
        json_number_if(rank->device >= 0, "gpu", rank->device);
        json_text("nic", rank->nic);
        json_end('}');
    }
    json_end(']');
    json_begin("links", '[');
    for (int i = 0; i < health->link_count; i++) {
        const struct health_link *link = &health->links[i];
        json_begin(NULL, '{');
        json_number("a", link->a);
        json_number("b", link->b);
        json_string("twins", health->groups[link->group].name);
        json_string("transport", link->transport);
        write_figure("gigabytes_s", link->gigabytes_s);
        write_figure("twins_gigabytes_s", health->groups[link->group].gigabytes_s);
        json_number("tries", link->tries);
        write_boolean("slow", link->is_slow);
        json_end('}');
    }
    json_end(']');
    json_begin("findings", '[');
    for (int i = 0; i < health->finding_count; i++) {
        const struct finding *finding = &health->findings[i];
        json_begin(NULL, '{');
        json_string("part", finding->part);
        json_string("host", health->ranks[finding->rank].host_name);
        json_number("rank", finding->rank);
        json_number_if(finding->peer >= 0, "peer", finding->peer);
        json_string("text", finding->text);
        json_end('}');
    }
    json_end(']');
}

static void write_point(const struct layout *layout, int collective, const struct point *point) {
    for (int i = 0; i < layout->candidate_count; i++) {
        if (point->timings[i].us == 0) continue;
        json_begin(NULL, '{');
        json_number("hosts", layout->hosts);
        json_number("ranks_per_host", layout->ranks_per_host);
        json_string("collective", collective_traits[collective].name);
        json_number("bytes", (double)point->bytes);
        json_string("algorithm", layout->candidates[i].algorithm);
        json_string("protocol", candidate_protocol(&layout->candidates[i]));
        json_number_if(point->timings[i].blocks, "blocks", point->timings[i].blocks);
        write_figure("time_us", point->timings[i].us);
        write_boolean("modelled", i == point->modelled);
        json_end('}');
    }
}

static void write_times(const struct session *session) {
    json_begin("timings", '[');
    for (int i = 0; i < session->layout_count; i++)
        for (int collective = 0; collective < TUNED_COLLECTIVES; collective++)
            for (int at = 0; at < session->layouts[i].series[collective].count; at++)
                write_point(&session->layouts[i], collective,
                            &session->layouts[i].series[collective].points[at]);
    json_end(']');
    json_begin("comparison", '[');
    for (int i = 0; i < session->comparison_count; i++)
        for (int column = 0; column <= MAX_VARIANTS; column++) {
            const struct comparison *row = &session->comparisons[i];
            if (row->time_us[column] == 0) continue;
            json_begin(NULL, '{');
            json_string("contender", comparison_column_name(session, column));
            json_string("collective", collective_traits[row->collective].name);
            json_number("bytes", (double)row->bytes);
            write_figure("time_us", row->time_us[column]);
            json_end('}');
        }
    json_end(']');
}

void report_json(const struct session *session, bool is_complete) {
    const char *path = session->worker->options->json_path;
    if (!path || !session->reports) return;
    FILE *file = fopen(path, "w");
    if (!file) fatal(STATUS_FAILED, "cannot write %s: %s", path, strerror(errno));
    json_set_file(file);
    json_begin(NULL, '{');
    write_boolean("complete", is_complete);
    bool is_known = is_complete || session->wrong || session->health.finding_count;
    json_text("verdict", is_known ? verdict_of(session) : NULL);
    json_string("device", session->device);
    json_text("tuning_file", session->written_path);
    json_begin("checks", '[');
    for (int i = 0; i < session->check_count; i++) {
        json_begin(NULL, '{');
        json_string("name", session->checks[i].name);
        json_number("wrong", (double)session->checks[i].wrong);
        json_end('}');
    }
    json_end(']');
    write_health(&session->health);
    write_times(session);
    json_end('}');
    json_finish();
    if (ferror(file) | fclose(file))
        fatal(STATUS_FAILED, "cannot write %s: %s", path, strerror(errno));
}
