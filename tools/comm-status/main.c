/* comm-status: finds the user's jobs on this host, and says what their ranks are doing. */
#include "../json_writer.h"
#include "base/system.h"
#include "control/socket/socket.h"
#include "json.h"
#include "lateness.h"
#include "text.h"
#include "verdict.h"
#include <err.h>
#include <getopt.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

enum { HEALTHY, FOUND_FAULT, BAD_USAGE, NO_JOB };
enum { LIMIT_MS = 1700, ANSWER_MS = 800, MAX_OPEN = 512, WATCH_EVERY_MS = 2000 };

static const char usage[] =
    "Usage: comm-status [OPTION]...\n"
    "Shows what every rank of your jobs on this host is doing, on all of their hosts.\n\n"
    "  -p, --pid PID  only the job of this process\n"
    "  -a, --all      list every rank and link, also in a large job\n"
    "  -w, --watch    again every two seconds, until interrupted\n"
    "  -j, --json\n"
    "  -h, --help\n"
    "      --version\n\n"
    "Exit status: 0 if nothing is wrong, 1 if something is, 2 for bad usage, 3 if there is no "
    "job.\n";

struct options {
    long pid; /* Zero means all processes. */
    bool shows_all, watches, is_json;
};

static struct options parse(int argc, char **argv) {
    static const struct option flags[] = {{"pid", 1, NULL, 'p'},
                                          {"all", 0, NULL, 'a'},
                                          {"watch", 0, NULL, 'w'},
                                          {"json", 0, NULL, 'j'},
                                          {"help", 0, NULL, 'h'},
                                          {"version", 0, NULL, 'v'},
                                          {0}};
    struct options options = {0};
    char *end;
    for (int key; (key = getopt_long(argc, argv, "p:awjh", flags, NULL)) != -1;) switch (key) {
        case 'p':
            options.pid = strtol(optarg, &end, 10);
            if (*end || options.pid <= 0) errx(BAD_USAGE, "--pid: '%s' is no process id", optarg);
            break;
        case 'a': options.shows_all = true; break;
        case 'w': options.watches = true; break;
        case 'j': options.is_json = true; break;
        case 'h': printf("%s", usage); exit(0);
        case 'v':
            printf("comm-status (libcomm) %d.%d.%d\n", COMM_VERSION_MAJOR, COMM_VERSION_MINOR,
                   COMM_VERSION_PATCH);
            exit(0);
        default: errx(BAD_USAGE, "see --help");
        }
    if (optind < argc) errx(BAD_USAGE, "unexpected argument '%s'; see --help", argv[optind]);
    return options;
}

static long pid_in(const char *name) {
    const char *dash = strrchr(name, '-');
    return dash ? strtol(dash + 1, NULL, 10) : 0;
}

static void find_processes(struct status_client *client, long pid) {
    FILE *sockets = fopen("/proc/net/unix", "re");
    if (!sockets) err(NO_JOB, "cannot read /proc/net/unix");
    for (char line[PATH_MAX]; fgets(line, sizeof line, sockets);) {
        const char *name = strstr(line, " @" REPORT_SOCKET_PREFIX);
        if (!name || (pid && pid_in(name) != pid)) continue;
        name += strlen(" @");
        struct sockaddr_un address = {.sun_family = AF_UNIX};
        snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%.*s",
                 (int)strcspn(name, "\n"), name);
        status_client_add_local(client, strtoull(name + strlen(REPORT_SOCKET_PREFIX), NULL, 16),
                                &address);
    }
    fclose(sockets);
}

static bool is_in_a_job(const struct status_client *client, const struct status_process *process) {
    for (const struct status_member *member = client->members; member; member = member->next)
        if (member->process == process) return true;
    return false;
}

/* A silent process that no other has named belongs to a job that cannot be shown from here. */
static int warn_of_silent_processes(const struct status_client *client) {
    int count = 0;
    for (const struct status_process *process = client->processes; process;
         process = process->next) {
        if (process->state == PROCESS_ANSWERED || process->state == PROCESS_GONE ||
            is_in_a_job(client, process))
            continue;
        warnx(
            "process %ld does not respond and may be stopped. To see its job, ask on another host.",
            pid_in(process->local.sun_path + 1));
        count++;
    }
    return count;
}

static int show_jobs(struct status_client *client, const struct options *options) {
    int jobs = 0, faults = 0;
    if (options->is_json) json_begin(NULL, '{');
    if (options->is_json) json_begin("jobs", '[');
    for (struct status_member *member = client->members; member; member = member->next) {
        if (member->is_listed) continue;
        struct job job;
        job_summarize(&job, member);
        lateness_find(&job);
        verdict_decide(&job, client);
        if (jobs++ && !options->is_json) printf("\n");
        if (options->is_json)
            json_print_job(&job);
        else
            text_print_job(&job, options->shows_all);
        faults += strcmp(job.kind, "healthy") != 0;
        job_free(&job);
    }
    if (options->is_json) {
        json_end(']');
        json_end('}');
        json_finish();
    }
    if (fflush(stdout) != 0) err(NO_JOB, "cannot write");
    faults += warn_of_silent_processes(client);
    if (!jobs && !faults)
        warnx("found no process of this user with a communicator%s. If the job runs in a "
              "container, ask there.",
              options->pid ? " and that id" : "");
    return faults ? FOUND_FAULT : jobs ? HEALTHY : NO_JOB;
}

static int look(const struct options *options) {
    struct status_client client = {
        .answer_ms = ANSWER_MS, .max_open = socket_budget(4, MAX_OPEN), .asks_all = true};
    find_processes(&client, options->pid);
    client.end_ms = system_now_ms() + LIMIT_MS;
    status_client_run(&client);
    if (options->watches && !options->is_json)
        printf(isatty(STDOUT_FILENO) ? "\033[H\033[2J" : "\n");
    int status = show_jobs(&client, options);
    status_client_free(&client);
    return status;
}

int main(int argc, char **argv) {
    struct options options = parse(argc, argv);
    struct rlimit descriptors;
    getrlimit(RLIMIT_NOFILE, &descriptors);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){descriptors.rlim_max, descriptors.rlim_max});
    for (;; system_sleep_us(WATCH_EVERY_MS * 1000L)) {
        int status = look(&options);
        if (!options.watches) return status;
    }
}
