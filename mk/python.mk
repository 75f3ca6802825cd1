# The Python package, and make wheel.

# What a wheel holds: the module, in a folder that is also laid out as an installation.
# PYTHONPATH=$(BUILD)/python imports it from the build.
PYTHON_PACKAGE := $(BUILD)/python/libcomm
PYTHON_SOURCES := $(wildcard python/libcomm/*.py python/libcomm/py.typed)
TORCH_SOURCES := $(wildcard python/libcomm/torch/*.py)
# The emulated NIC for GPU memory is left out, since NVIDIA's runtime is linked into it.
PYTHON_BENCHMARKS := $(BENCH_DRIVER) $(BENCH_OTHERS) $(filter-out $(GPU_WIRE),$(BENCH_MODULES))
SONAME := libcomm.so.$(VERSION_MAJOR)

.PHONY: python-package wheel
all: python-package
python-package: $(PYTHON_PACKAGE)/py.typed

# A wheel cannot hold symbolic links. So libcomm.so is a linker script, and the benchmark driver's
# other names are a list.
$(PYTHON_PACKAGE)/py.typed: $(PYTHON_SOURCES) $(TORCH_SOURCES) $(wildcard include/*.h include/comm/*.h) \
		$(SHARED_LIBRARY) $(DROP_IN) $(DROP_IN_ALIAS) $(TOOLS) $(PYTHON_BENCHMARKS) $(BUILD)/packaging/comm.pc
	@printf '  %-5s %s\n' COPY $(@D)
	$(Q)rm -rf $(@D)
	$(Q)install -D -t $(@D)/bin $(TOOLS)
	$(Q)install -D -m 644 -t $(@D)/include $(wildcard include/*.h)
	$(Q)install -D -m 644 -t $(@D)/include/comm $(wildcard include/comm/*.h)
	$(Q)install -D $(SHARED_LIBRARY) $(@D)/lib/$(SONAME)
	$(if $(KERNEL_LIBRARY),$(Q)install -t $(@D)/lib $(KERNEL_LIBRARY))
	$(Q)echo 'INPUT($(SONAME))' >$(@D)/lib/libcomm.so
	$(Q)install -D -t $(@D)/lib/libcomm $(DROP_IN) $(DROP_IN_ALIAS)
	$(Q)install -D -m 644 -t $(@D)/lib/pkgconfig $(BUILD)/packaging/comm.pc
	$(Q)install -D -t $(@D)/libexec/libcomm $(PYTHON_BENCHMARKS)
	$(Q)printf '%s\n' $(BENCH_SIBLINGS) >$(@D)/libexec/libcomm/$(notdir $(BENCH_DRIVER)).names
	$(Q)install -D -m 644 -t $(@D)/torch $(TORCH_SOURCES)
	$(Q)install -m 644 -t $(@D) $(PYTHON_SOURCES)

# The kernels are most of a binary, and six copies would take a wheel past PyPI's limit of 100 MB.
# The symbols carry the release as their version, so two releases can be loaded in one process.
ifdef SHARED_KERNELS
$(KERNEL_LIBRARY): src/device/kernel_images.c src/device/kernel_images.h
	$(call say,LINK)
	$(Q)$(LINK) $(PROJECT_CPPFLAGS) $(CPPFLAGS) $(PROJECT_CFLAGS) $(CFLAGS) -fvisibility=default \
		-shared -Wl,-soname,$(@F),--default-symver $< -o $@

# The arguments are some binaries, and the path from their folder in the package to its lib/.
define share_kernels
$(1): $(KERNEL_LIBRARY)
$(1): private LINK += -Wl,-rpath,'$$$$ORIGIN/$(2)'
endef
$(eval $(call share_kernels,$(SHARED_LIBRARY).$(VERSION),.))
$(eval $(call share_kernels,$(DROP_IN),..))
$(eval $(call share_kernels,$(TUNE_TOOL),../lib))
$(eval $(call share_kernels,$(BENCH_DRIVER) $(BENCH_OTHERS),../../lib))
endif

WHEEL := $(BUILD)/wheel
WHEEL_TOOLS := $(abspath $(WHEEL))/tools/bin
WHEEL_DEPENDENCIES := $(abspath $(WHEEL))/dependencies
WHEEL_SOURCES ?= $(WHEEL)/sources

# A make of its own builds, so that it finds what was just installed. auditwheel gives the wheel the
# oldest tag that its binaries allow. It has nothing to bundle, since hwloc and expat are linked in.
wheel:
	@scripts/install-packages wheel
	+$(Q)$(MAKE) --no-print-directory $(WHEEL_TOOLS)/auditwheel $(WHEEL_DEPENDENCIES)/licenses
	$(Q)rm -rf $(WHEEL)/untagged
	$(Q)env -u MAKEFLAGS LIBCOMM_BUILD=$(WHEEL) LIBCOMM_DEPENDENCIES=$(WHEEL_DEPENDENCIES) \
		$(WHEEL_TOOLS)/pip wheel --verbose --disable-pip-version-check -w $(WHEEL)/untagged .
	$(Q)PATH="$(WHEEL_TOOLS):$$PATH" auditwheel repair -w $(BUILD)/dist $(WHEEL)/untagged/*.whl

$(WHEEL_TOOLS)/auditwheel: packaging/requirements.txt
	@echo "Installing auditwheel into $(dir $(@D))"
	$(Q)python3 -m venv $(dir $(@D)) && $(@D)/pip install --quiet --disable-pip-version-check -r $<
	$(Q)touch $@

$(WHEEL_DEPENDENCIES)/licenses: packaging/build-dependencies
	@echo "Building hwloc and expat in $(@D)"
	$(Q)rm -rf $(@D) $(addprefix $(WHEEL)/,bin lib bench) && $< $(@D) $(WHEEL_SOURCES)
