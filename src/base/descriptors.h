/* Keeps the soft limit on open descriptors ahead of what the process needs.
 *
 * Plug-ins, CUDA and the program open descriptors too, and cannot try again after a refusal. So the
 * limit is doubled before half of it is in use, as far as the hard limit allows. It is not simply
 * set to the hard limit, because child processes inherit it, and some close every number below it.
 */
#ifndef COMM_BASE_DESCRIPTORS_H
#define COMM_BASE_DESCRIPTORS_H

/* An init opens about this many before it makes any link, some of them in CUDA and in hwloc. */
enum { INIT_DESCRIPTORS = 128 };

/* Both keep errno. Whoever runs out of descriptors all the same reports that. */

/* Makes room for `count` descriptors in all. */
void descriptors_allow(long count);

/* Makes room for `count` descriptors beside those that are open. */
void descriptors_reserve(long count);

#endif
