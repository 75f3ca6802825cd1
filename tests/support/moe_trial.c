#include "moe_trial.h"
#include "reference.h"
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

enum { GROUP = 128 };

static void *zeroed(size_t bytes) {
    void *memory = calloc(bytes + 1, 1);
    CHECK(memory);
    return memory;
}

static void *read_back(const struct moe_trial *trial, const void *buffer, size_t bytes) {
    void *copy = zeroed(bytes);
    if (buffer && bytes) device_read(trial->rank, copy, buffer, bytes);
    return copy;
}

static void write_and_free(const struct moe_trial *trial, const void *buffer, void *from,
                           size_t bytes) {
    if (buffer && bytes) device_write(trial->rank, (void *)buffer, from, bytes);
    free(from);
}

static bool is_by_expert(const struct moe_trial *trial) {
    return trial->config.layout == COMM_MOE_BY_EXPERT;
}

static size_t width_of(const struct moe_trial *trial) {
    return is_by_expert(trial) ? 1 : trial->config.top_k;
}

static size_t row_bytes(const struct moe_trial *trial, comm_type_t float8) {
    return trial->config.hidden * reference_bytes(float8 ? float8 : trial->config.type);
}

/* ---- The model. All that a token has follows from its id. ---- */

static uint64_t token_id(const struct moe_trial *trial, int source, int token) {
    const struct moe_routing *routing = &trial->routing;
    if (routing->probe && token == routing->counts[source] - 1) return routing->probe;
    return random_at(random_at(routing->seed * MOE_TRIAL_MAX_RANKS + source + 1) + token);
}

static int expert_of(const struct moe_trial *trial, uint64_t id, int k) {
    uint64_t random = random_at(id + k + 1);
    int expert = (int)(random % trial->config.experts);
    switch (id == trial->routing.probe ? MOE_UNIFORM : trial->routing.pattern) {
    case MOE_SPARSE: return random >> 40 & 3 ? -1 : expert;
    case MOE_ONE_EXPERT: return (int)(trial->routing.seed % trial->config.experts);
    case MOE_HOT_RANK: return random >> 40 & 3 ? expert % trial->sizes.local_experts : expert;
    default: return expert;
    }
}

static int rank_of(const struct moe_trial *trial, int expert) {
    return expert < 0 ? -1 : expert / trial->sizes.local_experts;
}

static float number_at(uint64_t seed) {
    uint64_t random = random_at(seed);
    return (float)((int)(random % 2001) - 1000) / (float)(77 + (random >> 32) % 999);
}

static float weight_of(uint64_t id, int k) { return number_at(id + 100 + k); }
static float gradient_of(uint64_t id, int k) { return number_at(id + 200 + k); }

static float rounded(const struct moe_trial *trial, float value) {
    return (float)reference_decode(reference_encode(value, trial->config.type), trial->config.type);
}

static float element_of(const struct moe_trial *trial, uint64_t id, uint64_t salt, int index) {
    return rounded(trial, number_at(random_at(id ^ salt) + index));
}

/* What an expert, or by rank a rank, makes of a token. */
static float output_of(const struct moe_trial *trial, uint64_t id, int maker, int index) {
    return element_of(trial, id, 1000 + maker, index);
}

static void make_row(const struct moe_trial *trial, uint64_t id, uint64_t salt, comm_type_t float8,
                     void *row, float *scales) {
    for (int i = 0; !float8 && i < trial->config.hidden; i++)
        reference_set(row, i, trial->config.type,
                      reference_encode(element_of(trial, id, salt, i), trial->config.type));
    float top = float8 == COMM_FLOAT8_E4M3 ? 448 : 57344;
    for (int first = 0; float8 && first < trial->config.hidden; first += GROUP) {
        float values[GROUP], largest = 0;
        for (int i = 0; i < GROUP; i++) {
            values[i] = element_of(trial, id, salt, first + i);
            largest = fmaxf(largest, fabsf(values[i]));
        }
        scales[first / GROUP] = largest / top;
        for (int i = 0; i < GROUP; i++)
            reference_set(row, first + i, float8,
                          reference_encode(values[i] * (top / largest), float8));
    }
}

/* The expected rows of a rank. */
struct rows {
    struct row {
        enum { UNUSED, PADDING, TOKEN } kind;
        uint64_t id;
        int k; /* by expert */
    } * at;
    int *counts;
};

