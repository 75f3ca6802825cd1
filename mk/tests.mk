# Test programs: tests/NAME_test.c becomes $(BUILD)/tests/NAME_test, with tests/support/ linked in.

TEST_PROGRAMS := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/*_test.c))
TEST_SUPPORT := $(BUILD)/obj/libtest_support.a

.PHONY: test test-programs
test-programs: $(TEST_PROGRAMS)

# A make of its own builds, so that it finds what was just installed. TESTS="a b" picks tests.
test:
	@scripts/install-packages test
	@$(MAKE) --no-print-directory $(if $(filter -j%,$(MAKEFLAGS)),,-j$(shell nproc)) all test-programs
	@BUILD=$(BUILD) SANITIZE=$(SANITIZE) tests/run $(TESTS)

$(TEST_SUPPORT): $(call objects_of,$(wildcard tests/support/*.c))
	$(call say,AR)
	$(Q)rm -f $@ && $(AR) qcs $@ $^

$(BUILD)/tests/%_test: $(BUILD)/obj/tests/%_test.o $(TEST_SUPPORT) $(INTERNAL_LIBRARY)
	$(call say,LINK)
	$(Q)$(LINK) $(filter %.o,$^) $(filter %.a,$^) -lcmocka $(LIBRARY_LIBS) -o $@

# cmocka passes every test a state that few of them need.
$(BUILD)/obj/tests/%_test.o: WARNINGS += -Wno-unused-parameter
