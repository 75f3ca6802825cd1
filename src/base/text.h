/* Builds messages, and makes other people's text safe to put in them. */
#ifndef COMM_BASE_TEXT_H
#define COMM_BASE_TEXT_H

#include <stddef.h>

/* Adds to the end of the string in `text`, as far as it fits. */
__attribute__((format(printf, 3, 4))) void text_append(char *text, size_t bytes, const char *format,
                                                       ...);

/* Appends `foreign` as printable UTF-8. A control character, or a byte of no character, becomes
 * \xNN. What does not fit ends in "...". */
void text_append_printable(char *text, size_t bytes, const char *foreign);

/* Cuts the spaces off both ends, and gives what is left. */
char *text_trim(char *text);

/* Copies `pattern` with the host's name for %h, the process id for %p, and % for %%. */
void text_expand_path(char *path, size_t bytes, const char *pattern);

#endif
