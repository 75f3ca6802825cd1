/* Writes JSON for the tools and the benchmarks, one document at a time and from one thread.
 * Every `key` is NULL for an element of an array and for the outermost value. */
#ifndef TOOLS_JSON_WRITER_H
#define TOOLS_JSON_WRITER_H

#include <stdbool.h>
#include <stdio.h>

/* The output goes to standard output unless this names another file. */
void json_set_file(FILE *file);

/* These open and close an object or an array. One that follows another value starts a new line. */
void json_begin(const char *key, char bracket);
void json_end(char bracket);

/* The text may hold any bytes: the output is always valid UTF-8. */
void json_string(const char *key, const char *text);

/* These write null for a text that is NULL or empty, and for a number that is not known. A number
 * has two decimals unless it is whole. */
void json_text(const char *key, const char *text);
void json_number(const char *key, double number);
void json_number_if(bool known, const char *key, double number);

/* The caller formats a number, true, false or null. */
__attribute__((format(printf, 2, 3))) void json_literal(const char *key, const char *format, ...);

/* Makes the next value start a new line. */
void json_break_line(void);

/* Lets `write` add output that later output overwrites. It does nothing if the file cannot seek. */
void json_write_provisionally(void (*write)(const void *), const void *argument);

/* Ends a document. Another may follow. */
void json_finish(void);

#endif
