#include "variant.h"
#include "environment.h"
#include "fatal.h"
#include "library.h"
#include "number.h"
#include <ctype.h>
#include <stdio.h>
#include <string.h>

static const struct library *find_library(const char *name) {
    static const struct library *const all[] = {&library_comm,  &library_nccl,      &library_mpi,
                                                &library_empty, &library_zero_copy, &library_pcie};
    for (size_t i = 0; i < sizeof all / sizeof(void *); i++)
        if (strcmp(name, all[i]->name) == 0) return all[i];
    fatal(STATUS_USAGE, "--compare: '%s' is none of nccl, mpi, empty-kernel, zero-copy, pcie",
          name);
}

/* A column's label is short: a setting appears by its value alone if that value is a word. */
static void extend_label(struct variant *variant, const char *word) {
    size_t used = strlen(variant->label);
    snprintf(variant->label + used, sizeof variant->label - used, "%s%s", used ? "," : "", word);
}

static void parse_word(struct variant *variant, char *word) {
    char *value = strchr(word, '=');
    if (strcmp(word, "registered") == 0 || strcmp(word, "windows") == 0) {
        variant->registered = true;
        variant->has_windows = *word == 'w';
        extend_label(variant, variant->has_windows ? "win" : "reg");
        return;
    }
    if (!value && variant->setting_count > 0) { /* the comma was inside a value: shm,tcp */
        const char *last = variant->settings[variant->setting_count - 1].value;
        if (last + strlen(last) + 1 == word) {
            word[-1] = ',';
            return;
        }
    }
    if (!value || value == word)
        fatal(STATUS_USAGE, "'%s' is none of NAME=VALUE, registered, windows, offset=N, hosts=N",
              word);
    const char *unprefixed = isupper(*word) && strchr(word, '_') ? strchr(word, '_') + 1 : word;
    extend_label(variant, isalpha(value[1]) ? value + 1 : unprefixed);
    *value++ = '\0';
    if (strcmp(word, "offset") == 0)
        variant->offset = number_parse(word, value, 0, MAX_OFFSET);
    else if (strcmp(word, "hosts") == 0)
        variant->hosts = number_parse(word, value, 1, MAX_WORKERS);
    else if (variant->setting_count < MAX_SETTINGS)
        variant->settings[variant->setting_count++] = (struct setting){word, value};
    else
        fatal(STATUS_USAGE, "'%s' has more than %d settings", variant->name, MAX_SETTINGS);
}

void variant_parse(struct variant *variant, const char *text) {
    snprintf(variant->name, sizeof variant->name, "%s", text);
    if (strcmp(variant->name, text) != 0) fatal(STATUS_USAGE, "'%.40s...' is too long", text);
    memcpy(variant->words, variant->name, sizeof variant->words);
    char *rest = variant->words;
    variant->library = find_library(strsep(&rest, ","));
    if (variant->library != &library_comm || !rest) extend_label(variant, variant->library->name);
    while (rest) parse_word(variant, strsep(&rest, ","));
}

/* Gives the index of the first setting from `index` on that NCCL reads only once. */
static int next_read_once(const struct variant *variant, int index) {
    while (index < variant->setting_count &&
           environment_is_read_again(variant->settings[index].name))
        index++;
    return index;
}

bool variant_can_share_nccl(const struct variant *left, const struct variant *right) {
    int i = next_read_once(left, 0), j = next_read_once(right, 0);
    for (; i < left->setting_count && j < right->setting_count;
         i = next_read_once(left, i + 1), j = next_read_once(right, j + 1))
        if (strcmp(left->settings[i].name, right->settings[j].name) != 0 ||
            strcmp(left->settings[i].value, right->settings[j].value) != 0)
            return false;
    return i == left->setting_count && j == right->setting_count && left->hosts == right->hosts;
}
