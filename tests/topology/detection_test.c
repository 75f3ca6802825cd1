/* From a machine to a rank's facts: discovery, NVML, exports good and bad, and binding. */
#include "base/error.h"
#include "support/job.h"
#include "topology/checks.h"
#include "topology/discovery.h"
#include "topology/machine.h"
#include <dlfcn.h>
#include <linux/mempolicy.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static const char cloud_file[] = "tests/topology/cloud.xml";

static struct settings settings = {.transports = ALL_TRANSPORTS, .mnnvl = TRISTATE_AUTO};

/* The machine is discovered once a process, so each case gets a process. */
static void in_a_process(void (*run)(struct rank *rank), const char *environment) {
    job_run(&(struct job){.run = run, .nranks = 1, .environment = environment});
}

static struct rank_facts detect(const char *bus_id) {
    struct rank_facts facts = {0};
    snprintf(facts.bus_id, sizeof facts.bus_id, "%s", bus_id);
    CHECK_THAT(facts_detect(&facts, &settings) == COMM_SUCCESS, "%s", error_message());
    return facts;
}

static void use_export(const char *name) {
    snprintf(settings.topo_file, sizeof settings.topo_file, "%s", fixture(name));
    settings.topo_variable = "COMM_TOPO_FILE";
}

static void use_stand_in_for_nvml(void) {
    CHECK_THAT(dlopen(fixture("libnvidia-ml.so.1"), RTLD_NOW), "%s", dlerror());
}

static void discover_in_a_container(struct rank *rank) {
    setenv("HWLOC_FSROOT", fixture("root"), 1);
    struct rank_facts first = detect("0000:13:00.0");
    unsetenv("HWLOC_FSROOT"); /* a second discovery would find another machine */
    struct rank_facts second = detect("0000:14:00.0"), far = detect("000000:94:00.0");
    CHECK(path_over_pcie(first.place, second.place) == PATH_PCIE_SWITCH);
    CHECK(path_over_pcie(first.place, far.place) == PATH_ACROSS_SOCKETS);
    CHECK(first.model == 0x1234 && first.pcie_lanes == 16);
    CHECK(first.place.numa_node == 0 && far.place.numa_node == 1);
    CHECK(far.nics.count == 1 && strcmp(far.nics.names[0], "mlx5_1") == 0);
    CHECK(far.nics.path == PATH_PCIE_SWITCH && far.nics.gigabytes_s == 31);

    struct rank_facts hidden = detect("0000:AB:00.0");
    CHECK(hidden.place.address == 0xab00 && hidden.place.socket == -1 && hidden.nics.count == 0);
}

static void discovery_happens_once_and_sees_past_a_cpuset(void **state) {
    in_a_process(discover_in_a_container, NULL);
}

static void ask_nvml(struct rank *rank) {
    use_stand_in_for_nvml();
    setenv("HWLOC_FSROOT", fixture("root"), 1);
    struct nvlinks meshed = detect("0000:13:00.0").nvlinks;
    CHECK(meshed.peers[0].address == 0x1400 && meshed.peers[0].gigabytes_s == 75);
    CHECK(meshed.peers[1].gigabytes_s == 0 && meshed.switch_gigabytes_s == 0);
    struct nvlinks switched = detect("0000:93:00.0").nvlinks;
    CHECK(switched.switch_gigabytes_s == 150 && switched.peers[0].gigabytes_s == 0);
    CHECK(detect("0000:94:00.0").nvlinks.switch_gigabytes_s == 0);
    CHECK(detect("0000:93:00.0").has_c2c && !detect("0000:13:00.0").has_c2c);
    CHECK(detect("0000:93:00.0").has_measured_nvlinks &&
          !detect("0000:94:00.0").has_measured_nvlinks);
    struct fabric_info fabric = detect("0000:93:00.0").fabric;
    CHECK(fabric.state == FABRIC_READY && fabric.cluster[15] == 0x77 && fabric.clique == 5);
    CHECK(detect("0000:13:00.0").fabric.state == FABRIC_NONE);

    use_export("unrecorded.xml");
    meshed = detect("0000:13:00.0").nvlinks;
    CHECK(meshed.peers[0].gigabytes_s == 75 && meshed.switch_gigabytes_s == 0);
    use_export("cube_mesh.xml");
    CHECK(detect("0000:13:00.0").nvlinks.peers[0].gigabytes_s == 25);
}

