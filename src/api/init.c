/* The API's calls that make communicators from ids, and the defaults for them. */
#include "api/group.h"
#include "api/prepare.h"

comm_result_t comm_set_default(const char *name, const char *value) {
    return error_report(NO_RANK, settings_set_default(name, value));
}

static comm_result_t create_id(comm_unique_id_t *id, bool honour_fixed_address) {
    if (!id) return error_null("place for the id");
    struct settings settings;
    COMM_TRY(settings_load(&settings));
    return honour_fixed_address ? bootstrap_create_id(id, &settings)
                                : bootstrap_open_id(id, &settings);
}

comm_result_t comm_get_unique_id(comm_unique_id_t *id) {
    return error_report(NO_RANK, create_id(id, true));
}

/* `device` may be NULL, for the one that the config implies. */
static comm_result_t init_rank(comm_t *handle, int nranks, const comm_unique_id_t *id, int rank,
                               const comm_config_t *given, const int *device) {
    if (!handle) return error_null("place for the communicator");
    *handle = NULL;
    COMM_TRY(prepare_check_rank(nranks, rank));
    comm_config_t config;
    COMM_TRY(prepare_config(&config, given));
    struct request *request;
    COMM_TRY(prepare_request(&request, &config, true));
    comm_t comm = request->comm;
    request->init.id = *id;
    pending_init_open(&request->init.pending_init, id, rank);
    comm->failure.rank = comm->rank = rank;
    comm->nranks = nranks;
    return prepare_submit(request, handle,
                          device ? gpu_attach(&comm->gpu, *device)
                                 : prepare_gpu(&comm->gpu, config.memory));
}

comm_result_t comm_init_rank_config(comm_t *comm, int nranks, comm_unique_id_t id, int rank,
                                    const comm_config_t *config) {
    return group_return(rank, init_rank(comm, nranks, &id, rank, config, NULL));
}

comm_result_t comm_init_rank(comm_t *comm, int nranks, comm_unique_id_t id, int rank) {
    return comm_init_rank_config(comm, nranks, id, rank, NULL);
}

static comm_result_t init_all(comm_t *comms, int nranks, const int *devices) {
    if (!comms) return error_null("place for the communicators");
    COMM_TRY(prepare_check_rank(nranks, 0));
    for (int rank = 0; rank < nranks; rank++) {
        comms[rank] = NULL;
        if (devices && devices[rank] < COMM_DEVICE_HOST)
            return error_set(COMM_ERROR_ARGUMENT, "there is no device %d", devices[rank]);
    }
    int usual = COMM_DEVICE_HOST;
    if (!devices) COMM_TRY(gpu_device_for(COMM_MEMORY_AUTO, &usual));
    comm_unique_id_t id;
    COMM_TRY(create_id(&id, false));
    comm_group_start();
    for (int rank = 0; rank < nranks; rank++) {
        int device = devices ? devices[rank] : usual == COMM_DEVICE_HOST ? usual : rank;
        group_return(rank, init_rank(&comms[rank], nranks, &id, rank, NULL, &device));
    }
    comm_result_t result = group_end();
    if (result != COMM_SUCCESS) bootstrap_abandon_id(&id);
    return result;
}

comm_result_t comm_init_all(comm_t *comms, int nranks, const int *devices) {
    return group_return(NO_RANK, init_all(comms, nranks, devices));
}
