/* Any bytes as the stream into a tcp link, in reads whose size the first byte sets. */
#include "fuzzer.h"
#include "transport/net/tcp/link.h"
#include <string.h>
#include <sys/param.h>
#include <sys/socket.h>

enum { DEPTH = 2, SLOT_BYTES = 64 };

static const uint8_t *stream;
static size_t stream_bytes, read_bytes;

/* The linker puts this in the place of the system's. */
ssize_t read_stream(int socket, struct msghdr *message, int flags) __asm__("__wrap_recvmsg");

ssize_t read_stream(int socket, struct msghdr *message, int flags) {
    size_t total = 0;
    for (size_t i = 0; i < message->msg_iovlen; i++) {
        size_t bytes = MIN(MIN(stream_bytes, read_bytes - total), message->msg_iov[i].iov_len);
        memcpy(message->msg_iov[i].iov_base, stream, bytes);
        stream += bytes, stream_bytes -= bytes, total += bytes;
    }
    return (ssize_t)total;
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t bytes) {
    if (bytes == 0) return 0;
    read_bytes = 1 + *input, stream = ++input, stream_bytes = --bytes;
    comm_transport_slot_t slots[DEPTH];
    char payload[DEPTH][SLOT_BYTES];
    comm_transport_ring_t ring = {
        .depth = DEPTH, .slot_bytes = SLOT_BYTES, .slots = slots, .payload = payload[0]};
    void *link;
    require(tcp_transport.create(&link, NULL, &ring, NULL) == COMM_SUCCESS);
    for (uint64_t done = 0, checked = 0;
         tcp_transport.progress(link, done + DEPTH, &done) == COMM_SUCCESS && done > checked;) {
        for (; checked < done; checked++) {
            const comm_transport_slot_t *slot = &slots[checked % DEPTH];
            require(slot->bytes <= SLOT_BYTES && memcmp(slot, input, sizeof *slot) == 0);
            require(memcmp(payload[checked % DEPTH], input + sizeof *slot, slot->bytes) == 0);
            input += sizeof *slot + slot->bytes;
        }
    }
    tcp_transport.destroy(link);
    return 0;
}