static void nvml_supplies_the_nvlinks_that_no_export_records(void **state) {
    in_a_process(ask_nvml, NULL);
}

static void detect_without_nvml(struct rank *rank) {
    use_stand_in_for_nvml(); /* which knows neither GPU */
    setenv("HWLOC_FSROOT", fixture("root"), 1);
    detect("0000:14:00.0");
    detect("0000:94:00.0");
}

static void an_unknown_gpu_gets_one_warning(void **state) {
    in_a_process(detect_without_nvml, NULL);
    const char *warning = strstr(job_stderr(0), "0000:14:00.0 (model 10de:1234) are unknown");
    assert_true(warning && !strstr(job_stderr(0), "0000:94:00.0"));
}

static void detect_in_a_guest(struct rank *rank) {
    setenv("HWLOC_FSROOT", fixture("guest"), 1);
    struct rank_facts flat = detect("000c:00:00.0");
    CHECK(flat.place.numa_node == -1 && flat.nics.count == 4 && flat.nics.path == PATH_UNKNOWN);

    memcpy(settings.topo_file, cloud_file, sizeof cloud_file);
    struct rank_facts first = detect("000a:00:00.0"), second = detect("000B:00:00.0"),
                      third = detect("000c:00:00.0");
    CHECK(path_over_pcie(first.place, second.place) == PATH_HOST_BRIDGE);
    CHECK(path_over_pcie(first.place, third.place) == PATH_ACROSS_SOCKETS);
    CHECK(third.place.numa_node == 1 && third.nvlinks.switch_gigabytes_s == 450);
    CHECK(third.nics.count == 1 && strcmp(third.nics.names[0], "mlx5_1") == 0);
    CHECK(third.nics.path == PATH_PCIE_SWITCH && third.nics.gigabytes_s == 50);
}

static void a_file_in_nccls_xml_places_the_devices_that_are_found(void **state) {
    in_a_process(detect_in_a_guest, NULL);
    assert_string_equal(job_stderr(0), "");
}

static void detect_with_a_foreign_file(struct rank *rank) {
    setenv("HWLOC_FSROOT", fixture("managed"), 1);
    memcpy(settings.topo_file, cloud_file, sizeof cloud_file);
    struct rank_facts facts = detect("0000:93:00.0");
    CHECK(facts.nics.path == PATH_PCIE_SWITCH && strcmp(facts.nics.names[0], "mlx5_1") == 0);
}

static void a_file_of_another_machine_leaves_discovery_alone(void **state) {
    in_a_process(detect_with_a_foreign_file, NULL);
    assert_non_null(strstr(job_stderr(0), "cloud.xml has no GPU at 0000:93:00.0"));
}

/* What the GPU on bus 0x13 takes if a transport offers these devices, each as one of 200 Gb/s. */
static struct nearest_nics choose_among(const char *const *names, int count) {
    struct rank_facts facts = detect("0000:13:00.0");
    struct offered_nic nics[4];
    char folders[4][512];
    for (int i = 0; i < count; i++) {
        snprintf(folders[i], sizeof *folders, "%s/sys/class/infiniband/%s", fixture("managed"),
                 names[i]);
        nics[i] = (struct offered_nic){names[i], folders[i], 25, true, false};
    }
    facts_choose_nics(&facts, nics, count, 0, 2);
    return facts.nics;
}

