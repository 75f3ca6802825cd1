#include "table.h"
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

enum { MIN_WIDTH = 8 };

static const char *placement_title(int placement) {
    return placement == IN_PLACE ? "in-place" : "out-of-place";
}

void table_open(struct table *table, const struct contender *contenders) {
    const struct worker *worker = contenders[0].worker;
    const struct options *options = worker->options;
    *table = (struct table){.contenders = contenders, .options = options};
    printf("# %s, libcomm %s. Ranks: %d, processes: %d, hosts: %d\n", program_invocation_short_name,
           contenders[0].version, worker->nranks, worker->member->processes, worker->hosts);
    if (options->emulated_nic_hosts)
        printf("# On emulated NICs, as %d emulated hosts\n", options->emulated_nic_hosts);
    if (worker_on_gpu(worker))
        printf("# Buffers in GPU memory: %s. Ranks on each: %d\n", worker->devices[0].name,
               worker->ranks_per_gpu);
    else
        printf("# Buffers in host memory\n");
    if (worker->ranks_per_gpu > options->threads * options->ranks_per_thread)
        printf("# Processes share a GPU: without MPS they take turns, at milliseconds a call\n");
    printf("%s", options->notices);
    if (options_compare(options) && !options->has_own_work)
        printf("# Microseconds a call. x: a peer's time over libcomm's. !: a wrong result.\n");
}

/* ---- nccl-tests' table ---- */

static void plain_heading(const struct table *table, const struct row *row) {
    if (table->has_rows && table->heading_launch == row->launch &&
        table->heading_collective == row->call.collective)
        return;
    printf("#\n# %-15s %-35s%24s%30s\n", collective_traits[row->call.collective].name,
           launch_names[row->launch], placement_title(OUT_OF_PLACE), placement_title(IN_PLACE));
    printf("# %10s  %12s  %8s  %6s  %6s", "size", "count", "type", "redop", "root");
    for (int i = 0; i < PLACEMENT_COUNT; i++)
        printf("  %8s  %6s  %6s  %6s", "time", "algbw", "busbw", "#wrong");
    printf("\n# %10s  %12s  %24s", "(B)", "(elements)", "");
    for (int i = 0; i < PLACEMENT_COUNT; i++)
        printf("%s  %8s  %6s  %6s", i ? "        " : "", "(us)", "(GB/s)", "(GB/s)");
    putchar('\n');
}

static int decimals(double time_us) { return time_us < 100 ? 2 : time_us < 10000 ? 1 : 0; }

static void plain_row(const struct row *row) {
    printf("%12zu  %12zu  %8s  %6s  %6d", workload_bytes(&row->call), row->call.count,
           short_type_names[row->call.type], row_op_name(row), row_root(row));
    for (int placement = 0; placement < PLACEMENT_COUNT; placement++) {
        const struct result *result = row->results[placement];
        if (result->ran) {
            double rate = row_gigabytes_per_second(row, result);
            printf("  %8.*f  %6.2f  %6.2f", decimals(result->time_us), result->time_us, rate,
                   rate * workload_bus_factor(&row->call));
        } else {
            printf("  %8s  %6s  %6s", "N/A", "N/A", "N/A");
        }
        if (result->checked)
            printf("  %6" PRIu64, result->wrong);
        else
            printf("  %6s", "N/A");
    }
}

/* ---- The comparison ---- */

static int column_width(const struct variant *variant) {
    int length = (int)strlen(variant->label);
    return MAX(length, MIN_WIDTH);
}

static void comparison_heading(const struct options *options, const struct row *row) {
    const struct collective_traits *traits = &collective_traits[row->call.collective];
    printf("# %s %s", traits->name, short_type_names[row->call.type]);
    if (traits->reduces) printf(" %s", row_op_name(row));
    if (traits->has_root) printf(" root %d", row->call.root);
    printf(", %s", launch_names[row->launch]);
    FOR_EACH_IN(placement, options->placements) printf(", %s", placement_title(placement));
    printf("\n# size");
    FOR_EACH_IN(placement, options->placements) {
        for (int i = 0; i < options->variant_count; i++) {
            const struct variant *variant = &options->variants[i];
            printf(" %*s", column_width(variant), variant->label);
            if (variant->library != &library_comm) printf(" %5s", "x");
        }
    }
    putchar('\n');
}

static void print_size(size_t bytes) {
    static const char *const units[] = {"", "K", "M", "G"};
    int unit = 0;
    for (; unit < 3 && bytes > 0 && bytes % 1024 == 0; unit++) bytes /= 1024;
    printf("%*zu%s", unit ? 5 : 6, bytes, units[unit]);
}

static void comparison_row(const struct options *options, const struct row *row) {
    print_size(row->asked_bytes);
    FOR_EACH_IN(placement, options->placements) {
        const struct result *results = row->results[placement];
        for (int i = 0; i < options->variant_count; i++) {
            double time_us = results[i].time_us;
            char figure[32] = "-", ratio[32] = "-";
            if (results[i].ran) {
                snprintf(figure, sizeof figure, "%s%.*f", results[i].wrong ? "!" : "",
                         decimals(time_us), time_us);
                snprintf(ratio, sizeof ratio, "%.2f", time_us / results[0].time_us);
            }
            printf(" %*s", column_width(&options->variants[i]), figure);
            if (options->variants[i].library != &library_comm) printf(" %5s", ratio);
        }
    }
}

/* ---- Both ---- */

void table_heading(struct table *table, const struct row *row) {
    if (options_compare(table->options))
        comparison_heading(table->options, row);
    else
        plain_heading(table, row);
    table->heading_collective = row->call.collective;
    table->heading_launch = row->launch;
    table->has_rows = true;
}

static void add_to_totals(struct table *table, const struct row *row,
                          const struct result *results) {
    if (!results[0].ran) return;
    table->bus_total += row_gigabytes_per_second(row, results) * workload_bus_factor(&row->call);
    table->figures++;
    if (row->launch != LAUNCH_EAGER || row->call.count == 0) return;
    for (int i = 0; i < table->options->variant_count; i++)
        if (table->host_us[i] == 0) table->host_us[i] = results[i].host_us;
}

void table_row(struct table *table, const struct row *row) {
    if (options_compare(table->options))
        comparison_row(table->options, row);
    else
        plain_row(row);
    putchar('\n');
    fflush(stdout);
    for (int placement = 0; placement < PLACEMENT_COUNT; placement++)
        add_to_totals(table, row, row->results[placement]);
}

void table_close(struct table *table, uint64_t wrong) {
    for (int i = 0; i < table->options->variant_count; i++) {
        const struct contender *contender = &table->contenders[i];
        bool on_gpu = worker_on_gpu(contender->worker);
        printf("# %s%s%s:", contender->variant->name, *contender->version ? " " : "",
               contender->version);
        /* Only libcomm and NCCL have an init that is timed. MPI has started before the run. */
        if (contender->variant->library->check_health) {
            printf(" init %.1f ms, first call %.1f ms", contender->init_ms,
                   contender->first_call_ms);
            if (on_gpu) printf(", %.0f MiB of GPU memory a rank", contender->gpu_mib);
        }
        if (on_gpu && table->host_us[i] > 0)
            printf(" (host cost %.2f us a call)", table->host_us[i]);
        putchar('\n');
    }
    if (table->options->checks > 0)
        printf("# Out of bounds values : %" PRIu64 " %s\n", wrong, wrong ? "FAILED" : "OK");
    if (table->figures > 0)
        printf("# Avg bus bandwidth    : %g\n", table->bus_total / table->figures);
    fflush(stdout);
}
