/* The table of settings and the parsers of their values, from which the manual is also made. */
#ifndef COMM_BASE_SETTINGS_TABLE_H
#define COMM_BASE_SETTINGS_TABLE_H

#include "base/settings.h"

enum setting_type {
    SETTING_CHOICE, /* int: an index into `words` */
    SETTING_SET,    /* int: a bit for each of `words` */
    SETTING_NUMBER, /* int: `automatic` for "auto" */
    SETTING_FIELD,  /* int, up to `most`, or -1: a packet's field, which people also write in hex */
    SETTING_PARTITION, /* int: a key, PARTITION_BY_INDEX and an index, or -1 */
    SETTING_SWITCH,    /* bool */
    SETTING_TRISTATE,  /* a switch, or auto */
    SETTING_DURATION,  /* int64_t, in milliseconds */
    SETTING_DELAY,     /* a duration, or SETTING_FOREVER_MS */
    SETTING_PORTS,     /* int[2] */
    SETTING_HOST_PORT, /* text that settings_split_host_port accepts */
    SETTING_TEXT
};

struct setting {
    const char *name;
    size_t offset; /* in struct settings */
    const char *built_in;
    enum setting_type type;
    int automatic, most;
    const char *const *words; /* ends with NULL */
    const char *help;
};

/* Ends with a NULL name. */
extern const struct setting settings_table[];

/* Stores `text` in the setting's field, or names the setting and what it accepts. */
comm_result_t settings_parse(struct settings *settings, const struct setting *setting,
                             const char *text);

void settings_describe_values(const struct setting *setting, char *text, size_t bytes);

/* In any case. `names` has spaces or commas between them. */
bool settings_is_one_of(const char *text, const char *names);

#endif
