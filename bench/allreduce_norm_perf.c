/* Times and checks comm_all_reduce_norm, beside each library's all-reduce of the same rows. */
#include "../tools/json_writer.h"
#include "base/types.h"
#include "driver/command_line.h"
#include "driver/fatal.h"
#include "driver/json_report.h"
#include "driver/launcher.h"
#include "driver/norm_workload.h"
#include "driver/number.h"
#include "driver/table.h"
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

enum { MAX_LIST = 256, MAX_TOKENS = 1 << 24, MAX_HIDDEN = 16384, COLUMN_WIDTH = 12 };

struct list {
    size_t values[MAX_LIST];
    int count;
};

static struct list tokens = {{1, 16, 64, 256}, 4}, hidden_sizes = {{4096}, 1};
static enum norm_scale scale = NORM_SCALE_NONE;
static const char *const scale_names[] = {"none", "fixed", "token"};

static void parse_list(struct list *list, const char *flag, char *text, size_t highest) {
    for (list->count = 0; text; list->count++) {
        if (list->count == MAX_LIST) fatal(STATUS_USAGE, "%s: more than %d values", flag, MAX_LIST);
        list->values[list->count] = number_parse(flag, strsep(&text, ","), 1, highest);
    }
}

static void take_tokens(char *text) { parse_list(&tokens, "--tokens", text, MAX_TOKENS); }
static void take_hidden(char *text) { parse_list(&hidden_sizes, "--hidden", text, MAX_HIDDEN); }

static void take_float8(char *text) {
    for (scale = 0; strcasecmp(text, scale_names[scale]) != 0; scale++)
        if (scale == NORM_SCALE_PER_TOKEN)
            fatal(STATUS_USAGE, "--float8: '%s' is none of none, fixed and token", text);
}

static size_t largest(const struct list *list) {
    size_t most = 0;
    for (int i = 0; i < list->count; i++) most = MAX(most, list->values[i]);
    return most;
}

/* One column of one row. */
struct column {
    struct subject base;
    int contender;
    struct norm_workload *workloads; /* one for each local rank */
};

static struct norm_workload *workloads_of(const struct subject *subject) {
    return ((const struct column *)subject)->workloads;
}

static void issue_norm(const struct subject *subject) {
    const struct worker *worker = subject->contender->worker;
    if (worker->local_ranks > 1) device_require(comm_group_start());
    for (int local = 0; local < worker->local_ranks; local++)
        device_require(
            norm_workload_call(&workloads_of(subject)[local], subject->contender->handles[local]));
    if (worker->local_ranks > 1) device_require(comm_group_end());
}

static void issue_all_reduce(const struct subject *subject) {
    struct call calls[MAX_LOCAL_RANKS];
    for (int local = 0; local < subject->contender->worker->local_ranks; local++)
        calls[local] = workloads_of(subject)[local].sum;
    subject->contender->variant->library->issue(subject->contender, calls);
}

static void prepare(const struct subject *subject, int local, uint64_t input_set) {
    worker_select(subject->contender->worker, local);
    norm_workload_prepare(&workloads_of(subject)[local], input_set);
}

static uint64_t count_wrong(const struct subject *subject, int local, uint64_t input_set) {
    worker_select(subject->contender->worker, local);
    return norm_workload_count_wrong(&workloads_of(subject)[local], input_set,
                                     subject->issue == issue_norm);
}

struct report {
    bool is_mine; /* Only the first worker reports. */
    struct table table;
    struct json_report json;
};

static void print_heading(const struct column *columns, int count, comm_type_t type,
                          enum launch launch) {
    printf("#\n# %s, float8 %s, %s. Microseconds a call; 'sum' is an all-reduce with no norm.\n",
           type_name(type), scale_names[scale], launch_names[launch]);
    printf("# tokens  hidden");
    for (int i = 0; i < count; i++)
        printf("  %*s %s", COLUMN_WIDTH, columns[i].base.contender->variant->label,
               columns[i].base.issue == issue_norm ? "norm" : "sum ");
    printf("  #wrong  libcomm's way\n");
}

static void report_row(const struct report *report, const struct column *columns, int count,
                       const struct result *results, enum launch launch) {
    const struct norm_workload *shape = columns->workloads;
    uint64_t wrong = 0;
    printf("%8zu%8zu", shape->tokens, shape->hidden);
    for (int i = 0; i < count; i++) {
        printf("  %*.2f", COLUMN_WIDTH + 5, results[i].time_us);
        wrong += results[i].wrong;
        if (!json_report_begin_result(&report->json, columns[i].contender, launch, &results[i]))
            continue;
        json_string("collective",
                    columns[i].base.issue == issue_norm ? "allreduce_norm" : "allreduce");
        json_string("type", type_name(shape->sum.type));
        json_string("float8", scale_names[scale]);
        json_number("tokens", (double)shape->tokens);
        json_number("hidden", (double)shape->hidden);
        json_report_end_result(&report->json);
    }
    struct prediction way = introspect_norm(columns->base.contender->handles[0], shape->tokens,
                                            shape->hidden, shape->sum.type);
    if (results->checked)
        printf("  %6" PRIu64, wrong);
    else
        printf("  %6s", "N/A");
    printf("  %s, %s\n", way.algorithm, way.protocol);
    fflush(stdout);
}

