/* NCCL's variables and files under COMM_LIKE_NCCL.
 *
 * With --manual, the program rewrites their tables in docs/nccl.md instead. */
#include "base/error.h"
#include "base/nccl_variables.h"
#include "support/fault.h"
#include "support/outcome.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void exercise(struct rank *rank) {
    struct batch *batch = batch_create(rank, 8 * MIB);
    for (int round = 0; round < 2; round++) {
        comm_t comm = rank_connect(rank, rank->count, NULL);
        batch_exercise(batch, comm, round ? 100000 : 10, round);
        rank_leave(rank, comm);
    }
    batch_destroy(batch);
}

static void be_refused(struct rank *rank) {
    comm_unique_id_t id;
    comm_t comm;
    CHECK(comm_get_unique_id(&id) != COMM_SUCCESS ||
          comm_init_rank(&comm, 1, id, 0) != COMM_SUCCESS);
}

static void set_for_last_rank(int rank, const void *assignment) {
    if (assignment && rank == 2) putenv((char *)assignment);
}

/* Gives what all ranks have printed. */
static const char *run_with(void (*function)(struct rank *), const char *variables,
                            const char *of_last_rank) {
    static char printed[1 << 17];
    char environment[1024];
    snprintf(environment, sizeof environment, "COMM_LIKE_NCCL=1 %s", variables);
    job_run(&(struct job){function, of_last_rank, 3, JOB_PROCESSES, .environment = environment,
                          .prepare = set_for_last_rank});
    snprintf(printed, sizeof printed, "%s%s%s", job_stderr(0), job_stderr(1), job_stderr(2));
    return printed;
}

static void expect(const char *printed, const char *words) {
    if (!strstr(printed, words)) fail_msg("no \"%s\" in:\n%s", words, printed);
}

static void expect_logged(const char *variables, const char *words) {
    char environment[256];
    snprintf(environment, sizeof environment, "NCCL_DEBUG=INFO %s", variables);
    expect(run_with(exercise, environment, NULL), words);
}

static void variables_stand_for_settings(void **state) {
    static const char *const cases[][2] = {
        {"NCCL_IB_TC=41", "NCCL_IB_TC=41 stands for COMM_IB_TRAFFIC_CLASS=41"},
        {"NCCL_IB_SL=5", "COMM_IB_SERVICE_LEVEL=5"},
        {"NCCL_IB_PKEY=2", "COMM_IB_PARTITION_KEY=index:2"},
        {"NCCL_IB_PKEY=2 NCCL_IB_PKEY_VALUE=0x8001", "COMM_IB_PARTITION_KEY=0x8001"},
        {"NCCL_P2P_LEVEL=sys", "COMM_P2P_LEVEL=host"},
        {"NCCL_P2P_LEVEL=0 NCCL_IB_DISABLE=1", "COMM_TRANSPORT=^verbs,^p2p"},
        {"NCCL_NET_GDR_LEVEL=PHB", "COMM_GPU_DIRECT_LEVEL=socket"},
        {"NCCL_NET_GDR_LEVEL=LOC", "COMM_GPU_DIRECT=0"},
        {"NCCL_IB_TIMEOUT=22", "COMM_OUTAGE_LIMIT=120259ms"},
        {"NCCL_IB_TIMEOUT=14", "NCCL_IB_TIMEOUT=14 changes no setting"},
        {"NCCL_SOCKET_RETRY_CNT=100", "COMM_OUTAGE_LIMIT=505000ms"},
        {"NCCL_MAX_CTAS=8 NCCL_MAX_NCHANNELS=4",
         "NCCL_MAX_NCHANNELS=4 stands for COMM_MAX_BLOCKS=4"},
        {"NCCL_DEBUG_SUBSYS=INIT,COLL", "): all-reduce of "},
        {"NCCL_SHM_DISABLE=1 NCCL_IB_DISABLE=1", "as NCCL_SHM_DISABLE rules out shm"},
        {"NCCL_BUFFSIZE=8388608", "NCCL_BUFFSIZE=8388608 is tuning with no meaning here"},
        {"NCCL_NOVELTY=1", "NCCL_NOVELTY=1 is not in NCCL's guide"},
        {"NCCL_ALGO=Ring", "NCCL_ALGO=Ring stands for COMM_ZERO_COPY=0\n"},
        {"NCCL_ALGO=allreduce:tree NCCL_MIN_NCHANNELS=1 NCCL_MAX_NCHANNELS=1",
         "COMM_REPRODUCIBLE=1"},
        {"NCCL_ALGO=Tree NCCL_MIN_CTAS=8 NCCL_MAX_CTAS=8", "COMM_REPRODUCIBLE=1"},
        {"NCCL_ALGO=Tree NCCL_MAX_CTAS=8", "stands for COMM_ZERO_COPY=0\n"},
        {"NCCL_ALGO=Tree NCCL_MAX_CTAS=1 COMM_REPRODUCIBLE=0", "stands for COMM_ZERO_COPY=0\n"},
        {"NCCL_ALGO=^NVLS NCCL_MAX_CTAS=1", "NCCL_ALGO=^NVLS changes no setting"}};
    for (int i = 0; i < COUNT_OF(cases); i++) expect_logged(cases[i][0], cases[i][1]);
}

