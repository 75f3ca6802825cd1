#include "json_writer.h"
#include <stdint.h>
#include <stdio.h>

/* Whether the next value follows another in its object or array. */
static bool needs_comma;

static void start_value(const char *key) {
    if (needs_comma) printf(", ");
    if (key) printf("\"%s\": ", key);
    needs_comma = true;
}

void json_begin(const char *key, char bracket) {
    printf("%s", needs_comma ? ",\n" : "");
    needs_comma = false;
    start_value(key);
    putchar(bracket);
    needs_comma = false;
}

void json_end(char bracket) {
    putchar(bracket);
    needs_comma = true;
}

void json_text(const char *key, const char *text) {
    start_value(key);
    if (!text || !*text) {
        printf("null");
        return;
    }
    putchar('"');
    for (const unsigned char *at = (const unsigned char *)text; *at; at++)
        printf(*at < ' ' || *at == '"' || *at == '\\' ? "\\u%04x" : "%c", *at);
    putchar('"');
}

void json_number_if(bool known, const char *key, double number) {
    start_value(key);
    if (known)
        printf(number == (int64_t)number ? "%.0f" : "%.2f", number);
    else
        printf("null");
}

void json_number(const char *key, double number) { json_number_if(true, key, number); }

void json_finish(void) {
    putchar('\n');
    needs_comma = false;
}
