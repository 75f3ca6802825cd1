#include "base/file.h"
#include <errno.h>
#include <signal.h>
#include <unistd.h>

/* Gives the mask to put back. */
static sigset_t block_signals(void) {
    sigset_t blocked, previous;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGPIPE);
    sigaddset(&blocked, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &blocked, &previous);
    return previous;
}

/* Discards the signal that a failure has left pending on this thread, and gives `succeeded`. */
static bool restore_signals(const sigset_t *previous, bool succeeded) {
    int number = errno;
    if (!succeeded && (number == EPIPE || number == EFBIG)) {
        sigset_t raised;
        sigemptyset(&raised);
        sigaddset(&raised, number == EPIPE ? SIGPIPE : SIGXFSZ);
        sigtimedwait(&raised, NULL, &(struct timespec){0});
    }
    pthread_sigmask(SIG_SETMASK, previous, NULL);
    errno = number;
    return succeeded;
}

bool file_write(int descriptor, const void *data, size_t bytes) {
    sigset_t previous = block_signals();
    size_t done = 0;
    for (ssize_t written; done < bytes; done += written) {
        written = TEMP_FAILURE_RETRY(write(descriptor, (const char *)data + done, bytes - done));
        if (written <= 0) break;
    }
    return restore_signals(&previous, done == bytes);
}

bool file_resize(int descriptor, size_t bytes) {
    sigset_t previous = block_signals();
    return restore_signals(&previous, ftruncate(descriptor, (off_t)bytes) == 0);
}