static void our_settings_win_and_tuning_is_quiet(void **state) {
    assert_string_equal(
        run_with(exercise,
                 "NCCL_DEBUG=INFO COMM_DEBUG=warn NCCL_MAX_CTAS=x COMM_MAX_BLOCKS=2 "
                 "NCCL_PROTO=LL128 NCCL_CUMEM_ENABLE=0 NCCL_NVLS_ENABLE=0",
                 NULL),
        "");
    assert_string_equal(run_with(exercise, "COMM_LIKE_NCCL=0 NCCL_DEBUG=INFO", NULL), "");
}

static void errors_name_the_variable_that_was_set(void **state) {
    expect(run_with(be_refused, "NCCL_IB_TC=many", NULL), "NCCL_IB_TC=\"many\" is not valid");
    expect(run_with(be_refused, "NCCL_IB_TIMEOUT=long", NULL), "NCCL_IB_TIMEOUT=\"long\"");
    expect(run_with(be_refused, "NCCL_P2P_LEVEL=far", NULL), "NCCL_P2P_LEVEL=\"far\"");
    expect(run_with(be_refused, "COMM_SOCKET_IFNAME= NCCL_SOCKET_IFNAME==absent0", NULL),
           "NCCL_SOCKET_IFNAME=\"=absent0\" matches no interface");
}

static void what_is_not_followed_gets_one_warning_a_job(void **state) {
    const char *printed = run_with(exercise, "NCCL_COLLNET_ENABLE=1", "NCCL_CROSS_NIC=0");
    assert_int_equal(count_occurrences(printed, "NCCL_COLLNET_ENABLE=1 is not followed"), 1);
    assert_int_equal(count_occurrences(printed, "NCCL_CROSS_NIC=0 is not followed"), 1);
    assert_int_equal(count_occurrences(printed, "\n"), 2);
}

static void ranks_use_what_both_ends_allow(void **state) {
    run_with(exercise, "NCCL_DEBUG=INFO NCCL_IB_DISABLE=1", "NCCL_SHM_DISABLE=1");
    expect(job_stderr(0), "2 -> 0 -> 1, onwards by shm");
    expect(job_stderr(1), "0 -> 1 -> 2, onwards by network");
    const char *printed = run_with(exercise, "", "NCCL_IB_DISABLE=1");
    assert_int_equal(count_occurrences(printed, "NCCL_IB_DISABLE rules out verbs here"), 1);
}

/* ---- Files ---- */

static const char *run_with_file(const char *bytes, size_t count, const char *variables) {
    char path[] = "/tmp/nccl.conf.XXXXXX", environment[256];
    int file = mkstemp(path);
    assert_int_equal(write(file, bytes, count), count);
    close(file);
    snprintf(environment, sizeof environment, "NCCL_CONF_FILE=%s %s", path, variables);
    const char *printed = run_with(exercise, environment, NULL);
    unlink(path);
    return printed;
}

