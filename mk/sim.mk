# The simulated GPUs: a libcuda.so.1 for tests, which runs the kernels' source on the CPU.

SIM_LIBRARY := $(BUILD)/tests/sim/libcuda.so.1
SIM_SOURCES := $(wildcard tests/sim/*.cpp tests/sim/*.cu tests/engine/*.cu kernels/*.cu bench/driver/*.cu)

# The simulator is the same in every build, so one build can take its objects from another.
SIM_OBJECTS ?= $(BUILD)/obj/sim

# The simulator itself is never sanitized, since the sanitizers cannot follow its fibres. The flags
# are GCC's.
SIM_COMPILE = g++ -std=c++17 $(PROJECT_CPPFLAGS) -Itests/sim $(WARNINGS) -Wno-unknown-pragmas \
	-pthread -fPIC -fvisibility=hidden -mtls-dialect=gnu2 -fcf-protection=none -ffp-contract=off \
	-fno-strict-aliasing -MMD -MP
# Makes every plain access call the checks in tests/sim/access.cpp.
SIM_CHECK_ACCESSES := -fsanitize=kernel-address --param asan-instrumentation-with-call-threshold=0 \
	--param asan-stack=0 --param asan-globals=0

.PHONY: sim
sim: $(SIM_LIBRARY)

# The fibres switch with x86-64 instructions.
ifeq ($(shell uname -m),x86_64)
test-programs: $(SIM_LIBRARY)
endif

$(SIM_OBJECTS)/%.cpp.o: %.cpp
	$(call say,CXX)
	$(Q)$(SIM_COMPILE) -O2 -g1 -c $< -o $@

$(SIM_OBJECTS)/%.cu.o: %.cu
	$(call say,CXX)
	$(Q)$(SIM_COMPILE) -O1 -g1 -fno-exceptions $(SIM_CHECK_ACCESSES) -x c++ -c $< -o $@

$(SIM_LIBRARY): $(SIM_SOURCES:%=$(SIM_OBJECTS)/%.o)
	$(call say,LINK)
	$(Q)g++ -shared -pthread -Wl,-soname,$(@F),-z,now,-z,nodelete,-z,defs $^ -o $@
	$(Q)ln -sf $(@F) $(@D)/libnvidia-ml.so.1
