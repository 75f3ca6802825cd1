/* comm-topo: shows how libcomm sees a machine, and what it would do on it. */
#include "base/error.h"
#include "report.h"
#include "topology/slow_links.h"
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>

enum { EXIT_USAGE = 2 };

static const char usage[] =
    "usage: comm-topo [--xml FILE] [--hosts N] [--domain-hosts N] [--json | --svg]\n"
    "\n"
    "Shows the GPUs and NICs of a machine, and the paths, rings, trees and algorithms that "
    "libcomm\n"
    "would use with a rank on each GPU. COMM_* settings apply as they do to the library.\n"
    "\n"
    "  --xml FILE  read an hwloc export (lstopo --whole-io FILE) or a topology file in NCCL's\n"
    "              XML, in place of this machine\n"
    "  --hosts N   plan a cluster of N such machines (as many as the file records)\n"
    "  --domain-hosts N\n"
    "              join every N of them into an NVLink domain\n"
    "  --json      write the plan as JSON\n"
    "  --svg       draw the machine and its rings\n"
    "  --help      show this\n"
    "  --version   show the version\n";

struct request {
    const char *file;
    long hosts, domain_hosts;
    void (*report)(const struct overview *overview);
};

static comm_result_t take_option(struct request *request, int option) {
    char *end;
    if (option == 'x') {
        request->file = optarg;
        if (!*optarg) return error_set(COMM_ERROR_ARGUMENT, "--xml needs the name of a file");
    } else if (option == 'n' || option == 'd') {
        long hosts = strtol(optarg, &end, 10);
        if (*end || hosts < 1 || hosts > MAX_RANKS)
            return error_set(COMM_ERROR_ARGUMENT,
                             "--%shosts needs a number from 1 to %d, not \"%s\"",
                             option == 'd' ? "domain-" : "", MAX_RANKS, optarg);
        *(option == 'd' ? &request->domain_hosts : &request->hosts) = hosts;
    } else {
        if (request->report != report_text)
            return error_set(COMM_ERROR_ARGUMENT, "give only one of --json and --svg");
        request->report = option == 'j' ? report_json : report_svg;
    }
    return COMM_SUCCESS;
}

/* Hosts beyond the recorded ones are only copies. */
static void warn_of_slow_links(const struct overview *overview) {
    const struct plan *plan = overview->plan;
    for (int host = 0; host < plan->hosts.count && host < overview->machine->recorded_hosts; host++)
        slow_links_check_plan(plan, plan->hosts.members[plan->hosts.start[host]]);
}

static int complain(int status) {
    fprintf(stderr, "comm-topo: %s\n", error_message());
    return status;
}

int main(int argc, char **argv) {
    static const struct option options[] = {{"xml", required_argument, NULL, 'x'},
                                            {"hosts", required_argument, NULL, 'n'},
                                            {"domain-hosts", required_argument, NULL, 'd'},
                                            {"json", no_argument, NULL, 'j'},
                                            {"svg", no_argument, NULL, 's'},
                                            {"help", no_argument, NULL, 'h'},
                                            {"version", no_argument, NULL, 'v'},
                                            {0}};
    struct request request = {.report = report_text};
    for (int option; (option = getopt_long(argc, argv, "h", options, NULL)) != -1;) {
        if (option == 'h' || option == '?') {
            fputs(usage, option == 'h' ? stdout : stderr);
            return option == 'h' ? EXIT_SUCCESS : EXIT_USAGE;
        }
        if (option == 'v') {
            printf("comm-topo (libcomm) %d.%d.%d\n", COMM_VERSION_MAJOR, COMM_VERSION_MINOR,
                   COMM_VERSION_PATCH);
            return EXIT_SUCCESS;
        }
        if (take_option(&request, option) != COMM_SUCCESS) return complain(EXIT_USAGE);
    }
    if (optind < argc) {
        error_format("unexpected argument \"%s\". To read a file, use --xml FILE.", argv[optind]);
        return complain(EXIT_USAGE);
    }

    static struct overview overview;
    overview.domain_hosts = request.domain_hosts;
    comm_result_t result = overview_take(&overview, request.file,
                                         request.hosts ? request.hosts : request.domain_hosts);
    if (result == COMM_SUCCESS) {
        request.report(&overview);
        warn_of_slow_links(&overview);
        if (fflush(stdout) != 0 || ferror(stdout))
            result = error_from_errno("cannot write the report");
    }
    overview_release(&overview);
    return result == COMM_SUCCESS ? EXIT_SUCCESS : complain(EXIT_FAILURE);
}
