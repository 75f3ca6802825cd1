#include "fabric.h"

#include "support/rig.h"
#include <dlfcn.h>
#include <fnmatch.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static char root[64], log_path[128];

static void make_parents(char *path) {
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0700);
    }
}

/* By renaming, as others may be reading it. */
static void write_file(char *path, const char *text) {
    char draft[PATH_MAX];
    snprintf(draft, sizeof draft, "%s/draft%d", root, gettid());
    make_parents(path);
    FILE *file = fopen(draft, "w");
    if (!file || fprintf(file, "%s\n", text) < 0 || fclose(file) || rename(draft, path)) abort();
}

void fabric_write(int host, int number, const char *file, const char *text) {
    char path[PATH_MAX], device[64] = "";
    if (number >= 0) snprintf(device, sizeof device, "class/infiniband/mlx5_%d/", number);
    int end = host == FABRIC_ALL_HOSTS ? FABRIC_USUAL_HOSTS : host + 1;
    for (int each = host == FABRIC_ALL_HOSTS ? 0 : host; each < end; each++) {
        snprintf(path, sizeof path, "%s/host%d/%s%s", root, each, device, file);
        write_file(path, text);
    }
}

int fabric_create(void **state) {
    (void)state;
    snprintf(root, sizeof root, "/dev/shm/comm-fabric-XXXXXX");
    if (!mkdtemp(root)) return -1;
    snprintf(log_path, sizeof log_path, "%s/log", root);
    return 0;
}

static int remove_one(const char *path, const struct stat *status, int type, struct FTW *place) {
    return (void)status, (void)type, (void)place, remove(path);
}

int fabric_destroy(void **state) {
    (void)state;
    return nftw(root, remove_one, 16, FTW_DEPTH | FTW_PHYS);
}

static void link_to_pci(int host, const struct fabric_device *device) {
    char address[32], function[PATH_MAX], link[PATH_MAX];
    snprintf(address, sizeof address, "ffff:%02x:00.0", device->number);
    snprintf(function, sizeof function, "%s/host%d/devices/%s/", root, host,
             device->pci ? device->pci : address);
    snprintf(link, sizeof link, "%s/host%d/class/infiniband/mlx5_%d/device", root, host,
             device->number);
    make_parents(function);
    assert_int_equal(symlink(function, link), 0);
}

static void add_addresses(int host, const struct fabric_device *device) {
    char file[64], text[64];
    int own = (host + 1) << 8 | device->number;
    snprintf(text, sizeof text, "%d", device->is_roce ? 0 : own);
    fabric_write(host, device->number, "ports/1/lid", text);
    for (int index = 0; index < (device->is_roce ? 4 : 1); index++) {
        snprintf(file, sizeof file, "ports/1/gids/%d", index);
        snprintf(text, sizeof text, "%s:%x", index < 2 ? "fe80::1" : "::ffff:c612",
                 index >= 2 && device->subnet ? device->subnet << 8 | (host + 1) : own);
        fabric_write(host, device->number, file, text);
        snprintf(file, sizeof file, "ports/1/gid_attrs/types/%d", index);
        fabric_write(host, device->number, file, index % 2 ? "RoCE v2" : "IB/RoCE v1");
    }
}

/* As in Linux, the device's folder is below that of its PCI function, by which plans place it. */
static void place_in_pci_tree(int host, const struct fabric_device *device) {
    char folder[PATH_MAX], link[PATH_MAX];
    snprintf(folder, sizeof folder, "%s/host%d/devices/%s/infiniband/mlx5_%d/", root, host,
             device->pci, device->number);
    snprintf(link, sizeof link, "%s/host%d/class/infiniband/mlx5_%d", root, host, device->number);
    make_parents(folder);
    make_parents(link);
    assert_int_equal(symlink(folder, link), 0);
}

void fabric_add_to(int host, struct fabric_device device) {
    char rate[32], plane[16];
    snprintf(rate, sizeof rate, "%d Gb/sec (4X)", device.gigabits_s);
    snprintf(plane, sizeof plane, "%d", device.plane);
    const char *const files[][2] = {
        {"ports/1/state", FABRIC_UP},
        {"ports/1/rate", rate},
        {"ports/1/plane", plane},
        {"ports/1/link_layer", device.is_roce ? "Ethernet" : "InfiniBand"},
        {"ports/1/pkeys/0", "0xffff"}};
    if (device.pci) place_in_pci_tree(host, &device);
    for (int i = 0; i < COUNT_OF(files); i++)
        fabric_write(host, device.number, files[i][0], files[i][1]);
    add_addresses(host, &device);
    link_to_pci(host, &device);
}

void fabric_add(struct fabric_device device) {
    for (int host = 0; host < FABRIC_USUAL_HOSTS; host++) fabric_add_to(host, device);
}

/* The loader takes a library that is loaded already for any other of its name. */
void fabric_enter(int host) {
    char sysfs[PATH_MAX];
    snprintf(sysfs, sizeof sysfs, "%s/host%d", root, host);
    setenv("SYSFS_PATH", sysfs, 1);
    if (!dlopen(rig_built_file("tests/transport/net/libibverbs.so.1"), RTLD_NOW)) abort();
}

int fabric_count(const char *pattern) {
    FILE *log = fopen(log_path, "r");
    int count = 0;
    for (char line[256]; log && fgets(line, sizeof line, log);) {
        line[strcspn(line, "\n")] = '\0';
        count += fnmatch(pattern, line, 0) == 0;
    }
    if (log) fclose(log);
    return count;
}

void fabric_forget(void) { unlink(log_path); }
