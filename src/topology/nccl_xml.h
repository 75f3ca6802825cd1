/* Topology files in NCCL's XML, which cloud images ship to show what a virtual machine hides. */
#ifndef COMM_TOPOLOGY_NCCL_XML_H
#define COMM_TOPOLOGY_NCCL_XML_H

#include "topology/machine.h"

/* Each adds at most one item to each of a machine's arrays. Real files have a few hundred. */
enum { NCCL_XML_MAX_ELEMENTS = 4096 };

/* `text` is from xml_file_read. */
bool nccl_xml_recognise(const char *text);

/* Moves the machine's devices to where the file says, and adds the GPUs that it lacks. The file's
 * NICs count only if nothing was discovered, as those that were have the true names. It spoils the
 * text. Of a file with several hosts it reads number `host`. */
comm_result_t nccl_xml_apply(struct machine *machine, const char *file, char *text, int host);

/* Whether the file has placed the node, or a bridge above it. */
bool nccl_xml_has_placed(const struct pci_node *node);

#endif
