/* Host memory through which running operations and the watchdog see each other.
 *
 * Kernels write it too, so it tells the truth under graph replay, and reading it takes no CUDA
 * call. An engine never gives up by itself: it records what it saw and waits for `abort`, which is
 * how an error comes to be published before any stream is released. Shared with kernels. */
#ifndef COMM_BASE_JOURNAL_H
#define COMM_BASE_JOURNAL_H

#include "base/signature.h"

/* Deeper than the FIFOs let one rank run ahead of another that it sends to. */
enum { JOURNAL_DEPTH = 256 };

/* A wait is recorded once it has lasted this long. */
enum { JOURNAL_WAIT_THRESHOLD_MS = 20 };

/* All but the first are waits for one peer. A signal is that of a put, or of a window's barrier. */
enum wait_kind { WAIT_COLLECTIVE, WAIT_SEND, WAIT_RECEIVE, WAIT_SIGNAL, WAIT_KINDS };

enum fault {
    FAULT_NONE,
    FAULT_MISMATCH, /* a slot arrived from a different operation */
    FAULT_OVERLAP,  /* two kernels of the communicator ran at the same time */
    FAULT_MOE,      /* the two entries hold an enum moe_fault and its three values */
};

/* Both words carry bits of the sequence number, so a half-written entry is recognised. */
struct __attribute__((aligned(16))) journal_entry {
    uint64_t signature, position;
};

enum { NAN_RECORDS = 128 };

/* The first NaN or infinity that one block of the check has found. */
struct nan_record {
    struct journal_entry operation;
    uint64_t place;    /* see nan_find */
    uint64_t clock_ns; /* This is written last, with release order. Zero until then. */
};

/* Every word is read and written whole, with atomic accesses. */
struct journal {
    uint64_t abort; /* non-zero ends every wait */
    uint64_t padding[7];

    /* journal_pack_wait of the longest current wait or one near it, rewritten as it goes on, and
     * zeroed when it ends. */
    uint64_t waits[WAIT_KINDS];

    /* The first fault only. `fault` is written last, with release order. */
    uint64_t fault, fault_peer;
    struct journal_entry fault_mine, fault_theirs;

    uint64_t
        first_failed; /* the number of the first collective whose output is poisoned, or zero */

    /* The time in which some part of an operation has waited for another rank, modulo 2^32. A wait
     * of under about 0.1 ms on a GPU, or of a few passes on the host, is not noticed. */
    uint64_t waited_us;

    /* The moe_position of the dispatch, combine or all-to-all-v that has started last. */
    uint64_t moe_position;

    /* Where the communicator spans hosts, its kernels of collectives and of transfers count
     * themselves here for the proxy. A kernel that fails is not counted as ended. */
    struct {
        uint64_t begun_in_graphs, ended_in_graphs, ended_outside_graphs;
    } kernels[2];

    /* Only the host writes this line. Calls are counted outside graphs. */
    uint64_t collectives_called __attribute__((aligned(64)));
    uint64_t transfers_called;
    uint64_t transfer_peers;  /* bit p % 64 for each peer p so far; all after a put */
    uint64_t largest_launch;  /* of collectives, which fail or succeed together */
    uint64_t checks_nan;      /* COMM_CHECK_NAN */
    uint64_t is_running;      /* the host engine is in a call */
    uint64_t gpu_permille[2]; /* of the multiprocessors, for the latest launch on either track */

    /* Collective number s is entered at s % JOURNAL_DEPTH when it starts to run. */
    struct journal_entry started[JOURNAL_DEPTH] __attribute__((aligned(64)));

    /* The rest is zeros without COMM_CHECK_NAN. Times are by the clock of the rank's GPU or host.
     */
    uint64_t
        checked_ns[JOURNAL_DEPTH]; /* when each reduction's input was checked, as in `started` */
    struct nan_record nan_records[NAN_RECORDS];
};

/* The first lap is 1, or the zeros of an unused entry would pass for its signature. */
PORTABLE uint64_t journal_lap(uint64_t sequence) { return (sequence / JOURNAL_DEPTH + 1) % 16; }

PORTABLE struct journal_entry journal_pack_entry(uint64_t signature, int root, uint64_t sequence) {
    struct journal_entry entry = {signature | journal_lap(sequence) << 60,
                                  sequence << RANK_BITS | (uint64_t)root};
    return entry;
}

PORTABLE struct journal_entry journal_pack_operation(const struct operation *call) {
    return journal_pack_entry(signature_pack(call->count, call->kind, call->type, call->op),
                              call->root, call->sequence);
}

/* False for an entry that is unused or half written. */
PORTABLE bool journal_unpack_entry(struct journal_entry entry, struct operation *operation) {
    uint64_t sequence = entry.position >> RANK_BITS;
    *operation = signature_unpack(entry.signature, (int)(entry.position % MAX_RANKS), sequence);
    return entry.signature >> 60 == journal_lap(sequence);
}

#ifndef __cplusplus
static inline uint64_t journal_load(const uint64_t *word) {
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

static inline struct journal_entry journal_load_entry(const struct journal_entry *entry) {
    return (struct journal_entry){journal_load(&entry->signature), journal_load(&entry->position)};
}

/* The collective that has started last; all zeros if there is none. */
static inline struct operation journal_latest(const struct journal *journal) {
    struct operation operation, latest = {0};
    for (int i = 0; i < JOURNAL_DEPTH; i++)
        if (journal_unpack_entry(journal_load_entry(&journal->started[i]), &operation) &&
            operation.sequence > latest.sequence)
            latest = operation;
    return latest;
}

/* Ends every wait of the rank's operations, now and from now on. */
static inline void journal_abort(struct journal *journal) {
    __atomic_store_n(&journal->abort, 1, __ATOMIC_RELEASE);
}

/* Whether an operation is waiting for a peer, or has stopped at a fault. */
static inline bool journal_is_blocked(const struct journal *journal) {
    uint64_t any = journal_load(&journal->fault);
    for (int kind = 0; kind < WAIT_KINDS; kind++) any |= journal_load(&journal->waits[kind]);
    return any;
}

/* For the word's only writer. */
static inline void journal_add(uint64_t *word, uint64_t amount) {
    __atomic_store_n(word, *word + amount, __ATOMIC_RELAXED);
}

static inline void journal_note_launch(struct journal *journal, uint64_t collectives) {
    if (collectives > journal->largest_launch)
        __atomic_store_n(&journal->largest_launch, collectives, __ATOMIC_RELEASE);
}
#endif

PORTABLE uint64_t journal_pack_wait(int peer, uint64_t waited_ms) {
    return waited_ms << RANK_BITS | (uint64_t)peer;
}
PORTABLE int journal_wait_peer(uint64_t wait) { return (int)(wait % MAX_RANKS); }
PORTABLE uint64_t journal_wait_ms(uint64_t wait) { return wait >> RANK_BITS; }

#endif
