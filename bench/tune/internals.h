/* What comm-tune asks of the library beyond its API. The library's headers and the driver's use
 * some of the same names, so only this file and rules.c include the former. */
#ifndef BENCH_TUNE_INTERNALS_H
#define BENCH_TUNE_INTERNALS_H

#include "health.h"
#include "timings.h"

enum { DEVICE_TEXT_BYTES = 96, PATH_TEXT_BYTES = 512 };

struct tuning;

/* Fills in all but the host's name. */
void internals_describe_rank(comm_t comm, int rank, struct health_rank *described);

/* Gives the twins that the link between two ranks belongs to, and sets its transport. */
struct twin_group internals_describe_link(comm_t comm, struct health_link *link);

void internals_name_device(comm_t comm, char name[DEVICE_TEXT_BYTES]);

/* Lists every name in the table of algorithms, in each protocol, and gives their number. */
int internals_list_candidates(struct candidate candidates[MAX_CANDIDATES]);
bool internals_can_run(comm_t comm, const struct candidate *candidate);

/* Fills in the head of the layout's table. */
void internals_describe_layout(comm_t comm, struct layout *layout);

/* comm_split, whose child follows `tuning`. */
comm_result_t internals_split(comm_t parent, int color, const struct tuning *tuning, comm_t *child);

/* Changes the limit on blocks of the calls to come, as a rule would. All ranks must do so alike. */
void internals_limit_blocks(comm_t comm, int blocks);

/* Gives the file that jobs would read, or false if there is none. */
bool internals_find_file(char path[PATH_TEXT_BYTES]);

/* Unsets the old file and the settings that narrow the choice, which would keep algorithms from
 * being timed, or bring multicast in before its turn. */
void internals_clear_choices(void);

/* Ends the run if it fails. */
void internals_write_file(const struct tuning *tuning, const char *path);

#endif
