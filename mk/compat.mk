# The drop-in libnccl.so.2, and comm-run, which preloads it.

DROP_IN := $(BUILD)/lib/compat/libnccl.so.2
COMM_RUN := $(BUILD)/bin/comm-run

DROP_IN_ALIAS := $(BUILD)/lib/compat/libnccl.so

all: $(DROP_IN) $(DROP_IN_ALIAS) $(COMM_RUN)

# It holds a hidden copy of libcomm, so the defaults that it sets reach no other user of libcomm.
$(DROP_IN): $(call objects_of,$(wildcard src/compat/*.c)) $(STATIC_LIBRARY)
	$(call say,LINK)
	$(Q)$(LINK) -shared -Wl,-soname,$(@F),-z,nodelete,--exclude-libs,ALL $^ $(LIBRARY_LIBS) -o $@

# An empty library that needs the drop-in; see src/compat/settings.c.
$(DROP_IN_ALIAS): $(DROP_IN)
	$(call say,LINK)
	$(Q)$(LINK) -shared -Wl,-soname,$(@F),-rpath,'$$ORIGIN',--no-as-needed $< -o $@

$(COMM_RUN): $(call objects_of,tools/comm-run.c)
	$(call say,LINK)
	$(Q)$(LINK) $^ -o $@

$(BUILD)/tests/nccl_test: $(DROP_IN) $(DROP_IN_ALIAS)
$(BUILD)/tests/nccl_test: private LIBRARY_LIBS += $(DROP_IN) -Wl,-rpath,'$$ORIGIN/../lib/compat'
