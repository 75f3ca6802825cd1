#include "base/nccl_algo.h"
#include "base/setting_values.h"
#include "base/text.h"
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

/* Bit i of a set stands for algorithm_names[i]. */
enum {
    RING = 1,
    TREE = 2,
    COLLNET_CHAIN = 4,
    COLLNET_DIRECT = 8,
    NVLS = 16,
    NVLS_TREE = 32,
    PAT = 64
};

static const char *const algorithm_names[] = {
    "ring", "tree", "collnetchain collnet", "collnetdirect", "nvls", "nvlstree", "pat", NULL};

enum { ALL_REDUCE, REDUCE_SCATTER, REDUCE, REDUCTIONS, ALL_GATHER = REDUCTIONS, COLLECTIVES };

/* NCCL's name for each collective, and the algorithms that NCCL has for it. */
static const struct {
    const char *name;
    unsigned algorithms;
} collectives[COLLECTIVES] = {
    [ALL_REDUCE] = {"allreduce", RING | TREE | COLLNET_CHAIN | COLLNET_DIRECT | NVLS | NVLS_TREE},
    [REDUCE_SCATTER] = {"reducescatter", RING | COLLNET_DIRECT | NVLS | PAT},
    [REDUCE] = {"reduce", RING},
    [ALL_GATHER] = {"allgather", RING | COLLNET_DIRECT | NVLS | PAT}};

/* Gives the set that "ring,tree" or "^nvls" allows. A name that is not known is passed over. */
static unsigned parse_list(char *list) {
    list = text_trim(list);
    bool is_inverted = *list == '^';
    unsigned named = 0;
    list += is_inverted;
    for (char *name; (name = strsep(&list, ","));)
        for (int i = 0; algorithm_names[i]; i++)
            if (setting_is_one_of(text_trim(name), algorithm_names[i])) named |= 1U << i;
    return is_inverted ? ~named : named;
}

/* What the text leaves one collective with. */
struct choice {
    unsigned allowed;
    bool is_named;
};

/* A later entry replaces an earlier. With `only_named`, one that names no collective is passed
 * over.
 */
static struct choice find_choice(const char *text, int collective, bool only_named) {
    char copy[SETTING_TEXT_BYTES], *entries = copy;
    snprintf(copy, sizeof copy, "%s", text);
    struct choice choice = {~0U, false};
    for (char *entry; (entry = strsep(&entries, ";"));) {
        const char *function = strchr(entry, ':') ? text_trim(strsep(&entry, ":")) : NULL;
        if (*text_trim(entry) &&
            (function ? setting_is_one_of(function, collectives[collective].name) : !only_named))
            choice = (struct choice){parse_list(entry), function != NULL};
    }
    return choice;
}

enum nccl_algo_pin nccl_algo_find_pin(const char *text) {
    enum nccl_algo_pin pin = NCCL_ALGO_FREE;
    for (int i = 0; i < REDUCTIONS; i++) {
        struct choice choice = find_choice(text, i, i != ALL_REDUCE);
        if ((i == ALL_REDUCE || choice.is_named) &&
            __builtin_popcount(choice.allowed & collectives[i].algorithms) == 1)
            pin = MAX(pin, choice.is_named ? NCCL_ALGO_PINNED_BY_NAME : NCCL_ALGO_PINNED);
    }
    return pin;
}

enum nccl_algo_nvls nccl_algo_find_nvls(const char *text) {
    unsigned sums =
        find_choice(text, ALL_REDUCE, false).allowed & collectives[ALL_REDUCE].algorithms;
    if (sums && !(sums & ~(NVLS | NVLS_TREE))) return NCCL_ALGO_DEMANDS_NVLS;
    for (int i = 0; i < COLLECTIVES; i++)
        if (~find_choice(text, i, false).allowed & collectives[i].algorithms & (NVLS | NVLS_TREE))
            return NCCL_ALGO_FORBIDS_NVLS;
    return NCCL_ALGO_ALLOWS_NVLS;
}
