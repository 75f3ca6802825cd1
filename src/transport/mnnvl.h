/* Decides whether the hosts of an NVLink domain use p2p between them, which NCCL calls MNNVL. If
 * any rank cannot, all use the network. Every rank makes these calls with the facts of all, from
 * which they then take the domains away. With COMM_MNNVL=1 on any rank, they fail instead. */
#ifndef COMM_TRANSPORT_MNNVL_H
#define COMM_TRANSPORT_MNNVL_H

#include "transport/p2p.h"

/* Before the plan is made, this judges what NVML has told the ranks. */
comm_result_t mnnvl_check_facts(struct rank_facts *facts, int nranks, int rank);

/* After p2p_open, this judges its test transfers. Unless they have passed, the plan is outdated. */
comm_result_t mnnvl_check_transfers(struct rank_facts *facts, const struct member *me,
                                    const struct p2p *p2p, bool *have_passed);

#endif
