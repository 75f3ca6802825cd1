#include "json.h"
#include "../json_writer.h"

static void put_rank(const struct rank_row *row) {
    const struct rank_identity *identity = &row->member->identity;
    json_begin(NULL, '{');
    json_number("rank", identity->job_rank);
    json_text("host", identity->host);
    json_number("pid", identity->pid);
    json_number_if(identity->device != COMM_DEVICE_HOST, "gpu", identity->device);
    json_text("state", job_state_names[row->state]);
    json_text("operation", row->operation);
    json_number_if(*row->operation, "operation_s", row->operation_s);
    json_number_if(row->is_measured, "wait_percent", row->wait_share * 100);
    json_number_if(row->is_late, "late_percent", row->late_share * 100);
    json_number_if(row->is_late && row->step_s > 0, "late_ms", row->late_share * row->step_s * 1e3);
    json_end('}');
}

static void put_link(const struct link_row *link) {
    json_begin(NULL, '{');
    json_number("from", link->from->identity.job_rank);
    json_number("to", link->to->identity.job_rank);
    json_text("communicator", link->label);
    json_text("transport", link->report->transport);
    json_number("carries_megabytes_s", link->report->bytes_s / 1e6);
    json_number_if(link->report->speed > 0, "speed_megabytes_s", link->report->speed / 1e6);
    json_text("mark", link->is_slow ? "slow" : NULL);
    json_end('}');
}

void json_print_job(const struct job *job) {
    json_begin(NULL, '{');
    json_text("kind", job->kind);
    json_number_if(job->culprit, "culprit", job->culprit ? job->culprit->identity.job_rank : 0);
    json_text("verdict", job->verdict);
    json_number_if(job->step_s > 0, "step_ms", job->step_s * 1e3);
    json_begin("ranks", '[');
    for (int i = 0; i < job->rank_count; i++) put_rank(&job->ranks[i]);
    json_end(']');
    json_begin("links", '[');
    for (int i = 0; i < job->link_count; i++) put_link(&job->links[i]);
    json_end(']');
    json_end('}');
}
