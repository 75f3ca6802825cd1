#include "fault.h"
#include "base/system.h"
#include "rank.h"
#include <dirent.h>
#include <glob.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

int count_entries(const char *path) {
    DIR *directory = opendir(path);
    CHECK_THAT(directory, "cannot list %s", path);
    int count = 0;
    for (const struct dirent *entry; (entry = readdir(directory));)
        count += entry->d_name[0] != '.';
    closedir(directory);
    return count;
}

struct holdings holdings_now(void) {
    return (struct holdings){count_entries("/proc/self/fd") - 1, count_entries("/proc/self/task")};
}

struct holdings holdings_at_start(void) {
    struct holdings holdings = holdings_now();
#ifdef __SANITIZE_THREAD__
    holdings.threads++;
#endif
    return holdings;
}

void holdings_check(struct holdings before) {
    for (int64_t end_ms = system_now_ms() + 3000;; system_sleep_us(2000)) {
        struct holdings now = holdings_now();
        if (now.descriptors <= before.descriptors && now.threads <= before.threads) return;
        if (system_now_ms() < end_ms) continue;
        char command[64];
        snprintf(command, sizeof command, "ls -l /proc/%d/fd >&2", getpid());
        CHECK(system(command) == 0);
        FAIL("%d descriptors and %d threads leaked", now.descriptors - before.descriptors,
             now.threads - before.threads);
    }
}

void limit_descriptors(int most) {
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){most, most}) == 0);
}

static struct sockaddr_in loopback(int port) {
    return (struct sockaddr_in){
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

int reserve_port(int *keeper) {
    struct sockaddr_in address = loopback(0);
    *keeper = socket(AF_INET, SOCK_STREAM, 0);
    setsockopt(*keeper, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (bind(*keeper, (struct sockaddr *)&address, sizeof address) != 0) abort();
    getsockname(*keeper, (struct sockaddr *)&address, &(socklen_t){sizeof address});
    return ntohs(address.sin_port);
}

int connect_to_loopback(int port) {
    struct sockaddr_in address = loopback(port);
    int connection = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(connect(connection, (struct sockaddr *)&address, sizeof address) == 0);
    return connection;
}

bool has_logged(const char *text) {
    char log[1 << 16] = "";
    system_read_text("/proc/self/fd/2", log, sizeof log);
    return strstr(log, text);
}

int count_occurrences(const char *text, const char *word) {
    int count = 0;
    for (; (text = strstr(text, word)); text++) count++;
    return count;
}

/* Adds up what `measure` gives for that file of each thread. */
static long sum_over_threads(const char *file, long (*measure)(const char *, const char *),
                             const char *text) {
    char content[4096];
    snprintf(content, sizeof content, "/proc/self/task/*/%s", file);
    glob_t threads;
    CHECK(glob(content, 0, NULL, &threads) == 0);
    long sum = 0;
    for (size_t i = 0; i < threads.gl_pathc; i++) {
        FILE *opened = fopen(threads.gl_pathv[i], "r");
        if (!opened) continue;
        content[fread(content, 1, sizeof content - 1, opened)] = 0;
        fclose(opened);
        sum += *content ? measure(content, text) : 0;
    }
    globfree(&threads);
    return sum;
}

static long has_text(const char *content, const char *text) {
    return strstr(content, text) != NULL;
}

int count_threads(const char *file, const char *text) {
    return (int)sum_over_threads(file, has_text, text);
}

static long sleeps_if_named(const char *status, const char *name) {
    const char *sleeps = strstr(status, "\nvoluntary_ctxt_switches:");
    return sleeps && strstr(status, name) ? strtol(strchr(sleeps, ':') + 1, NULL, 10) : 0;
}

long count_proxy_sleeps(void) {
    return sum_over_threads("status", sleeps_if_named, "\tcomm-proxy\n");
}
