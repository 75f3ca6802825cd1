# comm-topo, the machines that the topology tests describe, and the check of real hardware.

TOPO_TOOL := $(BUILD)/bin/comm-topo
TEST_MACHINES := $(BUILD)/tests/machines

all: $(TOPO_TOOL)

$(TOPO_TOOL): $(call objects_of,$(wildcard tools/comm-topo/*.c)) $(INTERNAL_LIBRARY)
	$(call say,LINK)
	$(Q)$(LINK) $^ $(LIBRARY_LIBS) -o $@

$(TEST_MACHINES)/cube_mesh.xml: tests/topology/machines.py
	$(call say,GEN)
	$(Q)python3 $< $(@D)

test-programs: $(TOPO_TOOL) $(TEST_MACHINES)/cube_mesh.xml

docs/topology.svg: $(TOPO_TOOL) $(TEST_MACHINES)/cube_mesh.xml
	$(TOPO_TOOL) --xml $(TEST_MACHINES)/cube_mesh.xml --svg >$@
