# The example plug-in, and what the network tests need besides their own programs.

EXAMPLE_PLUGIN := $(BUILD)/examples/checksum_transport.so
FAULTY_PLUGIN := $(BUILD)/tests/transport/net/faulty_transport.so
# These need namespaces or a guest around them, so a script starts them.
NETWORK_PROGRAMS := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/transport/net/*_test.c))

all: $(EXAMPLE_PLUGIN)

$(EXAMPLE_PLUGIN) $(FAULTY_PLUGIN): $(BUILD)/%.so: $(BUILD)/obj/%.o
	$(call say,LINK)
	$(Q)$(LINK) -shared $< -ldl -o $@

$(BUILD)/tests/transport_test $(BUILD)/tests/selection_test \
		$(BUILD)/tests/network_config_test: | $(EXAMPLE_PLUGIN) $(FAULTY_PLUGIN)

# An NCCL plug-in over the emulated NIC for each interface version, and one that is too old.
STRICT_PLUGINS := $(patsubst %,$(BUILD)/tests/transport/net/libnccl-net-strict%.so,5 6 7 8 9 10 11 12)
$(STRICT_PLUGINS): $(BUILD)/tests/transport/net/libnccl-net-strict%.so: \
		$(addprefix tests/transport/net/strict_plugin,.c .h) src/transport/net/nccl_plugin/abi.h | $(HOST_WIRE)
	$(call say,CC)
	$(Q)$(CC) $(PROJECT_CPPFLAGS) $(PROJECT_CFLAGS) $(CFLAGS) -O0 $(LDFLAGS) -DVERSION=$* -shared $< \
		-ldl -o $@

$(BUILD)/tests/transport_test: | $(HOST_WIRE)
$(patsubst %,$(BUILD)/tests/%_test,nccl_link selection network_config gpu_network network_lines small_stages suspension many_links moe): \
	| $(STRICT_PLUGINS)

$(BUILD)/tests/nccl_link_test: $(BUILD)/obj/tests/transport/net/plugin_pair.o

FAKE_VERBS := $(BUILD)/tests/transport/net/libibverbs.so.1
$(FAKE_VERBS): $(call objects_of,$(wildcard tests/transport/net/fake_verbs*.c))
	$(call say,LINK)
	$(Q)$(LINK) -shared -Wl,-soname,$(@F),-Bsymbolic $^ -ldl -o $@

$(patsubst %,$(BUILD)/tests/%_test,fabrics transport network_config gpu_network moe) \
		$(BUILD)/tests/transport/net/membership_test: \
	$(BUILD)/obj/tests/transport/net/fabric.o | $(FAKE_VERBS)

test-programs: $(NETWORK_PROGRAMS)
$(NETWORK_PROGRAMS): $(BUILD)/%: $(BUILD)/obj/%.o

$(BUILD)/fuzz/tcp: $(BUILD)/obj/fuzz/src/transport/net/tcp/link.o
$(BUILD)/fuzz/tcp: private FUZZ_FLAGS += -Wl,--wrap=recvmsg

$(BUILD)/tests/pxn_test: $(BUILD)/obj/tests/transport/net/fabric.o | $(FAKE_VERBS) $(STRICT_PLUGINS) \
	$(BUILD)/tests/machines/cube_mesh.xml
