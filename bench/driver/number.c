#include "number.h"
#include "fatal.h"
#include <ctype.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

size_t number_parse(const char *what, const char *text, size_t lowest, size_t highest) {
    static const char units[] = "KMG";
    char *end;
    double value = strtod(text, &end);
    end += strspn(end, " ");
    const char *unit = *end ? strchr(units, toupper(*end)) : NULL;
    if (unit) value *= (double)(1 << 10 * (unit - units + 1));
    end += unit != NULL;
    bool has_stray_text = *end && strcasecmp(end, "B") != 0 && strcasecmp(end, "iB") != 0;
    if (!(isdigit(*text) || *text == '.') || has_stray_text || value > (double)highest ||
        value < (double)lowest || (!unit && value != (double)(size_t)value))
        fatal(STATUS_USAGE, "%s: '%s' is not a number from %zu to %zu", what, text, lowest,
              highest);
    return (size_t)value;
}
