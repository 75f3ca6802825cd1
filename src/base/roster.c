#include "base/roster.h"
#include "base/text.h"
#include "comm.h"
#include <ctype.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LEGEND " [rank "

enum { MOST_MENTIONS = 8 };

const struct actor *roster_actor(const struct roster *roster, int rank) {
    const struct actor *actors = roster ? roster->actors : NULL;
    return actors && rank >= 0 && rank < roster->nranks ? &actors[rank] : NULL;
}

void actor_describe(const struct actor *actor, char *text, size_t bytes) {
    if (actor->job_rank != NO_RANK) text_append(text, bytes, "job rank %d ", actor->job_rank);
    text_append(text, bytes, "(%s, pid %d", actor->host, actor->pid);
    if (actor->device != COMM_DEVICE_HOST) text_append(text, bytes, ", GPU %d", actor->device);
    text_append(text, bytes, ")");
}

static void add_entry(const struct roster *roster, long rank, char *text, size_t bytes) {
    const struct actor *actor = rank < INT_MAX ? roster_actor(roster, (int)rank) : NULL;
    if (!actor) return;
    char entry[LABEL_BYTES + 2 * ACTOR_TEXT_BYTES] = "";
    text_append(entry, sizeof entry, LEGEND "%ld of %s is ", rank, roster->label);
    actor_describe(actor, entry, sizeof entry);
    if (!strstr(text, entry)) text_append(text, bytes, "%s]", entry);
}

/* A text that has another communicator's legend speaks of that one's ranks. */
void roster_explain(const struct roster *roster, char *text, size_t bytes) {
    const char *legend = strstr(text, LEGEND), *end = legend ? legend : text + strlen(text);
    if (!roster_actor(roster, 0) || (legend && !strstr(legend, roster->label))) return;
    const char *at = text;
    for (int mentions = 0; mentions < MOST_MENTIONS && (at = strstr(at, "rank ")) && at < end;) {
        bool is_job_rank = at >= text + 4 && memcmp(at - 4, "job ", 4) == 0;
        at += strlen("rank ");
        if (is_job_rank || !isdigit((unsigned char)*at)) continue;
        add_entry(roster, strtol(at, NULL, 10), text, bytes);
        mentions++;
    }
}

/* The innermost launcher comes first: srun or mpirun may have started torchrun. */
static int launchers_rank(void) {
    static const char *const names[] = {"RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK",
                                        "SLURM_PROCID"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        char *text = getenv(names[i]), *end = NULL;
        long rank = text ? strtol(text, &end, 10) : NO_RANK;
        if (end != text && !end[strspn(end, " \r\n")] && rank >= 0 && rank <= INT_MAX)
            return (int)rank;
    }
    return NO_RANK;
}

struct actor actor_of_process(void) {
    struct actor actor = {
        .job_rank = launchers_rank(), .pid = getpid(), .device = COMM_DEVICE_HOST};
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host - 1);
    text_append_printable(actor.host, sizeof actor.host, host);
    return actor;
}
