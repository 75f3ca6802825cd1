/* NCCL's variables and files under COMM_LIKE_NCCL.
 *
 * With --manual, the program rewrites their tables in docs/nccl.md instead.
 * Runs beside other tests. */
#include "base/error.h"
#include "base/nccl_algo.h"
#include "base/nccl_table.h"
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
        {"NCCL_P2P_LEVEL=NVB", "COMM_P2P_LEVEL=nvlink"},
        {"NCCL_P2P_LEVEL=C2C", "COMM_P2P_LEVEL=nvlink"},
        {"NCCL_P2P_LEVEL=PXN", "COMM_P2P_LEVEL=switch"},
        {"NCCL_P2P_LEVEL=0x3", "COMM_P2P_LEVEL=socket"},
        {"NCCL_NET_GDR_LEVEL=P2C", "COMM_GPU_DIRECT_LEVEL=c2c"},
        {"NCCL_NET_GDR_LEVEL=PXB", "COMM_GPU_DIRECT_LEVEL=switch"},
        {"NCCL_NET_GDR_C2C=0", "COMM_GPU_DIRECT_LEVEL=switch"},
        {"NCCL_NET_GDR_C2C=0 NCCL_NET_GDR_LEVEL=PHB", "COMM_GPU_DIRECT_LEVEL=socket"},
        {"NCCL_NET_GDR_LEVEL=NVL", "COMM_GPU_DIRECT=0"},
        {"NCCL_NET_GDR_LEVEL=99", "COMM_GPU_DIRECT_LEVEL=host"},
        {"NCCL_IB_TC=0x20", "COMM_IB_TRAFFIC_CLASS=32"},
        {"NCCL_IB_GID_INDEX=3;", "COMM_IB_GID_INDEX=3"},
        {"NCCL_IB_GID_INDEX=-2", "NCCL_IB_GID_INDEX=-2 changes no setting"},
        {"NCCL_IB_TIMEOUT=22s", "COMM_OUTAGE_LIMIT=120259ms"},
        {"NCCL_IB_TIMEOUT=22", "COMM_OUTAGE_LIMIT=120259ms"},
        {"NCCL_IB_TIMEOUT=14", "NCCL_IB_TIMEOUT=14 changes no setting"},
        {"NCCL_SOCKET_RETRY_CNT=100", "COMM_OUTAGE_LIMIT=505000ms"},
        {"NCCL_MAX_CTAS=8 NCCL_MAX_NCHANNELS=4",
         "NCCL_MAX_NCHANNELS=4 stands for COMM_MAX_BLOCKS=4"},
        {"NCCL_DEBUG_SUBSYS=INIT,COLL", "): all-reduce of "},
        {"NCCL_SHM_DISABLE=1 NCCL_IB_DISABLE=1", "as NCCL_SHM_DISABLE rules out shm"},
        {"NCCL_BUFFSIZE=8388608", "NCCL_BUFFSIZE=8388608 is tuning with no meaning here"},
        {"NCCL_NOVELTY=1", "NCCL_NOVELTY=1 is not in NCCL's guide"},
        {"NCCL_ALGO=Ring", "NCCL_ALGO=Ring stands for COMM_ZERO_COPY=0 and COMM_NVLS=0\n"},
        {"NCCL_ALGO=allreduce:tree NCCL_MIN_NCHANNELS=1 NCCL_MAX_NCHANNELS=1",
         "COMM_REPRODUCIBLE=1"},
        {"NCCL_ALGO=Tree NCCL_MIN_CTAS=8 NCCL_MAX_CTAS=8", "COMM_REPRODUCIBLE=1"},
        {"NCCL_ALGO=Tree NCCL_MAX_CTAS=8", "stands for COMM_ZERO_COPY=0 and COMM_NVLS=0\n"},
        {"NCCL_ALGO=Tree NCCL_MAX_CTAS=1 COMM_REPRODUCIBLE=0",
         "stands for COMM_ZERO_COPY=0 and COMM_NVLS=0\n"},
        {"NCCL_ALGO=^NVLS NCCL_MAX_CTAS=1", "NCCL_ALGO=^NVLS stands for COMM_NVLS=0\n"},
        {"NCCL_ALGO=allgather:^nvls", "stands for COMM_NVLS=0\n"},
        {"NCCL_ALGO=NVLS,NVLSTree", "stands for COMM_ALGO=nvls\n"},
        {"NCCL_ALGO=^PAT", "NCCL_ALGO=^PAT changes no setting"},
        {"NCCL_NVLS_ENABLE=2", "NCCL_NVLS_ENABLE=2 changes no setting"}};
    for (int i = 0; i < COUNT_OF(cases); i++) expect_logged(cases[i][0], cases[i][1]);
}

static void nccl_algo_is_read_for_each_collective(void **state) {
    static const char *const pinned[] = {"Ring",
                                         "allreduce:tree",
                                         "ring,tree;allreduce:tree",
                                         "^nvls;AllReduce:Tree;",
                                         " ring , tree ; allreduce : tree ",
                                         "tree;allgather:ring,pat",
                                         "tree,pat",
                                         "allreduce:^ring,nvls,nvlstree,collnetchain,collnetdirect",
                                         "reducescatter:ring,tree",
                                         "ring,ring"};
    static const char *const unpinned[] = {"",
                                           "^NVLS",
                                           "ring,tree",
                                           "allgather:ring",
                                           "allreduce:^tree",
                                           "ring;allreduce:ring,tree",
                                           "broadcast:ring;allreduce:",
                                           "novel",
                                           ";:^,"};
    for (int i = 0; i < COUNT_OF(pinned); i++)
        if (!nccl_algo_find_pin(pinned[i])) fail_msg("%s pins nothing", pinned[i]);
    for (int i = 0; i < COUNT_OF(unpinned); i++)
        if (nccl_algo_find_pin(unpinned[i])) fail_msg("%s pins a reduction", unpinned[i]);
}

