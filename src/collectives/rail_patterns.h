/* The patterns that one kernel, stages.cu, runs along the rails. This is the only place that
 * dispatches on a pattern's number; the host calls a pattern through its row. Shared
 * with kernels. */
#ifndef COMM_COLLECTIVES_RAIL_PATTERNS_H
#define COMM_COLLECTIVES_RAIL_PATTERNS_H

#include "collectives/pattern_direct.h"
#include "collectives/pattern_exchange.h"
#include "collectives/pattern_ring.h"
#include "collectives/pattern_tree.h"

/* The enum and all switches come from this list. */
#define FOR_EACH_RAIL_PATTERN(X, ...)                                                              \
    X(ring, __VA_ARGS__) X(tree, __VA_ARGS__) X(exchange, __VA_ARGS__) X(direct, __VA_ARGS__)

#define RAIL_PATTERN_ENUMERATOR(name, ...) RAIL_PATTERN_##name,
enum rail_pattern { RAIL_PATTERN_NONE, FOR_EACH_RAIL_PATTERN(RAIL_PATTERN_ENUMERATOR, ) };

/* Returns the result of NAME_function(...), where NAME is the work's pattern. */
#define RAIL_PATTERN_RETURN(work, function, ...)                                                   \
    switch ((enum rail_pattern)(work)->rail_pattern) {                                             \
        FOR_EACH_RAIL_PATTERN(RAIL_PATTERN_CASE, function, __VA_ARGS__)                            \
    case RAIL_PATTERN_NONE: break;                                                                 \
    }                                                                                              \
    __builtin_unreachable()
#define RAIL_PATTERN_CASE(name, function, ...)                                                     \
    case RAIL_PATTERN_##name: return name##_##function(__VA_ARGS__);

/* The functions of struct pattern, for whichever pattern the work has. */

PORTABLE int rail_pattern_own_port(const struct work *work, const struct route *route) {
    RAIL_PATTERN_RETURN(work, own_port, route);
}

PORTABLE int rail_pattern_peer(const struct work *work, const struct route *route, int port,
                               bool sending) {
    RAIL_PATTERN_RETURN(work, peer, route, port, sending);
}

PORTABLE int rail_pattern_steps(const struct cursor *at) {
    RAIL_PATTERN_RETURN(at->work, steps, at);
}

PORTABLE struct move rail_pattern_move(const struct cursor *at, int j) {
    RAIL_PATTERN_RETURN(at->work, move, at, j);
}

PORTABLE struct step rail_pattern_step(const struct cursor *at, struct move move) {
    RAIL_PATTERN_RETURN(at->work, step, at, move);
}

#endif
