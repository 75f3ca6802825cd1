#include "trials.h"
#include "../driver/collective.h"
#include "../driver/fatal.h"
#include "../driver/workload.h"
#include "base/text.h"
#include "base/types.h"
#include "checks.h"
#include "progress.h"
#include "rules.h"
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

enum {
    FIRST_BYTES = 512,
    /* Bandwidth alone decides from this size, or from one that takes this long. */
    SETTLED_BYTES = 32 << 20,
    LONG_CALL_US = 10 * 1000,
    LEAST_LONG_BYTES = 4 << 20,
    LEAST_DROPPED_BYTES = 256 << 10,
    MOST_HALVINGS = 3,
};

/* A candidate this much slower than the best is not timed a second time. */
static const float WORTH_SECOND_TRY = 1.3F;

/* A candidate this much slower than the best is not tried with fewer blocks. */
static const float WORTH_FEWER_BLOCKS = 1.15F;

/* A candidate cannot catch up once it takes twice the best time, and a doubling of the size makes
 * it this much slower. */
static const float BANDWIDTH_BOUND_GROWTH = 1.8F;

/* The candidates of one layout, while they are timed. All groups of ranks run at once. */
struct field {
    struct session *session;
    struct layout *layout;
    double done, share; /* of the whole step, for the progress bar */
    bool multicast;     /* which of the candidates take part */
    int nranks;
    struct contender untuned;
    struct trial {
        struct contender contender; /* Its handle is NULL if the candidate takes no part. */
        struct variant variant;
        uint64_t wrong;
    } trials[MAX_CANDIDATES];
};

static bool holds_on_all(const struct session *session, bool condition) {
    return team_sum(session->worker->member, !condition) == 0;
}

/* ---- Layouts ---- */

static void add_layout(struct session *session, int most, int hosts, int ranks) {
    if (session->layout_count == most) return;
    struct layout *layout = &session->layouts[session->layout_count++];
    layout->group_hosts = hosts;
    layout->group_ranks = ranks;
}

/* After all ranks come the groups that jobs make: a host's ranks, a rail, and parts of a host. */
static void list_layouts(struct session *session, int most) {
    const struct health *health = &session->health;
    int hosts = health->hosts, each = health->nranks / hosts;
    add_layout(session, most, 0, 0);
    for (int rank = 0; rank < health->nranks; rank++)
        if (health->ranks[rank].local_index >= each) return; /* The hosts differ in size. */
    if (hosts > 1 && each > 1) {
        add_layout(session, most, 1, each);
        add_layout(session, most, hosts, 1);
    }
    if (hosts > 2 && hosts % 2 == 0) add_layout(session, most, 2, each);
    for (int ranks = each; ranks % 2 == 0 && ranks > 2; ranks /= 2)
        add_layout(session, most, 1, ranks / 2);
}

static void open_layout(struct field *field) {
    const struct session *session = field->session;
    const struct layout *layout = field->layout;
    const struct health_rank *own = &session->health.ranks[session->worker->first_rank];
    int each = session->health.nranks / session->health.hosts;
    int color = layout->group_hosts ? own->host / layout->group_hosts * each +
                                          own->local_index / layout->group_ranks
                                    : 0;
    comm_t comm;
    watchdog_activity("splitting the ranks into groups");
    device_require(internals_split(session_world(session), color, NULL, &comm));
    field->untuned = *session->contenders;
    field->untuned.handles[0] = comm;
    device_require(comm_rank(comm, &field->untuned.first_rank));
    device_require(comm_count(comm, &field->nranks));
}

/* Groups may differ in their links, so only the candidates that all of them have take part. */
static void describe_layout(struct field *field) {
    struct layout *layout = field->layout;
    struct candidate all[MAX_CANDIDATES];
    comm_t comm = field->untuned.handles[0];
    internals_describe_layout(comm, layout);
    for (int i = 0, count = internals_list_candidates(all); i < count; i++)
        if (holds_on_all(field->session, internals_can_run(comm, &all[i])))
            layout->candidates[layout->candidate_count++] = all[i];
}

/* ---- Communicators ---- */

