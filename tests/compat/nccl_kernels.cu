// A program on NCCL's device headers, from release 2.28.9 on. It forks its ranks, checks an
// all-reduce of its own, and prints the time of one. With "abort", rank 0 then waits in vain and
// aborts. Usage: nccl_kernels RANKS [abort]
#include <cstdio>
#include <cstdlib>
#include <nccl.h>
#include <nccl_device.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

constexpr int BLOCKS = 4, THREADS = 256, WORDS = BLOCKS * THREADS, ROUNDS = 1000;

#define CHECK(call) check(__LINE__, (int)(call))

static void check(int line, int result) {
    if (result == 0) return;
    fprintf(stderr, "line %d gave %d: %s\n", line, result, ncclGetLastError(nullptr));
    _exit(1);
}

// Sums its LSA team's words once through the window, and once through LL slots.
__global__ void sum_words(ncclDevComm comm, ncclLLA2AHandle slots, int *words, int round,
                          int *wrong) {
    ncclCoopCta block;
    ncclTeam team = ncclTeamLsa(comm);
    ncclWindow_t window = ncclFindWindow(block, comm, words);
    ncclLsaBarrierSession<ncclCoopCta> barrier(block, comm, ncclTeamTagLsa(), blockIdx.x);
    int index = blockIdx.x * THREADS + threadIdx.x, own = round + index + team.rank;
    words[index] = own;
    barrier.sync(block, cuda::memory_order_acq_rel);
    int by_window = 0, by_slots = 0;
    for (int peer = 0; peer < team.nRanks; peer++)
        by_window += ((int *)ncclGetPeerPointer(window, 0, team, peer))[index];
    barrier.sync(block, cuda::memory_order_acq_rel);
    if (slots.nSlots) {
        ncclLLA2ASession<ncclCoopCta> session(block, comm, team, slots, blockIdx.x,
                                              THREADS * team.nRanks);
        session.bcast(team.rank * THREADS + threadIdx.x, own);
        for (int peer = 0; peer < team.nRanks; peer++)
            by_slots += session.recv<int>(peer * THREADS + threadIdx.x);
        session.endEpoch(block);
    }
    int expected = team.nRanks * (round + index) + team.nRanks * (team.nRanks - 1) / 2;
    if (by_window != expected || (slots.nSlots && by_slots != expected) ||
        ncclTeamRail(comm).nRanks * team.nRanks != comm.nRanks)
        atomicAdd(wrong, 1);
}

struct Board {
    pthread_barrier_t barrier;
    ncclUniqueId id;
};

static int read_word(const int *word, cudaStream_t stream) {
    int value;
    CHECK(cudaMemcpyAsync(&value, word, sizeof value, cudaMemcpyDeviceToHost, stream));
    CHECK(cudaStreamSynchronize(stream));
    return value;
}

static ncclDevComm create_device_comm(ncclComm_t comm, ncclLLA2AHandle *slots) {
#if NCCL_VERSION_CODE >= 22900
    ncclDevCommRequirements requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
#else
    ncclDevCommRequirements requirements = {};
#endif
    ncclDevResourceRequirements resource;
    int count = ncclLLA2ACalcSlots(THREADS * ncclTeamLsa(comm).nRanks, sizeof(int));
    CHECK(ncclLLA2ACreateRequirement(BLOCKS, count, slots, &resource));
    requirements.resourceRequirementsList = &resource;
    requirements.lsaBarrierCount = BLOCKS;
    ncclDevComm device_comm;
    CHECK(ncclDevCommCreate(comm, &requirements, &device_comm));
    return device_comm;
}

static void run_rank(Board *board, int rank, int nranks, bool aborts) {
    alarm(120);
    int devices, *words, *wrong;
    CHECK(cudaGetDeviceCount(&devices));
    CHECK(cudaSetDevice(rank % devices));
    if (rank == 0) CHECK(ncclGetUniqueId(&board->id));
    pthread_barrier_wait(&board->barrier);
    ncclComm_t comm;
    ncclWindow_t window;
    ncclLLA2AHandle slots;
    cudaStream_t stream;
    cudaEvent_t start, end;
    CHECK(cudaStreamCreate(&stream) || cudaEventCreate(&start) || cudaEventCreate(&end));
    CHECK(cudaMalloc(&wrong, sizeof *wrong) || cudaMemsetAsync(wrong, 0, sizeof *wrong, stream));
    CHECK(ncclCommInitRank(&comm, nranks, board->id, rank));
    CHECK(ncclMemAlloc((void **)&words, 2 * WORDS * sizeof *words));
    CHECK(ncclCommWindowRegister(comm, words, 2 * WORDS * sizeof *words, &window,
                                 NCCL_WIN_COLL_SYMMETRIC));
    ncclDevComm device_comm = create_device_comm(comm, &slots);

    for (int round = -ROUNDS; round < ROUNDS; round++) {
        if (round == 0) CHECK(cudaEventRecord(start, stream));
        sum_words<<<BLOCKS, THREADS, 0, stream>>>(device_comm, slots, words, round, wrong);
    }
    CHECK(cudaGetLastError() || cudaEventRecord(end, stream));
    CHECK(read_word(wrong, stream));
    float milliseconds;
    CHECK(cudaEventElapsedTime(&milliseconds, start, end));
    if (rank == 0) printf("%.2f us\n", 1000 * milliseconds / ROUNDS);

#if NCCL_VERSION_CODE >= 22900
    ncclWaitSignalDesc_t wait = {1, (rank + nranks - 1) % nranks, 0, 0};
    CHECK(ncclPutSignal(words, WORDS, ncclInt32, (rank + 1) % nranks, window, WORDS * sizeof *words,
                        0, 0, 0, comm, stream));
    CHECK(ncclWaitSignal(1, &wait, comm, stream));
    CHECK(read_word(words + WORDS, stream) != ROUNDS - 1 + wait.peer);
#endif

    pthread_barrier_wait(&board->barrier);
    if (aborts && NCCL_VERSION_CODE >= 22907) {
        if (rank == 0) sum_words<<<BLOCKS, THREADS, 0, stream>>>(device_comm, {}, words, 0, wrong);
        CHECK(ncclCommAbort(comm));
        CHECK(cudaStreamSynchronize(stream));
    } else {
        CHECK(ncclDevCommDestroy(comm, &device_comm));
        CHECK(ncclCommWindowDeregister(comm, window));
        CHECK(ncclCommDestroy(comm));
    }
    CHECK(ncclMemFree(words));
}

int main(int count, char **arguments) {
    int nranks = count > 1 ? (int)strtol(arguments[1], nullptr, 10) : 2;
    auto *board = (Board *)mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE,
                                MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrierattr_t shared;
    CHECK(board == MAP_FAILED || pthread_barrierattr_init(&shared) ||
          pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED) ||
          pthread_barrier_init(&board->barrier, &shared, nranks));
    for (int rank = 0; rank < nranks; rank++)
        if (fork() == 0) return run_rank(board, rank, nranks, count > 2), 0;
    int status, passed = 0;
    while (wait(&status) > 0) passed += status == 0;
    return passed != nranks;
}
