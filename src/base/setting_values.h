/* Parses the values of settings as people type them: in any case, with stray spaces, and with or
 * without units. */
#ifndef COMM_BASE_SETTING_VALUES_H
#define COMM_BASE_SETTING_VALUES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { SETTING_TEXT_BYTES = 512 };

/* The duration "forever". A time may be added to it without overflow. */
#define SETTING_FOREVER_MS (INT64_MAX / 2)

enum tristate { TRISTATE_OFF, TRISTATE_ON, TRISTATE_AUTO };

/* A partition is a key, or this number plus an index into a port's table of keys. */
enum { PARTITION_BY_INDEX = 1 << 16 };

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
    SETTING_HOST_PORT, /* text that setting_split_host_port accepts */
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

/* Stores `text`, which has no spaces around it, in `field`, which has the setting's type. False if
 * the value is not valid. */
bool setting_parse(const struct setting *setting, const char *text, void *field);

/* Whether setting_parse would accept `text`. */
bool setting_accepts(const struct setting *setting, const char *text);

/* Says in words which values the setting accepts. */
void setting_describe_values(const struct setting *setting, char *text, size_t bytes);

/* Whether `text` is one of `names`, in any case. The names have spaces or commas between them. */
bool setting_is_one_of(const char *text, const char *names);

/* Whether a device passes a list such as "eth,ib" (prefixes), "=eth0" (whole names), "^docker"
 * (all but) or "mlx5_0:1" (with a port; pass 0 for a device without ports). "" passes all. */
bool setting_list_matches(const char *list, const char *name, int port);

/* Splits "host:port" or "[IPv6]:port". False if `text` is neither. */
bool setting_split_host_port(const char *text, char host[SETTING_TEXT_BYTES], int *port);

#endif
