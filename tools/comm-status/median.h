/* The median of some numbers. */
#ifndef TOOLS_COMM_STATUS_MEDIAN_H
#define TOOLS_COMM_STATUS_MEDIAN_H

#include <stdlib.h>

static inline int compare_floats(const void *left, const void *right) {
    float a = *(const float *)left, b = *(const float *)right;
    return (a > b) - (a < b);
}

/* Sorts the values, and returns the upper median, so that the better of two values counts. Returns
 * zero for no values. */
static inline float median(float *values, int count) {
    qsort(values, count, sizeof *values, compare_floats);
    return count ? values[count / 2] : 0;
}

#endif
