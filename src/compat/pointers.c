/* NCCL's teams, and its queries for addresses in a window.
 *
 * An LSA team is a run of ranks that load and store to each other. NCCL's inlined code takes all
 * teams to be equally long, so ranks outside the team may be mapped too, and are not shown. */
#include "compat/errors.h"
#include "compat/nccl_api.h"
#include "compat/windows.h"

/* ---- Teams ---- */

struct compat_team ncclTeamWorld(comm_t comm) {
    struct compat_team world = {.stride = 1};
    if (ncclCommCount(comm, &world.nranks) != COMM_SUCCESS ||
        ncclCommUserRank(comm, &world.rank) != COMM_SUCCESS)
        return (struct compat_team){0};
    return world;
}

struct compat_team ncclTeamLsa(comm_t comm) {
    struct registered place;
    if (compat_window_start(comm, NULL, &place) != COMM_SUCCESS) return (struct compat_team){0};
    int size = place.lsa_size ? place.lsa_size : 1;
    return (struct compat_team){size, place.rank % size, 1};
}

struct compat_team ncclTeamRail(comm_t comm) {
    struct compat_team lsa = ncclTeamLsa(comm);
    if (lsa.nranks == 0) return lsa;
    struct compat_team world = ncclTeamWorld(comm);
    return (struct compat_team){world.nranks / lsa.nranks, world.rank / lsa.nranks, lsa.nranks};
}

static int translate(struct compat_team to, struct compat_team from, int rank) {
    return to.nranks ? to.rank + (rank - from.rank) * from.stride : -1;
}

int ncclTeamRankToWorld(comm_t comm, struct compat_team team, int rank) {
    return translate(ncclTeamWorld(comm), team, rank);
}

int ncclTeamRankToLsa(comm_t comm, struct compat_team team, int rank) {
    return translate(ncclTeamLsa(comm), team, rank);
}

/* ---- Pointers ---- */

static comm_result_t start_query(const char *call, const struct compat_window *window,
                                 void **pointer, struct registered *found) {
    if (pointer) *pointer = NULL;
    COMM_TRY(compat_window_find(call, NULL, window, found));
    return pointer ? COMM_SUCCESS : compat_null(call, "place for the pointer");
}

comm_result_t ncclGetPeerDevicePointer(struct compat_window *window, size_t offset, int peer,
                                       void **pointer) {
    struct registered found;
    COMM_TRY(start_query(__func__, window, pointer, &found));
    COMM_TRY(
        compat_result(comm_window_peer_pointer(found.comm, found.window, peer, offset, pointer)));
    if (peer / found.lsa_size != found.rank / found.lsa_size) *pointer = NULL;
    return COMM_SUCCESS;
}

comm_result_t ncclGetLsaDevicePointer(struct compat_window *window, size_t offset, int lsa_rank,
                                      void **pointer) {
    struct registered found;
    COMM_TRY(start_query(__func__, window, pointer, &found));
    if (lsa_rank < 0 || lsa_rank >= found.lsa_size)
        return compat_fail(COMM_ERROR_ARGUMENT, "%s: %d is no rank of an LSA team of %d", __func__,
                           lsa_rank, found.lsa_size);
    int peer = found.rank - found.rank % found.lsa_size + lsa_rank;
    return compat_result(comm_window_peer_pointer(found.comm, found.window, peer, offset, pointer));
}

/* NULL and success are NCCL's answer on a machine without multimem. */
comm_result_t ncclGetLsaMultimemDevicePointer(struct compat_window *window, size_t offset,
                                              void **pointer) {
    (void)offset;
    return start_query(__func__, window, pointer, &(struct registered){0});
}

comm_result_t ncclGetMultimemDevicePointer(struct compat_window *window, size_t offset,
                                           struct compat_multimem multimem, void **pointer) {
    (void)offset, (void)multimem;
    return start_query(__func__, window, pointer, &(struct registered){0});
}
