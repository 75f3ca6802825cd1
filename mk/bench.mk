# The benchmarks. One driver serves the collectives, and takes its collective from the name it is
# called by. Each bench/NAME_perf.c is a program of its own, with that driver's launch code.

BENCH_DRIVER := $(BUILD)/bench/allreduce_perf
BENCH_SIBLINGS := $(addsuffix _perf,allgather reduce broadcast reducescatter alltoall sendrecv put)
BENCH_OBJECTS := $(call objects_of,$(filter-out %/mpi_module.c,$(wildcard bench/driver/*.c)) \
	tools/json_writer.c)
BENCH_OTHERS := $(patsubst %.c,$(BUILD)/%,$(wildcard bench/*_perf.c))
BENCH_FATBIN := $(BUILD)/obj/bench/driver/kernels.fatbin

MPICC ?= $(shell command -v mpicc)
MPICC := $(MPICC)
BENCH_MPI_MODULE := $(if $(MPICC),$(BUILD)/bench/comm-perf-mpi.so)
HOST_WIRE := $(BUILD)/bench/libnccl-net-model-host.so
GPU_WIRE := $(if $(filter 1,$(CUDA)),$(addprefix $(BUILD)/bench/,libnccl-net-model.so model-nic))
BENCH_MODULES := $(BENCH_MPI_MODULE) $(HOST_WIRE) $(GPU_WIRE)
BENCH_PROGRAMS := $(BENCH_DRIVER) $(BENCH_SIBLINGS:%=$(BUILD)/bench/%) $(BENCH_OTHERS) $(BENCH_MODULES)

.PHONY: bench run
all: bench
bench: $(BENCH_PROGRAMS)
ifeq ($(SANITIZE),)
	$(Q)ln -sfr $(BENCH_DRIVER) $(BENCH_OTHERS) bench/
	$(Q)for name in $(BENCH_SIBLINGS); do ln -sf $(notdir $(BENCH_DRIVER)) bench/$$name; done
endif

# A rank for each GPU. One GPU gets two threads, since processes on it would need MPS.
RUN_GPUS = $(if $(filter 1,$(CUDA)),$(shell nvidia-smi -L 2>/dev/null | grep -c ^GPU),0)
run_flags = $(if $(filter 0,$(1)),--ranks 2,$(if $(filter 1,$(1)),-t 2,--ranks $(1)))

# A make of its own builds, so that it finds what was just installed. Without a GPU it spares the
# minutes that kernels take, in a folder of its own, so that `make` still builds them.
RUN_BUILD = $(if $(filter 10,$(CUDA)$(RUN_GPUS)),$(BUILD)/host CUDA=0,$(BUILD))
run:
	@scripts/install-packages run
	@$(MAKE) --no-print-directory $(if $(filter -j%,$(MAKEFLAGS)),,-j$(shell nproc)) all \
		BUILD=$(RUN_BUILD)
	$(firstword $(RUN_BUILD))/bench/allreduce_perf $(call run_flags,$(RUN_GPUS)) -b 8 -e 128M -f 4

# The MPI module lies beside the driver. The old kind of search path also holds for a dlopen that a
# sanitizer intercepts.
BENCH_LINK = $(LINK) $^ -Wl,--disable-new-dtags,-rpath,'$$ORIGIN' $(LIBRARY_LIBS) -o $@

$(BENCH_DRIVER): $(BENCH_OBJECTS) $(INTERNAL_LIBRARY)
	$(call say,LINK)
	$(Q)$(BENCH_LINK)

$(BENCH_OTHERS): $(BUILD)/%: $(BUILD)/obj/%.o $(filter-out %/main.o,$(BENCH_OBJECTS)) $(INTERNAL_LIBRARY)
	$(call say,LINK)
	$(Q)$(BENCH_LINK)

# comm-tune is in bin, and finds the MPI module with the benchmarks, in a build or an installation.
TUNE_TOOL := $(BUILD)/bin/comm-tune
TUNE_OBJECTS := $(call objects_of,$(wildcard bench/tune/*.c)) $(filter-out %/main.o,$(BENCH_OBJECTS))
all: $(TUNE_TOOL)

$(TUNE_TOOL): $(TUNE_OBJECTS) $(INTERNAL_LIBRARY)
	$(call say,LINK)
	$(Q)$(BENCH_LINK) -Wl,-rpath,'$$ORIGIN/../bench:$$ORIGIN/../libexec/libcomm'

# FLAGS are comm-tune's, and LAUNCH starts it on several hosts. Jobs do not read the file in BUILD.
.PHONY: hardware-check
hardware-check: all
	$(LAUNCH) $(abspath $(TUNE_TOOL)) --tuning-file $(abspath $(BUILD))/tuning.conf \
		--json $(abspath $(BUILD))/hardware-check.json $(if $(SIZE),-e $(SIZE)) $(FLAGS)

$(BENCH_SIBLINGS:%=$(BUILD)/bench/%): | $(BENCH_DRIVER)
	$(Q)ln -sf $(notdir $(BENCH_DRIVER)) $@

$(BUILD)/bench/comm-perf-mpi.so: $(addprefix bench/driver/,mpi_module.c mpi_module.h call.h)
	$(call say,MPICC)
	$(Q)$(MPICC) $(PROJECT_CPPFLAGS) $(PROJECT_CFLAGS) $(CFLAGS) $(LDFLAGS) -shared $< -o $@

# The emulated NIC, a network plug-in, in one build for host memory and one for GPU memory too.
WIRE_OBJECTS := $(call objects_of,$(addprefix bench/model-wire/,plugin.c fabric.c process.c))

$(HOST_WIRE): $(WIRE_OBJECTS) $(BUILD)/obj/bench/model-wire/no_gpu.o
	$(call say,LINK)
	$(Q)$(LINK) -shared $^ -o $@

$(BUILD)/obj/bench/driver/device.o: $(BUILD)/obj/kernels/choice
ifeq ($(CUDA),1)
$(BUILD)/obj/bench/driver/device.o: $(BENCH_FATBIN)
$(BUILD)/obj/bench/driver/device.o: private PROJECT_CPPFLAGS += -DBENCH_FATBIN='"$(BENCH_FATBIN)"'

$(BENCH_FATBIN): bench/driver/kernels.cu $(BUILD)/obj/kernels/choice
	$(call say,NVCC)
	$(Q)$(NVCC) $(KERNEL_FLAGS) $(GENCODE) -MMD -MP -MF $@.d -fatbin $< -o $@

# nvcc builds the C files as well, since it knows where cuda.h is.
WIRE_NVCC = $(NVCC) -O2 $(PROJECT_CPPFLAGS) $(GENCODE) $(if $(WERROR),-Werror all-warnings) \
	$(addprefix -Xcompiler=,-fPIC -fvisibility=hidden -Wall -Wextra $(if $(WERROR),-Werror)) \
	$(filter %.o %.c %.cu,$^) -lcuda -o $@
$(GPU_WIRE): $(wildcard bench/model-wire/*.h) $(BUILD)/obj/kernels/choice

$(BUILD)/bench/libnccl-net-model.so: $(WIRE_OBJECTS) bench/model-wire/gpu.c
	$(call say,NVCC)
	$(Q)$(WIRE_NVCC) -shared -cudart none

$(BUILD)/bench/model-nic: $(BUILD)/obj/bench/model-wire/process.o \
		$(addprefix bench/model-wire/,nic.c engine.cu)
	$(call say,NVCC)
	$(Q)$(WIRE_NVCC)
endif

# The driver over a library with planted faults, to show that it notices them.
test-programs: $(BUILD)/tests/faulty_perf
$(BUILD)/tests/faulty_perf: $(BUILD)/obj/tests/bench/faults.o $(BENCH_OBJECTS) $(INTERNAL_LIBRARY)
	$(call say,LINK)
	$(Q)$(BENCH_LINK) $(patsubst %,-Xlinker --wrap=comm_%,all_reduce all_gather)

test-programs: $(BUILD)/tests/faulty_tune
$(BUILD)/tests/faulty_tune: $(BUILD)/obj/tests/bench/faults.o $(TUNE_OBJECTS) $(INTERNAL_LIBRARY)
	$(call say,LINK)
	$(Q)$(BENCH_LINK) $(patsubst %,-Xlinker --wrap=comm_%,all_reduce all_gather)

$(BUILD)/tests/rules_test: $(call objects_of,bench/tune/rules.c) $(filter-out %/main.o,$(BENCH_OBJECTS))
$(BUILD)/tests/verdict_test: $(call objects_of,bench/tune/health.c bench/driver/fatal.c)

test-programs: $(BUILD)/tests/faulty_norm_perf
$(BUILD)/tests/faulty_norm_perf: $(call objects_of,tests/bench/norm_faults.c bench/allreduce_norm_perf.c) \
		$(filter-out %/main.o,$(BENCH_OBJECTS)) $(INTERNAL_LIBRARY)
	$(call say,LINK)
	$(Q)$(BENCH_LINK) -Xlinker --wrap=comm_all_reduce_norm

test-programs: $(BUILD)/tests/faulty_moe_perf
$(BUILD)/tests/faulty_moe_perf: $(call objects_of,tests/bench/moe_faults.c bench/moe_perf.c) \
		$(filter-out %/main.o,$(BENCH_OBJECTS)) $(INTERNAL_LIBRARY)
	$(call say,LINK)
	$(Q)$(BENCH_LINK) $(patsubst %,-Xlinker --wrap=%,comm_moe_combine comm_moe_dispatch \
		comm_all_to_all contender_wait)
