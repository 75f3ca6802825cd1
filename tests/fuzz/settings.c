/* Any text as the value of every setting, as a device list and as a setting's name. */
#include "base/settings.h"
#include "base/error.h"
#include "base/log.h"
#include "fuzzer.h"
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t bytes) {
    char *text = strndup((const char *)input, bytes);
    log_set_level(LOG_NONE);
    for (const struct setting *setting = settings_table; setting->name; setting++) {
        struct settings settings = {0};
        if (settings_parse(&settings, setting, text) != COMM_SUCCESS) {
            require(strstr(error_message(), setting->name) != NULL);
            continue;
        }
        require(settings.timeout_ms >= 0 && settings.max_blocks >= 0 && settings.algorithm >= 0);
        require(settings.port_range[0] <= settings.port_range[1] && settings.port_range[1] < 65536);
    }
    setting_list_matches(text, "mlx5_0", (int)(bytes % 3));
    settings_set_default(text, NULL);
    free(text);
    return 0;
}
