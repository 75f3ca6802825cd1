# comm-topo, and the machines that the topology tests describe.

TOPO_TOOL := $(BUILD)/bin/comm-topo
TEST_MACHINES := $(BUILD)/tests/machines

all: $(TOPO_TOOL)

$(TOPO_TOOL): $(call objects_of,$(wildcard tools/comm-topo/*.c) tools/json_writer.c) $(INTERNAL_LIBRARY)
	$(call say,LINK)
	$(Q)$(LINK) $^ $(LIBRARY_LIBS) -o $@

$(TEST_MACHINES)/cube_mesh.xml: tests/topology/machines.py
	$(call say,GEN)
	$(Q)python3 $< $(@D)

$(TEST_MACHINES)/root: tests/topology/sysfs.py
	$(call say,GEN)
	$(Q)python3 $< $(@D)

$(TEST_MACHINES)/libnvidia-ml.so.1: tests/topology/nvml.c
	$(call say,CC)
	$(Q)$(CC) -shared -fPIC -Wl,-soname,$(@F) $< -o $@

$(patsubst %,$(BUILD)/tests/%_test,plan machines detection): \
	$(call objects_of,tests/topology/checks.c tests/topology/traffic.c)
$(BUILD)/tests/machines_test: $(BUILD)/obj/tools/comm-topo/overview.o | \
	$(addprefix $(TEST_MACHINES)/,cube_mesh.xml root)
$(BUILD)/tests/detection_test: | $(addprefix $(TEST_MACHINES)/,cube_mesh.xml root libnvidia-ml.so.1)

docs/topology.svg: $(TOPO_TOOL) $(TEST_MACHINES)/cube_mesh.xml
	$(TOPO_TOOL) --xml $(TEST_MACHINES)/cube_mesh.xml --svg >$@