static void offer_devices(struct rank *rank) {
    setenv("HWLOC_FSROOT", fixture("managed"), 1);
    struct nearest_nics nics = choose_among((const char *[]){"mlx5_1", "mlx5_0"}, 2);
    CHECK(nics.count == 1 && strcmp(nics.names[0], "mlx5_0") == 0);
    CHECK(nics.path == PATH_PCIE_SWITCH && nics.gigabytes_s == 25);
    nics = choose_among((const char *[]){"marked0", "storage"}, 2);
    CHECK(nics.count == 1 && strcmp(nics.names[0], "storage") == 0);
    CHECK(nics.path == PATH_ACROSS_SOCKETS);
    nics = choose_among((const char *[]){"rxe0", "rxe1"}, 2);
    CHECK(nics.count == 1 && strcmp(nics.names[0], "rxe0") == 0 && nics.path == PATH_UNKNOWN);
    CHECK(choose_among((const char *[]){"unread"}, 1).count == 0);
}

static void the_plan_takes_only_devices_that_the_transport_offers(void **state) {
    in_a_process(offer_devices, NULL);
}

/* aws-ofi-nccl offers four NICs of 100 Gb/s as one, and its file lists no GPU. */
static void offer_a_group_of_efa_nics(struct rank *rank) {
    setenv("HWLOC_FSROOT", fixture("efa"), 1);
    struct offered_nic group = {"rdmap20s0", "/sys/devices/pci0000:10/0000:14:00.0", 50, true,
                                false};
    for (int with_file = 0; with_file < 2; with_file++) {
        if (with_file) strcpy(settings.topo_file, "tests/topology/efa.xml");
        for (int gpu = 0; gpu < 2; gpu++) {
            struct rank_facts facts = detect(gpu ? "0000:93:00.0" : "0000:13:00.0");
            facts_choose_nics(&facts, &group, 1, 0, 1);
            CHECK(facts.nics.gigabytes_s == 50 && (facts.nics.path == PATH_PCIE_SWITCH) == !gpu);
        }
    }
}

static void a_group_of_efa_nics_is_not_held_to_the_link_of_one(void **state) {
    in_a_process(offer_a_group_of_efa_nics, NULL);
    assert_string_equal(job_stderr(0), "");
}

static void name_wrong_exports(struct rank *rank) {
    use_export("flat.xml");
    CHECK(detect("0000:13:00.0").place.socket == -1);
    use_export("missing.xml");
    struct rank_facts facts = {.device = COMM_DEVICE_HOST};
    CHECK(facts_worth_detecting(&facts, 1, &settings));
    CHECK(facts_detect(&facts, &settings) == COMM_ERROR_ARGUMENT);
    CHECK(strstr(error_message(), "COMM_TOPO_FILE") && strstr(error_message(), "No such file"));
}

static void a_wrong_topo_file_is_reported(void **state) {
    in_a_process(name_wrong_exports, NULL);
    assert_non_null(strstr(job_stderr(0), "flat.xml has no GPU at 0000:13:00.0"));
}

static void detection_is_skipped_where_it_cannot_matter(void **state) {
    struct rank_facts facts[2] = {0};
    assert_false(facts_worth_detecting(facts, 2, &settings));
    facts[1].uuid[3] = 1;
    assert_true(facts_worth_detecting(facts, 2, &settings));
    facts[1] = (struct rank_facts){.host = 1};
    assert_true(facts_worth_detecting(facts, 2, &settings));
    facts[0].device = facts[1].device = COMM_DEVICE_HOST;
    assert_false(facts_worth_detecting(facts, 2, &settings));
}

static bool runs_only_on(int cpu) {
    cpu_set_t allowed;
    CHECK(sched_getaffinity(0, sizeof allowed, &allowed) == 0);
    return CPU_COUNT(&allowed) == 1 && CPU_ISSET(cpu, &allowed);
}

