# libcomm. Each part of the tree has its rules in mk/.
#
#   BUILD=dir        where outputs go (build)
#   CUDA=0           host-only build, as without nvcc
#   ARCHS="80 90"    GPU architectures (this machine's, else the common ones)
#   SANITIZE=thread  any -fsanitize= list; use a BUILD of its own
#   WERROR=1         warnings are errors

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

.PHONY: all clean
all:

$(BUILD)/obj/%.o: %.c
	$(call say,CC)
	$(Q)$(CC) $(PROJECT_CPPFLAGS) $(CPPFLAGS) $(PROJECT_CFLAGS) $(CFLAGS) -MMD -MP -c $< -o $@

FIRST_RULES := mk/kernels.mk mk/library.mk
include $(FIRST_RULES) $(filter-out $(FIRST_RULES),$(sort $(wildcard mk/*.mk)))
-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)

clean:
	rm -rf $(BUILD) bench/*_perf
