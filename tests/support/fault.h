/* For tests of faults: what a process holds, and sockets on loopback. */
#ifndef TESTS_SUPPORT_FAULT_H
#define TESTS_SUPPORT_FAULT_H

struct holdings {
    int descriptors, threads;
};

struct holdings holdings_now(void);

/* The same in a process that has yet to start a thread. ThreadSanitizer then adds one of its own.
 */
struct holdings holdings_at_start(void);

/* Fails the rank unless the process comes back to `before`; a thread takes a moment to be gone. */
void holdings_check(struct holdings before);

void limit_descriptors(int most);

/* A port that nothing else is given while `*keeper` is open, but on which libcomm can listen. */
int reserve_port(int *keeper);

/* A blocking connection to a port of this test's own. */
int connect_to_loopback(int port);

/* Of a directory, without those that start with a dot. */
int count_entries(const char *path);

/* Of this process's threads, those whose `file` under /proc has `text` in it. */
int count_threads(const char *file, const char *text);

/* How often the process's proxy threads have gone to sleep. */
long count_proxy_naps(void);

int count_occurrences(const char *text, const char *word);

#endif
