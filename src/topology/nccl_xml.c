/* The format, of which any attribute but numaid and busid may be missing:
 *
 *   <system><cpu numaid="0" host_hash="0x1">
 *     <pci busid="ffff:ff:01.0">
 *       <pci busid="0001:00:00.0" class="0x030200">
 *         <gpu sm="90"><nvlink target="0000:07:00.0" tclass="0x068000" count="18"/></gpu></pci>
 *       <pci busid="0101:00:00.0" class="0x020700" link_speed="32.0 GT/s PCIe" link_width="16">
 *         <nic><net name="mlx5_0" port="1" speed="400000" guid="0x1"/></nic></pci>
 *
 * The dump of an NVLink rack has the <cpu> elements of all its hosts, which differ in host_hash.
 * Other elements and attributes are skipped, since NCCL's releases add some. */
#include "topology/nccl_xml.h"
#include "base/error.h"
#include "topology/nvlinks.h"
#include <expat.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_DEPTH = 32, MOST_HOSTS = 256 };

struct reader {
    XML_Parser parser;
    struct machine *machine;
    struct pci_node *inside; /* that of the innermost <cpu> or <pci>, else the whole host */
    const char *element, **attributes;
    int element_count, moved_count, depth;
    int capability;    /* of the latest <gpu>, as in 90 */
    int host;          /* to be read, in the order of the file */
    int skipped_depth; /* of the <cpu> of another host that the parser is in, or zero */
    int host_count;
    uint64_t host_hashes[MOST_HOSTS];
    char fault[256];
    unsigned long fault_line;
};

/* Only the first fault counts, so a caller may go on with any harmless value. */
__attribute__((format(printf, 2, 3))) static void refuse(struct reader *reader, const char *format,
                                                         ...) {
    if (*reader->fault) return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reader->fault, sizeof reader->fault, format, arguments);
    va_end(arguments);
    reader->fault_line = XML_GetCurrentLineNumber(reader->parser);
    XML_StopParser(reader->parser, XML_FALSE);
}

/* "" if it is missing, which NCCL also writes for what it could not find out. */
static const char *text_of(const struct reader *reader, const char *name) {
    for (const char **pair = reader->attributes; *pair; pair += 2)
        if (strcmp(pair[0], name) == 0) return pair[1] + strspn(pair[1], " ");
    return "";
}

static long number_of(struct reader *reader, const char *name, int base, long largest,
                      long unknown) {
    const char *text = text_of(reader, name);
    char *end;
    long number = strtol(text, &end, base);
    if (end[strspn(end, " ")] || number < -1 || number > largest) {
        refuse(reader, "%s=\"%.40s\" is not a %snumber that it can have", name, text,
               base == 16 ? "hexadecimal " : "");
        return unknown;
    }
    return *text && number >= 0 ? number : unknown;
}

static uint32_t address_of(struct reader *reader, const char *name) {
    uint32_t address = 0;
    if (!pci_parse_address(text_of(reader, name), &address))
        refuse(reader, "<%s> needs a %s like 0000:3b:00.0, not \"%.40s\"", reader->element, name,
               text_of(reader, name));
    return address;
}

static struct pci_node *add_node(struct reader *reader, struct pci_node node) {
    struct pci_tree *tree = &reader->machine->tree;
    tree->nodes[tree->count] = node;
    return &tree->nodes[tree->count++];
}

/* Gives the number of the host that a <cpu> belongs to. */
static int host_of_cpu(struct reader *reader) {
    uint64_t hash = strtoull(text_of(reader, "host_hash"), NULL, 16);
    int host = 0;
    while (host < reader->host_count && reader->host_hashes[host] != hash) host++;
    if (host == MOST_HOSTS)
        refuse(reader, "it has more than %d hosts", MOST_HOSTS);
    else if (host == reader->host_count)
        reader->host_hashes[reader->host_count++] = hash;
    return host;
}

static void enter_cpu(struct reader *reader) {
    if (reader->inside->parent) refuse(reader, "<cpu> is inside another <cpu>");
    if (!*text_of(reader, "numaid")) refuse(reader, "<cpu> has no numaid");
    int16_t numa_node = number_of(reader, "numaid", 10, INT16_MAX, -1);
    reader->inside =
        add_node(reader, (struct pci_node){.parent = reader->inside, .numa_node = numa_node});
}

/* Gives the GPU of the innermost <pci>, and adds it if the machine lacks it. */
static struct machine_gpu *own_gpu(struct reader *reader) {
    struct machine *machine = reader->machine;
    for (int i = 0; i < machine->gpu_count; i++)
        if (machine->gpus[i].function == reader->inside) return &machine->gpus[i];
    machine->gpus[machine->gpu_count].function = reader->inside;
    return &machine->gpus[machine->gpu_count++];
}

