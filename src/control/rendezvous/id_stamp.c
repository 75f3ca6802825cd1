#include "control/rendezvous/id_stamp.h"
#include "base/system.h"
#include "control/socket/auth.h"
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

enum { MAX_LINEAGE = 16, MAX_ANCESTORS = 64, PID_TEXT_BYTES = 24 };

/* Of this process and those that it was forked from, these have made an id. */
static _Atomic uint32_t lineage[MAX_LINEAGE];

/* A number for a process that its descendants can compute too, even after an exec. It is never
 * zero, unless /proc does not show the process. `pid` is replaced by that of its parent. */
static uint32_t identify_process(char pid[PID_TEXT_BYTES]) {
    enum { PARENT_FIELD = 4, START_TIME_FIELD = 22 };
    char path[64], fields[1024] = "", boot[64] = "";
    snprintf(path, sizeof path, "/proc/%s/stat", pid);
    struct stat pid_namespace;
    if (!system_read_text(path, fields, sizeof fields) ||
        !system_read_text("/proc/sys/kernel/random/boot_id", boot, sizeof boot) ||
        stat("/proc/self/ns/pid", &pid_namespace) != 0)
        return 0;
    const char *field = strrchr(fields, ')'); /* The second field is a name, with any bytes. */
    for (int number = 3; field && number <= START_TIME_FIELD; number++) {
        field = strchr(field + 1, ' ');
        if (field && number == PARENT_FIELD)
            snprintf(pid, PID_TEXT_BYTES, "%ld", strtol(field, NULL, 10));
    }
    if (!field) return 0;
    uint64_t facts[] = {strtoull(fields, NULL, 10), strtoull(field, NULL, 10),
                        pid_namespace.st_ino};
    struct auth_key this_boot = auth_derive_key((struct auth_key){0}, boot, strlen(boot));
    return (uint32_t)auth_hash(this_boot, facts, sizeof facts) | 1;
}

/* The number is never zero, which means a free entry of the lineage. The first answer is kept
 * together with the process token, by which a forked child sees that it needs its own. */
static uint32_t own_process(void) {
    static _Atomic uint64_t known;
    uint32_t token = (uint32_t)system_process_token() | 1;
    uint64_t seen = known;
    if (seen >> 32 == token) return (uint32_t)seen;
    uint32_t process = identify_process((char[PID_TEXT_BYTES]){"self"});
    atomic_compare_exchange_strong(&known, &seen,
                                   (uint64_t)token << 32 | (process ? process : token));
    return (uint32_t)known;
}

/* The lineage has forked ancestors even after they end. /proc has ancestors across an exec. */
static bool is_ancestor(uint32_t process) {
    for (int i = 0; i < MAX_LINEAGE && lineage[i]; i++)
        if (lineage[i] == process) return true;
    char pid[PID_TEXT_BYTES] = "self";
    uint32_t ancestor;
    for (int i = 0; i < MAX_ANCESTORS && (ancestor = identify_process(pid)); i++)
        if (ancestor == process) return true;
    return false;
}

static uint16_t own_thread(void) {
    static _Atomic uint32_t count;
    static _Thread_local uint32_t number;
    if (!number) number = ++count;
    return number;
}

struct id_stamp id_stamp_create(void) {
    static _Atomic uint16_t count;
    uint32_t process = own_process();
    for (int i = 0; i < MAX_LINEAGE; i++) {
        uint32_t found = 0;
        if (atomic_compare_exchange_strong(&lineage[i], &found, process) || found == process) break;
    }
    return (struct id_stamp){process, own_thread(), ++count};
}

struct id_stamp id_stamp_of_caller(void) {
    return (struct id_stamp){own_process(), own_thread(), 0};
}

enum id_origin id_stamp_origin(struct id_stamp stamp) {
    if (stamp.process == own_process())
        return stamp.thread == own_thread() ? ORIGIN_THREAD : ORIGIN_PROCESS;
    return is_ancestor(stamp.process) ? ORIGIN_ANCESTOR : ORIGIN_ELSEWHERE;
}
