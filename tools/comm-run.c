/* comm-run: runs a command with libcomm in the place of NCCL. */
#include "comm.h"
#include <err.h>
#include <errno.h>
#include <ftw.h>
#include <getopt.h>
#include <libgen.h>
#include <limits.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

/* The statuses of env and timeout, which few commands use for themselves. */
enum { EXIT_OWN_FAILURE = 125, EXIT_CANNOT_RUN = 126, EXIT_NOT_FOUND = 127 };

#define MPS_CONTROL "nvidia-cuda-mps-control"

static const char usage[] =
    "Usage: comm-run [--elastic] [--mps] COMMAND [ARGUMENT...]\n"
    "Runs COMMAND and its children with libcomm in the place of NCCL.\n"
    "\n"
    "  --elastic  keep PyTorch from ending or stalling a process whose collective\n"
    "             has failed, so that the program can recover\n"
    "  --mps      run a private CUDA MPS daemon for the command's life, so that\n"
    "             ranks that share a GPU run at the same time\n"
    "  --help     print this text\n"
    "  --version  print the version\n"
    "\n"
    "COMM_DEBUG=info shows libcomm at work. The exit status is the command's;\n"
    "125 if comm-run failed, 126 if the command cannot run, 127 if it is not found.\n";

/* Gives the drop-in's path in an installation or in the build tree, wherever either now lies. */
static char *find_drop_in(void) {
    static const char *const folders[] = {"libcomm", "compat"};
    static char path[PATH_MAX + 64];
    char self[PATH_MAX];
    if (!realpath("/proc/self/exe", self)) err(EXIT_OWN_FAILURE, "cannot read /proc/self/exe");
    const char *prefix = dirname(dirname(self));
    for (size_t i = 0; i < sizeof folders / sizeof *folders; i++) {
        snprintf(path, sizeof path, "%s/lib/%s/libnccl.so.2", prefix, folders[i]);
        if (access(path, R_OK) == 0) return path;
    }
    errx(EXIT_OWN_FAILURE, "libnccl.so.2 is in neither %s/lib/libcomm nor %s/lib/compat", prefix,
         prefix);
}

/* First in the list, since the first library to define a name wins. */
static void preload(const char *path) {
    /* The loader would skip it with a warning, and the command would run on NCCL. */
    if (strpbrk(path, " :"))
        errx(EXIT_OWN_FAILURE, "cannot preload %s: the path has a space or a colon", path);
    const char *others = getenv("LD_PRELOAD");
    char *list;
    if (asprintf(&list, "%s%s%s", path, others ? ":" : "", others ? others : "") < 0 ||
        setenv("LD_PRELOAD", list, 1) != 0)
        err(EXIT_OWN_FAILURE, "cannot set LD_PRELOAD");
    free(list);
}

/* After a failure PyTorch's watchdog tells all ranks to dump their flight recorders, sleeps for
 * four times the wait below with the group locked, and ends the process. So does a rank that has
 * dumped. */
