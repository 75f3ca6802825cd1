# The example programs, as far as this machine has mpicc and the CUDA toolkit.

EXAMPLES_CUDA_HOME := $(if $(NVCC),$(abspath $(dir $(realpath $(NVCC)))..))
GPU_EXAMPLES := $(if $(NVCC),multi_gpu $(if $(MPICC),mpi_gpu))
EXAMPLES := recover $(GPU_EXAMPLES) $(if $(MPICC),mpi_host)

.PHONY: examples
examples: $(EXAMPLES:%=$(BUILD)/examples/%) $(if $(filter 1,$(CUDA)),$(BUILD)/examples/ring_sum)
test-programs: examples $(GPU_EXAMPLES:%=$(BUILD)/tests/simulated_%)

EXAMPLE_BUILD = $(if $(filter mpi_%,$*),$(MPICC),$(CC)) -std=c11 -pthread -Iinclude $(WARNINGS) \
	$(EXAMPLES_CUDA_HOME:%=-isystem %/include) $(SANITIZER_FLAGS) $(CFLAGS) $(LDFLAGS) \
	$(filter-out %.h,$^) -o $@

$(EXAMPLES:%=$(BUILD)/examples/%): $(BUILD)/examples/%: examples/%.c examples/check.h $(SHARED_LIBRARY)
	$(call say,LINK)
	$(Q)$(EXAMPLE_BUILD) -Wl,-rpath,'$$ORIGIN/../lib' \
		$(if $(filter %_gpu,$*),-L$(EXAMPLES_CUDA_HOME)/lib64 -lcudart_static -ldl -lrt)

$(BUILD)/tests/simulated_%: examples/%.c examples/check.h tests/bench/runtime.c $(INTERNAL_LIBRARY)
	$(call say,LINK)
	$(Q)$(EXAMPLE_BUILD) -Isrc $(LIBRARY_LIBS)

$(BUILD)/examples/ring_sum: examples/ring_sum.cu examples/check.h $(wildcard include/*.h include/*/*.h) \
		$(SHARED_LIBRARY)
	$(call say,NVCC)
	$(Q)$(NVCC) -Iinclude $(GENCODE) $(if $(WERROR),-Werror all-warnings) $< -o $@ \
		-L$(BUILD)/lib -lcomm -Xlinker -rpath,'$$ORIGIN/../lib'
