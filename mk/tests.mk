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
