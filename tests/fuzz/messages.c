/* Any bytes as a stream of control messages, through the decoder and on to those who act on them.
 */
#include "base/log.h"
#include "base/system.h"
#include "control/control_plane.h"
#include "fuzzer.h"
#include <string.h>
#include <sys/param.h>

enum { RANKS = 5, BLOCK_BYTES = 4 };

static void act_on(struct bootstrap *peers, const char *input, size_t bytes) {
    struct message message;
    while (wire_decode(&message, input, bytes) == COMM_SUCCESS) {
        if (message.type == MESSAGE_JOIN && message.join.version == WIRE_VERSION)
            require(strlen(message.join.text) < ERROR_MESSAGE_BYTES &&
                    (message.join.result || (unsigned)message.join.rank < MAX_RANKS));
        int awaited = gather_awaited_rank(peers->gather),
            level = awaited == NO_RANK ? 0 : __builtin_ctz(awaited);
        control_plane_dispatch(peers, mesh_ahead(peers->mesh, level), &message);
        gather_step(peers->gather);
        watchdog_tick(peers->watchdog, system_now_ms());
        input += sizeof(struct frame_header) + message.bytes;
        bytes -= sizeof(struct frame_header) + message.bytes;
    }
}

/* Mutation seldom finds a body of just the right length, so the input is also given a header. */
static void act_on_framed(struct bootstrap *peers, const uint8_t *input, size_t bytes) {
    struct frame_header header = {input[0] % MESSAGE_TYPES, 0};
    header.bytes = header.type == MESSAGE_DATA ? bytes - 1 : wire_body_bytes(header.type);
    char *frame = calloc(sizeof header + header.bytes, 1);
    memcpy(frame, &header, sizeof header);
    memcpy(frame + sizeof header, input + 1, MIN(bytes - 1, header.bytes));
    act_on(peers, frame, sizeof header + header.bytes);
    free(frame);
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t bytes) {
    static const struct settings settings = {.timeout_ms = 1, .socket_ifname = "lo"};
    static struct journal journal = {.waits = {[WAIT_COLLECTIVE] = 1000 << RANK_BITS | 1}};
    journal.started[1] = journal_pack_entry(signature_pack(8, 0, 0, 0), 0, 1);
    log_set_level(LOG_NONE);
    struct failure failure = {0};
    char all[RANKS * BLOCK_BYTES] = {0};
    /* It is rank 0. It is never started and knows no other endpoint, so it connects to nobody. */
    struct bootstrap *peers;
    require(control_plane_create(&peers, &settings, &failure, &journal, 0, RANKS) == COMM_SUCCESS);
    require(control_plane_create_parts(peers) == COMM_SUCCESS);
    gather_start(peers->gather, all, BLOCK_BYTES);
    if (bytes) act_on_framed(peers, input, bytes);
    act_on(peers, (const char *)input, bytes);
    watchdog_tick(peers->watchdog, system_now_ms());
    control_plane_free(peers);
    return 0;
}
