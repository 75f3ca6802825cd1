#include "json_writer.h"
#include "base/text.h"
#include <stdarg.h>
#include <stdint.h>
#include <string.h>

static struct writer {
    FILE *file;
    bool needs_comma; /* the next value follows another in its object or array */
    bool needs_newline;
} writer;

static FILE *output(void) { return writer.file ? writer.file : stdout; }

void json_set_file(FILE *file) { writer = (struct writer){.file = file}; }

void json_break_line(void) { writer.needs_newline = true; }

static void start_value(const char *key) {
    if (writer.needs_comma) fputs(writer.needs_newline ? "," : ", ", output());
    if (writer.needs_newline) fputc('\n', output());
    if (key) fprintf(output(), "\"%s\": ", key);
    writer.needs_comma = true;
    writer.needs_newline = false;
}

void json_begin(const char *key, char bracket) {
    if (writer.needs_comma) json_break_line();
    start_value(key);
    fputc(bracket, output());
    writer.needs_comma = false;
}

void json_end(char bracket) {
    fputc(bracket, output());
    writer.needs_comma = true;
}

/* Gives the bytes of the first character, or zero if its first byte has to be escaped. */
static int plain_bytes(const char *text) {
    char character[5] = {*text}, printable[32] = "";
    int bytes = 1;
    for (; *text & 0x80 && bytes < 4 && (text[bytes] & 0xc0) == 0x80; bytes++)
        character[bytes] = text[bytes];
    text_append_printable(printable, sizeof printable, character);
    return *text != '"' && *text != '\\' && strcmp(printable, character) == 0 ? bytes : 0;
}

void json_string(const char *key, const char *text) {
    start_value(key);
    fputc('"', output());
    while (*text) {
        int bytes = plain_bytes(text);
        if (bytes)
            fwrite(text, 1, bytes, output());
        else
            fprintf(output(), "\\u%04x", (unsigned char)*text);
        text += bytes ? bytes : 1;
    }
    fputc('"', output());
}

void json_literal(const char *key, const char *format, ...) {
    start_value(key);
    va_list values;
    va_start(values, format);
    vfprintf(output(), format, values);
    va_end(values);
}

void json_text(const char *key, const char *text) {
    if (text && *text)
        json_string(key, text);
    else
        json_literal(key, "null");
}

void json_number_if(bool known, const char *key, double number) {
    if (known)
        json_literal(key, number == (int64_t)number ? "%.0f" : "%.2f", number);
    else
        json_literal(key, "null");
}

void json_number(const char *key, double number) { json_number_if(true, key, number); }

void json_write_provisionally(void (*write)(const void *), const void *argument) {
    struct writer before = writer;
    long position = ftell(output());
    if (position < 0) return;
    write(argument);
    fseek(output(), position, SEEK_SET);
    writer = before;
}

void json_finish(void) {
    fputc('\n', output());
    writer.needs_comma = false;
}
