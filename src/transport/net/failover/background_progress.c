#include "transport/net/failover/background_progress.h"

#include "base/log.h"
#include "base/system.h"
#include "transport/net/proxy/connection.h"
#include <sys/param.h>

/* A slot that waits for its receiver is looked at after a share of the time that it has waited. */
enum { TICK_MS = 200, NAP_DIVISOR = 16, LONGEST_NAP_MS = 8 };

static void send_rest(struct tender *tender, int64_t now_ms) {
    bool has_rest = false;
    for (struct pump *pump = tender->pumps->newest; pump; pump = pump->older) {
        if (!pump_has_unsent(pump)) continue;
        pump_lock(pump);
        if (pump_take_turn(pump)) tender->moved_ms = now_ms;
        pump_unlock(pump);
        has_rest |= pump_has_unsent(pump);
    }
    if (!has_rest) return;
    tender->is_sending = true;
    poller_wake_at(&tender->member.poller,
                   now_ms + MIN(1 + (now_ms - tender->moved_ms) / NAP_DIVISOR, LONGEST_NAP_MS));
}

static void tend(struct tender *tender) {
    struct pumps *pumps = tender->pumps;
    if (failure_result(pumps->owner.failure) != COMM_SUCCESS) return;
    int64_t now_ms = system_now_ms();
    if (atomic_exchange(&tender->is_sending, false))
        send_rest(tender, now_ms);
    else
        tender->moved_ms = now_ms;
    if (!pumps->mender) return;
    for (struct pump *pump = pumps->newest; pump; pump = pump->older)
        healing_step(pump, &tender->member.poller, now_ms);
    poller_wake_at(&tender->member.poller, loop_next_beat(now_ms, TICK_MS));
}

static void step(void *context) {
    struct tender *tender = context;
    log_speak_for(tender->pumps->owner.failure->roster);
    tend(tender);
    log_speak_for(NULL);
}

static void ring(void *context, int peer) {
    (void)peer;
    loop_wake(&((struct tender *)context)->member);
}

comm_result_t tender_start(struct tender *tender) {
    const struct pumps *pumps = tender->pumps;
    tender->member.step = step;
    tender->member.context = tender;
    COMM_TRY(loop_join(&tender->member, LOOP_LINKS));
    if (pumps->mender) bootstrap_set_socket_bell(pumps->owner.peers, ring, tender);
    return COMM_SUCCESS;
}

void tender_stop(struct tender *tender) {
    if (!loop_has(&tender->member)) return;
    bootstrap_set_socket_bell(tender->pumps->owner.peers, NULL, NULL);
    loop_leave(&tender->member);
    poller_free(&tender->member.poller);
    tender->member = (struct loop_member){0};
}

void tender_send_rest(struct tender *tender) {
    tender->is_sending = true;
    loop_wake(&tender->member);
}