static void list_rows_of_source(const struct moe_trial *trial, struct rows *rows, int source) {
    for (int token = 0; token < trial->routing.counts[source]; token++) {
        uint64_t id = token_id(trial, source, token);
        bool comes = false;
        for (int k = 0; k < trial->config.top_k; k++)
            comes |= rank_of(trial, expert_of(trial, id, k)) == trial->rank->index;
        if (comes)
            rows->at[source * trial->config.max_tokens + rows->counts[source]++] =
                (struct row){TOKEN, id, 0};
    }
}

static int list_rows_of_expert(const struct moe_trial *trial, struct rows *rows, int local,
                               int row) {
    int expert = trial->rank->index * trial->sizes.local_experts + local;
    for (int source = 0; source < trial->rank->count; source++)
        for (int i = 0; i < trial->routing.counts[source] * trial->config.top_k; i++) {
            uint64_t id = token_id(trial, source, i / trial->config.top_k);
            if (expert_of(trial, id, i % trial->config.top_k) != expert) continue;
            rows->at[row++] = (struct row){TOKEN, id, i % trial->config.top_k};
            rows->counts[local]++;
        }
    while (row % MAX(trial->config.alignment, 1)) rows->at[row++].kind = PADDING;
    return row;
}

static int count_length(const struct moe_trial *trial) {
    return is_by_expert(trial) ? trial->sizes.local_experts : trial->rank->count;
}

static struct rows list_rows(const struct moe_trial *trial) {
    struct rows rows = {zeroed(trial->sizes.rows * sizeof *rows.at),
                        zeroed(count_length(trial) * sizeof(int))};
    for (int i = 0, row = 0; i < count_length(trial); i++)
        if (is_by_expert(trial))
            row = list_rows_of_expert(trial, &rows, i, row);
        else
            list_rows_of_source(trial, &rows, i);
    return rows;
}

/* Gives the choice behind a weight of the caller's, or -1 if there is none on this rank. */
static int choice_at(const struct moe_trial *trial, const struct rows *rows, size_t index) {
    const struct row *row = &rows->at[index / width_of(trial)];
    int k = is_by_expert(trial) ? row->k : (int)(index % width_of(trial));
    bool is_here =
        row->kind == TOKEN && rank_of(trial, expert_of(trial, row->id, k)) == trial->rank->index;
    return is_here ? k : -1;
}

/* ---- Sums, each in the order in which the choices first name its terms ---- */

static float part_of(const struct moe_trial *trial, uint64_t id, int rank, int index) {
    if (!is_by_expert(trial)) return output_of(trial, id, rank, index);
    float sum = 0;
    for (int k = 0; k < trial->config.top_k; k++) {
        int expert = expert_of(trial, id, k);
        if (rank_of(trial, expert) != rank) continue;
        float product = (trial->combine.row_weights ? weight_of(id, k) : 1) *
                        output_of(trial, id, expert, index);
        sum += product;
    }
    return rounded(trial, sum);
}

static float result_of(const struct moe_trial *trial, uint64_t id, int index) {
    float sums[MOE_TRIAL_MAX_RANKS] = {0}, result = 0;
    int order[MOE_TRIAL_MAX_RANKS], domains = 0;
    bool seen_ranks[MOE_TRIAL_MAX_RANKS] = {0}, seen_domains[MOE_TRIAL_MAX_RANKS] = {0};
    for (int k = 0; k < trial->config.top_k; k++) {
        int rank = rank_of(trial, expert_of(trial, id, k));
        if (rank < 0 || seen_ranks[rank]) continue;
        int domain = trial->domains[rank];
        if (!seen_domains[domain]) order[domains++] = domain;
        seen_ranks[rank] = seen_domains[domain] = true;
        sums[domain] += part_of(trial, id, rank, index);
    }
    for (int i = 0; i < domains; i++) result += rounded(trial, sums[order[i]]);
    return result;
}

/* ---- Opening ---- */

struct creation {
    struct moe_trial *trial;
    comm_window_t window;
};

static void create(struct rank *rank, void *argument) {
    struct creation *creation = argument;
    (void)rank;
    CHECK_OK(
        comm_moe_create(creation->trial->comm, &creation->trial->config, &creation->trial->moe));
    CHECK_OK(comm_window_create(creation->trial->comm, NULL, 1, &creation->window));
}

