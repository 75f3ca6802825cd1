/* Test transfers between hosts, from GPU memory into GPU memory, on links that are closed again. */
#ifndef COMM_TRANSPORT_GPU_TRIAL_H
#define COMM_TRANSPORT_GPU_TRIAL_H

#include "transport/local.h"
#include "transport/staging.h"

enum gpu_trial_kind { TRIAL_USUAL_NICS, TRIAL_SPARE_NICS, TRIAL_FORWARDING };

/* Starts zeroed, but for the first five fields. */
struct gpu_trial {
    enum gpu_trial_kind kind;
    const struct member *me;
    struct network *network;
    comm_stream_t stream;
    const struct placement *placement;

    struct nic_set
        passed[2]; /* These NICs have worked on GPU memory. It is indexed by `sending`. */
    struct staging staging;
    struct staged_link *links;
};

/* Gives a rank on the same rail of the next host, as far as there is one. */
int gpu_trial_partner(const struct plan *plan, int rank);

/* No other link has this channel, or the next plan.most_nics, on which a rank takes all its NICs.
 */
int gpu_trial_first_channel(const struct plan *plan, enum gpu_trial_kind kind);

/* This is for the `add_links` of gpu_trial_run. */
comm_result_t gpu_trial_add_link(struct gpu_trial *trial, int peer, int channel, bool sending);

/* Called by every rank. `*objector` works as in gpu_trial_find_objector. */
comm_result_t gpu_trial_run(struct gpu_trial *trial, comm_result_t (*add_links)(struct gpu_trial *),
                            int *objector);

/* Called by every rank. Gives the first rank whose result was an error, or NO_RANK, and leaves its
 * message pending. */
comm_result_t gpu_trial_find_objector(int *objector, const struct member *me, comm_result_t own);

#endif
