/* hwloc parses with libxml2 only where its plug-in is installed. Its own parser takes little but
 * what lstopo writes, so the text is brought back to that first. */
#include "topology/xml_file.h"
#include "base/error.h"
#include "base/system.h"
#include <ctype.h>
#include <errno.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The largest machines export a few megabytes. */
enum { MOST_BYTES = 32 << 20 };

#define REMEDY "Make one on the machine with: lstopo --whole-io machine.xml"

static comm_result_t read_file(const char *file, char *text, size_t *length) {
    FILE *stream = fopen(file, "re");
    int cause = errno;
    if (stream) {
        *length = fread(text, 1, MOST_BYTES, stream);
        cause = ferror(stream) ? errno : *length == MOST_BYTES ? EFBIG : 0;
        fclose(stream);
    }
    if (stream && !cause) return COMM_SUCCESS;
    return error_set(COMM_ERROR_ARGUMENT, "cannot read the topology file %s: %s. " REMEDY, file,
                     strerror(cause));
}

/* Keeps ASCII alone, in which all that matters is written. That drops byte order marks and turns
 * UTF-16 into plain text. */
static void keep_ascii(char *text, size_t length) {
    char *out = text;
    for (size_t i = 0; i < length; i++)
        if (isascii(text[i]) && (isprint(text[i]) || isspace(text[i]))) *out++ = text[i];
    *out = '\0';
}

/* This also handles comments that strict XML forbids, such as a row of dashes. */
static void blank_comments(char *text) {
    while ((text = strstr(text, "<!--"))) {
        const char *end = strstr(text + strlen("<!--"), "-->");
        for (end = end ? end + strlen("-->") : strchr(text, '\0'); text < end; text++)
            if (*text != '\n' && *text != '\r') *text = ' ';
    }
}

comm_result_t xml_file_read(char **text, const char *file) {
    size_t length = 0;
    COMM_TRY(SYSTEM_ALLOCATE(*text, MOST_BYTES));
    comm_result_t result = read_file(file, *text, &length);
    if (result != COMM_SUCCESS) {
        free(*text);
        *text = NULL;
        return result;
    }
    keep_ascii(*text, length);
    blank_comments(*text);
    return COMM_SUCCESS;
}

/* Leaves one space for each run of white space, but none around a tag's end. */
static void normalise(char *text) {
    char *out = text;
    for (const char *in = text; *in;) {
        if (isspace(*in)) {
            while (isspace(*in)) in++;
            bool ends_tag = *in == '>' || strncmp(in, "/>", 2) == 0;
            if (!ends_tag && out > text && out[-1] != '>') *out++ = ' ';
        } else {
            *out++ = *in++;
        }
    }
    *out = '\0';
}

/* hwloc 2.9 crashes on an object that has some of its four sets, as one written by hand may. */
static bool has_partial_sets(const char *text) {
    static const char *const sets[] = {
        " cpuset=", " complete_cpuset=", " nodeset=", " complete_nodeset="};
    for (const char *tag = text; (tag = strstr(tag, "<object ")); tag++) {
        int found = 0;
        for (int i = 0; i < 4; i++)
            found += memmem(tag, strcspn(tag, ">"), sets[i], strlen(sets[i])) != NULL;
        if (found % 4) return true;
    }
    return false;
}

comm_result_t xml_file_parse_export(hwloc_topology_t topology, const char *file, char *text) {
    static const char versioned[] = "<topology version=", closing[] = "</topology>";
    normalise(text);
    char *start = strstr(text, "<topology");
    if (!start && !strstr(text, "<!DOCTYPE topo"))
        return error_set(COMM_ERROR_ARGUMENT, "the topology file %s is %s. " REMEDY, file,
                         *text ? "not an hwloc XML export, nor in NCCL's XML" : "empty");
    char *end = start ? strstr(start, closing) : NULL;
    if (!end)
        return error_set(COMM_ERROR_ARGUMENT,
                         "the topology file %s is truncated: it ends before </topology>. Copy or "
                         "export it again.",
                         file);
    if (strstr(start + 1, "<topology"))
        return error_set(COMM_ERROR_ARGUMENT,
                         "the topology file %s holds several exports. Keep only this machine's.",
                         file);
    if (has_partial_sets(start))
        return error_set(
            COMM_ERROR_ARGUMENT,
            "the topology file %s is damaged: an object has some but not all of cpuset, "
            "complete_cpuset, nodeset and complete_nodeset. " REMEDY,
            file);
    end[strlen(closing)] = '\0';
    if (hwloc_topology_set_xmlbuffer(topology, start, strlen(start) + 1) == 0 &&
        hwloc_topology_load(topology) == 0)
        return COMM_SUCCESS;
    bool has_version = strncmp(start, versioned, strlen(versioned)) == 0;
    double version = has_version ? strtod(start + sizeof versioned, NULL) : 1;
    if (version >= 3)
        return error_set(COMM_ERROR_ARGUMENT,
                         "the topology file %s is in hwloc's XML format %.1f, which hwloc 2 cannot "
                         "read. Convert it with the lstopo that wrote it: lstopo -i %s --whole-io "
                         "--export-xml-flags v2 machine.xml",
                         file, version, file);
    return error_set(COMM_ERROR_ARGUMENT,
                     "the topology file %s is damaged: hwloc rejects it, and says why with "
                     "HWLOC_XML_VERBOSE=1. " REMEDY,
                     file);
}