/* A domain is a host whose ranks all map each other, or else a single rank. */
static void find_domains(struct moe_trial *trial, comm_window_t window) {
    const struct rank *rank = trial->rank;
    struct {
        char host[32];
        char mapped[MOE_TRIAL_MAX_RANKS + 1]; /* y or n for each rank */
    } *all = (void *)((char *)rank->shared + 4096), *own = &all[rank->index];
    const char *host = getenv("COMM_HOST_ID");
    strncpy(own->host, host ? host : "", sizeof own->host - 1);
    for (int peer = 0; peer < rank->count; peer++) {
        void *pointer;
        CHECK_OK(comm_window_peer_pointer(trial->comm, window, peer, 0, &pointer));
        own->mapped[peer] = pointer ? 'y' : 'n';
    }
    rank_barrier();
    for (int i = 0; i < rank->count; i++) {
        bool is_whole = true;
        for (int j = 0; j < rank->count; j++)
            is_whole &=
                strcmp(all[i].host, all[j].host) != 0 || strcmp(all[i].mapped, all[j].mapped) == 0;
        trial->domains[i] = is_whole ? (int)strcspn(all[i].mapped, "y") : i;
    }
    rank_barrier();
}

struct moe_trial moe_trial_open(struct rank *rank, comm_t comm, comm_moe_config_t config) {
    struct moe_trial trial = {rank, comm, .config = config};
    struct creation creation = {.trial = &trial};
    trial.config.size = sizeof config;
    CHECK_OK(comm_moe_get_sizes(comm, &trial.config, &trial.sizes));
    rank_issue(rank, create, &creation);
    find_domains(&trial, creation.window);
    CHECK_OK(comm_window_destroy(comm, creation.window));
    size_t tokens = config.max_tokens, rows = trial.sizes.rows, bytes = row_bytes(&trial, 0);
    size_t choice_bytes = tokens * config.top_k * 4, row_choice_bytes = rows * width_of(&trial) * 4;
    trial.scales = device_allocate(tokens * bytes);
    trial.dispatch =
        (comm_moe_dispatch_t){.size = sizeof trial.dispatch,
                              .tokens = device_allocate(tokens * bytes),
                              .experts = device_allocate(choice_bytes),
                              .weights = device_allocate(choice_bytes),
                              .rows = device_allocate(rows * bytes),
                              .row_experts = device_allocate(row_choice_bytes),
                              .row_weights = device_allocate(row_choice_bytes),
                              .row_counts = device_allocate(count_length(&trial) * sizeof(int)),
                              .handle = device_allocate(trial.sizes.handle_bytes),
                              .row_scales = device_allocate(rows * bytes / 32 + 4)};
    trial.combine = (comm_moe_combine_t){
        .size = sizeof trial.combine,
        .rows = device_allocate(rows * bytes),
        .row_weights = is_by_expert(&trial) ? trial.dispatch.row_weights : NULL,
        .tokens = device_allocate(tokens * bytes),
        .handle = trial.dispatch.handle,
        .row_gradients = device_allocate(row_choice_bytes),
        .gradients = device_allocate(choice_bytes)};
    return trial;
}

void moe_trial_close(struct moe_trial *trial) {
    CHECK_OK(comm_moe_destroy(trial->comm, trial->moe));
}

/* ---- Calls ---- */

struct moe_routing moe_trial_draw(const struct moe_trial *trial, uint64_t seed) {
    uint64_t random = seed, most = trial->config.max_tokens;
    struct moe_routing routing = {seed, .pattern = random_next(&random) % 2
                                                       ? MOE_UNIFORM
                                                       : random_next(&random) % MOE_PATTERNS};
    for (int rank = 0; rank < trial->rank->count; rank++) {
        uint64_t choices[] = {0, 1, most, random_next(&random) % most, most / 2};
        routing.counts[rank] = (int)choices[random_next(&random) % 5];
    }
    return routing;
}

void moe_trial_load_dispatch(struct moe_trial *trial, uint64_t salt) {
    comm_moe_dispatch_t *call = &trial->dispatch;
    comm_type_t float8 = call->scales ? call->float8 : 0;
    size_t count = call->count = trial->routing.counts[trial->rank->index];
    size_t bytes = row_bytes(trial, float8), top_k = trial->config.top_k;
    size_t groups = trial->config.hidden / GROUP;
    char *tokens = zeroed(count * bytes);
    float *scales = zeroed(count * groups * 4), *weights = zeroed(count * top_k * 4);
    int *experts = zeroed(count * top_k * 4);
    for (size_t token = 0; token < count; token++) {
        uint64_t id = token_id(trial, trial->rank->index, (int)token);
        make_row(trial, id, salt, float8, tokens + token * bytes, scales + token * groups);
        for (size_t k = 0; k < top_k; k++) {
            experts[token * top_k + k] = expert_of(trial, id, (int)k);
            weights[token * top_k + k] = weight_of(id, (int)k);
        }
    }
    write_and_free(trial, call->tokens, tokens, count * bytes);
    write_and_free(trial, call->scales, scales, count * groups * 4);
    write_and_free(trial, call->experts, experts, count * top_k * 4);
    write_and_free(trial, call->weights, weights, count * top_k * 4);
}

