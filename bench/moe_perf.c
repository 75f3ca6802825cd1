/* Times and checks a dispatch and its combine, beside each library's all-to-all of as many tokens.
 */
#include "../tools/json_writer.h"
#include "base/types.h"
#include "driver/command_line.h"
#include "driver/contender.h"
#include "driver/fatal.h"
#include "driver/json_report.h"
#include "driver/launcher.h"
#include "driver/moe_workload.h"
#include "driver/number.h"
#include "driver/table.h"
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

enum { MAX_LIST = 64, MAX_TOKENS = 1 << 20, COLUMN_WIDTH = 12 };

static size_t token_counts[MAX_LIST] = {1, 128, 4096};
static int token_count_length = 3;
static struct moe_shape model = {{sizeof model.config, .experts = 256, .top_k = 8, .hidden = 7168},
                                 .uses_window = true};
static const char *layout_name = "window";

static void take_tokens(char *text) {
    for (token_count_length = 0; text; token_count_length++) {
        if (token_count_length == MAX_LIST)
            fatal(STATUS_USAGE, "--tokens: more than %d values", MAX_LIST);
        token_counts[token_count_length] =
            number_parse("--tokens", strsep(&text, ","), 1, MAX_TOKENS);
    }
}

static void take_hidden(char *text) {
    model.config.hidden = (int)number_parse("--hidden", text, 1, 1 << 18);
}
static void take_experts(char *text) {
    model.config.experts = (int)number_parse("--experts", text, 1, 1 << 20);
}
static void take_top_k(char *text) {
    model.config.top_k = (int)number_parse("--top-k", text, 1, 32);
}
static void take_hot(char *text) { model.hot_percent = (int)number_parse("--hot", text, 0, 99); }
static void take_quantise(char *text) { model.quantises = number_parse("--quantise", text, 0, 1); }

static void take_layout(char *text) {
    layout_name = text;
    model.uses_window = strcasecmp(text, "window") == 0;
    model.config.layout = strcasecmp(text, "expert") == 0 ? COMM_MOE_BY_EXPERT : COMM_MOE_BY_RANK;
    if (!model.uses_window && !model.config.layout && strcasecmp(text, "rank") != 0)
        fatal(STATUS_USAGE, "--layout: '%s' is none of window, rank and expert", text);
}

/* ---- What is timed ---- */

struct column {
    struct subject base;
    int contender;
    bool is_moe;
    struct moe_workload *workloads; /* These two have an entry for each local rank. */
    struct call calls[MAX_LOCAL_RANKS];
};

static const struct column *column_of(const struct subject *subject) {
    return (const struct column *)subject;
}

static void issue_moe(const struct subject *subject) {
    int ranks = subject->contender->worker->local_ranks;
    if (ranks > 1) device_require(comm_group_start());
    for (int local = 0; local < ranks; local++) {
        const struct moe_workload *own = &column_of(subject)->workloads[local];
        device_require(comm_moe_dispatch(&own->dispatch, own->moe, own->comm, own->device->stream));
        device_require(comm_moe_combine(&own->combine, own->moe, own->comm, own->device->stream));
    }
    if (ranks > 1) device_require(comm_group_end());
}

static void issue_all_to_all(const struct subject *subject) {
    subject->contender->variant->library->issue(subject->contender, column_of(subject)->calls);
}

static void issue_all_to_alls(const struct subject *subject) {
    for (int i = 0; i < 2; i++) issue_all_to_all(subject);
}

/* The first all-to-all of a size may connect the ranks, so it runs alone. Where ranks share a GPU
 * under MPS, NCCL can hang if another call is queued behind that one. */
static void prepare_all_to_alls(const struct subject *subject, int local, uint64_t input_set) {
    (void)input_set;
    if (local > 0) return;
    issue_all_to_all(subject);
    contender_wait(subject->contender);
}

/* Other ranks may still be reading the window, which the barrier waits for. */
static void prepare_moe(const struct subject *subject, int local, uint64_t input_set) {
    struct worker *worker = subject->contender->worker;
    if (local == 0) worker_wait(worker);
    if (local == 0) team_barrier(worker->member);
    worker_select(worker, local);
    moe_workload_prepare(&column_of(subject)->workloads[local], input_set);
}

