#include "transport/net/verbs/probe.h"

#include "base/system.h"
#include "transport/net/verbs/queue_pair.h"
#include <stdio.h>
#include <sys/param.h>

enum { POLL_US = 50, CONNECT_PAUSE_US = 20 * 1000 };

/* This rank's end of a probe. */
struct end {
    const struct verbs_probe *probe;
    bool sending;
    const struct verbs_port *port;
    const struct verbs_endpoint *peer; /* It is NULL once this end has nothing left to do. */
    struct ibv_cq *completions;
    struct verbs_pair pair;
    bool is_connected;
};

/* A rank numbers its ends in the order of the probes. The ranks gather `most_ends` entries each. */
struct round {
    const struct verbs_port_table *table;
    const struct network_owner *owner;
    char *cause;
    int *end_counts;       /* by rank */
    int (*end_numbers)[2]; /* by probe: the sender's, then the receiver's */
    int most_ends;
    struct end *ends, *last_end;
    struct verbs_endpoint *endpoints; /* An end that could not be made has a queue pair of zero. */
    uint8_t *losses;
};

static int entry_of(const struct round *round, int rank, int end_number) {
    return rank * round->most_ends + end_number;
}

static comm_result_t number_ends(struct round *round, const struct verbs_probe *probes, int count) {
    size_t nranks = round->owner->plan->nranks;
    COMM_TRY(SYSTEM_ALLOCATE(round->end_counts, nranks));
    COMM_TRY(SYSTEM_ALLOCATE(round->end_numbers, count));
    for (int i = 0; i < count; i++) {
        round->end_numbers[i][0] = round->end_counts[probes[i].from->server]++;
        round->end_numbers[i][1] = round->end_counts[probes[i].to->server]++;
    }
    for (size_t rank = 0; rank < nranks; rank++)
        round->most_ends = MAX(round->most_ends, round->end_counts[rank]);
    COMM_TRY(SYSTEM_ALLOCATE(round->endpoints, nranks * round->most_ends));
    COMM_TRY(SYSTEM_ALLOCATE(round->losses, nranks * round->most_ends));
    COMM_TRY(SYSTEM_ALLOCATE(round->ends, round->most_ends));
    round->last_end = round->ends;
    return COMM_SUCCESS;
}

static comm_result_t create_end(struct end *end) {
    COMM_TRY(verbs_pair_create_completions(&end->completions, end->port, 2));
    COMM_TRY(verbs_pair_create(&end->pair, end->port, end->completions, 1, 1));
    struct ibv_recv_wr request = {0}, *refused;
    return ibv_post_recv(end->pair.queues, &request, &refused) ? COMM_ERROR_SYSTEM : COMM_SUCCESS;
}

/* An end that cannot be made says nothing against the fabric, so its probe is not lost. */
static void create_ends(struct round *round, const struct verbs_probe *probes, int count) {
    int rank = round->owner->rank;
    for (int i = 0; i < count; i++) {
        bool sending = probes[i].from->server == rank;
        if (!sending && probes[i].to->server != rank) continue;
        const struct verbs_table_port *own = sending ? probes[i].from : probes[i].to,
                                      *peer = sending ? probes[i].to : probes[i].from;
        struct end *end = round->last_end++;
        *end = (struct end){
            &probes[i], sending,
            .port = &round->table->own[own - round->table->hosts[own->host].ports]->port};
        if (create_end(end) != COMM_SUCCESS) continue;
        round->endpoints[entry_of(round, rank, round->end_numbers[i][!sending])] =
            end->pair.endpoint;
        end->peer =
            &round->endpoints[entry_of(round, peer->server, round->end_numbers[i][sending])];
    }
}

/* The pending message is the cause. */
static void note_loss(const struct round *round, struct end *end) {
    end->peer = NULL;
    round->losses[entry_of(round, round->owner->rank, (int)(end - round->ends))] = true;
    if (!*round->cause) snprintf(round->cause, VERBS_PROBE_CAUSE_BYTES, "%.127s", error_message());
}

