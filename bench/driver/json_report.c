#include "json_report.h"
#include "../../tools/json_writer.h"
#include "base/types.h"
#include "fatal.h"
#include <errno.h>
#include <inttypes.h>
#include <string.h>

static void write_boolean(const char *key, bool value) {
    json_literal(key, "%s", value ? "true" : "false");
}

static void write_figure(const char *key, double value) { json_literal(key, "%.6g", value); }

static void begin_object_on_new_line(void) {
    json_break_line();
    json_begin(NULL, '{');
}

static void write_ending(const struct contender *contenders, bool complete) {
    json_end(']');
    json_begin("contenders", '[');
    for (int i = 0; i < contenders[0].worker->options->variant_count; i++) {
        begin_object_on_new_line();
        json_string("name", contenders[i].variant->name);
        json_string("version", contenders[i].version);
        json_literal("init_ms", "%.3f", contenders[i].init_ms);
        json_literal("first_call_ms", "%.3f", contenders[i].first_call_ms);
        json_literal("gpu_mib", "%.1f", contenders[i].gpu_mib);
        json_end('}');
    }
    json_end(']');
    json_break_line();
    write_boolean("complete", complete);
    json_end('}');
    json_finish();
}

static void write_incomplete_ending(const void *contenders) { write_ending(contenders, false); }

void json_report_open(struct json_report *report, const struct contender *contenders) {
    const struct worker *worker = contenders[0].worker;
    const char *path = worker->options->json_path;
    *report = (struct json_report){.contenders = contenders};
    if (!path) return;
    report->file = fopen(path, "w");
    if (!report->file) fatal(STATUS_FAILED, "cannot write %s: %s", path, strerror(errno));
    json_set_file(report->file);
    json_begin(NULL, '{');
    json_string("memory", worker_on_gpu(worker) ? "gpu" : "host");
    json_string("device", worker->devices[0].name);
    json_number("ranks", worker->nranks);
    json_number("processes", worker->member->processes);
    json_number("hosts", worker->hosts);
    json_number("ranks_per_gpu", worker->ranks_per_gpu);
    json_break_line();
    json_number("model_wire_hosts", worker->options->emulated_nic_hosts);
    json_begin("results", '[');
    json_write_provisionally(write_incomplete_ending, contenders);
}

bool json_report_begin_result(const struct json_report *report, int contender, enum launch launch,
                              const struct result *result) {
    if (!report->file || !result->ran) return false;
    begin_object_on_new_line();
    json_string("contender", report->contenders[contender].variant->name);
    json_string("launch", launch_names[launch]);
    write_figure("time_us", result->time_us);
    write_figure("fastest_us", result->fastest_us);
    write_figure("slowest_us", result->slowest_us);
    write_figure("host_us", result->host_us);
    json_literal("calls", "%" PRIu64, result->calls);
    json_number_if(result->checked, "wrong", (double)result->wrong);
    return true;
}

void json_report_end_result(const struct json_report *report) {
    json_end('}');
    json_write_provisionally(write_incomplete_ending, report->contenders);
}

static void write_result(const struct json_report *report, int contender, const struct row *row,
                         int placement) {
    const struct result *result = &row->results[placement][contender];
    if (!json_report_begin_result(report, contender, row->launch, result)) return;
    json_string("collective", collective_traits[row->call.collective].name);
    json_string("type", type_name(row->call.type));
    json_string("op", row_op_name(row));
    json_number("root", row_root(row));
    write_boolean("in_place", placement == IN_PLACE);
    json_literal("size", "%zu", row->asked_bytes);
    json_literal("bytes", "%zu", workload_bytes(&row->call));
    json_literal("count", "%zu", row->call.count);
    const struct prediction *prediction = &result->prediction;
    if (prediction->algorithm) json_string("algorithm", prediction->algorithm);
    if (prediction->protocol) json_string("protocol", prediction->protocol);
    if (prediction->time_us) write_figure("predicted_us", prediction->time_us);
    double rate = row_gigabytes_per_second(row, result);
    write_figure("algbw", rate);
    write_figure("busbw", rate * workload_bus_factor(&row->call));
    json_report_end_result(report);
}

void json_report_row(const struct json_report *report, const struct row *row) {
    for (int placement = 0; placement < PLACEMENT_COUNT; placement++)
        for (int i = 0; i < MAX_VARIANTS; i++) write_result(report, i, row, placement);
}

void json_report_close(const struct json_report *report) {
    if (!report->file) return;
    write_ending(report->contenders, true);
    fputc('\n', report->file); /* "true" is a letter shorter than the "false" that it overwrites */
    if (ferror(report->file) | fclose(report->file))
        fatal(STATUS_FAILED, "cannot write the JSON file: %s", strerror(errno));
}
