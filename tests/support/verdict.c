#include "verdict.h"
#include "base/system.h"
#include "rank.h"
#include "rig.h"
#include <limits.h>
#include <stdio.h>
#include <string.h>

enum { LIMIT_MS = 40000 };

const char *verdict_await(int rank, const char *kind, const char *words) {
    static char output[1 << 16];
    char command[2 * PATH_MAX], wanted[64];
    snprintf(command, sizeof command, "'%s' --json --pid %d", rig_built_file("bin/comm-status"),
             rank_process(rank));
    snprintf(wanted, sizeof wanted, "\"kind\": \"%s\"", kind);
    for (int64_t end_ms = system_now_ms() + LIMIT_MS;; system_sleep_us(200000)) {
        FILE *pipe = popen(command, "r");
        CHECK(pipe);
        output[fread(output, 1, sizeof output - 1, pipe)] = '\0';
        pclose(pipe);
        if (strstr(output, wanted) && strstr(output, words)) return output;
        CHECK_THAT(system_now_ms() < end_ms, "%s", output);
    }
}
