# Checks of the kernels that need a toolkit but no GPU.

ifeq ($(CUDA),1)
# Leaves beside each image the PTX that it was made from, for tests/engine/ptx_test.sh.
$(KERNEL_IMAGES): private KERNEL_FLAGS += --keep --keep-dir $(@D)

# make check-architectures [NVCC=another/bin/nvcc] [CHECKED_ARCHS="75 90"]: compiles the kernels for
# every architecture from sm_75 on, and checks their PTX. It takes minutes for each.
CHECKED_ARCHS ?= $(shell $(NVCC) --list-gpu-code | sed -n 's/^sm_\([0-9]*\)$$/\1/p' | sort -n | \
	sed -n '/^75$$/,$$p')
toolkit_release = $(shell $(NVCC) --version | sed -n 's/.*release \([0-9.]*\),.*/\1/p')

.PHONY: check-architectures check-ptx
check-architectures:
	@for arch in $(CHECKED_ARCHS); do \
		$(MAKE) --no-print-directory check-ptx WERROR=1 ARCHS=$$arch \
			BUILD=$(BUILD)/cuda-$(toolkit_release)/sm_$$arch || exit; \
	done

check-ptx: $(KERNEL_IMAGES) $(BUILD)/obj/tests/engine/device_header_kernels.fatbin
	$(Q)export BUILD=$(BUILD) NVCC=$(NVCC); tests/engine/ptx_test.sh && tests/device/cuda_driver_test.sh
endif
