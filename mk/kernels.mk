# Compiles each file in kernels/ to a fat binary, which src/device/kernel_images.c embeds.

NVCC ?= $(shell command -v nvcc || ls $${CUDA_HOME:-/usr/local/cuda}/bin/nvcc 2>/dev/null)
NVCC := $(NVCC)
CUDA ?= $(if $(NVCC),1,0)

KERNEL_SOURCES := $(wildcard kernels/*.cu)
# With SHARED_KERNELS=1, as for a wheel, the binaries share one copy of the kernels; see python.mk.
KERNEL_LIBRARY := $(if $(SHARED_KERNELS),$(BUILD)/lib/libcomm-kernels-$(VERSION).so)
KERNEL_EMBEDDER := $(call objects_of,src/device/kernels.c src/device/kernel_images.c) $(KERNEL_LIBRARY)
NVTX_USER := $(call objects_of,src/device/ranges.c)

ifeq ($(CUDA),1)
local_archs = $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | \
	sed -n 's/^\([0-9]*\)\.\([0-9]\)$$/\1\2/p' | sort -nu)
# For a build that sees no GPU. Each adds minutes, so only the wheel asks for more.
COMMON_ARCHS ?= 80 90 100
common_archs = $(filter $(COMMON_ARCHS),$(subst sm_,,$(shell $(NVCC) --list-gpu-code)))
ARCHS ?= $(or $(local_archs),$(common_archs))
ARCHS := $(strip $(ARCHS))

# Without a GPU, `make test` compiles for one architecture, or keeps those that are built already.
built_archs = $(shell grep -osP 'sm_\K\d+' $(BUILD)/obj/kernels/choice)
TEST_ARCHS = COMMON_ARCHS="$(or $(built_archs),90)"

# Machine code for each architecture, and PTX of the last one for later GPUs.
GENCODE := $(foreach arch,$(ARCHS),-gencode arch=compute_$(arch),code=sm_$(arch)) \
	-gencode arch=compute_$(lastword $(ARCHS)),code=compute_$(lastword $(ARCHS))
KERNEL_TOOLKIT := $(shell $(NVCC) --version | sed -n 's/.*release \([0-9]*\)\..*/\1/p')
# The mode "size" saves a third. It needs driver 550, and a build with CUDA 12 must run on 525.
COMPRESSION := -Xfatbin -compress-all $(if $(filter-out 11 12,$(KERNEL_TOOLKIT)),--compress-mode size)
KERNEL_FLAGS := -std=c++17 -Ikernels -Isrc -Iinclude -fmad=false $(COMPRESSION) \
	$(if $(WERROR),-Werror all-warnings)
KERNEL_IMAGES := $(patsubst kernels/%.cu,$(BUILD)/obj/kernels/%.fatbin,$(KERNEL_SOURCES))

$(BUILD)/obj/kernels/%.fatbin: kernels/%.cu $(BUILD)/obj/kernels/choice
	$(call say,NVCC)
	$(Q)$(NVCC) $(KERNEL_FLAGS) $(GENCODE) $(NVCCFLAGS) -MMD -MP -MF $@.d -fatbin $< -o $@

$(KERNEL_EMBEDDER): $(KERNEL_IMAGES)
$(KERNEL_EMBEDDER): private PROJECT_CPPFLAGS += -DKERNEL_IMAGES='"$(BUILD)/obj/kernels"' \
	-DKERNEL_TOOLKIT=$(KERNEL_TOOLKIT)
$(NVTX_USER): private PROJECT_CPPFLAGS += -DKERNEL_IMAGES -idirafter $(dir $(realpath $(NVCC)))../include
KERNEL_NOTICE := kernels for $(addprefix sm_,$(ARCHS)), by CUDA $(KERNEL_TOOLKIT)
else ifeq ($(CUDA),sim)
$(KERNEL_EMBEDDER): private PROJECT_CPPFLAGS += -DKERNEL_PLACEHOLDER='"simulated"'
KERNEL_NOTICE := for the simulated GPUs of the tests only
else
KERNEL_NOTICE := host-only build ($(if $(NVCC),CUDA=0,nvcc was not found)): no GPU support
endif

# Changes only when the choice does, and then rebuilds what depends on it.
.PHONY: always
$(KERNEL_EMBEDDER) $(NVTX_USER): $(BUILD)/obj/kernels/choice
$(BUILD)/obj/kernels/choice: always
	@mkdir -p $(@D); echo '$(KERNEL_NOTICE)' | cmp -s - $@ || \
		{ echo 'libcomm: $(KERNEL_NOTICE)'; echo '$(KERNEL_NOTICE)' >$@; }

ifeq ($(CUDA),1)
$(BUILD)/tests/trace_test: | $(BUILD)/tests/libnvtx-spy.so
$(BUILD)/tests/libnvtx-spy.so: $(call objects_of,tests/communicator/nvtx_spy.c)
	$(call say,LINK)
	$(Q)$(LINK) -shared $< -o $@
endif

# The library embeds every file in kernels/. The folder changes when a file is added or removed.
$(KERNEL_EMBEDDER): kernels/.
$(KERNEL_EMBEDDER) $(BUILD)/lint/src/device/kernel_images.c.tidy: private PROJECT_CPPFLAGS += \
	'-DFOR_EACH_KERNEL_FILE(X)=$(patsubst kernels/%.cu,X(%),$(sort $(KERNEL_SOURCES)))'
