#include "base/types.h"
#include "fatal.h"
#include "report.h"
#include <errno.h>
#include <inttypes.h>
#include <string.h>

static const char *boolean(bool value) { return value ? "true" : "false"; }

static void write_text(FILE *file, const char *key, const char *text) {
    fprintf(file, "\"%s\": \"", key);
    for (const unsigned char *at = (const unsigned char *)text; *at; at++)
        if (*at < ' ' || *at > '~' || *at == '"' || *at == '\\')
            fprintf(file, "\\u%04x", *at);
        else
            fputc(*at, file);
    fputs("\", ", file);
}

static void write_ending(const struct json *json, bool complete) {
    FILE *file = json->file;
    fputs("],\n\"contenders\": [", file);
    for (int i = 0; i < json->contenders[0].worker->options->variant_count; i++) {
        const struct contender *contender = &json->contenders[i];
        fputs(i ? ",\n{" : "\n{", file);
        write_text(file, "name", contender->variant->name);
        write_text(file, "version", contender->version);
        fprintf(file, "\"init_ms\": %.3f, \"first_call_ms\": %.3f, \"gpu_mib\": %.1f}",
                contender->init_ms, contender->first_call_ms, contender->gpu_mib);
    }
    fprintf(file, "],\n\"complete\": %s}\n", boolean(complete));
}

/* An ending that the next row overwrites. A pipe gets the last one alone. */
static void end_for_now(const struct json *json) {
    long position = ftell(json->file);
    if (position < 0) return;
    write_ending(json, false);
    fseek(json->file, position, SEEK_SET);
}

void json_open(struct json *json, const struct contender *contenders) {
    const struct worker *worker = contenders[0].worker;
    const char *path = worker->options->json_path;
    *json = (struct json){.contenders = contenders};
    if (!path) return;
    FILE *file = json->file = fopen(path, "w");
    if (!file) fatal(STATUS_FAILED, "cannot write %s: %s", path, strerror(errno));
    fputc('{', file);
    write_text(file, "memory", worker_on_gpu(worker) ? "gpu" : "host");
    write_text(file, "device", worker->devices[0].name);
    fprintf(file, "\"ranks\": %d, \"processes\": %d, \"hosts\": %d, \"ranks_per_gpu\": %d,\n",
            worker->nranks, worker->member->processes, worker->hosts, worker->ranks_per_gpu);
    fprintf(file, "\"model_wire_hosts\": %d,\n", worker->options->wire_hosts);
    fputs("\"results\": [", file);
    end_for_now(json);
}

static void write_result(struct json *json, const struct row *row, int placement, int contender) {
    const struct result *result = &row->results[placement][contender];
    double rate = row_gigabytes_per_second(row, result);
    FILE *file = json->file;
    fputs(json->has_rows ? ",\n{" : "\n{", file);
    json->has_rows = true;
    write_text(file, "contender", json->contenders[contender].variant->name);
    write_text(file, "collective", shapes[row->call.collective].name);
    write_text(file, "type", type_name(row->call.type));
    write_text(file, "op", row_op_name(row));
    write_text(file, "launch", launch_names[row->launch]);
    fprintf(file, "\"root\": %d, \"in_place\": %s, \"size\": %zu, \"bytes\": %zu, \"count\": %zu, ",
            row_root(row), boolean(placement == IN_PLACE), row->asked_bytes,
            workload_bytes(&row->call), row->call.count);
    fprintf(file,
            "\"time_us\": %.6g, \"fastest_us\": %.6g, \"slowest_us\": %.6g, \"host_us\": %.6g, ",
            result->time_us, result->fastest_us, result->slowest_us, result->host_us);
    const struct forecast *forecast = &result->forecast;
    if (forecast->algorithm) write_text(file, "algorithm", forecast->algorithm);
    if (forecast->protocol) write_text(file, "protocol", forecast->protocol);
    if (forecast->time_us) fprintf(file, "\"predicted_us\": %.6g, ", forecast->time_us);
    fprintf(file, "\"algbw\": %.6g, \"busbw\": %.6g, \"calls\": %" PRIu64 ", \"wrong\": ", rate,
            rate * workload_bus_factor(&row->call), result->calls);
    if (result->checked)
        fprintf(file, "%" PRIu64 "}", result->wrong);
    else
        fputs("null}", file);
}

void json_row(struct json *json, const struct row *row) {
    if (!json->file) return;
    for (int placement = 0; placement < PLACEMENT_COUNT; placement++)
        for (int i = 0; i < MOST_VARIANTS; i++)
            if (row->results[placement][i].ran) write_result(json, row, placement, i);
    end_for_now(json);
}

void json_close(struct json *json) {
    if (!json->file) return;
    write_ending(json, true);
    fputc('\n', json->file); /* "true" is a letter shorter than what it overwrites */
    if (ferror(json->file) | fclose(json->file))
        fatal(STATUS_FAILED, "cannot write the JSON file: %s", strerror(errno));
}
