#include "collectives/tuning_file.h"
#include "base/file.h"
#include "base/system.h"
#include "base/text.h"
#include "base/types.h"
#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { FORMAT_VERSION = 1, MAX_FILE_BYTES = 256 << 10, MAX_BLOCKS = 4096, QUOTE_BYTES = 80 };

static const char UNITS[] = "KMG";
static const char BYTE_ORDER_MARK[] = "\xef\xbb\xbf";

bool tuning_file_find(const char *setting, char path[SETTING_TEXT_BYTES]) {
    const char *config = secure_getenv("XDG_CONFIG_HOME"), *home = secure_getenv("HOME");
    *path = '\0';
    if (setting_is_one_of(setting, "none off 0")) return false;
    if (*setting)
        text_append(path, SETTING_TEXT_BYTES, "%s", setting);
    else if (config && *config == '/')
        text_append(path, SETTING_TEXT_BYTES, "%s/libcomm/tuning.conf", config);
    else if (home && *home)
        text_append(path, SETTING_TEXT_BYTES, "%s/.config/libcomm/tuning.conf", home);
    return *path;
}

/* ---- Reading ---- */

struct reader {
    struct tuning *tuning;
    enum { IN_HEAD, IN_TABLE, IN_UNKNOWN_SECTION, AFTER_END } section;
    bool has_version;
    bool is_from_later_release; /* What this release does not know is then no mistake. */
};

static comm_result_t refuse(const char *text, const char *reason) {
    char quoted[QUOTE_BYTES] = "";
    text_append_printable(quoted, sizeof quoted, text);
    return error_set(COMM_ERROR_ARGUMENT, "\"%s\" %s", quoted, reason);
}

static comm_result_t skip_or_refuse(const struct reader *reader, const char *text,
                                    const char *reason) {
    return reader->is_from_later_release ? COMM_SUCCESS : refuse(text, reason);
}

/* Takes digits and the spaces after them from the front of `*text`. */
static bool take_number(const char **text, uint64_t most, uint64_t *number) {
    if (!isdigit((unsigned char)**text)) return false;
    char *end;
    *number = strtoull(*text, &end, 10);
    *text = end + strspn(end, " \t");
    return *number <= most;
}

static comm_result_t parse_count(const char *text, int most, int *count) {
    const char *rest = text;
    uint64_t number;
    if (!take_number(&rest, most, &number) || *rest || number == 0)
        return refuse(text, "is not a whole number in the key's range");
    *count = (int)number;
    return COMM_SUCCESS;
}

static bool parse_size(const char *text, uint64_t *bytes) {
    *bytes = UINT64_MAX;
    if (tuning_same_name(text, "max")) return true;
    if (!take_number(&text, UINT32_MAX, bytes)) return false;
    const char *unit = *text ? strchr(UNITS, toupper((unsigned char)*text)) : NULL;
    if (unit) *bytes <<= 10 * (unit - UNITS + 1);
    text += unit != NULL;
    return !*text || setting_is_one_of(text, "B iB");
}

static comm_result_t parse_range(char *text, struct tuning_rule *rule) {
    char from[QUOTE_BYTES], *word = strcasestr(text, "to");
    snprintf(from, sizeof from, "%.*s", word ? (int)(word - text) : 0, text);
    if (word && parse_size(text_trim(from), &rule->from_bytes) &&
        parse_size(text_trim(word + 2), &rule->to_bytes) && rule->from_bytes < rule->to_bytes)
        return COMM_SUCCESS;
    return refuse(text, "is not a range of sizes such as 64K to 2M, or 2M to max");
}

static char *take_field(char **rest) { return *rest ? text_trim(strsep(rest, ",")) : ""; }

