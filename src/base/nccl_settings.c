/* Applies the tables of NCCL's variables, and says what became of those that are set. */
#include "base/error.h"
#include "base/log.h"
#include "base/nccl_variables.h"
#include "base/settings_table.h"
#include "base/text.h"
#include <ctype.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define STANDS_FOR "stands for"
#define FOR_EACH_ROW(row, table)                                                                   \
    for (const struct nccl_variable *(row) = (table); (row)->name; (row)++)

static _Atomic uint64_t in_force; /* a bit for each row of nccl_followed */
static _Atomic uint64_t heard_of; /* and of nccl_unfollowed */

static uint64_t rows_for(const char *ours) {
    uint64_t rows = 0;
    FOR_EACH_ROW(row, nccl_followed)
    if (row->ours && strcmp(row->ours, ours) == 0) rows |= 1ULL << (row - nccl_followed);
    return rows;
}

void nccl_settings_disown(const char *ours) { in_force &= ~rows_for(ours); }

comm_result_t nccl_settings_translate(const char *ours, char value[SETTING_TEXT_BYTES]) {
    uint64_t rows = rows_for(ours), used = 0;
    *value = '\0';
    FOR_EACH_ROW(row, nccl_followed) {
        uint64_t bit = 1ULL << (row - nccl_followed);
        if (!(rows & bit) || !*nccl_variable(row->name)) continue;
        char text[SETTING_TEXT_BYTES + 1], before[SETTING_TEXT_BYTES];
        if (snprintf(text, sizeof text, "%s", nccl_variable(row->name)) >= SETTING_TEXT_BYTES)
            return error_set(COMM_ERROR_ARGUMENT,
                             "%s is too long: it accepts at most %d characters", row->name,
                             SETTING_TEXT_BYTES - 1);
        snprintf(before, sizeof before, "%s", value);
        COMM_TRY(row->translate(row, text, value));
        if (strcmp(before, value) != 0) used = bit | (*value == '^' ? used : 0);
    }
    in_force |= used;
    in_force &= used | ~rows;
    return COMM_SUCCESS;
}

static void rename_once(char *text, size_t bytes, const struct nccl_variable *row) {
    size_t length = strlen(row->ours);
    char *at = text, rest[ERROR_MESSAGE_BYTES];
    while ((at = strstr(at, row->ours)) &&
           (isupper((unsigned char)at[length]) || at[length] == '_'))
        at++;
    bool is_of_transport = strcmp(row->ours, "COMM_TRANSPORT") == 0;
    if (!at || strstr(text, row->name) || (is_of_transport && !strstr(at, row->word))) return;
    snprintf(rest, sizeof rest, "%s", at + length);
    *at = '\0';
    text_append(text, bytes, "%s%s", row->name, rest);
}

void nccl_settings_rename(char *text, size_t bytes) {
    for (uint64_t rows = in_force; rows && !strstr(text, STANDS_FOR); rows &= rows - 1)
        rename_once(text, bytes, &nccl_followed[__builtin_ctzll(rows)]);
}

uint64_t nccl_settings_unfollowed(void) {
    uint64_t rows = 0;
    FOR_EACH_ROW(row, nccl_unfollowed) {
        const char *text = nccl_variable(row->name);
        if (*text && !settings_is_one_of(text, row->word)) rows |= 1ULL << (row - nccl_unfollowed);
    }
    return rows;
}

void nccl_settings_warn(int rank, uint64_t own, uint64_t all) {
    for (own &= ~atomic_fetch_or(&heard_of, all); own; own &= own - 1) {
        const struct nccl_variable *row = &nccl_unfollowed[__builtin_ctzll(own)];
        log_warn(rank, "%s=%s is not followed: %s", row->name, nccl_variable(row->name), row->note);
    }
}

static const char *fate_of(const char *name) {
    for (const char *const *tuning = nccl_tuning; *tuning; tuning++)
        if (strcmp(name + strlen("NCCL_"), *tuning) == 0) return "is tuning with no meaning here";
    FOR_EACH_ROW(row, nccl_unfollowed)
    if (strcmp(name, row->name) == 0) return "changes nothing here";
    FOR_EACH_ROW(row, nccl_followed)
    if (strcmp(name, row->name) == 0) return row->ours ? "changes no setting" : "is followed";
    return "is not in NCCL's guide, and is left to plug-ins and frameworks";
}

static void log_variable(int rank, const char *name) {
    char settings[256] = "", value[SETTING_TEXT_BYTES];
    for (uint64_t rows = in_force; rows; rows &= rows - 1) {
        const struct nccl_variable *row = &nccl_followed[__builtin_ctzll(rows)];
        if (strcmp(row->name, name) == 0 &&
            nccl_settings_translate(row->ours, value) == COMM_SUCCESS)
            text_append(settings, sizeof settings, "%s %s=%s", *settings ? " and" : STANDS_FOR,
                        row->ours, value);
    }
    log_info(rank, "%s=%s %s", name, nccl_variable(name), *settings ? settings : fate_of(name));
}

void nccl_settings_log(int rank) {
    for (char **entry = environ; log_enabled(LOG_INFO) && entry && *entry; entry++) {
        char name[64];
        snprintf(name, sizeof name, "%.*s", (int)strcspn(*entry, "="), *entry);
        if (strncmp(name, "NCCL_", strlen("NCCL_")) == 0 && *nccl_variable(name))
            log_variable(rank, name);
    }
}