static void connect_ends(const struct round *round) {
    int64_t began_ms = system_now_ms();
    int64_t limit_ms[] = {VERBS_SILENCE_MS,
                          MAX(round->owner->settings->outage_limit_ms, VERBS_SILENCE_MS)};
    for (bool is_waiting = true; is_waiting;) {
        is_waiting = false;
        for (struct end *end = round->ends; end < round->last_end; end++) {
            if (end->peer && !end->peer->queue_pair) end->peer = NULL;
            if (!end->peer || end->is_connected) continue;
            comm_result_t result = verbs_pair_connect(&end->pair, end->port, end->peer);
            end->is_connected = result == COMM_SUCCESS;
            if (result == COMM_IN_PROGRESS &&
                system_now_ms() - began_ms < limit_ms[end->probe->is_expected] &&
                failure_result(round->owner->failure) == COMM_SUCCESS)
                is_waiting = true;
            else if (!end->is_connected)
                note_loss(round, end);
        }
        if (is_waiting) system_sleep_us(CONNECT_PAUSE_US);
    }
}

static void await_answer(const struct round *round, struct end *end, int64_t sent_ms) {
    struct ibv_wc completion;
    for (bool overdue = false; ibv_poll_cq(end->completions, 1, &completion) != 1;
         system_sleep_us(POLL_US)) {
        completion.status = IBV_WC_RESP_TIMEOUT_ERR;
        if (overdue) break;
        overdue = system_now_ms() - sent_ms > VERBS_SILENCE_MS;
    }
    if (completion.status == IBV_WC_SUCCESS) return;
    error_format("%s", verbs.wc_status_str(completion.status));
    note_loss(round, end);
}

/* A packet's acknowledgement proves the opposite direction. */
static void send_packets(const struct round *round) {
    struct ibv_send_wr request = {.opcode = IBV_WR_SEND_WITH_IMM, .send_flags = IBV_SEND_SIGNALED},
                       *refused;
    for (struct end *end = round->ends; end < round->last_end; end++)
        if (end->peer && (!end->sending || ibv_post_send(end->pair.queues, &request, &refused)))
            end->peer = NULL;
    int64_t sent_ms = system_now_ms();
    for (struct end *end = round->ends; end < round->last_end; end++)
        if (end->peer) await_answer(round, end, sent_ms);
}

static void record_outcomes(const struct round *round, struct verbs_probe *probes, int count) {
    for (int i = 0; i < count; i++) {
        struct verbs_probe *probe = &probes[i];
        probe->is_lost =
            round->losses[entry_of(round, probe->from->server, round->end_numbers[i][0])] ||
            round->losses[entry_of(round, probe->to->server, round->end_numbers[i][1])];
        if (probe->is_lost)
            probe->from->has_lost = probe->to->has_lost = true;
        else
            verbs_port_table_join(probe->from, probe->to);
    }
}

static comm_result_t run(struct round *round, struct verbs_probe *probes, int count) {
    struct bootstrap *peers = round->owner->peers;
    COMM_TRY(number_ends(round, probes, count));
    create_ends(round, probes, count);
    COMM_TRY(
        bootstrap_all_gather(peers, round->endpoints, round->most_ends * sizeof *round->endpoints));
    connect_ends(round);
    COMM_TRY(bootstrap_all_gather(peers, NULL, 0));
    send_packets(round);
    COMM_TRY(bootstrap_all_gather(peers, round->losses, round->most_ends));
    record_outcomes(round, probes, count);
    return COMM_SUCCESS;
}

comm_result_t verbs_probes_run(struct verbs_probe *probes, int count,
                               const struct verbs_port_table *table,
                               char cause[VERBS_PROBE_CAUSE_BYTES]) {
    if (count == 0) return COMM_SUCCESS;
    struct round round = {.table = table, .owner = table->owner};
    round.cause = cause;
    comm_result_t result = run(&round, probes, count);
    for (struct end *end = round.ends; end != round.last_end; end++) {
        verbs_pair_destroy(&end->pair);
        if (end->completions) verbs.destroy_cq(end->completions);
    }
    free(round.end_counts);
    free(round.end_numbers);
    free(round.ends);
    free(round.endpoints);
    free(round.losses);
    return result;
}
