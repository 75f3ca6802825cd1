#include "text.h"
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

enum { FEW_RANKS = 32, FEW_LINKS = 8, ROWS_A_STATE = 4, MAX_FLAGGED_ROWS = 12 };

static void print_rank(const struct rank_row *row, int host_width) {
    const struct rank_identity *identity = &row->member->identity;
    char gpu[16] = "-", waits[16] = "-", late[32] = "", time[32] = "-";
    if (identity->device != COMM_DEVICE_HOST) snprintf(gpu, sizeof gpu, "%d", identity->device);
    if (row->is_measured) snprintf(waits, sizeof waits, "%.0f%%", row->wait_share * 100);
    if (row->is_late && row->step_s > 0)
        snprintf(late, sizeof late, "%.1f ms", row->late_share * row->step_s * 1e3);
    else if (row->is_late)
        snprintf(late, sizeof late, "%.0f%%", row->late_share * 100);
    if (*row->operation) snprintf(time, sizeof time, "%.1f s", row->operation_s);
    printf("%5d  %-*s %7d %3s  %-7s %5s %9s %8s  %s\n", identity->job_rank, host_width,
           identity->host, identity->pid, gpu, job_state_names[row->state], waits, late, time,
           row->operation);
}

static void print_ranks(const struct job *job, bool shows_all) {
    int host_width = 4, shown[STATE_COUNT] = {0}, late_shown = 0, hidden = 0;
    for (int i = 0; i < job->rank_count; i++)
        host_width = MAX(host_width, (int)strlen(job->ranks[i].member->identity.host));
    printf("\n RANK  %-*s     PID GPU  STATE   WAITS   LATE BY     TIME  OPERATION\n", host_width,
           "HOST");
    for (const struct rank_row *row = job->ranks; row < job->ranks + job->rank_count; row++) {
        if (shows_all || job->rank_count <= FEW_RANKS || row->member == job->culprit ||
            (row->is_late && late_shown++ < MAX_FLAGGED_ROWS) || shown[row->state]++ < ROWS_A_STATE)
            print_rank(row, host_width);
        else
            hidden++;
    }
    if (hidden) printf("  and %d more (--all)\n", hidden);
}

static void print_links(const struct job *job, bool shows_all) {
    int shown = 0;
    if (job->link_count)
        printf("\n FROM    TO  TRANSPORT  CARRIES MB/s  SPEED MB/s        COMMUNICATOR\n");
    for (const struct link_row *link = job->links; link < job->links + job->link_count; link++) {
        if (!shows_all && shown >= FEW_LINKS + link->is_slow * MAX_FLAGGED_ROWS) continue;
        shown++;
        char speed[32] = "-";
        if (link->report->speed > 0)
            snprintf(speed, sizeof speed, "%.0f", link->report->speed / 1e6);
        printf("%5d %5d  %-9s %13.1f %11s %-6s %s\n", link->from->identity.job_rank,
               link->to->identity.job_rank, link->report->transport, link->report->bytes_s / 1e6,
               speed, link->is_slow ? "SLOW" : "", link->label);
    }
    if (shown < job->link_count) printf("  and %d more (--all)\n", job->link_count - shown);
}

void text_print_job(const struct job *job, bool shows_all) {
    int counts[STATE_COUNT] = {0};
    for (int i = 0; i < job->rank_count; i++) counts[job->ranks[i].state]++;
    printf("Ranks: %d in %d communicator(s)", job->rank_count, job->group_count);
    for (int state = 0; state < STATE_COUNT; state++)
        if (counts[state]) printf(", %d %s", counts[state], job_state_names[state]);
    if (job->step_s > 0) printf(". A step takes %.1f ms", job->step_s * 1e3);
    printf(".\n");
    print_ranks(job, shows_all);
    print_links(job, shows_all);
    printf("\nVerdict: %s.\n", job->verdict);
}