static uint64_t count_wrong(const struct subject *subject, int local, uint64_t input_set) {
    worker_select(subject->contender->worker, local);
    return moe_workload_count_wrong(&column_of(subject)->workloads[local], input_set);
}

static void open_workloads(struct column *column, const struct moe_shape *shape) {
    struct worker *worker = column->base.contender->worker;
    column->workloads = allocate_or_die(worker->local_ranks, sizeof *column->workloads);
    device_require(comm_group_start());
    for (int local = 0; local < worker->local_ranks; local++) {
        struct moe_workload *own = &column->workloads[local];
        *own =
            (struct moe_workload){*shape, worker_select(worker, local), worker->first_rank + local,
                                  worker->nranks, .comm = column->base.contender->handles[local]};
        device_require(comm_moe_create(own->comm, &shape->config, &own->moe));
    }
    device_require(comm_group_end());
    for (int local = 0; local < worker->local_ranks; local++) {
        worker_select(worker, local);
        moe_workload_open(&column->workloads[local]);
        moe_workload_prepare(&column->workloads[local], 0);
    }
    team_barrier(worker->member);
}

static void close_workloads(struct column *column) {
    struct worker *worker = column->base.contender->worker;
    team_barrier(worker->member);
    for (int local = 0; local < worker->local_ranks; local++) {
        worker_select(worker, local);
        moe_workload_close(&column->workloads[local]);
        device_require(
            comm_moe_destroy(column->workloads[local].comm, column->workloads[local].moe));
    }
    free(column->workloads);
}

/* ---- The table ---- */

struct output {
    struct table table;
    struct json_report json;
    struct column columns[2 * MAX_VARIANTS];
    int count;
    bool is_mine; /* Only the first worker writes it. */
};

static void print_heading(const struct output *output, comm_type_t type, enum launch launch) {
    printf(
        "#\n# Hidden %d, top %d of %d, %s%s, layout %s, %d%% hot, %s.\n"
        "# Microseconds for a dispatch and a combine; 'a2a' is two all-to-alls of as many tokens.\n"
        "# tokens",
        model.config.hidden, model.config.top_k, model.config.experts, type_name(type),
        model.quantises ? " quantised" : "", layout_name, model.hot_percent, launch_names[launch]);
    for (const struct column *column = output->columns; column < output->columns + output->count;
         column++)
        printf("  %*s %s", COLUMN_WIDTH, column->base.contender->variant->label,
               column->is_moe ? "moe" : "a2a");
    printf("  #wrong\n");
}

static void print_row(const struct output *output, const struct moe_shape *shape,
                      const struct result *results, enum launch launch, uint64_t wrong) {
    printf("%8d", shape->config.max_tokens);
    for (int i = 0; i < output->count; i++) {
        printf("  %*.2f", COLUMN_WIDTH + 4, results[i].time_us);
        if (!json_report_begin_result(&output->json, output->columns[i].contender, launch,
                                      &results[i]))
            continue;
        json_string("collective", output->columns[i].is_moe ? "moe" : "two_alltoalls");
        json_string("layout", layout_name);
        json_number("top_k", shape->config.top_k);
        json_number("experts", shape->config.experts);
        json_string("type", type_name(shape->config.type));
        json_number("tokens", shape->config.max_tokens);
        json_number("hidden", shape->config.hidden);
        json_report_end_result(&output->json);
    }
    printf(results->checked ? "  %6" PRIu64 "\n" : "     N/A\n", wrong);
    fflush(stdout);
}

static uint64_t measure_row(struct output *output, const struct moe_shape *shape,
                            enum launch launch) {
    struct worker *worker = output->columns->base.contender->worker;
    const struct subject *subjects[2 * MAX_VARIANTS] = {0};
    struct result results[2 * MAX_VARIANTS];
    struct call exchange = {ALL_TO_ALL, shape->config.type, .nranks = worker->nranks};
    exchange.count = moe_shape_tokens_per_pair(shape, worker->nranks) * shape->config.hidden;
    for (int i = 0; i < output->count; i++) {
        struct column *column = &output->columns[i];
        const struct library *library = column->base.contender->variant->library;
        snprintf(column->base.name, sizeof column->base.name, "%s of %d tokens (%s)",
                 column->is_moe ? "dispatch and combine" : "all-to-all", shape->config.max_tokens,
                 launch_names[launch]);
        watchdog_activity("preparing %s", column->base.name);
        if (column->is_moe) open_workloads(column, shape);
        contender_place(column->base.contender, &exchange, column->calls);
        if (!library->supports || library->supports(&exchange)) subjects[i] = &column->base;
    }
    measurement_run(worker, subjects, output->count, launch, results);
    uint64_t wrong = 0;
    for (int i = 0; i < output->count && output->columns[i].is_moe; i++) {
        wrong += results[i].wrong;
        close_workloads(&output->columns[i]);
    }
    if (output->is_mine) print_row(output, shape, results, launch, wrong);
    return wrong;
}

