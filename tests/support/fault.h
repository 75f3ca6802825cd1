/* Helps tests of faults to count a process's descriptors and threads, and to use loopback sockets.
 */
#ifndef TESTS_SUPPORT_FAULT_H
#define TESTS_SUPPORT_FAULT_H

#include <stdbool.h>

struct holdings {
    int descriptors, threads;
};

struct holdings holdings_now(void);

/* Counts them in a process that has yet to start a thread. It allows for the thread that
 * ThreadSanitizer starts along with the first one. */
struct holdings holdings_at_start(void);

/* Fails the rank unless the process comes back to `before`. It waits up to 3 s for threads to end.
 */
void holdings_check(struct holdings before);

/* Lowers the hard limit too, so that the library cannot raise the soft one. */
void limit_descriptors(int most);

/* Gives a port on which libcomm can listen. The kernel gives it to nobody else while `*keeper` is
 * open. */
int reserve_port(int *keeper);

/* Opens a blocking connection to a port that this test listens on. */
int connect_to_loopback(int port);

/* Counts a directory's entries, except those that start with a dot. */
int count_entries(const char *path);

/* Counts this process's threads whose `file` under /proc has `text` in it. */
int count_threads(const char *file, const char *text);

/* Counts the times that the process's proxy threads have gone to sleep. */
long count_proxy_sleeps(void);

/* Tells whether this rank's process has written `text` to its standard error so far. */
bool has_logged(const char *text);

int count_occurrences(const char *text, const char *word);

#endif
