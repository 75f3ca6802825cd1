# The drop-in libnccl.so.2, and comm-run, which preloads it.

DROP_IN := $(BUILD)/lib/compat/libnccl.so.2
COMM_RUN := $(BUILD)/bin/comm-run

all: $(DROP_IN) $(COMM_RUN)

# It holds a hidden copy of libcomm, so the defaults that it sets reach no other user of libcomm.
$(DROP_IN): $(call objects_of,$(wildcard src/compat/*.c)) $(STATIC_LIBRARY)
	$(call say,LINK)
	$(Q)$(LINK) -shared -Wl,-soname,$(@F),-z,nodelete,--exclude-libs,ALL $^ $(LIBRARY_LIBS) -o $@

$(COMM_RUN): $(call objects_of,tools/comm-run.c)
	$(call say,LINK)
	$(Q)$(LINK) $^ -o $@

$(BUILD)/tests/nccl_test: $(DROP_IN)
$(BUILD)/tests/nccl_test: private LIBRARY_LIBS += $(DROP_IN) -Wl,-rpath,'$$ORIGIN/../lib/compat'
