#include "base/descriptors.h"
#include <errno.h>
#include <sys/eventfd.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <unistd.h>

void descriptors_allow(long count) {
    int saved_errno = errno;
    struct rlimit limit, replaced;
    rlim_t least = 2 * (rlim_t)count;
    while (getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur < MIN(least, limit.rlim_max)) {
        limit.rlim_cur = MIN(MAX(2 * limit.rlim_cur, least), limit.rlim_max);
        if (prlimit(0, RLIMIT_NOFILE, &limit, &replaced) != 0) break;
        least = replaced.rlim_cur; /* Another thread may have raised it further meanwhile. */
    }
    errno = saved_errno;
}

/* A new descriptor has the lowest free number, which tells roughly how many are open. */
void descriptors_reserve(long count) {
    int saved_errno = errno, lowest = eventfd(0, EFD_CLOEXEC);
    struct rlimit limit;
    if (lowest >= 0) {
        close(lowest);
        descriptors_allow(lowest + count);
    } else if (errno == EMFILE && getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        descriptors_allow((long)limit.rlim_cur + count);
    }
    errno = saved_errno;
}