/* Whatever must not be read is a NaN. */
void moe_trial_load_combine(struct moe_trial *trial) {
    struct rows rows = list_rows(trial);
    size_t bytes = row_bytes(trial, 0), count = trial->sizes.rows,
           choices = count * width_of(trial);
    size_t token_bytes = trial->config.max_tokens * bytes;
    char *outputs = memset(zeroed(count * bytes), 0xFF, count * bytes);
    float *gradients = zeroed(choices * 4);
    for (size_t i = 0; i < count; i++) {
        const struct row *row = &rows.at[i];
        int maker = is_by_expert(trial) ? expert_of(trial, row->id, row->k) : trial->rank->index;
        if (row->kind == TOKEN)
            make_row(trial, row->id, 1000 + maker, 0, outputs + i * bytes, NULL);
    }
    for (size_t i = 0; i < choices; i++) {
        int k = choice_at(trial, &rows, i);
        gradients[i] = k < 0 ? NAN : gradient_of(rows.at[i / width_of(trial)].id, k);
    }
    trial->combine.count = trial->routing.counts[trial->rank->index];
    write_and_free(trial, trial->combine.rows, outputs, count * bytes);
    write_and_free(trial, trial->combine.row_gradients, gradients, choices * 4);
    write_and_free(trial, trial->combine.tokens, memset(zeroed(token_bytes), 0x55, token_bytes),
                   token_bytes);
    free(rows.at);
    free(rows.counts);
}

static void issue_dispatch(struct rank *rank, void *argument) {
    const struct moe_trial *trial = argument;
    CHECK_OK(comm_moe_dispatch(&trial->dispatch, trial->moe, trial->comm, rank->stream));
}

static void issue_combine(struct rank *rank, void *argument) {
    const struct moe_trial *trial = argument;
    CHECK_OK(comm_moe_combine(&trial->combine, trial->moe, trial->comm, rank->stream));
}

static void issue_phases(struct moe_trial *trial, rank_calls_t *calls, comm_moe_phase_t *phase,
                         bool is_split) {
    *phase = is_split ? COMM_MOE_SEND : COMM_MOE_WHOLE;
    rank_issue(trial->rank, calls, trial);
    *phase = COMM_MOE_RECEIVE;
    if (is_split) rank_issue(trial->rank, calls, trial);
    *phase = COMM_MOE_WHOLE;
}

void moe_trial_dispatch(struct moe_trial *trial, bool is_split) {
    issue_phases(trial, issue_dispatch, &trial->dispatch.phase, is_split);
}

void moe_trial_combine(struct moe_trial *trial, bool is_split) {
    issue_phases(trial, issue_combine, &trial->combine.phase, is_split);
}

/* ---- Checks ---- */

static size_t wrong_descriptions(const struct moe_trial *trial, const struct rows *rows) {
    size_t choices = trial->sizes.rows * width_of(trial), wrong = 0;
    int *experts = read_back(trial, trial->dispatch.row_experts, choices * 4);
    float *weights = read_back(trial, trial->dispatch.row_weights, choices * 4);
    int *counts = read_back(trial, trial->dispatch.row_counts, count_length(trial) * sizeof(int));
    for (size_t i = 0; i < choices; i++) {
        int k = choice_at(trial, rows, i);
        uint64_t id = rows->at[i / width_of(trial)].id;
        wrong += experts[i] != (k < 0 ? -1 : expert_of(trial, id, k) % trial->sizes.local_experts);
        wrong += weights[i] != (k < 0 ? 0 : weight_of(id, k));
    }
    for (int i = 0; i < count_length(trial); i++) wrong += counts[i] != rows->counts[i];
    free(experts);
    free(weights);
    free(counts);
    return wrong;
}

size_t moe_trial_wrong_rows(const struct moe_trial *trial, uint64_t salt) {
    const comm_moe_dispatch_t *call = &trial->dispatch;
    struct rows rows = list_rows(trial);
    size_t bytes = row_bytes(trial, call->float8), count = trial->sizes.rows;
    size_t scale_bytes = call->float8 ? trial->config.hidden / GROUP * sizeof(float) : 0;
    size_t wrong = call->reuses_handle ? 0 : wrong_descriptions(trial, &rows);
    char *got = read_back(trial, call->rows, count * bytes), *row = zeroed(bytes + scale_bytes);
    char *scales = read_back(trial, call->row_scales, count * scale_bytes);
    for (size_t i = 0; i < count; i++) {
        if (rows.at[i].kind == UNUSED) continue;
        memset(row, 0, bytes + scale_bytes);
        if (rows.at[i].kind == TOKEN)
            make_row(trial, rows.at[i].id, salt, call->float8, row, (float *)(row + bytes));
        wrong += memcmp(row, got + i * bytes, bytes) != 0;
        wrong += memcmp(row + bytes, scales + i * scale_bytes, scale_bytes) != 0;
    }
    void *const used[] = {got, row, scales, rows.at, rows.counts};
    for (size_t i = 0; i < sizeof used / sizeof *used; i++) free(used[i]);
    return wrong;
}

