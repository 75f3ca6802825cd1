/* The caller's memory that a collective reads and writes on this rank. */
#ifndef COMM_ENGINE_TASK_BUFFERS_H
#define COMM_ENGINE_TASK_BUFFERS_H

#include "engine/task.h"

struct task_buffer {
    const char *at;
    uint64_t bytes; /* It is zero if the rank does not use the buffer. */
    bool writes;
    bool holds_rows; /* It has a norm's rows, in the type of its input. */
};

enum { TASK_MOST_BUFFERS = 6 };

/* Gives their number. */
static inline int task_list_buffers(const struct task *task,
                                    struct task_buffer buffers[TASK_MOST_BUFFERS]) {
    const struct work *work = &task->work;
    const struct norm_call *norm = &task->norm;
    if (!norm->hidden) {
        int rank = task->engine->view.rank;
        buffers[0] = (struct task_buffer){work->input, work_input_bytes(work, rank), false, false};
        buffers[1] = (struct task_buffer){work->output, work_output_bytes(work, rank), true, false};
        return 2;
    }
    uint64_t bytes = norm->tokens * norm->row_bytes, any = norm->tokens > 0;
    uint64_t scales = !norm->scales ? 0 : norm->per_token ? norm->tokens : any;
    buffers[0] = (struct task_buffer){work->input, bytes, false, true};
    buffers[1] = (struct task_buffer){norm->new_residual, bytes, true, true};
    buffers[2] = (struct task_buffer){norm->normed, norm->tokens * norm->normed_row_bytes, true,
                                      !norm->scales};
    buffers[3] = (struct task_buffer){norm->residual, norm->residual ? bytes : 0, false, true};
    buffers[4] = (struct task_buffer){norm->weight, any * norm->row_bytes, false, false};
    buffers[5] = (struct task_buffer){(const char *)norm->scales, scales * sizeof(float),
                                      norm->per_token, false};
    return TASK_MOST_BUFFERS;
}

static inline bool ranges_overlap(const char *a, uint64_t a_bytes, const char *b,
                                  uint64_t b_bytes) {
    return a_bytes && b_bytes && (uintptr_t)a < (uintptr_t)b + b_bytes &&
           (uintptr_t)b < (uintptr_t)a + a_bytes;
}

static inline bool task_buffers_conflict(const struct task_buffer *a, const struct task_buffer *b) {
    return (a->writes || b->writes) && ranges_overlap(a->at, a->bytes, b->at, b->bytes);
}

#endif