/* A fabric need not route between rails, so a candidate may fail to connect. */
static void open_trial(struct field *field, int index) {
    const struct candidate *candidate = &field->layout->candidates[index];
    struct trial *trial = &field->trials[index];
    trial->variant.library = &library_comm;
    text_append(trial->variant.name, sizeof trial->variant.name,
                "%s, %s protocol, on %d x %d ranks", candidate->algorithm,
                candidate_protocol(candidate), field->layout->hosts, field->layout->ranks_per_host);
    watchdog_activity("opening %s", trial->variant.name);
    struct tuning *tuning = rules_force(field->layout, candidate, field->session->device);
    comm_t comm = NULL;
    bool is_open = internals_split(field->untuned.handles[0], 0, tuning, &comm) == COMM_SUCCESS;
    free(tuning);
    if (!holds_on_all(field->session, is_open)) {
        if (comm) comm_abort(comm);
        progress_print(field->session, "skip   %s: it cannot be set up\n", trial->variant.name);
        return;
    }
    trial->contender = field->untuned;
    trial->contender.variant = &trial->variant;
    trial->contender.handles[0] = comm;
}

static void close_trial(struct field *field, int index) {
    struct trial *trial = &field->trials[index];
    if (!trial->contender.handles[0]) return;
    library_comm.close(&trial->contender);
    if (trial->wrong) checks_record(field->session, trial->variant.name, trial->wrong);
}

/* ---- Timing ---- */

static struct prediction predict(const struct contender *contender, const struct call *call) {
    return introspect_predict(contender->handles[0], call, false, 0);
}

static bool is_chosen(const struct candidate *candidate, struct prediction prediction) {
    return strcmp(prediction.algorithm, candidate->algorithm) == 0 &&
           strcmp(prediction.protocol, candidate_protocol(candidate)) == 0;
}

/* Times the contenders that are not NULL, each with its limit on blocks, and keeps what is better
 * than before. Those that get slower become NULL. Other work on the machine can only slow a batch,
 * so the quickest counts. */
static void time_with(struct field *field, struct contender **contenders, const int *blocks,
                      const struct call *call, struct point *point) {
    struct result results[MAX_CANDIDATES];
    int count = field->layout->candidate_count;
    for (int i = 0; i < count; i++)
        if (contenders[i]) internals_limit_blocks(contenders[i]->handles[0], blocks[i]);
    collective_measure(field->session->worker, contenders, count, call, field->session->launch,
                       results);
    for (int i = 0; i < count; i++) {
        if (!contenders[i]) continue;
        internals_limit_blocks(contenders[i]->handles[0], 0);
        field->trials[i].wrong += results[i].wrong;
        struct timing *best = &point->timings[i],
                      timing = {(float)results[i].fastest_us, blocks[i]};
        if (best->us == 0 || timing.us * TIMING_NOISE < best->us)
            *best = timing;
        else if (timing.us > best->us * TIMING_NOISE)
            contenders[i] = NULL;
    }
}

static bool has_lost(const struct field *field, const struct series *series, int at, int index) {
    if (at < 2 || series->points[at].bytes <= LEAST_DROPPED_BYTES) return false;
    const struct point *last = &series->points[at - 1], *before = last - 1;
    float us = last->timings[index].us;
    if (us == 0) return before->timings[index].us > 0 || last->bytes > LEAST_DROPPED_BYTES;
    return us > 2 * last->timings[point_quickest(field->layout, last, true)].us &&
           us > BANDWIDTH_BOUND_GROWTH * before->timings[index].us;
}

/* A candidate that was unlucky once would lose its size, or have it run on too few blocks. */
static void time_leaders_again(struct field *field, struct contender **contenders,
                               const struct call *call, struct point *point) {
    struct contender *leaders[MAX_CANDIDATES] = {0};
    int best = point_quickest(field->layout, point, field->multicast);
    for (int i = 0; i < field->layout->candidate_count; i++)
        if (contenders[i] && point->timings[i].us <= WORTH_SECOND_TRY * point->timings[best].us)
            leaders[i] = contenders[i];
    time_with(field, leaders, (int[MAX_CANDIDATES]){0}, call, point);
}

/* A limit on blocks counts only if it wins twice, since it has many chances to be lucky. */
static void time_with_limits(struct field *field, struct contender **contenders, const int *blocks,
                             const struct call *call, struct point *point) {
    struct contender *winners[MAX_CANDIDATES] = {0};
    struct point first_try = *point;
    time_with(field, contenders, blocks, call, &first_try);
    for (int i = 0; i < field->layout->candidate_count; i++)
        if (first_try.timings[i].blocks != point->timings[i].blocks) winners[i] = contenders[i];
    time_with(field, winners, blocks, call, point);
}

