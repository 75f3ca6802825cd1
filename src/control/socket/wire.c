#include "control/socket/wire.h"
#include <stdio.h>
#include <string.h>

struct notice wire_notice(comm_result_t result, int rank) {
    struct notice notice = {result, rank, ""};
    snprintf(notice.text, sizeof notice.text, "%s", error_message());
    return notice;
}

size_t wire_body_bytes(enum message_type type) {
    static const size_t bytes[MESSAGE_TYPES] = {[MESSAGE_JOIN] = sizeof(struct join_request),
                                                [MESSAGE_FAILURE] = sizeof(struct notice),
                                                [MESSAGE_START] =
                                                    sizeof(struct endpoint[RANK_BITS]),
                                                [MESSAGE_LOSS] = sizeof(struct notice),
                                                [MESSAGE_QUERY] = sizeof(struct progress_report),
                                                [MESSAGE_ANSWER] = sizeof(struct progress_report),
                                                [MESSAGE_GOODBYE] = sizeof(struct progress_report),
                                                [MESSAGE_CLAIM] = sizeof(struct stall_claim),
                                                [MESSAGE_NAN] = sizeof(struct nan_claim),
                                                [MESSAGE_CAUSE] = sizeof(struct first_cause)};
    return bytes[type];
}

static bool is_failure(int32_t result) {
    return result > COMM_SUCCESS && result <= COMM_ERROR_ABORTED && result != COMM_IN_PROGRESS;
}

static void clean_text(char *text, size_t bytes) {
    text[bytes - 1] = '\0';
    for (; *text; text++)
        if ((unsigned char)*text < ' ') *text = ' ';
}

static bool decode_join(struct join_request *join, const char *body, size_t bytes) {
    size_t stable_bytes = offsetof(struct join_request, result);
    if (bytes < stable_bytes) return false;
    *join = (struct join_request){0};
    memcpy(join, body, stable_bytes);
    if (join->version != WIRE_VERSION) return true;
    if (bytes != sizeof *join) return false;
    memcpy(join, body, bytes);
    clean_text(join->batch_job, sizeof join->batch_job);
    clean_text(join->text, sizeof join->text);
    if (join->patience_ms < 0 || join->patience_ms > INT64_MAX / 2) return false;
    if (join->result != COMM_SUCCESS) return is_failure(join->result);
    return join->rank >= 0 && join->rank < join->nranks && join->nranks <= MAX_RANKS;
}

static bool decode_body(struct message *message) {
    if (message->type == MESSAGE_DATA) return true;
    if (message->type == MESSAGE_JOIN)
        return decode_join(&message->join, message->body, message->bytes);
    if (message->bytes != wire_body_bytes(message->type)) return false;
    memcpy(message->neighbours, message->body,
           message->bytes); /* This is the union's largest member. */
    if (message->type == MESSAGE_CAUSE) clean_text(message->cause.text, WIRE_TEXT_BYTES);
    if (message->type != MESSAGE_FAILURE && message->type != MESSAGE_LOSS) return true;
    clean_text(message->notice.text, WIRE_TEXT_BYTES);
    return is_failure(message->notice.result);
}

comm_result_t wire_decode(struct message *message, const char *input, size_t bytes) {
    struct frame_header header;
    if (bytes < sizeof header) return COMM_IN_PROGRESS;
    memcpy(&header, input, sizeof header);
    size_t most = header.type == MESSAGE_DATA ? WIRE_MAX_DATA_BYTES : WIRE_MAX_BYTES;
    if (header.type < MESSAGE_TYPES && header.bytes <= most) {
        if (bytes - sizeof header < header.bytes) return COMM_IN_PROGRESS;
        message->type = header.type;
        message->body = input + sizeof header;
        message->bytes = header.bytes;
        if (decode_body(message)) return COMM_SUCCESS;
    }
    return error_set(COMM_ERROR_REMOTE, "it sent a message that is not valid (type %u, %u bytes)",
                     header.type, header.bytes);
}
