/* Keeps ThreadSanitizer away from a thread's own copies of large buffers. It shadows each byte with
 * four more, and would spend a third of its time on memory that the library never sees. */
#ifndef TESTS_SUPPORT_TSAN_H
#define TESTS_SUPPORT_TSAN_H

#include <stddef.h>

#ifdef __SANITIZE_THREAD__
/* The accesses between these two are not checked. */
void tsan_ignore_begin(void) __asm__("__tsan_ignore_thread_begin");
void tsan_ignore_end(void) __asm__("__tsan_ignore_thread_end");

/* These check an access as if it were made now. */
void tsan_check_read(const void *at, size_t bytes) __asm__("__tsan_read_range");
void tsan_check_write(void *at, size_t bytes) __asm__("__tsan_write_range");
#else
#define tsan_ignore_begin() ((void)0)
#define tsan_ignore_end() ((void)0)
#define tsan_check_read(at, bytes) ((void)0)
#define tsan_check_write(at, bytes) ((void)0)
#endif

#endif