static void time_point(struct field *field, const struct call *call, struct series *series,
                       int at) {
    const struct layout *layout = field->layout;
    struct point *point = &series->points[at];
    struct contender *contenders[MAX_CANDIDATES] = {0};
    int blocks[MAX_CANDIDATES] = {0};
    for (int i = 0; i < layout->candidate_count; i++) {
        struct contender *contender = &field->trials[i].contender;
        if (contender->handles[0] && !has_lost(field, series, at, i) &&
            holds_on_all(field->session,
                         is_chosen(&layout->candidates[i], predict(contender, call))))
            contenders[i] = contender;
    }
    time_with(field, contenders, blocks, call, point);
    time_leaders_again(field, contenders, call, point);

    /* Two channels share a block only if there are more of them than blocks. */
    int best = point_quickest(layout, point, field->multicast);
    for (int halving = 0; halving < MOST_HALVINGS; halving++) {
        for (int i = 0; i < layout->candidate_count; i++) {
            if (!contenders[i]) continue;
            struct prediction usual = predict(contenders[i], call);
            int first = usual.channels > usual.blocks ? usual.blocks : usual.blocks / 2;
            blocks[i] = (int)team_maximum(field->session->worker->member, first) >> halving;
            if (!blocks[i] || point->timings[i].us > WORTH_FEWER_BLOCKS * point->timings[best].us)
                contenders[i] = NULL;
        }
        time_with_limits(field, contenders, blocks, call, point);
    }
}

static void add_point(const struct field *field, const struct call *call, struct series *series,
                      size_t bytes) {
    struct point *point = &series->points[series->count++];
    *point = (struct point){bytes, .modelled = NO_CANDIDATE};
    for (int i = 0; i < field->layout->candidate_count; i++)
        if (is_chosen(&field->layout->candidates[i], predict(&field->untuned, call)))
            point->modelled = i;
}

static void time_series(struct field *field, enum collective collective) {
    struct session *session = field->session;
    struct series *series = &field->layout->series[collective];
    comm_type_t type = __builtin_ctz(session->worker->options->types);
    struct call call = {collective, type, COMM_SUM, .nranks = field->nranks};
    collective_load(&field->untuned, &call);
    size_t first = FIRST_BYTES;
    while (first < type_bytes(type) * field->nranks) first *= 2;
    double sizes = floor(log2((double)session->largest_bytes / (double)first)) + 1;
    for (int at = 0; at < MIN(sizes, MAX_POINTS); at++) {
        progress_show(session, field->multicast ? "timing multicast" : "timing algorithms",
                      field->done + field->share * at / sizes);
        size_t bytes = first << at;
        call.count = workload_count(&call, bytes);
        if (field->multicast && at == series->count) break;
        if (!field->multicast) add_point(field, &call, series, bytes);
        time_point(field, &call, series, at);
        int best = point_quickest(field->layout, &series->points[at], false);
        bool is_long = bytes >= LEAST_LONG_BYTES && best != NO_CANDIDATE &&
                       series->points[at].timings[best].us > LONG_CALL_US;
        series->holds_beyond |= is_long || bytes >= SETTLED_BYTES;
        if (is_long) break;
    }
    field->done += field->share;
}

static void time_layout(struct field *field) {
    const struct layout *layout = field->layout;
    for (int i = 0; i < layout->candidate_count; i++) {
        if (layout->candidates[i].uses_multicast != field->multicast) continue;
        open_trial(field, i);
        struct trial *trial = &field->trials[i];
        if (field->multicast && trial->contender.handles[0])
            trial->wrong = checks_run_on(field->session, &trial->contender, field->nranks);
    }
    FOR_EACH_IN(collective, field->session->collectives) time_series(field, collective);
    for (int i = 0; i < layout->candidate_count; i++) close_trial(field, i);
}

static void run_layout(struct session *session, int index, bool multicast) {
    struct field *field = allocate_or_die(1, sizeof *field);
    field->session = session;
    field->layout = &session->layouts[index];
    field->multicast = multicast;
    field->done = (double)index / session->layout_count;
    field->share = 1.0 / session->layout_count / __builtin_popcount(session->collectives);
    open_layout(field);
    if (!multicast) describe_layout(field);
    time_layout(field);
    library_comm.close(&field->untuned);
    free(field);
}

void trials_run(struct session *session, int most) {
    uint64_t before = session->wrong;
    list_layouts(session, most);
    for (int i = 0; i < session->layout_count; i++) run_layout(session, i, false);
    if (session->wrong == before) checks_record(session, "every algorithm at every size", 0);
}

bool trials_run_multicast(struct session *session) {
    uint64_t before = session->wrong;
    bool has_any = false;
    for (int index = 0; index < session->layout_count && session->wrong == before; index++) {
        const struct layout *layout = &session->layouts[index];
        bool has_own = false;
        for (int i = 0; i < layout->candidate_count; i++)
            has_own |= layout->candidates[i].uses_multicast;
        if (has_own) run_layout(session, index, true);
        has_any |= has_own;
    }
    return has_any && session->wrong == before;
}
