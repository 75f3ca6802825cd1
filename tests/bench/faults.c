/* Plants the fault that FAULT names between the benchmark driver and the library. */
#include "communicator/handle_table.h"
#include "communicator/state.h"
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
__typeof__(comm_all_reduce) __real_comm_all_reduce, __wrap_comm_all_reduce;
__typeof__(comm_all_gather) __real_comm_all_gather, __wrap_comm_all_gather;

static bool is_planted(const char *fault) {
    const char *name = getenv("FAULT");
    return name && strcmp(name, fault) == 0;
}

static bool uses_multicast(comm_t comm) {
    return handle_table_find(comm, &comm) == COMM_SUCCESS && comm->resources.facts->has_multicast;
}

comm_result_t __wrap_comm_all_reduce(const void *send, void *recv, size_t count, comm_type_t type,
                                     comm_op_t op, comm_t comm, comm_stream_t stream) {
    int rank;
    comm_rank(comm, &rank);
    if (count < 2) return __real_comm_all_reduce(send, recv, count, type, op, comm, stream);
    if (is_planted("last-element")) count--;
    if (is_planted("operator")) op = op == COMM_MAX ? COMM_MIN : COMM_MAX;
    if (is_planted("crash") && rank == 1) raise(SIGKILL);
    if (is_planted("multicast") && uses_multicast(comm)) _exit(3);
    while (is_planted("hang")) pause();
    comm_result_t result = __real_comm_all_reduce(send, recv, count, type, op, comm, stream);
    if (is_planted("one-bit") && rank == 1) *(char *)recv ^= 1;
    return result;
}

/* On host memory, with two ranks and bytes as the type. */
comm_result_t __wrap_comm_all_gather(const void *send, void *recv, size_t count, comm_type_t type,
                                     comm_t comm, comm_stream_t stream) {
    comm_result_t result = __real_comm_all_gather(send, recv, count, type, comm, stream);
    if (is_planted("same-block")) memcpy(recv, (char *)recv + count, count);
    return result;
}
// NOLINTEND(bugprone-reserved-identifier)
