/* Any bytes from a stranger to a listener of this process's own: none may be let in. */
#include "base/system.h"
#include "control/socket/listener.h"
#include "fuzzer.h"
#include <unistd.h>

static void admit(void *context, int socket, const struct greeting *greeting, struct auth_key key) {
    require(!context && socket < 0 && !greeting && !key.words[0]);
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t bytes) {
    static struct listener *listener;
    static struct endpoint endpoint;
    static struct poller poller;
    if (!listener) {
        struct listener_options options = {
            .port_range = (int[2]){0}, .also_local = true, .admit = admit};
        require(system_random(&options.secret, sizeof options.secret) == COMM_SUCCESS);
        endpoint.name = system_process_token();
        require(listener_open(&listener, &endpoint, &options) == COMM_SUCCESS);
    }
    union address address = endpoint_local_address(&endpoint);
    int stranger = socket(AF_UNIX, SOCK_STREAM, 0);
    require(connect(stranger, &address.any, sizeof address) == 0);
    /* In two pieces, with the listener looking in between. */
    size_t cuts[] = {0, bytes ? input[0] % bytes : 0, bytes, bytes};
    for (int piece = 0; piece < 4; piece++) {
        if (piece < 3)
            send(stranger, input + cuts[piece], cuts[piece + 1] - cuts[piece], MSG_NOSIGNAL);
        else
            close(stranger);
        listener_watch(listener, &poller);
        poller_wake_at(&poller, 0);
        poller_wait(&poller);
        require(listener_step(listener, &poller) == COMM_SUCCESS);
    }
    return 0;
}