#define VLLMS_PINS "NCCL_ALGO=ring,tree;allreduce:tree NCCL_MIN_NCHANNELS=1 NCCL_MAX_NCHANNELS=1"

static void a_pin_that_asks_for_fixed_bits_is_no_cap(void **state) {
    expect_logged(VLLMS_PINS, "COMM_REPRODUCIBLE=1");
    assert_null(strstr(job_stderr(0), "COMM_MAX_BLOCKS"));
    expect_logged(VLLMS_PINS " NCCL_MAX_CTAS=8", "NCCL_MAX_CTAS=8 stands for COMM_MAX_BLOCKS=8");
    expect_logged(VLLMS_PINS " COMM_REPRODUCIBLE=0", "COMM_MAX_BLOCKS=1");
    expect_logged("NCCL_MIN_NCHANNELS=1 NCCL_MAX_NCHANNELS=1", "COMM_MAX_BLOCKS=1");
    expect_logged("NCCL_ALGO=allreduce:tree NCCL_MIN_NCHANNELS=8 NCCL_MAX_NCHANNELS=8",
                  "COMM_REPRODUCIBLE=1");
    assert_null(strstr(job_stderr(0), "COMM_MAX_BLOCKS"));
    expect_logged("NCCL_ALGO=Ring NCCL_MIN_NCHANNELS=12 NCCL_MAX_NCHANNELS=12",
                  "COMM_MAX_BLOCKS=12");
    expect_logged("NCCL_ALGO=Tree NCCL_MAX_CTAS=1", "COMM_MAX_BLOCKS=1");
}

static void pin_the_last_rank(int rank, const void *unused) {
    if (rank < 3) return;
    setenv("NCCL_ALGO", "ring,tree;allreduce:tree", 1);
    setenv("NCCL_MIN_NCHANNELS", "1", 1);
    setenv("NCCL_MAX_NCHANNELS", "1", 1);
}

static void sum_in_rank_order(struct rank *rank) {
    struct batch *batch = batch_create(rank, 32 * MIB);
    batch->in_rank_order = true;
    comm_t comm = rank_connect(rank, rank->count, NULL), child;
    CHECK_OK(comm_split(comm, 0, 0, &child, NULL));
    for (size_t count = 10; count <= 100000; count *= 100) {
        batch_draw(batch, comm, CALL_ALL_REDUCE, COMM_FLOAT32, COMM_SUM, 9 * count, count);
        batch_draw(batch, child, CALL_REDUCE_SCATTER, COMM_FLOAT32, COMM_SUM, count, count);
        batch_run(batch);
    }
    rank_leave(rank, child);
    rank_leave(rank, comm);
    batch_destroy(batch);
}

static void pins_on_one_rank_give_all_ranks_fixed_bits(void **state) {
    for (int hosts = 1; hosts <= 2; hosts++)
        job_run(&(struct job){sum_in_rank_order, NULL, 4, JOB_PROCESSES, hosts, "COMM_LIKE_NCCL=1",
                              .prepare = pin_the_last_rank});
}

static void a_value_that_nccl_goes_on_after_gets_one_warning_a_job(void **state) {
    static const char *const cases[] = {
        "NCCL_IB_TC=many",        "NCCL_IB_TC=300",     "NCCL_IB_SL=16",
        "NCCL_IB_TIMEOUT=long",   "NCCL_P2P_LEVEL=far", "NCCL_P2P_LEVEL=-1",
        "NCCL_NET_GDR_LEVEL=NET", "NCCL_MAX_CTAS=x",    "NCCL_MAX_NCHANNELS=99999999999",
        "NCCL_IB_PKEY_VALUE=0",   "NCCL_IB_PKEY=70000", "NCCL_IB_GID_INDEX=auto"};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const char *printed = run_with(exercise, cases[i], NULL);
        expect(printed, "is not valid, and is ignored");
        expect(printed, strndupa(cases[i], strcspn(cases[i], "=")));
        assert_int_equal(count_occurrences(printed, "\n"), 1);
    }
}

static void nccl_debug_version_prints_one_line(void **state) {
    assert_int_equal(
        count_occurrences(run_with(exercise, "NCCL_DEBUG=VERSION", NULL), "in place of NCCL\n"), 1);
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
    expect(run_with(be_refused, "NCCL_COMM_ID=nowhere", NULL),
           "NCCL_COMM_ID=\"nowhere\" is not valid");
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

#define BEGIN "<!-- Made from src/base/nccl_table.c by `make settings-manual`: begin -->\n"
#define END "<!-- end -->\n"

static void write_tables(FILE *file) {
    fputs("\n| Takes effect | Stands for | Note |\n|---|---|---|\n", file);
    for (const struct nccl_variable *row = nccl_followed; row->name; row++)
        fprintf(file, row->setting ? "| `%s` | `%s` | %s |\n" : "| `%s` | %s| %s |\n", row->name,
                row->setting ? row->setting : "", row->note);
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
        cmocka_unit_test(nccl_algo_is_read_for_each_collective),
        cmocka_unit_test(a_pin_that_asks_for_fixed_bits_is_no_cap),
        cmocka_unit_test(pins_on_one_rank_give_all_ranks_fixed_bits),
        cmocka_unit_test(a_value_that_nccl_goes_on_after_gets_one_warning_a_job),
        cmocka_unit_test(nccl_debug_version_prints_one_line),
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