static void let_pytorch_recover(void) {
    if (setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0", 1) != 0 ||
        setenv("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "1", 1) != 0 ||
        setenv("TORCH_NCCL_DUMP_ON_TIMEOUT", "0", 1) != 0)
        err(EXIT_OWN_FAILURE, "cannot set PyTorch's variables");
}

static _Noreturn void become(char **command, const char *drop_in) {
    preload(drop_in);
    execvp(command[0], command);
    err(errno == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN, "cannot run %s", command[0]);
}

/* Runs a shell line in a session of its own, out of reach of the terminal's Ctrl-C. */
static bool run_detached(const char *line) {
    pid_t child = fork();
    if (child == 0) {
        sigset_t none;
        sigemptyset(&none);
        sigprocmask(SIG_SETMASK, &none, NULL);
        setsid();
        execl("/bin/sh", "sh", "-c", line, (char *)NULL);
        _exit(EXIT_NOT_FOUND);
    }
    int status;
    return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place) {
    (void)status, (void)type, (void)place;
    return remove(path);
}

static void remove_folder(const char *folder) {
    if (nftw(folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS) != 0) warn("cannot remove %s", folder);
}

/* A folder of its own makes the daemon private. Its output goes to a file, because a daemon that
 * held our standard error would keep a pipeline open. */
static void start_mps(char folder[PATH_MAX]) {
    const char *temporary = getenv("TMPDIR");
    snprintf(folder, PATH_MAX, "%s/comm-mps-XXXXXX", temporary && *temporary ? temporary : "/tmp");
    if (!mkdtemp(folder)) err(EXIT_OWN_FAILURE, "cannot create %s", folder);
    if (setenv("CUDA_MPS_PIPE_DIRECTORY", folder, 1) == 0 &&
        setenv("CUDA_MPS_LOG_DIRECTORY", folder, 1) == 0 &&
        run_detached("log=$CUDA_MPS_LOG_DIRECTORY/start.log; " MPS_CONTROL
                     " -d </dev/null >\"$log\" 2>&1 || { cat \"$log\" >&2; exit 1; }"))
        return;
    remove_folder(folder);
    errx(EXIT_OWN_FAILURE,
         "cannot start MPS. It needs a GPU, and the NVIDIA driver's " MPS_CONTROL " on the PATH.");
}

static void stop_mps(const char *folder) {
    if (!run_detached("echo quit -t 5 | timeout 20 " MPS_CONTROL " >&2"))
        warnx("the MPS daemon in %s did not confirm that it quit", folder);
    remove_folder(folder);
}

/* Gives the child's wait status. `signals` are blocked, and include SIGCHLD. */
static int relay_signals(pid_t child, const sigset_t *signals) {
    int status;
    while (waitpid(child, &status, WNOHANG) != child) {
        siginfo_t info;
        int number = sigwaitinfo(signals, &info);
        if (number < 0 || number == SIGCHLD) continue;
        /* The terminal's keys signal the whole process group, and so the child as well. */
        bool typed = info.si_code == SI_KERNEL && (number == SIGINT || number == SIGQUIT);
        if (!typed) kill(child, number);
    }
    return status;
}

static int end_like(int status) {
    if (WIFEXITED(status)) return WEXITSTATUS(status);
    int number = WTERMSIG(status);
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, number);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}); /* ours must not replace the child's */
    signal(number, SIG_DFL);
    sigprocmask(SIG_UNBLOCK, &only, NULL);
    raise(number);
    return 128 + number;
}

static int run_under_mps(char **command, const char *drop_in) {
    static const int watched[] = {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
    sigset_t signals, original;
    sigemptyset(&signals);
    for (size_t i = 0; i < sizeof watched / sizeof *watched; i++) sigaddset(&signals, watched[i]);
    sigprocmask(SIG_BLOCK, &signals, &original);
    signal(SIGCHLD, SIG_DFL); /* if it were ignored, no child's status could be read */

    char folder[PATH_MAX];
    start_mps(folder);
    pid_t child = fork();
    if (child == 0) {
        sigprocmask(SIG_SETMASK, &original, NULL);
        become(command, drop_in);
    }
    if (child < 0) warn("cannot run %s", command[0]);
    int status = child < 0 ? W_EXITCODE(EXIT_OWN_FAILURE, 0) : relay_signals(child, &signals);
    stop_mps(folder);
    return end_like(status);
}

int main(int argc, char **argv) {
    static const struct option options[] = {{"elastic", no_argument, NULL, 'e'},
                                            {"mps", no_argument, NULL, 'm'},
                                            {"help", no_argument, NULL, 'h'},
                                            {"version", no_argument, NULL, 'v'},
                                            {0}};
    bool mps = false;
    for (int option; (option = getopt_long(argc, argv, "+h", options, NULL)) != -1;) {
        switch (option) {
        case 'e': let_pytorch_recover(); break;
        case 'm': mps = true; break;
        case 'h': fputs(usage, stdout); return EXIT_SUCCESS;
        case 'v':
            printf("comm-run (libcomm) %d.%d.%d\n", COMM_VERSION_MAJOR, COMM_VERSION_MINOR,
                   COMM_VERSION_PATCH);
            return EXIT_SUCCESS;
        default: errx(EXIT_OWN_FAILURE, "see comm-run --help");
        }
    }
    if (optind == argc) errx(EXIT_OWN_FAILURE, "no command to run; see comm-run --help");
    if (mps) return run_under_mps(argv + optind, find_drop_in());
    become(argv + optind, find_drop_in());
}
