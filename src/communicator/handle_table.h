/* The table from users' handles to communicators.
 *
 * A handle is no address, but a place in a table and a random number. So any value can be looked up
 * safely, and one that is garbage, another process's or long closed finds nothing. Inside the
 * library a comm_t is the communicator's address. */
#ifndef COMM_COMMUNICATOR_HANDLE_TABLE_H
#define COMM_COMMUNICATOR_HANDLE_TABLE_H

#include "comm.h"
#include <stdbool.h>

/* Gives a zeroed communicator with a new handle and no references. */
comm_result_t handle_table_add(comm_t *added);

/* Lets a later communicator reuse the memory. Its handle is valid until then. */
void handle_table_retire(comm_t comm);

/* Finds the communicator, closed or not, without taking a reference; or sets `*found` to NULL. */
comm_result_t handle_table_find(comm_t handle, comm_t *found);

/* For iterating over all handles, closed ones too. It gives NULL from the first unused place on. */
comm_t handle_table_handle_at(unsigned place);

/* Whether `comm` is only the copy that a fork has made of the parent process's. */
bool handle_table_is_inherited(const struct comm *comm);

#endif
