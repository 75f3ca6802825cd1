/* Reads NCCL_ALGO by the grammar in NCCL's guide, such as "ring,tree;allreduce:^ring". */
#ifndef COMM_BASE_NCCL_ALGO_H
#define COMM_BASE_NCCL_ALGO_H

enum nccl_algo_pin {
    NCCL_ALGO_FREE,           /* every reduction has a choice of algorithms */
    NCCL_ALGO_PINNED,         /* a list for all collectives leaves all-reduce with one algorithm */
    NCCL_ALGO_PINNED_BY_NAME, /* an entry such as "allreduce:tree" leaves a reduction with one */
};

/* Reduce-scatter and reduce have few algorithms anyway, so they count only where they are named. */
enum nccl_algo_pin nccl_algo_find_pin(const char *text);

enum nccl_algo_nvls {
    NCCL_ALGO_ALLOWS_NVLS,
    NCCL_ALGO_FORBIDS_NVLS, /* some collective may not use NVLS or NVLSTree */
    NCCL_ALGO_DEMANDS_NVLS, /* all-reduce may use nothing else */
};

enum nccl_algo_nvls nccl_algo_find_nvls(const char *text);

#endif
