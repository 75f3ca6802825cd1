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

enum { ALL_REDUCE, REDUCE_SCATTER, REDUCE, REDUCTIONS };

/* NCCL's name for each reduction, and the algorithms that NCCL has for it. */
static const struct {
    const char *name;
    unsigned algorithms;
} reductions[REDUCTIONS] = {
    [ALL_REDUCE] = {"allreduce", RING | TREE | COLLNET_CHAIN | COLLNET_DIRECT | NVLS | NVLS_TREE},
    [REDUCE_SCATTER] = {"reducescatter", RING | COLLNET_DIRECT | NVLS | PAT},
    [REDUCE] = {"reduce", RING}};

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

enum nccl_algo_pin nccl_algo_find_pin(const char *text) {
    char copy[SETTING_TEXT_BYTES], *entries = copy;
    snprintf(copy, sizeof copy, "%s", text);
    enum nccl_algo_pin pins[REDUCTIONS] = {NCCL_ALGO_FREE}; /* a later entry replaces an earlier */
    for (char *entry; (entry = strsep(&entries, ";"));) {
        const char *function = strchr(entry, ':') ? text_trim(strsep(&entry, ":")) : NULL;
        if (!*text_trim(entry)) continue;
        unsigned allowed = parse_list(entry);
        for (int i = 0; i < REDUCTIONS; i++) {
            if (function ? !setting_is_one_of(function, reductions[i].name) : i != ALL_REDUCE)
                continue;
            bool has_one = __builtin_popcount(allowed & reductions[i].algorithms) == 1;
            pins[i] = !has_one   ? NCCL_ALGO_FREE
                      : function ? NCCL_ALGO_PINNED_BY_NAME
                                 : NCCL_ALGO_PINNED;
        }
    }
    return MAX(pins[ALL_REDUCE], MAX(pins[REDUCE_SCATTER], pins[REDUCE]));
}
