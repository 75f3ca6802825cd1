/* Which ranks this one knows to be lost. */
#include "base/system.h"
#include "control/control.h"

/* A whole job that exits at once must not send word of each rank to each. */
enum { MAX_SPREAD_LOSSES = 64 };

void losses_note(struct bootstrap *peers, const struct notice *loss) {
    bool is_first = !peers->loss.result;
    if (is_first) {
        peers->loss = *loss;
        peers->loss_ms = system_now_ms();
        causes_note(peers, loss->text, loss->rank);
    }
    peers->saw_silence |= loss->result == COMM_ERROR_TIMEOUT;
    if (loss->result == COMM_ERROR_ABORTED || loss->rank == peers->rank || loss->rank < 0 ||
        loss->rank >= peers->nranks || peers->sightings[loss->rank].loss != LOSS_NONE)
        return;
    peers->sightings[loss->rank].loss = peers->saw_silence ? LOSS_UNSURE : LOSS_ENDED;
    if (!is_first && !peers->failed_ms && peers->spread_losses++ < MAX_SPREAD_LOSSES)
        control_flood(peers, MESSAGE_LOSS, loss);
}

int bootstrap_list_lost(struct bootstrap *peers, int *ranks, int capacity) {
    int count = 0;
    pthread_mutex_lock(&peers->lock);
    for (int rank = 0; rank < peers->nranks; rank++) {
        const struct sighting *sighting = &peers->sightings[rank];
        if (peers->has_agreed ? !sighting->is_agreed_lost : sighting->loss == LOSS_NONE) continue;
        if (count < capacity) ranks[count] = rank;
        count++;
    }
    pthread_mutex_unlock(&peers->lock);
    return count;
}

void bootstrap_revoke(struct bootstrap *peers) {
    pthread_mutex_lock(&peers->lock);
    peers->is_revoked = true;
    failure_raise(peers->owner.failure,
                  error_set(COMM_ERROR_ABORTED, "the communicator was revoked"));
    journal_abort(peers->owner.journal);
    control_wake(peers);
    pthread_mutex_unlock(&peers->lock);
}

void bootstrap_skip_release_delay(struct bootstrap *peers) {
    pthread_mutex_lock(&peers->lock);
    peers->skips_release_delay = true;
    control_wake(peers);
    pthread_mutex_unlock(&peers->lock);
}
