# Finds the CUDA toolkit.

NVCC ?= $(shell command -v nvcc || ls $${CUDA_HOME:-/usr/local/cuda}/bin/nvcc 2>/dev/null)
NVCC := $(NVCC)
CUDA ?= $(if $(NVCC),1,0)
