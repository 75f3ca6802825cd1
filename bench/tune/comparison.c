#include "comparison.h"
#include "../driver/collective.h"
#include "../driver/fatal.h"
#include "../driver/workload.h"
#include "base/text.h"
#include "checks.h"
#include "progress.h"
#include <sys/param.h>

enum { FIRST_BYTES = 4 << 10, FACTOR = 16, MOST_SIZES = 6, LINE_BYTES = 512 };

const char *comparison_column_name(const struct session *session, int column) {
    const struct options *options = session->worker->options;
    return column == options->variant_count ? "tuned"
           : column == 0                    ? "untuned"
                                            : options->variants[column].label;
}

static void print_heading(const struct session *session, int columns) {
    char line[LINE_BYTES] = "";
    for (int i = 0; i < columns; i++)
        text_append(line, sizeof line, " %18s", comparison_column_name(session, i));
    progress_print(session,
                   "\nMicroseconds for a call, and in brackets how that compares with %s\n",
                   comparison_column_name(session, columns - 1));
    progress_print(session, "%-13s %10s%s\n", "collective", "bytes", line);
}

static void print_row(const struct session *session, const struct comparison *row, int columns) {
    char line[LINE_BYTES] = "";
    for (int i = 0; i < columns; i++)
        text_append(line, sizeof line, " %10.1f (%4.2fx)", row->time_us[i],
                    row->time_us[i] / row->time_us[columns - 1]);
    progress_print(session, "%-13s %10zu%s\n", collective_traits[row->collective].name, row->bytes,
                   line);
}

static void compare(struct session *session, struct contender *const *contenders, int columns,
                    enum collective collective, uint64_t *wrong) {
    struct call call = {collective, __builtin_ctz(session->worker->options->types), COMM_SUM,
                        .nranks = session->worker->nranks};
    collective_load(contenders[0], &call);
    size_t bytes = MIN(FIRST_BYTES, session->largest_bytes);
    for (int i = 0; i < MOST_SIZES && bytes <= session->largest_bytes; i++, bytes *= FACTOR) {
        struct result results[MAX_VARIANTS + 1];
        struct comparison *row = &session->comparisons[session->comparison_count++];
        call.count = workload_count(&call, bytes);
        collective_measure(session->worker, contenders, columns, &call, session->launch, results);
        *row = (struct comparison){collective, workload_bytes(&call), {0}};
        for (int column = 0; column < columns; column++) {
            row->time_us[column] = results[column].time_us;
            wrong[column] += results[column].wrong;
        }
        print_row(session, row, columns);
    }
}

/* The checks have registered buffers, which slows later calls, so both columns start afresh. */
static struct contender open_afresh(const struct session *session, const struct tuning *tuning) {
    struct contender contender = *session->contenders;
    comm_t comm;
    watchdog_activity("opening libcomm for the comparison");
    device_require(internals_split(session_world(session), 0, tuning, &comm));
    contender.handles[0] = comm;
    return contender;
}

void comparison_run(struct session *session, const struct tuning *tuning) {
    _Static_assert(MOST_SIZES * TUNED_COLLECTIVES <= MAX_COMPARISONS, "all rows must fit");
    struct contender *contenders[MAX_VARIANTS + 1] = {0}, untuned = open_afresh(session, NULL),
                                                tuned;
    int columns = session->worker->options->variant_count;
    for (int i = 0; i < columns; i++) contenders[i] = i ? &session->contenders[i] : &untuned;
    if (tuning) {
        tuned = open_afresh(session, tuning);
        contenders[columns++] = &tuned;
    }
    uint64_t wrong[MAX_VARIANTS + 1] = {0};
    print_heading(session, columns);
    FOR_EACH_IN(collective, session->collectives) {
        compare(session, contenders, columns, collective, wrong);
    }
    for (int i = 0; i < columns; i++)
        if (wrong[i]) checks_record(session, comparison_column_name(session, i), wrong[i]);
    if (tuning) library_comm.close(&tuned);
    library_comm.close(&untuned);
}
