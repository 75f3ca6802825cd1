#include "base/rank_table.h"
#include "base/text.h"
#include "comm.h"
#include <ctype.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LEGEND " [rank "

enum { MOST_MENTIONS = 8 };

const struct rank_identity *rank_table_find(const struct rank_table *rank_table, int rank) {
    const struct rank_identity *identities = rank_table ? rank_table->identities : NULL;
    return identities && rank >= 0 && rank < rank_table->nranks ? &identities[rank] : NULL;
}

void identity_describe(const struct rank_identity *identity, char *text, size_t bytes) {
    if (identity->job_rank != NO_RANK) text_append(text, bytes, "job rank %d ", identity->job_rank);
    text_append(text, bytes, "(%s, pid %d", identity->host, identity->pid);
    if (identity->device != COMM_DEVICE_HOST)
        text_append(text, bytes, ", GPU %d", identity->device);
    text_append(text, bytes, ")");
}

static void add_entry(const struct rank_table *rank_table, long rank, char *text, size_t bytes) {
    const struct rank_identity *identity =
        rank < INT_MAX ? rank_table_find(rank_table, (int)rank) : NULL;
    if (!identity) return;
    char entry[LABEL_BYTES + 2 * IDENTITY_TEXT_BYTES] = "";
    text_append(entry, sizeof entry, LEGEND "%ld of %s is ", rank, rank_table->label);
    if (strstr(text, entry)) return; /* A shrunk communicator has its parent's name. */
    identity_describe(identity, entry, sizeof entry);
    if (strlen(text) + strlen(entry) + 1 < bytes) text_append(text, bytes, "%s]", entry);
}

/* A text that has another communicator's legend speaks of that one's ranks. */
void rank_table_explain(const struct rank_table *rank_table, char *text, size_t bytes) {
    const char *legend = strstr(text, LEGEND), *end = legend ? legend : text + strlen(text);
    if (!rank_table_find(rank_table, 0) || (legend && !strstr(legend, rank_table->label))) return;
    const char *at = text;
    for (int mentions = 0; mentions < MOST_MENTIONS && (at = strstr(at, "rank ")) && at < end;) {
        bool is_job_rank = at >= text + 4 && memcmp(at - 4, "job ", 4) == 0;
        at += strlen("rank ");
        if (is_job_rank || !isdigit((unsigned char)*at)) continue;
        add_entry(rank_table, strtol(at, NULL, 10), text, bytes);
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

struct rank_identity identity_of_process(void) {
    struct rank_identity identity = {
        .job_rank = launchers_rank(), .pid = getpid(), .device = COMM_DEVICE_HOST};
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host - 1);
    text_append_printable(identity.host, sizeof identity.host, host);
    return identity;
}