static struct column column_of(struct contender *contenders, int index,
                               void (*issue)(const struct subject *)) {
    bool is_limit = contenders[index].variant->library->is_limit;
    return (struct column){{&contenders[index], issue, prepare, is_limit ? NULL : count_wrong,
                            .changes_inputs = false},
                           .contender = index};
}

/* libcomm's variants, which come first, get a column with the norm. Every contender gets one
 * without. */
static int list_columns(struct column *columns, struct contender *contenders) {
    int count = 0, variants = contenders->worker->options->variant_count;
    do columns[count] = column_of(contenders, count, issue_norm);
    while (++count < variants && contenders[count].variant->library == &library_comm);
    for (int i = 0; i < variants; i++)
        columns[count++] = column_of(contenders, i, issue_all_reduce);
    return count;
}

static uint64_t measure_row(const struct report *report, struct column *columns, int count,
                            struct norm_workload shape, enum launch launch) {
    struct worker *worker = columns->base.contender->worker;
    const struct subject *subjects[2 * MAX_VARIANTS] = {0};
    struct result results[2 * MAX_VARIANTS];
    for (int i = 0; i < count; i++) {
        const struct library *library = columns[i].base.contender->variant->library;
        columns[i].workloads = allocate_or_die(worker->local_ranks, sizeof shape);
        for (int local = 0; local < worker->local_ranks; local++) {
            columns[i].workloads[local] = shape;
            norm_workload_place(&columns[i].workloads[local], columns[i].base.contender, local);
        }
        snprintf(columns[i].base.name, sizeof columns[i].base.name, "%zu tokens of %zu %s (%s)",
                 shape.tokens, shape.hidden, type_name(shape.sum.type), launch_names[launch]);
        if (!library->supports || library->supports(&columns[i].workloads->sum))
            subjects[i] = &columns[i].base;
    }
    measurement_run(worker, subjects, count, launch, results);
    if (report->is_mine) report_row(report, columns, count, results, launch);
    uint64_t wrong = 0;
    for (int i = 0; i < count; i++) {
        wrong += results[i].wrong;
        free(columns[i].workloads);
    }
    return wrong;
}

static uint64_t measure(struct contender *contenders, void **state) {
    const struct options *options = contenders->worker->options;
    struct report *report = *state = allocate_or_die(1, sizeof *report);
    report->is_mine = contenders->worker->member->index == 0;
    if (report->is_mine) {
        json_report_open(&report->json, contenders);
        table_open(&report->table, contenders);
    }
    struct column columns[2 * MAX_VARIANTS];
    int count = list_columns(columns, contenders);
    uint64_t wrong = 0;
    FOR_EACH_IN(launch, options->launches) {
        FOR_EACH_IN(type, options->types) {
            if (report->is_mine) print_heading(columns, count, type, launch);
            for (int i = 0; i < hidden_sizes.count * tokens.count; i++)
                wrong += measure_row(report, columns, count,
                                     (struct norm_workload){tokens.values[i % tokens.count],
                                                            hidden_sizes.values[i / tokens.count],
                                                            scale, .sum = {.type = type}},
                                     launch);
        }
    }
    return wrong;
}

static void finish(void *state, uint64_t wrong) {
    struct report *report = state;
    if (report->is_mine) {
        table_close(&report->table, wrong);
        json_report_close(&report->json);
    }
    free(report);
}

int main(int argc, char **argv) {
    static const struct own_command_line own = {
        "Times and checks all-reduce + residual + RMSNorm, on GPUs if there are any, else on host\n"
        "memory. A LIST is separated by commas.\n",
        "      --tokens LIST      rows in a call (1,16,64,256)\n"
        "      --hidden LIST      elements in a row (4096)\n"
        "  -d, --datatype LIST    bfloat16 half float (bfloat16)\n"
        "      --float8 SCALE     give f8e4m3 with a 'fixed' scale, or one for each 'token' "
        "(none)\n",
        COMM_BFLOAT16,
        .flags = {{"tokens", take_tokens}, {"hidden", take_hidden}, {"float8", take_float8}}};
    static struct options options;
    command_line_parse(&options, &own, argc, argv);
    const unsigned allowed = 1U << COMM_BFLOAT16 | 1U << COMM_FLOAT16 | 1U << COMM_FLOAT32;
    if (options.types == (1U << TYPE_COUNT) - 1) options.types = allowed;
    if (options.types & ~allowed) fatal(STATUS_USAGE, "-d: the norm takes bfloat16, half or float");
    options.sizes[options.size_count++] =
        norm_workload_bytes(largest(&tokens), largest(&hidden_sizes),
                            options.types & 1U << COMM_FLOAT32 ? COMM_FLOAT32 : COMM_FLOAT16);
    return launcher_run(&options, &(struct benchmark){measure, finish});
}
