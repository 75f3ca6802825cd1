#include "base/setting_values.h"
#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define SPACES " \t\r\n"

struct unit {
    const char *names; /* separated by spaces */
    double factor;
};

static const struct unit count_units[] = {
    {"k kb kib", 1 << 10}, {"m mb mib", 1 << 20}, {"g gb gib", 1 << 30}, {NULL, 1}};
static const struct unit time_units[] = {{"ms", 1},
                                         {"s sec secs second seconds", 1e3},
                                         {"m min mins minute minutes", 60e3},
                                         {"h hr hour hours", 3600e3},
                                         {NULL, 1e3}};

/* Steps to the next item of a list, and gives its length: zero at the end. */
static size_t next_item(const char **list, size_t previous_length) {
    *list += previous_length;
    *list += strspn(*list, "," SPACES);
    return strcspn(*list, "," SPACES);
}

bool setting_is_one_of(const char *text, const char *names) {
    for (size_t length = 0; (length = next_item(&names, length));)
        if (strlen(text) == length && strncasecmp(text, names, length) == 0) return true;
    return false;
}

static int find_word(const char *const *words, const char *text, size_t length) {
    for (int i = 0; words[i]; i++)
        if (strlen(words[i]) == length && strncasecmp(words[i], text, length) == 0) return i;
    return -1;
}

/* A decimal number and a unit; the table's last row is for no unit. strtod would obey the locale.
 */
static bool parse_quantity(const char *text, const struct unit *units, double *value) {
    double digits = 0, divisor = 1;
    bool has_digit = false, has_point = false;
    for (text += *text == '+'; isdigit((unsigned char)*text) || *text == '.'; text++) {
        if (*text == '.') {
            if (has_point) return false;
            has_point = true;
        } else {
            has_digit = true;
            digits = digits * 10 + (*text - '0');
            if (has_point) divisor *= 10;
        }
    }
    text += strspn(text, SPACES);
    while (units->names && !setting_is_one_of(text, units->names)) units++;
    *value = digits * units->factor / divisor;
    return has_digit && (units->names || !*text) && *value < 1e13;
}

static bool parse_number(const char *text, int automatic, int *number) {
    double value = automatic;
    bool is_automatic = setting_is_one_of(text, automatic < 0 ? "auto -1" : "auto");
    if (!is_automatic && (!parse_quantity(text, count_units, &value) || value > INT_MAX))
        return false;
    *number = (int)value;
    return *number == value;
}

static bool parse_bits(const char *text, long most, int *number) {
    char *end;
    long value = strtol(text, &end, strcasestr(text, "0x") ? 16 : 10);
    *number = (int)value;
    return end > text && !*end && value >= 0 && value <= most;
}

/* The number of a partition, in the lower 15 bits of its key, is never zero. */
static bool parse_partition(const char *text, int *partition) {
    static const char prefix[] = "index:";
    *partition = -1;
    if (setting_is_one_of(text, "auto -1")) return true;
    if (strncasecmp(text, prefix, strlen(prefix)) != 0)
        return parse_bits(text, UINT16_MAX, partition) && *partition & INT16_MAX;
    if (!parse_bits(text + strlen(prefix), UINT16_MAX, partition)) return false;
    *partition += PARTITION_BY_INDEX;
    return true;
}

static bool parse_duration(const char *text, int64_t *milliseconds) {
    double value = 0;
    if (!setting_is_one_of(text, "off none never false no") &&
        !parse_quantity(text, time_units, &value))
        return false;
    *milliseconds = value > 0 && value < 1 ? 1 : (int64_t)value;
    return true;
}

static bool parse_switch(const char *text, bool *on) {
    *on = setting_is_one_of(text, "1 true yes on y");
    return *on || setting_is_one_of(text, "0 false no off n");
}

static bool parse_tristate(const char *text, enum tristate *state) {
    bool on, is_switch = parse_switch(text, &on);
    *state = !is_switch ? TRISTATE_AUTO : on ? TRISTATE_ON : TRISTATE_OFF;
    return is_switch || setting_is_one_of(text, "auto");
}

static bool parse_set(const char *text, const char *const *words, int *set) {
    int all = 0, named = 0;
    for (int i = 0; words[i]; i++) all |= 1 << i;
    if (setting_is_one_of(text, "all auto")) {
        *set = all;
        return true;
    }
    bool excluding = *text == '^';
    text += excluding;
    for (size_t length = 0; (length = next_item(&text, length));) {
        size_t caret = excluding && *text == '^';
        int index = find_word(words, text + caret, length - caret);
        if (index < 0) return false;
        named |= 1 << index;
    }
    *set = excluding ? all & ~named : named;
    return named && *set;
}

static bool parse_port(const char **text, int *port) {
    char *end;
    long value = strtol(*text, &end, 10);
    *text = end + strspn(end, SPACES);
    *port = (int)value;
    return value >= 1 && value <= UINT16_MAX;
}