static void bind_thread(struct rank *rank) {
    cpu_set_t allowed;
    CHECK(sched_getaffinity(0, sizeof allowed, &allowed) == 0);
    if (!CPU_ISSET(0, &allowed) || !CPU_ISSET(1, &allowed)) rank_skip("it needs CPUs 0 and 1");
    use_export("pcie.xml");
    struct rank_facts first = detect("0000:13:00.0"), last = detect("0000:44:00.0"), blank = {0};
    facts_bind_thread(&blank);
    CHECK(!runs_only_on(0));
    facts_bind_thread(&last);
    CHECK(runs_only_on(1));
    facts_bind_thread(&first);
    CHECK(runs_only_on(1));
}

static void a_thread_moves_to_its_gpu_but_never_out_of_its_cpuset(void **state) {
    in_a_process(bind_thread, NULL);
}

static void bind_memory(struct rank *rank) {
    char *memory = mmap(NULL, 1 << 16, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int policy;
    unsigned long nodes[16];
    if (syscall(SYS_get_mempolicy, &policy, nodes, 1024, NULL, MPOL_F_MEMS_ALLOWED) != 0 ||
        !(*nodes & 1))
        rank_skip("it needs memory policies and NUMA node 0");
    use_export("pcie.xml");
    struct rank_facts first = detect("0000:13:00.0");
    facts_bind_memory(&first, memory, 1 << 16);
    CHECK(syscall(SYS_get_mempolicy, &policy, nodes, 1024, memory, MPOL_F_ADDR) == 0);
    CHECK(policy != MPOL_DEFAULT && policy != MPOL_BIND && *nodes == 1);
}

static void memory_prefers_the_node_of_its_gpu(void **state) { in_a_process(bind_memory, NULL); }

/* Loads what the shell command makes of the file. */
static comm_result_t load_changed(const char *original, const char *command,
                                  struct machine **machine) {
    char line[2048], file[32];
    snprintf(line, sizeof line, "(%s) <'%s'", command, original);
    FILE *changed = popen(line, "r");
    CHECK(changed);
    snprintf(file, sizeof file, "/dev/fd/%d", fileno(changed));
    comm_result_t result = machine_load(machine, file, false);
    CHECK_THAT(pclose(changed) == 0, "%s failed", command);
    return result;
}

static void load_untidy_files(struct rank *rank) {
    static const char *const changes[] = {
        "sed 's/$/\\r/'",
        "printf '\\357\\273\\277'; cat",
        "iconv -t UTF-16",
        "tr '\\n' '\\r'",
        "echo; sed 's/  /\\t/g; s/$/ /'; echo",
        "sed '3i <!-- <topology> of a test -->' | sed '9i <!-- a note -->'",
        "sed '/<system/i <?xml version=\"1.0\" encoding=\"UTF-16\"?>' | iconv -t UTF-16",
        "sed '/<system/a <!------ two sockets ------>' | sed '/<system/,$ y/\"/\\x27/'",
        "sed 's/ pci_busid=/\\n  pci_busid=/; s|/>| />|'",
    };
    for (int i = 0; i < COUNT_OF(changes); i++) {
        struct machine *machine;
        rank_note("%s", changes[i]);
        CHECK_THAT(load_changed(fixture("cube_mesh.xml"), changes[i], &machine) == COMM_SUCCESS,
                   "%s", error_message());
        CHECK(machine->gpu_count == 8 && machine->nic_count == 4);
        CHECK(machine->gpus[7].nvlinks.peers[3].gigabytes_s == 50);
        machine_destroy(machine);
        CHECK_THAT(load_changed(cloud_file, changes[i], &machine) == COMM_SUCCESS, "%s",
                   error_message());
        CHECK(machine->gpu_count == 4 && machine->nic_count == 4);
        CHECK(machine->nics[3].place.root_port == machine->gpus[3].place.root_port &&
              machine->gpus[3].place.numa_node == 1);
        machine_destroy(machine);
    }
}

static void expect_fault(const char *original, const char *command, const char *words) {
    struct machine *machine;
    rank_note("%s", command);
    CHECK(load_changed(original, command, &machine) == COMM_ERROR_ARGUMENT && !machine);
    CHECK_THAT(strstr(error_message(), words), "%s", error_message());
}

static void load_bad_nccl_files(struct rank *rank) {
    static const char *const cases[][2] = {
        {"head -c 400", "is truncated"},
        {"echo '<system version=\"1\"/>'", "places no device"},
        {"sed 7d", "line 11, is not valid XML: mismatched tag"},
        {"cat; echo '<system/>'", "line 24, is not valid XML"},
        {"sed 's/000b:00:00.0/b:00/'",
         "line 9: <pci> needs a busid like 0000:3b:00.0, not \"b:00\""},
        {"sed 's/000b:/000a:/'", "line 9: 000a:00:00.0 is listed twice"},
        {"sed 's/numaid=\"1\"/numaid=\"one\"/'", "line 13: numaid=\"one\" is not a number"},
        {"sed 's/ numaid=\"1\"//'", "line 13: <cpu> has no numaid"},
        {"sed /cpu/d", "<pci> is outside any <cpu>"},
        {"echo '<system>'; seq -f '<a%g/>' 100000", "more than 4096 elements"},
        {"echo '<system>'; seq -f '<cpu numaid=\"0\" host_hash=\"%g\"/>' 300",
         "more than 256 hosts"},
        {"echo '<system>'; seq -f '<a%g>' 100", "nested more than 32 deep"},
        {"echo '<!DOCTYPE s [<!ENTITY a \"0\">]><system a=\"&a;\"></system>'", "undefined entity"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) expect_fault(cloud_file, cases[i][0], cases[i][1]);
}

static void bad_files_in_nccls_xml_name_their_fault(void **state) {
    in_a_process(load_bad_nccl_files, NULL);
}

static void load_bad_exports(struct rank *rank) {
    static const char *const cases[][2] = {
        {"head -c 5000", "is truncated"},
        {"head -c 60", "is truncated"},
        {"true", "is empty"},
        {"echo '<graphs version=\"1\"/>'", "not an hwloc XML export"},
        {"sed 's/topology version=\"2.0\"/topology version=\"9.0\"/'", "XML format 9.0"},
        {"sed 's/ complete_nodeset=\"0x00000002\"//'", "some but not all"},
        {"sed p", "several exports"},
        {"sed 's/type=\"Package\"/type=\"Parcel\"/'", "is damaged"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++)
        expect_fault(fixture("cube_mesh.xml"), cases[i][0], cases[i][1]);
}

/* hwloc has two XML parsers, and which one a user gets depends on the packages installed. */
static void with_both_parsers(void (*run)(struct rank *rank)) {
    in_a_process(run, "HWLOC_LIBXML=0");
    in_a_process(run, "HWLOC_LIBXML=1");
}

static void untidy_files_load(void **state) { with_both_parsers(load_untidy_files); }
static void bad_exports_name_their_fault(void **state) { with_both_parsers(load_bad_exports); }

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(discovery_happens_once_and_sees_past_a_cpuset),
        cmocka_unit_test(nvml_supplies_the_nvlinks_that_no_export_records),
        cmocka_unit_test(a_wrong_topo_file_is_reported),
        cmocka_unit_test(detection_is_skipped_where_it_cannot_matter),
        cmocka_unit_test(a_thread_moves_to_its_gpu_but_never_out_of_its_cpuset),
        cmocka_unit_test(memory_prefers_the_node_of_its_gpu),
        cmocka_unit_test(untidy_files_load),
        cmocka_unit_test(bad_files_in_nccls_xml_name_their_fault),
        cmocka_unit_test(an_unknown_gpu_gets_one_warning),
        cmocka_unit_test(a_file_in_nccls_xml_places_the_devices_that_are_found),
        cmocka_unit_test(a_file_of_another_machine_leaves_discovery_alone),
        cmocka_unit_test(the_plan_takes_only_devices_that_the_transport_offers),
        cmocka_unit_test(a_group_of_efa_nics_is_not_held_to_the_link_of_one),
        cmocka_unit_test(bad_exports_name_their_fault),
    };
    return RUN_TESTS(tests);
}
