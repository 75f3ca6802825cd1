#include "engine/host/collectives.h"
#include "collectives/wire.h"
#include "engine/host/nan_check.h"
#include "engine/host/norm.h"
#include "engine/host/wire.h"

static void start_collective(struct host_engine *engine, const struct work *work) {
    const struct rank_view *view = &engine->base.view;
    if (work->must_answer) buffer_mappings_catch_up(view->mappings);
    for (int channel = 0; channel < work->channels; channel++) {
        uint64_t sequence = ++engine->sequences[channel];
        const struct route *route =
            routes_of_work(view->link_plan->routes, view->plan, work, channel);
        for (int index = 0; index < work_directions(work); index++) {
            struct pipeline *pipeline =
                &engine->collectives.pipelines[engine->collectives.pipeline_count++];
            pipeline->at = cursor_start(work, route, channel, index);
            pipeline->ports = &engine->ports[work->algorithm][channel][index];
            pipeline->ports->own = cursor_own_port(work, route);
            pipeline->stamp = fifo_stamp(work->signature, work->root, sequence);
            pipeline->handshake.round = work->must_answer ? HANDSHAKE_OFFERED : HANDSHAKE_OVER;
            pipeline->handshake.has_entered = false;
            pipeline->handshake.sequence = sequence;
            if (work->must_answer)
                pipeline->handshake.mine = buffer_mappings_offer(view->mappings, work, false);
        }
    }
    uint64_t sequence = engine->sequences[0];
    if (view->journal->checks_nan) host_check_nan(view->journal, work, sequence);
    host_store_entry(&view->journal->started[sequence % JOURNAL_DEPTH],
                     journal_pack_entry(work->signature, work->root, sequence));
    if (view->trace) host_trace(engine, TRACE_BEGIN, false, task_trace_collective(work));
}

static bool take_step(struct host_engine *engine, struct pipeline *pipeline) {
    if (pipeline->handshake.round != HANDSHAKE_OVER)
        return host_handshake(
            &pipeline->handshake, &pipeline->at, &engine->all_ranks[pipeline->at.channel],
            buffer_mappings_table(engine->base.view.mappings), pipeline->stamp, &engine->wait);
    struct step step = cursor_step(&pipeline->at);
    const struct work *work = pipeline->at.work;
    bool has_wire_type = algorithm_of(work)->has_wire_type;
    if (has_wire_type) step = wire_shorten(work, step);
    if (!has_wire_type && engine->base.view.links->staging.takes_user_buffers && step.moves == 1 &&
        step.await)
        host_receive_into_output(pipeline->ports, pipeline->at.work, &step,
                                 cursor_move(&pipeline->at, 0));
    if (!host_step_is_ready(pipeline->ports, step, pipeline->stamp, &engine->wait)) return false;
    for (uint32_t j = 0; j < step.moves; j++) {
        struct move move = cursor_move(&pipeline->at, j);
        if (has_wire_type && wire_ports(move.from | move.to))
            host_move_over_wire(pipeline->ports, work, &step, move);
        else
            host_move(pipeline->ports, work, &step, move, engine->scratch);
    }
    host_step_finish(pipeline->ports, step, pipeline->stamp);
    cursor_advance(&pipeline->at);
    return true;
}

static bool pipeline_done(const struct pipeline *pipeline) {
    return cursor_done(&pipeline->at) && pipeline->handshake.round == HANDSHAKE_OVER;
}

/* The next collective may write a buffer that the network is still sending from. */
static bool user_buffers_are_released(struct host_engine *engine) {
    for (const struct pipeline *pipeline = engine->collectives.pipelines;
         engine->base.view.links->staging.takes_user_buffers &&
         pipeline < engine->collectives.pipelines + engine->collectives.pipeline_count;
         pipeline++)
        for (int port = 0; port < MAX_PORTS; port++) {
            const struct host_link *link = pipeline->ports->to[port];
            if (!link || host_link_has_released_user_buffers(link)) continue;
            engine->wait.peers[WAIT_COLLECTIVE] = link->peer;
            return false;
        }
    return true;
}

/* Pipelines take one step each in turn, so that one works while another's slot is in flight. */
bool host_collectives_progress(struct host_engine *engine) {
    if (engine->collectives.done == engine->list->collective_count) return false;
    const struct task *task = &engine->list->collectives[engine->collectives.done];
    if (engine->collectives.pipeline_count == 0) start_collective(engine, &task->work);
    bool moved = false, done = true;
    for (struct pipeline *pipeline = engine->collectives.pipelines;
         pipeline < engine->collectives.pipelines + engine->collectives.pipeline_count;
         pipeline++) {
        if (!pipeline_done(pipeline)) moved |= take_step(engine, pipeline);
        done &= pipeline_done(pipeline);
    }
    done = done && user_buffers_are_released(engine);
    if (done) {
        if (task->norm.hidden) host_norm(&task->norm, task->work.output);
        engine->collectives.pipeline_count = 0;
        engine->collectives.done++;
        host_trace_end(engine, TRACE_END, false);
    }
    return moved || done;
}
