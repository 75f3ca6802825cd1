# comm-status, the manual of settings, injected allocation failures, and the fuzzers.

STATUS_TOOL := $(BUILD)/bin/comm-status

all: $(STATUS_TOOL)

$(STATUS_TOOL): $(call objects_of,$(wildcard tools/comm-status/*.c) tools/json_writer.c) $(INTERNAL_LIBRARY)
	$(call say,LINK)
	$(Q)$(LINK) $^ -lm -o $@

$(patsubst %,$(BUILD)/tests/%_test,status nan waits): | $(STATUS_TOOL)

$(BUILD)/tests/status_test: $(call objects_of,tests/control/status_jobs.c)
$(BUILD)/tests/lateness_test: $(call objects_of,tools/comm-status/lateness.c)
$(BUILD)/tests/lateness_test: private LIBRARY_LIBS += -lm

.PHONY: settings-manual
settings-manual: $(BUILD)/tests/settings_test $(BUILD)/tests/nccl_variables_test
	$< --manual > docs/settings.md
	$(lastword $^) --manual

$(BUILD)/tests/exhaustion_test: LDFLAGS += -Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=mmap

# tests/fuzz/NAME.c becomes $(BUILD)/fuzz/NAME. libFuzzer needs clang.
FUZZ_CC ?= clang
FUZZ_FLAGS := -std=c11 -O1 -g1 -pthread -fno-sanitize-recover=all
FUZZERS := $(patsubst tests/%.c,$(BUILD)/%,$(wildcard tests/fuzz/*.c))
FUZZED_SOURCES := $(filter src/control/% src/base/%,$(LIBRARY_SOURCES))

.PHONY: fuzzers
fuzzers: $(FUZZERS)

$(BUILD)/obj/fuzz/%.o: %.c
	$(call say,CC)
	$(Q)$(FUZZ_CC) $(PROJECT_CPPFLAGS) $(FUZZ_FLAGS) -fsanitize=fuzzer-no-link,address,undefined \
		-MMD -MP -c $< -o $@

$(BUILD)/fuzz/%: $(BUILD)/obj/fuzz/tests/fuzz/%.o $(FUZZED_SOURCES:%.c=$(BUILD)/obj/fuzz/%.o)
	$(call say,LINK)
	$(Q)$(FUZZ_CC) $(FUZZ_FLAGS) -fsanitize=fuzzer,address,undefined $^ -o $@
