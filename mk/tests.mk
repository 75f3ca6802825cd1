# Test programs: tests/NAME_test.c becomes $(BUILD)/tests/NAME_test, with tests/support/ linked in.

TEST_PROGRAMS := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/*_test.c))
TEST_SUPPORT := $(BUILD)/obj/libtest_support.a

.PHONY: test-programs
test-programs: $(TEST_PROGRAMS)

$(TEST_SUPPORT): $(call objects_of,$(wildcard tests/support/*.c))
	$(call say,AR)
	$(Q)rm -f $@ && $(AR) qcs $@ $^

$(BUILD)/tests/%_test: $(BUILD)/obj/tests/%_test.o $(TEST_SUPPORT) $(INTERNAL_LIBRARY)
	$(call say,LINK)
	$(Q)$(LINK) $(filter %.o,$^) $(filter %.a,$^) -lcmocka $(LIBRARY_LIBS) -o $@

# cmocka passes every test a state that few of them need.
$(BUILD)/obj/tests/%_test.o: WARNINGS += -Wno-unused-parameter
