/* Sends checked data over each link, and times it. */
#ifndef BENCH_TUNE_LINKS_H
#define BENCH_TUNE_LINKS_H

#include "session.h"

/* Fills in the hosts and the ranks of the session's health. */
void links_find_ranks(struct session *session);

/* Adds the links, and the verdict on them. */
void links_measure(struct session *session);

#endif
