/* The report as a picture of one host: sockets, PCIe switches, GPUs and NICs, NVLinks, rings. */
#include "report.h"
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

enum {
    MARGIN = 20,
    COLUMN = 92,
    GAP = 8,
    BAR_HEIGHT = 26,
    GPU_HEIGHT = 62,
    NIC_PITCH = 22,
    RING_PITCH = 28,
    CHIP_PITCH = 46,
    SOCKET_TOP = 44,
    SWITCH_TOP = 90,
    DEVICE_TOP = 136,
    GPU_BOTTOM = DEVICE_TOP + GPU_HEIGHT,
    LEAST_WIDTH = 760,
    MOST_COLUMNS = 2 * FACTS_MAX_PEERS,
};

static const char grey[] = "#e9ecef", green[] = "#d3f2d0", blue[] = "#d6e6ff", amber[] = "#ffe9b8";
static const char nvlink_colour[] = "#2b8a3e", wire_colour[] = "#868e96";

/* A GPU, or the stack of NICs below one root port. */
struct column {
    struct place place;
    int gpu; /* -1 for NICs */
    int devices;
};

struct picture {
    const struct overview *overview;
    struct column columns[MOST_COLUMNS];
    int column_count;
    int centres[FACTS_MAX_PEERS];             /* by GPU */
    int bottom;                               /* of the devices and their NVLinks */
    int switch_gigabytes_s, slowest, fastest; /* of NVLinks; zero if there are none */
};

