# The drop-in libnccl.so.2, and comm-run, which preloads it.

DROP_IN := $(BUILD)/lib/compat/libnccl.so.2
COMM_RUN := $(BUILD)/bin/comm-run

DROP_IN_ALIAS := $(BUILD)/lib/compat/libnccl.so

all: $(DROP_IN) $(DROP_IN_ALIAS) $(COMM_RUN)

# It holds a hidden copy of libcomm, so the defaults that it sets reach no other user of libcomm.
$(DROP_IN): $(call objects_of,$(wildcard src/compat/*.c)) $(INTERNAL_LIBRARY)
	$(call say,LINK)
	$(Q)$(LINK) -shared -Wl,-soname,$(@F),-z,nodelete,--exclude-libs,ALL $^ $(LIBRARY_LIBS) -o $@

# An empty library that needs the drop-in; see src/compat/alias.c.
$(DROP_IN_ALIAS): $(DROP_IN)
	$(call say,LINK)
	$(Q)$(LINK) -shared -Wl,-soname,$(@F),-rpath,'$$ORIGIN',--no-as-needed $< -o $@

$(COMM_RUN): $(call objects_of,tools/comm-run.c)
	$(call say,LINK)
	$(Q)$(LINK) $^ -o $@

DROP_IN_TESTS := $(patsubst %,$(BUILD)/tests/%_test,nccl nccl_safety nccl_window nccl_device)
$(DROP_IN_TESTS): $(DROP_IN) $(DROP_IN_ALIAS)
$(DROP_IN_TESTS): private LIBRARY_LIBS += $(DROP_IN) -Wl,-rpath,'$$ORIGIN/../lib/compat'
