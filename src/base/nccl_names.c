#include "base/nccl_names.h"
#include "base/nccl_table.h"
#include "base/text.h"
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

static _Atomic uint64_t used_rows;

void nccl_names_set_used(uint64_t rows, uint64_t used) {
    used_rows |= used;
    used_rows &= used | ~rows;
}

uint64_t nccl_names_used(void) { return used_rows; }

static void substitute_first(char *text, size_t bytes, const struct nccl_variable *row) {
    size_t length = strlen(row->setting);
    char *at = text, rest[bytes];
    while ((at = strstr(at, row->setting)) &&
           (isupper((unsigned char)at[length]) || at[length] == '_'))
        at++;
    /* Several variables make up COMM_TRANSPORT, each for the transport that is its word. */
    bool is_of_transport = strcmp(row->setting, "COMM_TRANSPORT") == 0;
    if (!at || strstr(text, row->name) || (is_of_transport && !strstr(at, row->word))) return;
    memcpy(rest, at + length, strlen(at + length) + 1);
    *at = '\0';
    text_append(text, bytes, "%s%s", row->name, rest);
}

void nccl_names_substitute(char *text, size_t bytes) {
    for (uint64_t rows = used_rows; rows && !strstr(text, NCCL_STANDS_FOR); rows &= rows - 1)
        substitute_first(text, bytes, &nccl_followed[__builtin_ctzll(rows)]);
}
