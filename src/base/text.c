#include "base/text.h"
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

void text_append(char *text, size_t bytes, const char *format, ...) {
    size_t used = strlen(text);
    va_list values;
    va_start(values, format);
    vsnprintf(text + used, bytes - used, format, values);
    va_end(values);
}

/* Zero unless a printable character begins here. The locale's functions would depend on the
 * program's locale, which is mostly "C". */
static int printable_bytes(const unsigned char *at) {
    static const unsigned least[] = {0, 0, 0xa0, 0x800, 0x10000};
    if (*at < 0x80) return *at >= ' ' && *at != 0x7f;
    int bytes = __builtin_clz(~((unsigned)*at << 24));
    if (bytes < 2 || bytes > 4) return 0;
    unsigned code = *at & 0x7f >> bytes;
    for (int i = 1; i < bytes; i++) {
        if (at[i] >> 6 != 2) return 0;
        code = code << 6 | (at[i] & 0x3f);
    }
    int turns_direction = (code >= 0x202a && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
    return code < least[bytes] || code > 0x10ffff || code >> 11 == 0x1b || turns_direction ? 0
                                                                                           : bytes;
}

void text_append_printable(char *text, size_t bytes, const char *foreign) {
    size_t used = strlen(text), last_stop = used; /* where there is still room for the dots */
    for (int length; *foreign; foreign += length ? length : 1) {
        length = printable_bytes((const unsigned char *)foreign);
        if (used + sizeof "..." <= bytes) last_stop = used;
        used += length ? snprintf(text + used, bytes - used, "%.*s", length, foreign)
                       : snprintf(text + used, bytes - used, "\\x%02x", (unsigned char)*foreign);
        if (used < bytes) continue;
        snprintf(text + last_stop, bytes - last_stop, "...");
        return;
    }
}

void text_expand_path(char *path, size_t bytes, const char *pattern) {
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host - 1);
    for (*path = '\0'; *pattern; pattern++) {
        int code = *pattern == '%' && pattern[1] && strchr("hp%", pattern[1]) ? *++pattern : 0;
        if (code == 'h')
            text_append(path, bytes, "%s", host);
        else if (code == 'p')
            text_append(path, bytes, "%d", getpid());
        else
            text_append(path, bytes, "%c", *pattern);
    }
}

char *text_trim(char *text) {
    static const char spaces[] = " \t\r\n";
    for (size_t end = strlen(text); end > 0 && strchr(spaces, text[end - 1]);) text[--end] = '\0';
    return text + strspn(text, spaces);
}
