/* Writes JSON to standard output. `key` is NULL in an array and at the top. */
#ifndef TOOLS_JSON_WRITER_H
#define TOOLS_JSON_WRITER_H

#include <stdbool.h>

void json_begin(const char *key, char bracket);
void json_end(char bracket);

/* An empty text, like a number that is not known, is null. */
void json_text(const char *key, const char *text);
void json_number(const char *key, double number);
void json_number_if(bool known, const char *key, double number);

/* Ends a document. Another may follow. */
void json_finish(void);

#endif