static comm_result_t parse_rule(struct reader *reader, enum kind kind, char *rest) {
    struct tuning *tuning = reader->tuning;
    struct tuning_rule rule = {.table = tuning->table_count - 1, .kind = kind};
    COMM_TRY(parse_range(take_field(&rest), &rule));
    const char *name = take_field(&rest), *protocol = take_field(&rest);
    const char *limit = take_field(&rest), *unit = limit;
    int row = tuning_find_row(name, kind);
    if (row < 0) return skip_or_refuse(reader, name, "is no algorithm for this collective");
    rule.variant = (struct variant){row, tuning_same_name(protocol, "latency")};
    if (!rule.variant.latency && !tuning_same_name(protocol, "bandwidth"))
        return skip_or_refuse(reader, protocol, "is no protocol: write latency or bandwidth");
    uint64_t blocks = 0;
    if (*limit && !(take_number(&unit, MAX_BLOCKS, &blocks) && blocks > 0 &&
                    setting_is_one_of(unit, "block blocks")))
        return skip_or_refuse(reader, limit, "is not a limit such as 8 blocks");
    if (rest) return skip_or_refuse(reader, rest, "follows the end of a rule");
    if (tuning->rule_count == TUNING_MAX_RULES)
        return error_set(COMM_ERROR_ARGUMENT, "there are more than %d rules", TUNING_MAX_RULES);
    rule.blocks = (uint16_t)blocks;
    tuning->rules[tuning->rule_count++] = rule;
    return COMM_SUCCESS;
}

static comm_result_t parse_name(const char *text, char name[TUNING_NAME_BYTES]) {
    *name = '\0';
    text_append_printable(name, TUNING_NAME_BYTES, text);
    return strcmp(name, text) == 0 ? COMM_SUCCESS : refuse(text, "is too long, or is not text");
}

static comm_result_t parse_table_key(struct reader *reader, const char *key, char *value) {
    struct tuning_table *table = &reader->tuning->tables[reader->tuning->table_count - 1];
    if (tuning_same_name(key, "hosts")) return parse_count(value, MAX_RANKS, &table->hosts);
    if (tuning_same_name(key, "ranks per host"))
        return parse_count(value, MAX_BLOCKS, &table->ranks_per_host);
    if (tuning_same_name(key, "blocks")) return parse_count(value, MAX_BLOCKS, &table->blocks);
    if (tuning_same_name(key, "links")) return parse_name(value, table->links);
    for (int kind = 0; kind < COLLECTIVE_KINDS; kind++)
        if (tuning_same_name(key, kind_name(kind))) return parse_rule(reader, kind, value);
    return skip_or_refuse(reader, key, "is no key of a table");
}

static comm_result_t parse_release(struct reader *reader, const char *text) {
    static const uint64_t own[] = {COMM_VERSION_MAJOR, COMM_VERSION_MINOR, COMM_VERSION_PATCH};
    const char *rest = text;
    for (int i = 0; i < 3; i++, rest += *rest == '.') {
        uint64_t number;
        if (!take_number(&rest, INT_MAX, &number))
            return refuse(text, "is not a release such as 0.3.0");
        reader->is_from_later_release = number > own[i];
        if (number != own[i]) break;
    }
    return COMM_SUCCESS;
}

static comm_result_t parse_version(struct reader *reader, const char *text) {
    int version;
    COMM_TRY(parse_count(text, INT_MAX, &version));
    reader->has_version = true;
    if (version <= FORMAT_VERSION) return COMM_SUCCESS;
    return error_set(COMM_ERROR_ARGUMENT, "it has version %d, and this release reads only up to %d",
                     version, FORMAT_VERSION);
}

static comm_result_t begin_section(struct reader *reader, const char *line) {
    struct tuning *tuning = reader->tuning;
    reader->section = tuning_same_name(line, "[table]") ? IN_TABLE
                      : tuning_same_name(line, "[end]") ? AFTER_END
                                                        : IN_UNKNOWN_SECTION;
    if (reader->section == IN_UNKNOWN_SECTION) return skip_or_refuse(reader, line, "is no section");
    if (reader->section == IN_TABLE && tuning->table_count++ == TUNING_MAX_TABLES)
        return error_set(COMM_ERROR_ARGUMENT, "there are more than %d tables", TUNING_MAX_TABLES);
    return COMM_SUCCESS;
}

