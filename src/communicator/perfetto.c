#include "communicator/perfetto.h"
#include "base/error.h"
#include "base/system.h"
#include <string.h>

/* The numbers of the fields of Trace, TracePacket, TrackDescriptor, TrackEvent and
 * DebugAnnotation. */
enum { TRACE_PACKET = 1 };
enum { PACKET_TIME = 8, PACKET_SEQUENCE = 10, PACKET_EVENT = 11, PACKET_TRACK = 60 };
enum { TRACK_ID = 1, TRACK_NAME = 2, TRACK_PARENT = 5 };
enum { EVENT_ARGUMENT = 4, EVENT_TYPE = 9, EVENT_TRACK = 11, EVENT_NAME = 23 };
enum { ARGUMENT_NUMBER = 3, ARGUMENT_TEXT = 6, ARGUMENT_NAME = 10 };

/* A protocol buffer. It has room for a failure's message, the longest text by far. */
struct encoding {
    size_t used;
    uint8_t bytes[2 * ERROR_MESSAGE_BYTES];
};

static void put_varint(struct encoding *to, uint64_t value) {
    for (; value >= 0x80; value >>= 7) to->bytes[to->used++] = value | 0x80;
    to->bytes[to->used++] = value;
}

static void put_number(struct encoding *to, int field, uint64_t value) {
    put_varint(to, field << 3);
    put_varint(to, value);
}

static void put_bytes(struct encoding *to, int field, const void *bytes, size_t count) {
    put_varint(to, field << 3 | 2);
    put_varint(to, count);
    memcpy(to->bytes + to->used, bytes, count);
    to->used += count;
}

static void put_text(struct encoding *to, int field, const char *text) {
    if (text) put_bytes(to, field, text, strlen(text));
}

static void put_packet(struct buffer *output, uint64_t time_ns, int field,
                       const struct encoding *body) {
    struct encoding packet, frame;
    packet.used = frame.used = 0;
    if (time_ns) put_number(&packet, PACKET_TIME, time_ns);
    put_number(&packet, PACKET_SEQUENCE, system_process_token() % (1 << 27) + 2);
    put_bytes(&packet, field, body->bytes, body->used);
    put_bytes(&frame, TRACE_PACKET, packet.bytes, packet.used);
    buffer_append(output, frame.bytes, frame.used);
}

void perfetto_put_track(struct buffer *output, uint64_t track, uint64_t parent, const char *name) {
    struct encoding body = {0};
    put_number(&body, TRACK_ID, track);
    put_text(&body, TRACK_NAME, name);
    if (parent) put_number(&body, TRACK_PARENT, parent);
    put_packet(output, 0, PACKET_TRACK, &body);
}

void perfetto_put_event(struct buffer *output, uint64_t track, uint64_t time_ns,
                        enum perfetto_type type, const char *name,
                        const struct perfetto_argument *arguments) {
    struct encoding body, argument;
    body.used = 0;
    put_number(&body, EVENT_TYPE, type);
    put_number(&body, EVENT_TRACK, track);
    put_text(&body, EVENT_NAME, name);
    for (; arguments->name; arguments++) {
        argument.used = 0;
        put_text(&argument, ARGUMENT_NAME, arguments->name);
        put_text(&argument, ARGUMENT_TEXT, arguments->text);
        if (!arguments->text) put_number(&argument, ARGUMENT_NUMBER, arguments->number);
        put_bytes(&body, EVENT_ARGUMENT, argument.bytes, argument.used);
    }
    put_packet(output, time_ns, PACKET_EVENT, &body);
}