/* Centred on x, or starting there if `size` is negative. */
__attribute__((format(printf, 4, 5))) static void label(int x, int y, int size, const char *format,
                                                        ...) {
    char text[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    printf("<text x=\"%d\" y=\"%d\" font-size=\"%d\"%s>", x, y, abs(size),
           size > 0 ? " text-anchor=\"middle\"" : "");
    for (const unsigned char *at = (unsigned char *)text; *at; at++)
        if (*at >= ' ' && *at <= '~')
            printf(*at == '<' || *at == '>' || *at == '&' ? "&#%d;" : "%c", *at);
    printf("</text>\n");
}

static void box(int x, int y, int width, int height, const char *fill) {
    printf(
        "<rect x=\"%d\" y=\"%d\" width=\"%d\" height=\"%d\" rx=\"4\" fill=\"%s\" stroke=\"%s\"/>\n",
        x, y, width, height, fill, wire_colour);
}

static void wire(int x1, int y1, int x2, int y2, const char *colour) {
    printf("<path d=\"M%d %dL%d %d\" stroke=\"%s\" stroke-width=\"2\"/>\n", x1, y1, x2, y2, colour);
}

static int left_of(int column) { return MARGIN + column * COLUMN; }
static int centre_of(int column) { return left_of(column) + (COLUMN - GAP) / 2; }

/* Draws a bar over the columns from `first` up to `end`, and gives its centre. */
static int bar(int first, int end, int top, const char *fill) {
    box(left_of(first), top, (end - first) * COLUMN - GAP, BAR_HEIGHT, fill);
    return (centre_of(first) + centre_of(end - 1)) / 2;
}

static bool same_port(struct place a, struct place b) {
    return a.socket == b.socket && a.root_port == b.root_port;
}

static int compare_columns(const void *left, const void *right) {
    const struct column *a = left, *b = right;
    if (a->place.socket != b->place.socket) return a->place.socket - b->place.socket;
    if (!same_port(a->place, b->place)) return a->place.root_port < b->place.root_port ? -1 : 1;
    return a->gpu - b->gpu;
}

static void arrange(struct picture *picture) {
    const struct overview *overview = picture->overview;
    struct column *columns = picture->columns;
    int count = 0, bottom = GPU_BOTTOM;
    for (; count < overview->gpu_count; count++)
        columns[count] = (struct column){overview->facts[count].place, count, 1};
    for (int i = 0; i < overview->machine->nic_count && count < MOST_COLUMNS; i++) {
        struct place place = overview->machine->nics[i].place;
        int at = overview->gpu_count;
        while (at < count && !same_port(columns[at].place, place)) at++;
        if (at == count) columns[count++] = (struct column){place, -1, 0};
        columns[at].devices++;
        bottom = MAX(bottom, DEVICE_TOP + columns[at].devices * NIC_PITCH);
    }
    qsort(columns, count, sizeof *columns, compare_columns);
    for (int i = 0; i < count; i++)
        if (columns[i].gpu >= 0) picture->centres[columns[i].gpu] = centre_of(i);
    picture->column_count = count;
    picture->bottom = bottom;
}

static void draw_column(const struct picture *picture, int index) {
    const struct overview *overview = picture->overview;
    const struct column *column = &picture->columns[index];
    int x = centre_of(index), top = DEVICE_TOP;
    if (column->gpu >= 0) {
        const struct rank_facts *facts = &overview->facts[column->gpu];
        box(left_of(index), top, COLUMN - GAP, GPU_HEIGHT, green);
        label(x, top + 20, 15, "GPU %d", column->gpu);
        label(x, top + 37, 10, "%s", facts->bus_id);
        if (facts->nics.count) label(x, top + 52, 10, "via %s", facts->nics.names[0]);
        return;
    }
    for (int i = 0; i < overview->machine->nic_count; i++) {
        const struct machine_nic *nic = &overview->machine->nics[i];
        if (!same_port(nic->place, column->place)) continue;
        box(left_of(index), top, COLUMN - GAP, NIC_PITCH - 2, nic->obstacle ? "white" : blue);
        label(x, top + 14, 11, "%s", nic->name);
        top += NIC_PITCH;
    }
}

static void draw_pci_tree(const struct picture *picture) {
    const struct column *columns = picture->columns;
    int count = picture->column_count;
    for (int i = 0, socket_start = 0, port_start = 0; i < count; i++) {
        struct place place = columns[i].place;
        draw_column(picture, i);
        if (i + 1 < count && same_port(place, columns[i + 1].place)) continue;
        bool has_switch = place.root_port && i > port_start;
        for (int j = port_start; j <= i; j++)
            wire(centre_of(j), (has_switch ? SWITCH_TOP : SOCKET_TOP) + BAR_HEIGHT, centre_of(j),
                 DEVICE_TOP, wire_colour);
        if (has_switch) {
            int x = bar(port_start, i + 1, SWITCH_TOP, amber);
            label(x, SWITCH_TOP + 18, 12, "PCIe switch");
            wire(x, SOCKET_TOP + BAR_HEIGHT, x, SWITCH_TOP, wire_colour);
        }
        port_start = i + 1;
        if (i + 1 < count && place.socket == columns[i + 1].place.socket) continue;
        label(bar(socket_start, i + 1, SOCKET_TOP, grey), SOCKET_TOP + 18, 13,
              place.socket < 0 ? "Host" : "Socket %d", place.socket);
        socket_start = i + 1;
    }
}

static void arc(int x1, int x2, int y, int depth, int gigabytes_s) {
    printf("<path d=\"M%d %dQ%d %d %d %d\" fill=\"none\" stroke=\"%s\" stroke-width=\"%.1f\"/>\n",
           x1, y, (x1 + x2) / 2, y + 2 * depth, x2, y, nvlink_colour, MIN(gigabytes_s / 16.0, 5));
}

static int arc_depth(int x1, int x2) { return 10 + abs(x1 - x2) / 6; }

/* Sets the edge below which the rings go, and notes the speeds for the legend. */
static void measure_nvlinks(struct picture *picture) {
    const struct overview *overview = picture->overview;
    for (int a = 0; a < overview->gpu_count; a++) {
        int to_switch = overview->facts[a].nvlinks.switch_gigabytes_s;
        picture->switch_gigabytes_s = MAX(picture->switch_gigabytes_s, to_switch);
        for (int b = 0; b < a; b++) {
            int speed = plan_nvlink_gigabytes_s(overview->plan, a, b);
            int depth = speed ? arc_depth(picture->centres[a], picture->centres[b]) : 0;
            picture->bottom = MAX(picture->bottom, GPU_BOTTOM + depth);
            picture->fastest = MAX(picture->fastest, speed);
            if (speed && (speed < picture->slowest || !picture->slowest)) picture->slowest = speed;
        }
    }
    if (picture->switch_gigabytes_s) picture->bottom += 20 + BAR_HEIGHT;
}

static void draw_nvlinks(const struct picture *picture) {
    const struct overview *overview = picture->overview;
    int switch_top = picture->bottom - BAR_HEIGHT;
    for (int a = 0; a < overview->gpu_count; a++) {
        int x = picture->centres[a];
        if (overview->facts[a].nvlinks.switch_gigabytes_s)
            wire(x, GPU_BOTTOM, x, switch_top, nvlink_colour);
        for (int b = 0; b < a; b++) {
            int speed = plan_nvlink_gigabytes_s(overview->plan, a, b), other = picture->centres[b];
            if (speed) arc(x, other, GPU_BOTTOM, arc_depth(x, other), speed);
        }
    }
    if (picture->switch_gigabytes_s)
        label(bar(0, picture->column_count, switch_top, green), switch_top + 18, 13,
              "NVSwitch, %d GB/s from each GPU", picture->switch_gigabytes_s);
}

/* Runs leftwards from `x`, in the title's row. */
static void draw_legend(const struct picture *picture, int x) {
    const struct overview *overview = picture->overview;
    int speeds[] = {picture->fastest, picture->slowest < picture->fastest ? picture->slowest : 0};
    for (int i = 0; i < 2 && speeds[i]; i++) {
        x -= 140;
        arc(x, x + 24, 24, 0, speeds[i]);
        label(x + 30, 28, -12, "NVLink, %d GB/s", speeds[i]);
    }
    for (int i = 0; i < overview->machine->nic_count; i++) {
        if (!overview->machine->nics[i].obstacle) continue;
        box(x - 120, 17, 24, 14, "white");
        label(x - 90, 28, -12, "NIC not used");
        break;
    }
}

/* The first host's stretch of a ring. Steps on NVLink are green. */
static void draw_ring(const struct plan *plan, int ring, int top) {
    const int *order = plan_ring(plan, ring);
    int count = grouping_size(&plan->hosts, 0), x = MARGIN + 56;
    label(MARGIN, top + 15, -12, "Ring %d", ring);
    for (int i = 0; i < count; i++, x += CHIP_PITCH) {
        enum path route = plan_taken_path(plan, order[i], order[(i + 1) % plan->nranks]);
        wire(x + 26, top + 10, x + CHIP_PITCH, top + 10,
             route <= PATH_NVLINK ? nvlink_colour : wire_colour);
        box(x, top, 26, 20, green);
        label(x + 13, top + 15, 12, "%d", order[i]);
    }
    const char *in = plan_nic(plan, order[0], ring), *out = plan_nic(plan, order[count - 1], ring);
    if (plan_uses_mnnvl(plan, 0))
        label(x + 6, top + 15, -12, "on through the NVLink domain");
    else if (plan->domains.count == 1)
        label(x + 6, top + 15, -12, "back to %d", order[0]);
    else if (in && out)
        label(x + 6, top + 15, -12, "next host (in by %s, out by %s)", in, out);
    else
        label(x + 6, top + 15, -12, "next host");
}

void report_svg(const struct overview *overview) {
    const struct plan *plan = overview->plan;
    struct picture picture = {.overview = overview};
    arrange(&picture);
    measure_nvlinks(&picture);
    int rings_top = picture.bottom + 44;
    int width = MAX(left_of(picture.column_count) - GAP + MARGIN,
                    MAX(overview->gpu_count * CHIP_PITCH + 360, LEAST_WIDTH));
    int height = rings_top + plan->ring_count * RING_PITCH + MARGIN;
    printf("<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%d\" height=\"%d\" viewBox=\"0 0 %d "
           "%d\" "
           "font-family=\"sans-serif\">\n<rect width=\"100%%\" height=\"100%%\" fill=\"white\"/>\n",
           width, height, width, height);
    if (overview->gpu_count)
        label(MARGIN, 28, -16, "%d x %s", overview->gpu_count, overview->gpus[0].name);
    else
        label(MARGIN, 28, -16, "No GPU");
    draw_pci_tree(&picture);
    draw_nvlinks(&picture);
    draw_legend(&picture, width - MARGIN);
    label(MARGIN, rings_top - 12, -13, "Rings: %s", plan->ring_reason);
    for (int ring = 0; ring < plan->ring_count; ring++)
        draw_ring(plan, ring, rings_top + ring * RING_PITCH);
    printf("</svg>\n");
}