static comm_result_t parse_line(struct reader *reader, char *line) {
    line = text_trim(strsep(&line, "#"));
    if (!*line) return COMM_SUCCESS;
    if (reader->section == AFTER_END) return refuse(line, "follows [end]");
    if (*line == '[' && reader->has_version) return begin_section(reader, line);
    if (reader->section == IN_UNKNOWN_SECTION) return COMM_SUCCESS;
    char *value = line, *key = text_trim(strsep(&value, "="));
    if (value) value = text_trim(value);
    if (!reader->has_version)
        return value && tuning_same_name(key, "version")
                   ? parse_version(reader, value)
                   : refuse(key, "stands where a tuning file has its version");
    if (!value) return refuse(key, "is not of the form key = value");
    if (reader->section == IN_TABLE) return parse_table_key(reader, key, value);
    if (tuning_same_name(key, "release")) return parse_release(reader, value);
    if (tuning_same_name(key, "device")) return parse_name(value, reader->tuning->device);
    return skip_or_refuse(reader, key, "is no key of the file's head");
}

static comm_result_t check_whole(const struct reader *reader) {
    const struct tuning *tuning = reader->tuning;
    if (reader->section != AFTER_END)
        return error_set(COMM_ERROR_ARGUMENT, "it has no [end], so it may have been cut short");
    if (!*tuning->device) return error_set(COMM_ERROR_ARGUMENT, "it names no device");
    for (int i = 0; i < tuning->table_count; i++) {
        const struct tuning_table *table = &tuning->tables[i];
        if (!table->hosts || !table->ranks_per_host || !table->blocks || !*table->links)
            return error_set(COMM_ERROR_ARGUMENT,
                             "table %d lacks hosts, ranks per host, blocks or links", i + 1);
        if (table->hosts * table->ranks_per_host > MAX_RANKS)
            return error_set(COMM_ERROR_ARGUMENT, "table %d has over %d ranks", i + 1, MAX_RANKS);
    }
    return COMM_SUCCESS;
}

