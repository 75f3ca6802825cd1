/* Reads the numbers and sizes of the command line. */
#ifndef BENCH_NUMBER_H
#define BENCH_NUMBER_H

#include <stddef.h>

/* Takes a whole number, or any number of K, M or G. If the text is neither, or lies outside the
 * limits, the program ends with a message that names `what`. */
size_t number_parse(const char *what, const char *text, size_t lowest, size_t highest);

#endif