static void identify(struct reader *reader, struct pci_node *node) {
    node->class_id = number_of(reader, "class", 16, 0xffffff, 0) >> 8;
    node->vendor = number_of(reader, "vendor", 16, UINT16_MAX, 0);
    node->device = number_of(reader, "device", 16, UINT16_MAX, 0);
    node->subsystem_device = number_of(reader, "subsystem_device", 16, UINT16_MAX, 0);
    if (!node->vendor && node->class_id >> 8 == CLASS_3D >> 8) node->vendor = VENDOR_NVIDIA;
}

static void enter_pci(struct reader *reader) {
    if (!reader->inside->parent) refuse(reader, "<pci> is outside any <cpu>");
    struct pci_node given = {.is_function = true, .address = address_of(reader, "busid")};
    identify(reader, &given);
    struct pci_node *node = pci_tree_find(&reader->machine->tree, given.address);
    /* Bridges are often made up, and then nothing depends on their addresses. */
    if (node && node->is_moved && given.class_id != CLASS_BRIDGE)
        refuse(reader, "%.40s is listed twice", text_of(reader, "busid"));
    if (!node || node->is_moved) node = add_node(reader, given);
    float gigabytes_s = pci_link_gigabytes_s(text_of(reader, "link_speed"),
                                             number_of(reader, "link_width", 10, UINT8_MAX, 0));
    if (gigabytes_s > 0) node->link_gigabytes_s = gigabytes_s;
    node->parent = reader->inside;
    /* Root ports are not written, so each child of a <cpu> counts as its own root port. */
    node->is_moved = node->is_port = true;
    reader->inside = node;
    reader->moved_count++;
    if (pci_is_gpu(node)) own_gpu(reader);
    reader->machine->file_has_gpus |= pci_is_gpu(node);
}

static void read_gpu(struct reader *reader) {
    reader->capability = number_of(reader, "sm", 10, INT16_MAX, 0);
    own_gpu(reader)->nvlink_source = NVLINKS_RECORDED;
    reader->machine->nvlinks_recorded = true;
}

/* A link may also lead to a processor. A virtual machine that hides the far end names the GPU
 * itself. */
static void read_nvlink(struct reader *reader) {
    struct nvlinks *nvlinks = &own_gpu(reader)->nvlinks;
    int capability = reader->capability, each = capability >= 100 ? 50 : capability == 60 ? 20 : 25;
    uint32_t gigabytes_s = each * number_of(reader, "count", 10, UINT8_MAX, 1);
    long class_id = number_of(reader, "tclass", 16, 0xffffff, 0);
    own_gpu(reader)->nvlink_source = NVLINKS_RECORDED;
    reader->machine->nvlinks_recorded = true;
    if (class_id == CLASS_NVSWITCH << 8)
        nvlinks->switch_gigabytes_s += gigabytes_s;
    else if (class_id >> 16 == CLASS_3D >> 8 &&
             address_of(reader, "target") != reader->inside->address)
        nvlinks_add(nvlinks, address_of(reader, "target"), gigabytes_s);
}

/* Gives the innermost <pci>'s NIC of this name, and adds it if there is none. */
static struct machine_nic *own_nic(struct reader *reader, const char *name) {
    struct machine *machine = reader->machine;
    struct machine_nic *nic = machine->nics;
    for (; nic < machine->nics + machine->nic_count; nic++)
        if (nic->function == reader->inside && strcmp(nic->name, name) == 0) return nic;
    machine->nic_count++;
    snprintf(nic->name, sizeof nic->name, "%s", name);
    nic->function = reader->inside;
    nic->is_infiniband = nic->function->class_id == CLASS_INFINIBAND;
    return nic;
}

/* An interface for sockets is written with a GUID of zero and without GPUDirect. */
static void read_net(struct reader *reader) {
    long port = number_of(reader, "port", 10, UINT8_MAX, 1);
    float gigabytes_s = number_of(reader, "speed", 10, INT_MAX, 0) / 8000.0F;
    const char *name = text_of(reader, "name"), *guid = text_of(reader, "guid");
    bool is_rdma = number_of(reader, "gdr", 10, UINT8_MAX, 0) || strtoull(guid, NULL, 16) || !*guid;
    reader->inside->has_interface = true;
    if (reader->machine->topology || !is_rdma || !*name || port > MACHINE_MAX_PORTS) return;
    own_nic(reader, name)->ports[port ? port - 1 : 0] = (struct machine_port){true, gigabytes_s};
}

