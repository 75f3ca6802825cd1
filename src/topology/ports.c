#include "topology/ports.h"
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CONNECTX_7 = 0x1021, SUBSYSTEM_NVSWITCH_MANAGER = 0x0087, MOST_FILE_BYTES = 4096 };
enum { MOST_LANES = 32 }; /* Linux shows more for a device that has no real link. */

/* Gives the file's length, which is zero if it cannot be read. */
static size_t read_file(char text[MOST_FILE_BYTES], const char *folder, const char *name) {
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    size_t length = file ? fread(text, 1, MOST_FILE_BYTES - 1, file) : 0;
    if (file) fclose(file);
    text[length] = '\0';
    return length;
}

static long read_number(const char *folder, const char *name) {
    char text[MOST_FILE_BYTES];
    read_file(text, folder, name);
    return strtol(text, NULL, 0);
}

/* Only root may read product data, and no topology file records it. This is how a B200 board's
 * managers appear on PCI; their link is too narrow for a ConnectX-7 that carries data. */
static bool looks_like_manager(const struct pci_node *function) {
    return function->vendor == VENDOR_MELLANOX && function->device == CONNECTX_7 &&
           function->subsystem_device == SUBSYSTEM_NVSWITCH_MANAGER &&
           function->link_gigabytes_s > 0 && function->link_gigabytes_s < 8;
}

/* The mark is the one in NVIDIA's Fabric Manager guide, and only some of a card's functions have
 * it. Their folders differ in the last character. */
bool ports_card_has_mark(const char *folder) {
    static const char mark[] = "SMDL=SW_MNG";
    char link[PATH_MAX + 8], function[PATH_MAX], data[MOST_FILE_BYTES];
    snprintf(link, sizeof link, "%s/device", folder);
    if (!realpath(link, function)) return false;
    char *last = strchr(function, '\0') - 1;
    for (*last = '0'; *last <= '7'; ++*last)
        if (memmem(data, read_file(data, function, "vpd"), mark, strlen(mark))) return true;
    return false;
}

struct pci_node ports_read_function(const char *folder) {
    char function[PATH_MAX + 8], rate[MOST_FILE_BYTES];
    snprintf(function, sizeof function, read_number(folder, "vendor") ? "%s" : "%s/device", folder);
    read_file(rate, function, "current_link_speed");
    return (struct pci_node){.vendor = read_number(function, "vendor"),
                             .device = read_number(function, "device"),
                             .subsystem_device = read_number(function, "subsystem_device"),
                             .link_gigabytes_s = pci_link_gigabytes_s(
                                 rate, read_number(function, "current_link_width"))};
}

static bool manages_nvswitches(const char *folder) {
    struct pci_node identity = ports_read_function(folder);
    return looks_like_manager(&identity) || ports_card_has_mark(folder);
}

/* The files hold the like of "4: ACTIVE", "400 Gb/sec (4X NDR)" and "InfiniBand". */
static void read_port(struct machine_nic *nic, const char *device_folder, int index) {
    char folder[PATH_MAX + 32], text[MOST_FILE_BYTES];
    snprintf(folder, sizeof folder, "%s/ports/%d", device_folder, index + 1);
    struct machine_port *port = &nic->ports[index];
    if (read_file(text, folder, "state")) port->is_active = *text == '4';
    if (!port->is_active) return;
    if (read_file(text, folder, "rate")) port->gigabytes_s = strtof(text, NULL) / 8;
    if (read_file(text, folder, "link_layer")) nic->is_infiniband = *text == 'I';
}

/* These are the files of the machine that hwloc discovers, so its HWLOC_FSROOT applies. */
static void name_folder(char folder[PATH_MAX], const char *parent, const char *name) {
    const char *root = getenv("HWLOC_FSROOT");
    snprintf(folder, PATH_MAX, "%s%s/%s", root ? root : "", parent, name);
}

int ports_count_lanes(uint32_t address) {
    char folder[PATH_MAX], bus_id[PCI_ADDRESS_BYTES];
    pci_format_address(bus_id, address);
    name_folder(folder, "/sys/bus/pci/devices", bus_id);
    long lanes = read_number(folder, "current_link_width");
    return lanes > 0 && lanes <= MOST_LANES ? (int)lanes : 0;
}

static void read_device(struct machine_nic *nic) {
    char folder[PATH_MAX];
    name_folder(folder, "/sys/class/infiniband", nic->name);
    for (int port = 0; port < MACHINE_MAX_PORTS; port++) read_port(nic, folder, port);
    nic->manages_nvswitches |= nic->is_infiniband && manages_nvswitches(folder);
}

void ports_read(struct machine *machine, bool is_here) {
    for (struct machine_nic *nic = machine->nics; nic < machine->nics + machine->nic_count; nic++) {
        nic->manages_nvswitches = looks_like_manager(nic->function);
        if (is_here) read_device(nic);
    }
}