size_t moe_trial_wrong_tokens(const struct moe_trial *trial) {
    const comm_moe_config_t *config = &trial->config;
    size_t count = trial->combine.count, bytes = row_bytes(trial, 0), wrong = 0;
    char *got = read_back(trial, trial->combine.tokens, config->max_tokens * bytes);
    float *gradients = read_back(trial, trial->combine.gradients, count * config->top_k * 4);
    for (size_t token = 0; token < count; token++) {
        uint64_t id = token_id(trial, trial->rank->index, (int)token);
        for (int i = 0; i < config->hidden; i++)
            wrong += reference_get(got + token * bytes, i, config->type) !=
                     reference_encode(result_of(trial, id, i), config->type);
        for (int k = 0; trial->combine.gradients && k < config->top_k; k++)
            wrong += gradients[token * config->top_k + k] !=
                     (expert_of(trial, id, k) < 0 ? 0 : gradient_of(id, k));
    }
    for (size_t i = count * bytes; i < config->max_tokens * bytes; i++) wrong += got[i] != 0x55;
    free(got);
    free(gradients);
    return wrong;
}

/* ---- Seeded series ---- */

static bool toss(uint64_t *random) { return random_next(random) & 1; }

/* Ranks toss `own` for what they need not agree on. */
static void exercise_dispatch(struct moe_trial trial, bool reuses, uint64_t *random,
                              uint64_t *own) {
    comm_moe_dispatch_t *call = &trial.dispatch;
    if (trial.config.hidden % GROUP == 0 && trial.config.type != COMM_FLOAT32 && toss(random)) {
        call->float8 = toss(random) ? COMM_FLOAT8_E4M3 : COMM_FLOAT8_E5M2;
        call->scales = toss(own) ? trial.scales : NULL;
    }
    if (!is_by_expert(&trial) && toss(own))
        CHECK_OK(comm_moe_get_buffers(trial.comm, trial.moe, &call->rows, &(void *){NULL}));
    call->reuses_handle = reuses;
    if (reuses) {
        call->experts = call->row_experts = call->row_counts = NULL;
        call->weights = call->row_weights = NULL;
    }
    uint64_t salt = random_next(random);
    moe_trial_load_dispatch(&trial, salt);
    moe_trial_dispatch(&trial, toss(random));
    size_t wrong = moe_trial_wrong_rows(&trial, salt);
    CHECK_THAT(!wrong, "%zu wrong in a dispatch (reuse %d, float8 %d)", wrong, reuses,
               call->float8);
}

static void exercise_combine(struct moe_trial trial, bool follows_dispatch, uint64_t *random,
                             uint64_t *own) {
    if (toss(random)) trial.combine.row_weights = NULL;
    if (toss(random)) trial.combine.row_gradients = trial.combine.gradients = NULL;
    if (!is_by_expert(&trial) && follows_dispatch && toss(own))
        CHECK_OK(comm_moe_get_buffers(trial.comm, trial.moe, &(void *){NULL},
                                      (void **)&trial.combine.rows));
    moe_trial_load_combine(&trial);
    moe_trial_combine(&trial, toss(random));
    size_t wrong = moe_trial_wrong_tokens(&trial);
    CHECK_THAT(!wrong, "%zu wrong in a combine", wrong);
}

void moe_trial_exercise(struct moe_trial *trial, uint64_t seed) {
    uint64_t random = ~seed, own = random_at(seed) + trial->rank->index;
    rank_note("seed %llu", (unsigned long long)seed);
    trial->routing = moe_trial_draw(trial, seed);
    exercise_dispatch(*trial, false, &random, &own);
    bool reuses = toss(&random);
    if (reuses && toss(&random)) exercise_dispatch(*trial, true, &random, &own);
    exercise_combine(*trial, true, &random, &own);
    if (reuses) exercise_dispatch(*trial, true, &random, &own);
    if (toss(&random)) exercise_combine(*trial, reuses, &random, &own);
}