static void a_file_counts_however_it_was_saved(void **state) {
    static const char *const texts[] = {
        "NCCL_DEBUG=INFO\nNCCL_IB_SL=5", "\xEF\xBB\xBFNCCL_IB_SL=5\r\n\r\nNCCL_DEBUG=INFO\r\n",
        "# site\r  export NCCL_DEBUG = \"INFO\" \rNCCL_IB_SL=5\t# lossless\r"};
    for (int i = 0; i < COUNT_OF(texts); i++) {
        const char *printed = run_with_file(texts[i], strlen(texts[i]), "");
        expect(printed, "NCCL_IB_SL=5 stands for");
        assert_null(strstr(printed, "ignored"));
    }
    static const __CHAR16_TYPE__ wide[] = u"\uFEFFNCCL_DEBUG=INFO\r\nNCCL_IB_SL=5\r\n";
    expect(run_with_file((const char *)wide, sizeof wide - 2, ""), "NCCL_IB_SL=5 stands for");
    expect(run_with_file(texts[0], strlen(texts[0]), "NCCL_IB_SL=3"), "NCCL_IB_SL=3 stands for");
}

static void a_bad_file_gets_a_warning(void **state) {
    static const char huge[1 << 17] = "NCCL_DEBUG=INFO\n";
    expect(run_with_file("\nNCCL_DEBUG INFO\n", 17, ""), "line 2 of /tmp/nccl.conf.");
    expect(run_with_file(huge, sizeof huge, ""), "is longer than 65536 bytes");
    expect(run_with(exercise, "NCCL_CONF_FILE=/nonexistent", NULL), "cannot read NCCL_CONF_FILE");
}

/* ---- The manual ---- */

#define BEGIN "<!-- Made from src/base/nccl_variables.c by `make settings-manual`: begin -->\n"
#define END "<!-- end -->\n"

static void write_tables(FILE *file) {
    fputs("\n| Takes effect | Stands for | Note |\n|---|---|---|\n", file);
    for (const struct nccl_variable *row = nccl_followed; row->name; row++)
        fprintf(file, row->ours ? "| `%s` | `%s` | %s |\n" : "| `%s` | %s| %s |\n", row->name,
                row->ours ? row->ours : "", row->note);
    fputs("\n| Gets one warning a job | Unless it is | Because |\n|---|---|---|\n", file);
    for (const struct nccl_variable *row = nccl_unfollowed; row->name; row++)
        fprintf(file, "| `%s` | %s | %s |\n", row->name, row->word, row->note);
    fputs("\nTuning with no meaning here, each with `NCCL_` before it:", file);
    for (int i = 0; nccl_tuning[i]; i++)
        fprintf(file, "%c`%s`%c", i % 4 ? ' ' : '\n', nccl_tuning[i],
                nccl_tuning[i + 1] ? ',' : '.');
    fputs("\n\n", file);
}

static char found[1 << 16], expected[sizeof found];

static bool remake_manual(void) {
    FILE *file = fopen("docs/nccl.md", "re");
    if (!file) return false;
    found[fread(found, 1, sizeof found - 1, file)] = '\0';
    fclose(file);
    const char *begin = strstr(found, BEGIN), *end = strstr(found, END);
    if (!begin || !end || !(file = fmemopen(expected, sizeof expected, "w"))) return false;
    fprintf(file, "%.*s" BEGIN, (int)(begin - found), found);
    write_tables(file);
    fputs(end, file);
    return fclose(file) == 0;
}

static void the_manual_is_current(void **state) {
    assert_true(remake_manual());
    if (strcmp(expected, found) != 0) fail_msg("docs/nccl.md is stale: make settings-manual");
}

int main(int count, char **arguments) {
    if (count == 2 && strcmp(arguments[1], "--manual") == 0) {
        FILE *file = remake_manual() ? fopen("docs/nccl.md", "we") : NULL;
        return !file || (fputs(expected, file) < 0) | fclose(file);
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(variables_stand_for_settings),
        cmocka_unit_test(our_settings_win_and_tuning_is_quiet),
        cmocka_unit_test(errors_name_the_variable_that_was_set),
        cmocka_unit_test(what_is_not_followed_gets_one_warning_a_job),
        cmocka_unit_test(ranks_use_what_both_ends_allow),
        cmocka_unit_test(a_file_counts_however_it_was_saved),
        cmocka_unit_test(a_bad_file_gets_a_warning),
        cmocka_unit_test(the_manual_is_current),
    };
    return RUN_TESTS(tests);
}
