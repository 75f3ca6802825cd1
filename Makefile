# libcomm. Each part of the tree has its rules in mk/, and `make help` lists targets and variables.

BUILD ?= build
CFLAGS ?= -O2 -g
MAKEFLAGS += --no-builtin-rules
.DELETE_ON_ERROR:
.SECONDARY:

version_part = $(shell sed -n 's/^.define COMM_VERSION_$(1) //p' include/comm.h)
VERSION_MAJOR := $(call version_part,MAJOR)
VERSION := $(VERSION_MAJOR).$(call version_part,MINOR).$(call version_part,PATCH)

WARNINGS := -Wall -Wextra -Wshadow -Wformat=2 -Wundef $(if $(WERROR),-Werror)
SANITIZER_FLAGS := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all -fno-omit-frame-pointer)
PROJECT_CPPFLAGS := -D_GNU_SOURCE -Iinclude -Isrc
# Fused multiply-add stays off so that both engines round alike.
PROJECT_CFLAGS = -std=c11 $(WARNINGS) -Wstrict-prototypes -Wmissing-prototypes -pthread -fPIC \
	-fvisibility=hidden -ffp-contract=off $(SANITIZER_FLAGS)
LINK = $(CC) -pthread $(SANITIZER_FLAGS) $(LDFLAGS)

objects_of = $(patsubst %.c,$(BUILD)/obj/%.o,$(1))
say = @printf '  %-5s %s\n' $(1) $@; mkdir -p $(@D)
Q := $(if $(V),,@)

.PHONY: all clean help
all:

# Nothing is compiled before the headers have been found, so that no long job delays the error.
HEADERS_FOUND := $(BUILD)/obj/headers-found
$(BUILD)/obj/kernels/choice: | $(HEADERS_FOUND)
$(HEADERS_FOUND):
	$(Q)scripts/check-headers $(CC) $(CPPFLAGS) $(CFLAGS)
	$(Q)mkdir -p $(@D) && touch $@

$(BUILD)/obj/%.o: %.c | $(HEADERS_FOUND)
	$(call say,CC)
	$(Q)$(CC) $(PROJECT_CPPFLAGS) $(CPPFLAGS) $(PROJECT_CFLAGS) $(CFLAGS) -MMD -MP -c $< -o $@

FIRST_RULES := mk/kernels.mk mk/library.mk
include $(FIRST_RULES) $(filter-out $(FIRST_RULES),$(sort $(wildcard mk/*.mk)))
-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)

clean:
	rm -rf $(BUILD) bench/*_perf

define HELP
Targets
  all                  Builds the libraries, the drop-in, the tools, the benchmarks and the
                       Python module. This is the default.
  run                  Builds, and runs a checked all-reduce benchmark.
  install, uninstall   Copy the build to PREFIX, and remove it from there.
  wheel                Builds a manylinux wheel in BUILD/dist.
  dist                 Packs the latest commit as a source archive.
  examples             Builds the programs in examples/.
  hardware-check       Checks this machine's GPUs, links and NICs.
  test                 Builds and runs every test, or those named in TESTS.
  sim                  Builds the simulated GPUs of the tests.
  lint                 Checks the formatting, and runs the static analysers.
  check-architectures  Compiles the kernels for every GPU architecture.
  fuzzers              Builds the fuzzers.
  settings-manual      Regenerates the manual's tables of settings.
  version              Prints the version.
  clean                Removes BUILD.
Of these, run, test, lint and wheel first install any missing packages with apt.

Variables
  BUILD=dir            Where outputs go (build).
  PREFIX=dir           Where to install (/usr/local). DESTDIR is put before it.
  CUDA=0               Builds for host memory only, as without nvcc.
  ARCHS="80 90"        GPU architectures (this machine's, or else the common ones).
  SANITIZE=thread      Any -fsanitize= list. Give it a BUILD of its own.
  WERROR=1             Makes warnings errors.
  V=1                  Prints each command.
endef

help:
	@$(info $(HELP)):
