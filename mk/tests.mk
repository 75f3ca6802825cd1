# Test programs: tests/FOLDER/NAME_test.c becomes $(BUILD)/tests/NAME_test, with tests/support/.

TEST_SOURCES := $(wildcard tests/*/*_test.c)
program_of = $(BUILD)/tests/$(basename $(notdir $(1)))
TEST_PROGRAMS := $(foreach source,$(TEST_SOURCES),$(call program_of,$(source)))
TEST_SUPPORT := $(BUILD)/obj/libtest_support.a

.PHONY: test test-build test-programs
test-programs: $(TEST_PROGRAMS)

# TESTS="a b" picks tests.
test: test-build
	@BUILD=$(BUILD) SANITIZE=$(SANITIZE) tests/run $(TESTS)

# A make of its own builds, so that it finds what was just installed.
test-build:
	@scripts/install-packages test
	@$(MAKE) --no-print-directory $(if $(filter -j%,$(MAKEFLAGS)),,-j$(shell nproc)) $(TEST_ARCHS) \
		all test-programs

$(TEST_SUPPORT): $(call objects_of,$(wildcard tests/support/*.c))
	$(call say,AR)
	$(Q)rm -f $@ && $(AR) qcs $@ $^

$(foreach source,$(TEST_SOURCES),$(eval $(call program_of,$(source)): $(call objects_of,$(source))))

$(BUILD)/tests/%_test: $(TEST_SUPPORT) $(INTERNAL_LIBRARY)
	$(call say,LINK)
	$(Q)$(LINK) $(filter %.o,$^) $(filter %.a,$^) -lcmocka $(LIBRARY_LIBS) -o $@

# cmocka passes every test a state that few of them need.
$(BUILD)/obj/tests/%_test.o: WARNINGS += -Wno-unused-parameter
$(BUILD)/obj/tests/%.o: private PROJECT_CPPFLAGS += -Itests

# The tests' own kernels. The simulator has them built in.
DEVICE_HEADER_FATBIN := $(BUILD)/obj/tests/engine/device_header_kernels.fatbin
COMPARE_FATBIN := $(BUILD)/obj/tests/engine/compare_kernel.fatbin
$(BUILD)/obj/tests/engine/device_header_test.o $(BUILD)/obj/tests/api/norm_test.o: \
	$(BUILD)/obj/kernels/choice
ifeq ($(CUDA),1)
$(BUILD)/obj/tests/engine/device_header_test.o: $(DEVICE_HEADER_FATBIN)
$(BUILD)/obj/tests/engine/device_header_test.o: private PROJECT_CPPFLAGS += \
	-DFATBIN='"$(DEVICE_HEADER_FATBIN)"'
$(BUILD)/obj/tests/api/norm_test.o: $(COMPARE_FATBIN)
$(BUILD)/obj/tests/api/norm_test.o: private PROJECT_CPPFLAGS += -DFATBIN='"$(COMPARE_FATBIN)"'

$(DEVICE_HEADER_FATBIN) $(COMPARE_FATBIN): $(BUILD)/obj/%.fatbin: %.cu $(BUILD)/obj/kernels/choice
	$(call say,NVCC)
	$(Q)$(NVCC) $(KERNEL_FLAGS) $(GENCODE) --keep --keep-dir $(@D) -MMD -MP -MF $@.d -fatbin $< -o $@
endif

$(BUILD)/tests/gpu_network_test: private LDFLAGS += -Wl,--wrap=ppoll