static void enter(void *context, const char *element, const char **attributes) {
    struct reader *reader = context;
    reader->element = element;
    reader->attributes = attributes;
    bool is_in_pci = reader->inside->is_function;
    if (++reader->depth > MOST_DEPTH)
        refuse(reader, "its elements are nested more than %d deep", MOST_DEPTH);
    if (!reader->inside->parent && !reader->skipped_depth && strcmp(element, "cpu") == 0 &&
        host_of_cpu(reader) != reader->host)
        reader->skipped_depth = reader->depth;
    if (reader->skipped_depth) return;
    if (++reader->element_count > NCCL_XML_MAX_ELEMENTS)
        refuse(reader, "it has more than %d elements for one host", NCCL_XML_MAX_ELEMENTS);
    else if (strcmp(element, "cpu") == 0)
        enter_cpu(reader);
    else if (strcmp(element, "pci") == 0)
        enter_pci(reader);
    else if (is_in_pci && strcmp(element, "gpu") == 0)
        read_gpu(reader);
    else if (is_in_pci && strcmp(element, "nvlink") == 0)
        read_nvlink(reader);
    else if (is_in_pci && strcmp(element, "c2c") == 0)
        own_gpu(reader)->has_c2c = true;
    else if (is_in_pci && strcmp(element, "net") == 0)
        read_net(reader);
}

/* A NIC that the file does not name goes by its bus id. */
static void leave(void *context, const char *element) {
    struct reader *reader = context;
    struct pci_node *node = reader->inside;
    bool is_skipped = reader->skipped_depth;
    if (reader->depth-- == reader->skipped_depth) reader->skipped_depth = 0;
    if (*reader->fault || is_skipped ||
        (strcmp(element, "cpu") != 0 && strcmp(element, "pci") != 0))
        return;
    if (!reader->machine->topology && !node->has_interface &&
        (node->class_id == CLASS_INFINIBAND || node->class_id == CLASS_ETHERNET)) {
        char name[PCI_ADDRESS_BYTES];
        pci_format_address(name, node->address);
        own_nic(reader, name)->ports[0].is_active = true;
    }
    reader->inside = node->parent;
}

/* Files list only the first function of a card, and do not say which NUMA nodes share a socket. */
static void complete(struct pci_tree *tree) {
    for (struct pci_node *node = tree->nodes; node < tree->nodes + tree->count; node++) {
        if (!node->is_function) node->socket = node->numa_node;
        if (!node->is_function || node->is_port) continue;
        struct pci_node *first = pci_tree_find(tree, node->address & ~7U);
        if (first && first->is_moved) node->parent = first;
    }
}

static comm_result_t parse(struct reader *reader, const char *file, const char *text) {
    XML_SetUserData(reader->parser, reader);
    XML_SetElementHandler(reader->parser, enter, leave);
    if (XML_Parse(reader->parser, text, (int)strlen(text), XML_TRUE) == XML_STATUS_OK)
        return reader->moved_count ? COMM_SUCCESS
                                   : error_set(COMM_ERROR_ARGUMENT,
                                               "the topology file %s places no device: it has no "
                                               "<pci> in a <cpu>",
                                               file);
    if (*reader->fault)
        return error_set(COMM_ERROR_ARGUMENT, "the topology file %s, line %lu: %s", file,
                         reader->fault_line, reader->fault);
    if (!strstr(text, "</system"))
        return error_set(COMM_ERROR_ARGUMENT,
                         "the topology file %s is truncated: it ends before </system>. Copy it "
                         "again.",
                         file);
    return error_set(COMM_ERROR_ARGUMENT, "the topology file %s, line %lu, is not valid XML: %s",
                     file, (unsigned long)XML_GetCurrentLineNumber(reader->parser),
                     XML_ErrorString(XML_GetErrorCode(reader->parser)));
}

bool nccl_xml_recognise(const char *text) { return strstr(text, "<system") != NULL; }

comm_result_t nccl_xml_apply(struct machine *machine, const char *file, char *text, int host) {
    /* A declaration may name the encoding that the text no longer has. */
    for (char *at = text, *start = strstr(text, "<system"); at < start; at++)
        if (*at != '\n' && *at != '\r') *at = ' ';
    struct reader reader = {XML_ParserCreate(NULL), machine, .inside = machine->tree.nodes,
                            .host = host};
    if (!reader.parser) return error_from_errno("cannot start expat");
    comm_result_t result = parse(&reader, file, text);
    XML_ParserFree(reader.parser);
    machine->recorded_hosts = reader.host_count;
    if (result == COMM_SUCCESS) complete(&machine->tree);
    return result;
}

bool nccl_xml_has_placed(const struct pci_node *node) {
    while (node && !node->is_moved) node = node->parent;
    return node != NULL;
}
