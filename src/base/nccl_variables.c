#include "base/nccl_variables.h"
#include "base/error.h"
#include "base/nccl_names.h"
#include "base/text.h"
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define FOR_EACH_ROW(row, table)                                                                   \
    for (const struct nccl_variable *(row) = (table); (row)->name; (row)++)

/* A mask of warnings has a bit for each row of nccl_unfollowed, and this one for invalid values. */
#define WARNS_OF_INVALID (1ULL << 63)

static _Atomic uint64_t invalid_rows; /* of nccl_followed */
static _Atomic uint64_t given_warnings;

static uint64_t rows_for(const char *setting) {
    uint64_t rows = 0;
    FOR_EACH_ROW(row, nccl_followed)
    if (row->setting && strcmp(row->setting, setting) == 0) rows |= 1ULL << (row - nccl_followed);
    return rows;
}

void nccl_variables_override(const char *setting) {
    nccl_names_set_used(rows_for(setting), 0);
    invalid_rows &= ~rows_for(setting);
}

/* Lets each of `rows` whose variable is set change `value`, and gives those that made it what it
 * is. With a `setting`, values are checked against it, and the rows that fail go into `*invalid`.
 */
static uint64_t apply_rows(uint64_t rows, const struct setting *setting, char *value,
                           uint64_t *invalid) {
    uint64_t used = 0;
    for (*value = '\0'; rows; rows &= rows - 1) {
        const struct nccl_variable *row = &nccl_followed[__builtin_ctzll(rows)];
        char text[SETTING_TEXT_BYTES + 1], changed[SETTING_TEXT_BYTES];
        if (!snprintf(text, sizeof text, "%s", nccl_variable(row->name))) continue;
        snprintf(changed, sizeof changed, "%s", value);
        if (!row->translate(row, text, changed) ||
            (setting && *changed && !setting_accepts(setting, changed))) {
            *invalid |= rows & -rows;
        } else if (strcmp(changed, value) != 0) {
            used = (rows & -rows) | (*changed == '^' ? used : 0); /* exclusions add up */
            snprintf(value, SETTING_TEXT_BYTES, "%s", changed);
        }
    }
    return used;
}

comm_result_t nccl_variables_translate(const struct setting *setting,
                                       char value[SETTING_TEXT_BYTES]) {
    uint64_t rows = rows_for(setting->name), invalid = 0;
    for (uint64_t left = rows; left; left &= left - 1) {
        const char *name = nccl_followed[__builtin_ctzll(left)].name;
        if (strlen(nccl_variable(name)) >= SETTING_TEXT_BYTES)
            return error_set(COMM_ERROR_ARGUMENT,
                             "%s is too long: it accepts at most %d characters", name,
                             SETTING_TEXT_BYTES - 1);
    }
    /* An address that makes no sense is an error in NCCL too, so it is passed on to be refused. */
    bool is_address = setting->type == SETTING_HOST_PORT;
    nccl_names_set_used(rows, apply_rows(rows, is_address ? NULL : setting, value, &invalid));
    invalid_rows |= invalid;
    invalid_rows &= invalid | ~rows;
    return COMM_SUCCESS;
}

uint64_t nccl_variables_warnings(void) {
    uint64_t rows = invalid_rows ? WARNS_OF_INVALID : 0;
    FOR_EACH_ROW(row, nccl_unfollowed) {
        const char *text = nccl_variable(row->name);
        if (*text && !setting_is_one_of(text, row->word)) rows |= 1ULL << (row - nccl_unfollowed);
    }
    return rows;
}

void nccl_variables_warn(int rank, uint64_t own, uint64_t all) {
    own &= ~atomic_fetch_or(&given_warnings, all);
    for (uint64_t rows = own & WARNS_OF_INVALID ? invalid_rows : 0; rows; rows &= rows - 1) {
        const char *name = nccl_followed[__builtin_ctzll(rows)].name;
        log_warn(rank, "%s=\"%s\" is not valid, and is ignored", name, nccl_variable(name));
    }
    for (own &= ~WARNS_OF_INVALID; own; own &= own - 1) {
        const struct nccl_variable *row = &nccl_unfollowed[__builtin_ctzll(own)];
        log_warn(rank, "%s=%s is not followed: %s", row->name, nccl_variable(row->name), row->note);
    }
}

/* Describes a variable that has given no setting its value. */
static const char *describe_unused(const char *name) {
    for (const char *const *tuning = nccl_tuning; *tuning; tuning++)
        if (strcmp(name + strlen("NCCL_"), *tuning) == 0) return "is tuning with no meaning here";
    FOR_EACH_ROW(row, nccl_unfollowed)
    if (strcmp(name, row->name) == 0) return "changes nothing here";
    FOR_EACH_ROW(row, nccl_followed)
    if (strcmp(name, row->name) == 0) return row->setting ? "changes no setting" : "is followed";
    return "is not in NCCL's guide, and is left to plug-ins and frameworks";
}

static void log_variable(int rank, const char *name) {
    char settings[256] = "", value[SETTING_TEXT_BYTES];
    for (uint64_t rows = nccl_names_used(); rows; rows &= rows - 1) {
        const struct nccl_variable *row = &nccl_followed[__builtin_ctzll(rows)];
        if (strcmp(row->name, name) != 0) continue;
        apply_rows(rows_for(row->setting) & ~invalid_rows, NULL, value, &(uint64_t){0});
        text_append(settings, sizeof settings, "%s %s=%s", *settings ? " and" : NCCL_STANDS_FOR,
                    row->setting, value);
    }
    log_info(rank, "%s=%s %s", name, nccl_variable(name),
             *settings ? settings : describe_unused(name));
}

void nccl_variables_log(int rank) {
    static atomic_flag has_given_version = ATOMIC_FLAG_INIT;
    if (setting_is_one_of(nccl_variable("NCCL_DEBUG"), "version") &&
        !atomic_flag_test_and_set(&has_given_version))
        log_warn(rank, "this is libcomm %d.%d.%d, in place of NCCL", COMM_VERSION_MAJOR,
                 COMM_VERSION_MINOR, COMM_VERSION_PATCH);
    for (char **entry = environ; log_enabled(LOG_INFO) && entry && *entry; entry++) {
        char name[64];
        snprintf(name, sizeof name, "%.*s", (int)strcspn(*entry, "="), *entry);
        if (strncmp(name, "NCCL_", strlen("NCCL_")) == 0 && *nccl_variable(name))
            log_variable(rank, name);
    }
}
