#include "control/peers/losses.h"
#include "base/system.h"

/* When a whole job exits at once, each rank must not send a notice about every other. */
enum { MAX_FLOODED_LOSSES = 64 };

struct rank_loss {
    enum loss loss;      /* This is what this rank has seen or been told. */
    bool is_agreed_lost; /* The latest shrink has agreed to go on without the rank. */
};

struct losses {
    struct context *context;
    struct mesh *mesh;
    struct first_cause_relay *relay;
    struct rank_loss *ranks;
    struct notice first; /* Its result is COMM_SUCCESS while no rank is lost. */
    int64_t first_ms;
    int flooded_count;
    bool knows_of_outage, has_agreement;
};

comm_result_t losses_create(struct losses **created, struct context *context, struct mesh *mesh,
                            struct first_cause_relay *relay) {
    COMM_TRY(SYSTEM_ALLOCATE(*created, 1));
    **created = (struct losses){context, mesh, .relay = relay};
    return SYSTEM_ALLOCATE((*created)->ranks, context->nranks);
}

void losses_free(struct losses *losses) {
    if (losses) free(losses->ranks);
    free(losses);
}

bool losses_first_is_deliberate(const struct losses *losses) {
    return losses->first.result == LOSS_BY_ABORT || losses->first.result == LOSS_BY_REVOKE;
}

void losses_note(struct losses *losses, const struct notice *loss) {
    const struct context *context = losses->context;
    bool is_first = !losses->first.result;
    if (is_first) {
        losses->first = *loss;
        losses->first_ms = system_now_ms();
        if (!losses_first_is_deliberate(losses))
            first_cause_note(losses->relay, loss->text, loss->rank);
    }
    losses->knows_of_outage |= loss->result == COMM_ERROR_TIMEOUT;
    if (loss->result == LOSS_BY_REVOKE || loss->rank == context->rank || loss->rank < 0 ||
        loss->rank >= context->nranks || losses->ranks[loss->rank].loss != LOSS_NONE)
        return;
    losses->ranks[loss->rank].loss = losses->knows_of_outage ? LOSS_UNSURE : LOSS_ENDED;
    if (!is_first && !context->failed_ms && losses->flooded_count++ < MAX_FLOODED_LOSSES)
        mesh_flood(losses->mesh, MESSAGE_LOSS, loss);
}

void losses_send_first(struct losses *losses) {
    if (!losses->first.result) return;
    for (struct peer_connection *link = mesh_connections(losses->mesh); link; link = link->next) {
        if (!link->has_sent_loss) connection_send(&link->connection, MESSAGE_LOSS, &losses->first);
        link->has_sent_loss = true;
    }
}

const struct notice *losses_first(const struct losses *losses) {
    return losses->first.result ? &losses->first : NULL;
}

int64_t losses_first_ms(const struct losses *losses) { return losses->first_ms; }
enum loss losses_of_rank(const struct losses *losses, int rank) { return losses->ranks[rank].loss; }
bool losses_know_of_outage(const struct losses *losses) { return losses->knows_of_outage; }
void losses_note_outage(struct losses *losses) { losses->knows_of_outage = true; }

void losses_note_agreement(struct losses *losses, const uint8_t *stays) {
    losses->has_agreement = true;
    for (int rank = 0; rank < losses->context->nranks; rank++)
        losses->ranks[rank].is_agreed_lost = !stays[rank];
}

int losses_list(struct losses *losses, int *ranks, int capacity) {
    int count = 0;
    pthread_mutex_lock(&losses->context->lock);
    for (int rank = 0; rank < losses->context->nranks; rank++) {
        const struct rank_loss *known = &losses->ranks[rank];
        if (losses->has_agreement ? !known->is_agreed_lost : known->loss == LOSS_NONE) continue;
        if (count < capacity) ranks[count] = rank;
        count++;
    }
    pthread_mutex_unlock(&losses->context->lock);
    return count;
}