static comm_result_t parse(struct tuning *tuning, char *text) {
    struct reader reader = {.tuning = tuning};
    if (strncmp(text, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0)
        text += strlen(BYTE_ORDER_MARK);
    for (int number = 1; *text; number++) {
        char *line = text, *end = text + strcspn(text, "\r\n");
        text = end + (strncmp(end, "\r\n", 2) == 0 ? 2 : *end != '\0');
        *end = '\0';
        if (parse_line(&reader, line) != COMM_SUCCESS)
            return error_set(COMM_ERROR_ARGUMENT, "line %d: %s", number, error_message());
    }
    return check_whole(&reader);
}

/* `text` is zeroed, and has room for more than MAX_FILE_BYTES. */
static comm_result_t read_text(int file, char *text) {
    struct stat status;
    if (fstat(file, &status) != 0 || !S_ISREG(status.st_mode) || status.st_size > MAX_FILE_BYTES)
        return error_set(COMM_ERROR_ARGUMENT, "it is not a plain file of at most %d KiB",
                         MAX_FILE_BYTES >> 10);
    ssize_t bytes = TEMP_FAILURE_RETRY(read(file, text, MAX_FILE_BYTES));
    if (bytes < 0) return error_from_errno("it cannot be read");
    if (strlen(text) == (size_t)bytes) return COMM_SUCCESS;
    return error_set(COMM_ERROR_ARGUMENT, "it is not text in UTF-8 or ASCII");
}

comm_result_t tuning_file_read(struct tuning *tuning, const char *path) {
    memset(tuning, 0, sizeof *tuning);
    text_append_printable(tuning->path, sizeof tuning->path, path);
    /* Without O_NONBLOCK, a named pipe would hold up the init for ever. */
    int file = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (file < 0) return error_from_errno("it cannot be opened");
    char *text;
    comm_result_t result = SYSTEM_ALLOCATE(text, MAX_FILE_BYTES + 1);
    if (result == COMM_SUCCESS) result = read_text(file, text);
    close(file);
    if (result == COMM_SUCCESS) result = parse(tuning, text);
    free(text);
    return result;
}

/* ---- Writing ---- */

void tuning_file_append_size(char *text, size_t capacity, uint64_t bytes) {
    int unit = 0;
    for (; bytes > 0 && bytes % 1024 == 0 && UNITS[unit]; unit++) bytes /= 1024;
    if (bytes == UINT64_MAX)
        text_append(text, capacity, "max");
    else
        text_append(text, capacity, "%" PRIu64 "%.*s", bytes, unit > 0, &UNITS[unit - (unit > 0)]);
}

static void append_rule(char *text, const struct tuning_rule *rule) {
    text_append(text, MAX_FILE_BYTES, "%-14s = ", kind_name(rule->kind));
    tuning_file_append_size(text, MAX_FILE_BYTES, rule->from_bytes);
    text_append(text, MAX_FILE_BYTES, " to ");
    tuning_file_append_size(text, MAX_FILE_BYTES, rule->to_bytes);
    text_append(text, MAX_FILE_BYTES, ", %s, %s", algorithms[rule->variant.algorithm].name,
                rule->variant.latency ? "latency" : "bandwidth");
    if (rule->blocks)
        text_append(text, MAX_FILE_BYTES, ", %d block%s", rule->blocks,
                    rule->blocks > 1 ? "s" : "");
    text_append(text, MAX_FILE_BYTES, "\n");
}

static void format(const struct tuning *tuning, char *text) {
    text_append(text, MAX_FILE_BYTES,
                "# libcomm's tuning file, written by comm-tune. See tuning.md in the manual.\n"
                "version = %d\nrelease = %d.%d.%d\ndevice = %s\n",
                FORMAT_VERSION, COMM_VERSION_MAJOR, COMM_VERSION_MINOR, COMM_VERSION_PATCH,
                tuning->device);
    for (int index = 0; index < tuning->table_count; index++) {
        const struct tuning_table *table = &tuning->tables[index];
        text_append(text, MAX_FILE_BYTES,
                    "\n[table]\nhosts = %d\nranks per host = %d\nblocks = %d\nlinks = %s\n",
                    table->hosts, table->ranks_per_host, table->blocks, table->links);
        for (int i = 0; i < tuning->rule_count; i++)
            if (tuning->rules[i].table == index) append_rule(text, &tuning->rules[i]);
    }
    text_append(text, MAX_FILE_BYTES, "\n[end]\n");
}

/* A link is followed, and the old file's permissions stay, as they would in an editor. */
static comm_result_t replace(const char *named, const char *text) {
    char resolved[PATH_MAX], temporary[PATH_MAX + 32];
    const char *path = realpath(named, resolved) ? resolved : named;
    struct stat old;
    bool exists = stat(path, &old) == 0;
    if (exists && !S_ISREG(old.st_mode))
        return error_set(COMM_ERROR_ARGUMENT, "it is not a plain file");
    snprintf(temporary, sizeof temporary, "%s.%" PRIx64, path, system_process_token());
    int file = open(temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (file < 0) return error_from_errno("no file can be created in its folder");
    if (exists) fchmod(file, old.st_mode & ACCESSPERMS);
    comm_result_t result =
        file_write(file, text, strlen(text)) && fsync(file) == 0 && rename(temporary, path) == 0
            ? COMM_SUCCESS
            : error_from_errno("it cannot be written");
    close(file);
    if (result != COMM_SUCCESS) unlink(temporary);
    return result;
}

comm_result_t tuning_file_write(const struct tuning *tuning, const char *path) {
    char *text;
    COMM_TRY(SYSTEM_ALLOCATE(text, MAX_FILE_BYTES));
    format(tuning, text);
    comm_result_t result = replace(path, text);
    free(text);
    return result;
}