static uint64_t measure(struct contender *contenders, void **state) {
    const struct options *options = contenders->worker->options;
    struct output *output = *state = allocate_or_die(1, sizeof *output);
    for (int i = 0; i < options->variant_count && options->variants[i].library == &library_comm;
         i++)
        output->columns[output->count++] =
            (struct column){{&contenders[i], issue_moe, prepare_moe, .count_wrong = count_wrong},
                            i,
                            .is_moe = true};
    for (int i = 0; i < options->variant_count; i++)
        output->columns[output->count++] = (struct column){
            {&contenders[i], issue_all_to_alls, .prepare = prepare_all_to_alls}, .contender = i};
    output->is_mine = contenders->worker->member->index == 0;
    if (output->is_mine) json_report_open(&output->json, contenders);
    if (output->is_mine) table_open(&output->table, contenders);
    uint64_t wrong = 0;
    struct moe_shape shape = model;
    FOR_EACH_IN(launch, options->launches) {
        FOR_EACH_IN(type, options->types) {
            if (output->is_mine) print_heading(output, type, launch);
            shape.config.type = type;
            for (int i = 0; i < token_count_length; i++) {
                shape.config.max_tokens = (int)token_counts[i];
                wrong += measure_row(output, &shape, launch);
            }
        }
    }
    return wrong;
}

static void finish(void *state, uint64_t wrong) {
    struct output *output = state;
    if (output->is_mine) table_close(&output->table, wrong);
    if (output->is_mine) json_report_close(&output->json);
    free(output);
}

int main(int argc, char **argv) {
    static const struct own_command_line own = {
        "Times and checks the dispatch and combine of a mixture of experts, on GPUs if there are "
        "any,\n"
        "else on host memory. A LIST is separated by commas.\n",
        "      --tokens LIST      of each rank (1,128,4096)\n"
        "      --hidden N         elements in a token (7168)\n"
        "      --experts N        of all ranks together (256)\n"
        "      --top-k N          experts of a token (8)\n"
        "      --hot PERCENT      of the choices are drawn among rank 0's experts (0)\n"
        "      --layout NAME      rows by 'rank', by 'expert', or by rank in the 'window' "
        "(window)\n"
        "      --quantise 0|1     dispatch as f8e4m3 (0)\n"
        "  -d, --datatype LIST    bfloat16 half float (bfloat16)\n",
        COMM_BFLOAT16,
        .flags = {{"tokens", take_tokens},
                  {"hidden", take_hidden},
                  {"experts", take_experts},
                  {"top-k", take_top_k},
                  {"hot", take_hot},
                  {"layout", take_layout},
                  {"quantise", take_quantise}}};
    static struct options options;
    command_line_parse(&options, &own, argc, argv);
    if (model.config.top_k > model.config.experts)
        fatal(STATUS_USAGE, "--top-k: %d is more than the %d experts", model.config.top_k,
              model.config.experts);
    if (options.types == (1U << TYPE_COUNT) - 1)
        options.types = 1U << COMM_BFLOAT16 | 1U << COMM_FLOAT16;
    size_t most = 0;
    for (int i = 0; i < token_count_length; i++) most = MAX(most, token_counts[i]);
    /* An all-to-all rounds each peer's tokens up, which takes a row more for each. */
    size_t ranks = options.processes
                       ? options.processes * options.threads * options.ranks_per_thread
                       : MAX_WORKERS;
    options.sizes[options.size_count++] = (most * model.config.top_k + ranks) *
                                          model.config.hidden *
                                          (options.types & 1U << COMM_FLOAT32 ? 4 : 2);
    return launcher_run(&options, &(struct benchmark){measure, finish});
}