static bool parse_ports(const char *text, int range[2]) {
    range[0] = range[1] = 0;
    if (setting_is_one_of(text, "any auto")) return true;
    if (!parse_port(&text, &range[0])) return false;
    range[1] = range[0];
    if (!*text) return true;
    text += *text == '-' || *text == ':';
    return parse_port(&text, &range[1]) && !*text && range[0] <= range[1];
}

bool setting_split_host_port(const char *text, char host[SETTING_TEXT_BYTES], int *port) {
    const char *colon = strrchr(text, ':');
    if (!colon) return false;
    int length = (int)(colon - text);
    int bracket = length > 2 && text[0] == '[' && colon[-1] == ']';
    snprintf(host, SETTING_TEXT_BYTES, "%.*s", length - 2 * bracket, text + bracket);
    const char *rest = colon + 1;
    return host[0] && !strpbrk(host, "[]/" SPACES) && parse_port(&rest, port) && !*rest;
}

bool setting_parse(const struct setting *setting, const char *text, void *field) {
    char host[SETTING_TEXT_BYTES];
    int port;
    switch (setting->type) {
    case SETTING_CHOICE:
        *(int *)field = find_word(setting->words, text, strlen(text));
        return *(int *)field >= 0;
    case SETTING_SET: return parse_set(text, setting->words, field);
    case SETTING_NUMBER: return parse_number(text, setting->automatic, field);
    case SETTING_FIELD:
        *(int *)field = -1;
        return setting_is_one_of(text, "auto -1") || parse_bits(text, setting->most, field);
    case SETTING_PARTITION: return parse_partition(text, field);
    case SETTING_SWITCH: return parse_switch(text, field);
    case SETTING_TRISTATE: return parse_tristate(text, field);
    case SETTING_DURATION: return parse_duration(text, field);
    case SETTING_DELAY:
        *(int64_t *)field = SETTING_FOREVER_MS;
        return setting_is_one_of(text, "forever inf infinite") || parse_duration(text, field);
    case SETTING_PORTS: return parse_ports(text, field);
    case SETTING_HOST_PORT:
        if (*text && !setting_split_host_port(text, host, &port)) return false;
        break;
    case SETTING_TEXT: break;
    }
    snprintf(field, SETTING_TEXT_BYTES, "%s", text);
    return true;
}

void setting_describe_values(const struct setting *setting, char *text, size_t bytes) {
    static const char *const descriptions[] = {
        [SETTING_CHOICE] = "one of",
        [SETTING_SET] = "a list, or ^ and a list to leave out, of",
        [SETTING_NUMBER] = "a whole number from 0, or auto",
        [SETTING_FIELD] = "a decimal or hexadecimal (0x) number from 0 to",
        [SETTING_PARTITION] =
            "a key such as 0x8001, an entry of the port's table such as index:1, or auto",
        [SETTING_SWITCH] = "1 or 0 (true or false, on or off, yes or no)",
        [SETTING_TRISTATE] = "1 or 0 (true or false, on or off, yes or no), or auto",
        [SETTING_DURATION] = "a time such as 500ms, 90s, 30min or 2h, or off",
        [SETTING_DELAY] = "a time such as 500ms, 90s, 30min or 2h, or off, or forever",
        [SETTING_PORTS] = "a range of ports such as 40000-40100, or any",
        [SETTING_HOST_PORT] = "host:port or [IPv6]:port",
        [SETTING_TEXT] = "text"};
    size_t used = snprintf(text, bytes, "%s", descriptions[setting->type]);
    if (setting->most) snprintf(text + used, bytes - used, " %d, or auto", setting->most);
    for (int i = 0; setting->words && setting->words[i] && used < bytes; i++)
        used += snprintf(text + used, bytes - used, "%s %s", i ? "," : "", setting->words[i]);
}

bool setting_accepts(const struct setting *setting, const char *text) {
    _Alignas(int64_t) char field[SETTING_TEXT_BYTES];
    return setting_parse(setting, text, field);
}

static bool item_matches(const char *item, size_t length, bool whole, const char *name, int port) {
    const char *colon = port ? memchr(item, ':', length) : NULL;
    /* NCCL's lists may have further fields, and then an empty port: mlx5_0::1. */
    if (colon && colon[1] != ':' && strtol(colon + 1, NULL, 10) != port) return false;
    if (colon) length = colon - item;
    return strncmp(item, name, length) == 0 && (!(whole || colon) || !name[length]);
}

bool setting_list_matches(const char *list, const char *name, int port) {
    bool excluding = *list == '^', whole = false, is_empty = true;
    for (size_t length = 0; (length = next_item(&list, length));) {
        size_t marks = strspn(list, "^=");
        whole |= memchr(list, '=', marks) != NULL;
        if (marks == length) continue;
        if (item_matches(list + marks, length - marks, whole, name, port)) return !excluding;
        is_empty = false;
    }
    return excluding || is_empty;
}
