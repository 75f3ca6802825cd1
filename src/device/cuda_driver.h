/* The CUDA driver's functions, loaded from libcuda.so.1 at run time.
 *
 * The declarations are our own, so the host code builds without a toolkit and runs without a
 * driver. A test compares them with cuda.h. */
#ifndef COMM_DEVICE_CUDA_DRIVER_H
#define COMM_DEVICE_CUDA_DRIVER_H

#include "comm.h"
#include <stdbool.h>
#include <stdint.h>

typedef struct CUctx_st *cuda_context_t;
typedef struct CUmod_st *cuda_module_t;
typedef struct CUfunc_st *cuda_function_t;
typedef struct CUevent_st *cuda_event_t;
typedef struct CUgraph_st *cuda_graph_t;
typedef struct CUgraphNode_st *cuda_graph_node_t;
typedef struct CUgraphExec_st *cuda_graph_exec_t;
typedef struct CUuserObject_st *cuda_user_object_t;
typedef unsigned long long cuda_allocation_t;

/* X(our name, cuda.h's name, value) */
#define CUDA_CONSTANTS(X)                                                                          \
    X(CUDA_OK, CUDA_SUCCESS, 0)                                                                    \
    X(CUDA_OUT_OF_MEMORY, CUDA_ERROR_OUT_OF_MEMORY, 2)                                             \
    X(CUDA_NO_DEVICE, CUDA_ERROR_NO_DEVICE, 100)                                                   \
    X(CUDA_NO_BINARY, CUDA_ERROR_NO_BINARY_FOR_GPU, 209)                                           \
    X(CUDA_NO_COMPILER, CUDA_ERROR_JIT_COMPILER_NOT_FOUND, 221)                                    \
    X(CUDA_NEWER_PTX, CUDA_ERROR_UNSUPPORTED_PTX_VERSION, 222)                                     \
    X(CUDA_COMPILER_DISABLED, CUDA_ERROR_JIT_COMPILATION_DISABLED, 223)                            \
    X(CUDA_NOT_READY, CUDA_ERROR_NOT_READY, 600)                                                   \
    X(CUDA_SYSTEM_NOT_READY, CUDA_ERROR_SYSTEM_NOT_READY, 802)                                     \
    X(CUDA_NOT_IN_CAPTURE, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, 900)                             \
    X(CUDA_MULTIPROCESSORS, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16)                          \
    X(CUDA_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)                     \
    X(CUDA_CAPABILITY_MINOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)                     \
    X(CUDA_PAGEABLE_ACCESS, CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS, 88)                        \
    X(CUDA_HOST_POINTERS, CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, 91)         \
    X(CUDA_VIRTUAL_MEMORY, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 102)           \
    X(CUDA_SHAREABLE_MEMORY, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, 103) \
    X(CUDA_RDMA_MEMORY, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, 110)          \
    X(CUDA_RDMA_ORDERING, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING, 118)                \
    X(CUDA_ORDERED_FOR_OWNER, CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER, 100)                       \
    X(CUDA_DMA_BUF, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, 124)                                    \
    X(CUDA_AFFINITY_MULTIPROCESSORS, CU_EXEC_AFFINITY_TYPE_SM_COUNT, 0)                            \
    X(CUDA_POINTER_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2)                               \
    X(CUDA_POINTER_ON_DEVICE, CU_POINTER_ATTRIBUTE_DEVICE_POINTER, 3)                              \
    X(CUDA_POINTER_BUFFER_ID, CU_POINTER_ATTRIBUTE_BUFFER_ID, 7)                                   \
    X(CUDA_POINTER_IS_MANAGED, CU_POINTER_ATTRIBUTE_IS_MANAGED, 8)                                 \
    X(CUDA_MEMORY_DEVICE, CU_MEMORYTYPE_DEVICE, 2)                                                 \
    X(CUDA_FUNCTION_REGISTERS, CU_FUNC_ATTRIBUTE_NUM_REGS, 4)                                      \
    X(CUDA_FUNCTION_PTX_VERSION, CU_FUNC_ATTRIBUTE_PTX_VERSION, 5)                                 \
    X(CUDA_LAUNCH_OVERLAP, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 6)               \
    X(CUDA_STREAM_NON_BLOCKING, CU_STREAM_NON_BLOCKING, 1)                                         \
    X(CUDA_EVENT_NO_TIMING, CU_EVENT_DISABLE_TIMING, 2)                                            \
    X(CUDA_EVENT_WAIT_EXTERNAL, CU_EVENT_WAIT_EXTERNAL, 1)                                         \
    X(CUDA_CAPTURE_NONE, CU_STREAM_CAPTURE_STATUS_NONE, 0)                                         \
    X(CUDA_CAPTURE_ACTIVE, CU_STREAM_CAPTURE_STATUS_ACTIVE, 1)                                     \
    X(CUDA_CAPTURE_THREAD_LOCAL, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, 1)                           \
    X(CUDA_CAPTURE_RELAXED, CU_STREAM_CAPTURE_MODE_RELAXED, 2)                                     \
    X(CUDA_WAIT_AT_LEAST, CU_STREAM_WAIT_VALUE_GEQ, 0)                                             \
    X(CUDA_HOST_PORTABLE, CU_MEMHOSTREGISTER_PORTABLE, 1)                                          \
    X(CUDA_HOST_MAPPED, CU_MEMHOSTREGISTER_DEVICEMAP, 2)                                           \
    X(CUDA_HOST_ALLOCATE_MAPPED, CU_MEMHOSTALLOC_DEVICEMAP, 2)                                     \
    X(CUDA_ALLOCATION_PINNED, CU_MEM_ALLOCATION_TYPE_PINNED, 1)                                    \
    X(CUDA_HANDLE_DESCRIPTOR, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 1)                         \
    X(CUDA_LOCATION_DEVICE, CU_MEM_LOCATION_TYPE_DEVICE, 1)                                        \
    X(CUDA_ACCESS_READ_WRITE, CU_MEM_ACCESS_FLAGS_PROT_READWRITE, 3)                               \
    X(CUDA_RANGE_DMA_BUF, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 1)                                  \
    X(CUDA_USER_OBJECT_NO_SYNC, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC, 1)                              \
    X(CUDA_USER_OBJECT_MOVE, CU_GRAPH_USER_OBJECT_MOVE, 1)

/* From CUDA 12.4, as is all that is called "later" here. */
#define CUDA_LATER_CONSTANTS(X)                                                                    \
    X(CUDA_MULTICAST, CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED, 132)                                \
    X(CUDA_MULTICAST_LEAST_GRANULARITY, CU_MULTICAST_GRANULARITY_MINIMUM, 0)                       \
    X(CUDA_RESOURCE_MULTIPROCESSORS, CU_DEV_RESOURCE_TYPE_SM, 1)                                   \
    X(CUDA_FABRIC_MEMORY, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED, 128)                   \
    X(CUDA_HANDLE_FABRIC, CU_MEM_HANDLE_TYPE_FABRIC, 8)

/* CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE, from CUDA 12.8. */
enum { CUDA_DMA_BUF_OVER_PCIE = 1 };

#define CUDA_DECLARE_CONSTANT(ours, theirs, value) ours = (value),
enum { CUDA_CONSTANTS(CUDA_DECLARE_CONSTANT) CUDA_LATER_CONSTANTS(CUDA_DECLARE_CONSTANT) };

struct cuda_affinity { /* CUexecAffinityParam */
    int type;
    unsigned multiprocessors;
};

struct cuda_resource { /* CUdevResource */
    int type;
    unsigned char internal[92];
    unsigned multiprocessors;
    unsigned char more[44];
};

struct cuda_allocation_properties { /* CUmemAllocationProp */
    int type, handle_types, location_type, device;
    void *windows_only;
    unsigned char compression, rdma_capable;
    unsigned short usage;
    unsigned char reserved[4];
};

struct cuda_fabric_handle { /* CUmemFabricHandle */
    unsigned char data[64];
};

struct cuda_access { /* CUmemAccessDesc */
    int location_type, device, flags;
};

struct cuda_multicast_properties { /* CUmulticastObjectProp */
    unsigned devices;
    size_t bytes;
    unsigned long long handle_types, flags;
};

struct cuda_launch_attribute { /* CUlaunchAttribute */
    int id;
    union {
        int enabled;
        uint64_t padding[8];
    } value;
};

struct cuda_launch { /* CUlaunchConfig */
    unsigned grid[3], block[3], shared_bytes;
    comm_stream_t stream;
    struct cuda_launch_attribute *attributes;
    unsigned attribute_count;
};

/* X(our name, the driver's symbol, parameters). Device addresses are pointers here, which the
 * 64-bit calling conventions pass as they pass a CUdeviceptr. All are in CUDA 12.0. */
// clang-format off
#define CUDA_FUNCTIONS(X)                                                                          \
    X(init, cuInit, unsigned)                                                                      \
    X(driver_version, cuDriverGetVersion, int *)                                                   \
    X(error_string, cuGetErrorString, int, const char **)                                          \
    X(device_count, cuDeviceGetCount, int *)                                                       \
    X(device_attribute, cuDeviceGetAttribute, int *, int, int)                                     \
    X(device_name, cuDeviceGetName, char *, int, int)                                              \
    X(device_uuid, cuDeviceGetUuid_v2, void *, int)                                                \
    X(device_bus_id, cuDeviceGetPCIBusId, char *, int, int)                                        \
    X(device_can_access_peer, cuDeviceCanAccessPeer, int *, int, int)                              \
    X(primary_retain, cuDevicePrimaryCtxRetain, cuda_context_t *, int)                             \
    X(primary_release, cuDevicePrimaryCtxRelease_v2, int)                                          \
    X(context_get, cuCtxGetCurrent, cuda_context_t *)                                              \
    X(context_set, cuCtxSetCurrent, cuda_context_t)                                                \
    X(context_device, cuCtxGetDevice, int *)                                                       \
    X(context_synchronize, cuCtxSynchronize, void)                                                 \
    X(context_id, cuCtxGetId, cuda_context_t, unsigned long long *)                                \
    X(context_affinity, cuCtxGetExecAffinity, struct cuda_affinity *, int)                         \
    X(module_load, cuModuleLoadData, cuda_module_t *, const void *)                                \
    X(module_unload, cuModuleUnload, cuda_module_t)                                                \
    X(module_function, cuModuleGetFunction, cuda_function_t *, cuda_module_t, const char *)        \
    X(function_attribute, cuFuncGetAttribute, int *, int, cuda_function_t)                         \
    X(launch, cuLaunchKernel, cuda_function_t, unsigned, unsigned, unsigned, unsigned, unsigned,   \
      unsigned, unsigned, comm_stream_t, void **, void **)                                         \
    X(launch_with, cuLaunchKernelEx, const struct cuda_launch *, cuda_function_t, void **,         \
      void **)                                                                                     \
    X(pointer_attributes, cuPointerGetAttributes, unsigned, const int *, void **, const void *)    \
    X(memory_info, cuMemGetInfo_v2, size_t *, size_t *)                                            \
    X(allocate, cuMemAlloc_v2, void **, size_t)                                                    \
    X(free, cuMemFree_v2, void *)                                                                  \
    X(allocate_async, cuMemAllocAsync, void **, size_t, comm_stream_t)                             \
    X(free_async, cuMemFreeAsync, void *, comm_stream_t)                                           \
    X(copy_async, cuMemcpyAsync, void *, const void *, size_t, comm_stream_t)                      \
    X(fill_async, cuMemsetD8Async, void *, unsigned char, size_t, comm_stream_t)                   \
    X(host_allocate, cuMemHostAlloc, void **, size_t, unsigned)                                    \
    X(host_free, cuMemFreeHost, void *)                                                            \
    X(host_register, cuMemHostRegister_v2, void *, size_t, unsigned)                               \
    X(host_unregister, cuMemHostUnregister, void *)                                                \
    X(host_device_pointer, cuMemHostGetDevicePointer_v2, void **, void *, unsigned)                \
    X(granularity, cuMemGetAllocationGranularity, size_t *,                                        \
      const struct cuda_allocation_properties *, int)                                              \
    X(create, cuMemCreate, cuda_allocation_t *, size_t, const struct cuda_allocation_properties *, \
      unsigned long long)                                                                          \
    X(release, cuMemRelease, cuda_allocation_t)                                                    \
    X(retain, cuMemRetainAllocationHandle, cuda_allocation_t *, void *)                            \
    X(allocation_properties, cuMemGetAllocationPropertiesFromHandle,                               \
      struct cuda_allocation_properties *, cuda_allocation_t)                                      \
    X(address_range, cuMemGetAddressRange_v2, void **, size_t *, void *)                           \
    X(reserve, cuMemAddressReserve, void **, size_t, size_t, void *, unsigned long long)           \
    X(unreserve, cuMemAddressFree, void *, size_t)                                                 \
    X(map, cuMemMap, void *, size_t, size_t, cuda_allocation_t, unsigned long long)                \
    X(unmap, cuMemUnmap, void *, size_t)                                                           \
    X(set_access, cuMemSetAccess, void *, size_t, const struct cuda_access *, size_t)              \
    X(export_handle, cuMemExportToShareableHandle, void *, cuda_allocation_t, int,                 \
      unsigned long long)                                                                          \
    X(import_handle, cuMemImportFromShareableHandle, cuda_allocation_t *, void *, int)             \
    X(export_range, cuMemGetHandleForAddressRange, void *, void *, size_t, int,                    \
      unsigned long long)                                                                          \
    X(stream_create, cuStreamCreate, comm_stream_t *, unsigned)                                    \
    X(stream_destroy, cuStreamDestroy_v2, comm_stream_t)                                           \
    X(stream_id, cuStreamGetId, comm_stream_t, unsigned long long *)                               \
    X(stream_query, cuStreamQuery, comm_stream_t)                                                  \
    X(stream_synchronize, cuStreamSynchronize, comm_stream_t)                                      \
    X(stream_wait_event, cuStreamWaitEvent, comm_stream_t, cuda_event_t, unsigned)                 \
    X(stream_wait_value, cuStreamWaitValue32_v2, comm_stream_t, void *, uint32_t, unsigned)        \
    X(event_create, cuEventCreate, cuda_event_t *, unsigned)                                       \
    X(event_destroy, cuEventDestroy_v2, cuda_event_t)                                              \
    X(event_record, cuEventRecord, cuda_event_t, comm_stream_t)                                    \
    X(event_query, cuEventQuery, cuda_event_t)                                                     \
    X(capture_info, cuStreamGetCaptureInfo_v2, comm_stream_t, int *, uint64_t *, cuda_graph_t *,   \
      const cuda_graph_node_t **, size_t *)                                                        \
    X(capture_exchange_mode, cuThreadExchangeStreamCaptureMode, int *)                             \
    X(capture_begin, cuStreamBeginCapture_v2, comm_stream_t, int)                                  \
    X(capture_end, cuStreamEndCapture, comm_stream_t, cuda_graph_t *)                              \
    X(graph_add_event_record, cuGraphAddEventRecordNode, cuda_graph_node_t *, cuda_graph_t,        \
      const cuda_graph_node_t *, size_t, cuda_event_t)                                             \
    X(graph_add_edges, cuGraphAddDependencies, cuda_graph_t, const cuda_graph_node_t *,            \
      const cuda_graph_node_t *, size_t)                                                           \
    X(graph_remove_edges, cuGraphRemoveDependencies, cuda_graph_t, const cuda_graph_node_t *,      \
      const cuda_graph_node_t *, size_t)                                                           \
    X(graph_instantiate, cuGraphInstantiateWithFlags, cuda_graph_exec_t *, cuda_graph_t,           \
      unsigned long long)                                                                          \
    X(graph_launch, cuGraphLaunch, cuda_graph_exec_t, comm_stream_t)                               \
    X(graph_destroy, cuGraphDestroy, cuda_graph_t)                                                 \
    X(graph_exec_destroy, cuGraphExecDestroy, cuda_graph_exec_t)                                   \
    X(user_object_create, cuUserObjectCreate, cuda_user_object_t *, void *, void (*)(void *),      \
      unsigned, unsigned)                                                                          \
    X(user_object_release, cuUserObjectRelease, cuda_user_object_t, unsigned)                      \
    X(graph_retain_user_object, cuGraphRetainUserObject, cuda_graph_t, cuda_user_object_t,         \
      unsigned, unsigned)

/* NULL where the driver lacks them. */
#define CUDA_LATER_FUNCTIONS(X)                                                                    \
    X(multicast_granularity, cuMulticastGetGranularity, size_t *,                                  \
      const struct cuda_multicast_properties *, int)                                               \
    X(multicast_create, cuMulticastCreate, cuda_allocation_t *,                                    \
      const struct cuda_multicast_properties *)                                                    \
    X(multicast_add_device, cuMulticastAddDevice, cuda_allocation_t, int)                          \
    X(multicast_bind, cuMulticastBindMem, cuda_allocation_t, size_t, cuda_allocation_t, size_t,    \
      size_t, unsigned long long)                                                                  \
    X(context_resource, cuCtxGetDevResource, cuda_context_t, struct cuda_resource *, int)
// clang-format on

// NOLINTNEXTLINE(bugprone-macro-parentheses): `name` is a declarator
#define CUDA_DECLARE_FUNCTION(name, symbol, ...) int (*name)(__VA_ARGS__);
struct cuda_driver {
    CUDA_FUNCTIONS(CUDA_DECLARE_FUNCTION)
    CUDA_LATER_FUNCTIONS(CUDA_DECLARE_FUNCTION)
};

/* Usable once cuda_load has found a device. */
extern struct cuda_driver cuda;

/* Loads and initialises the driver, once. A machine without a driver or a GPU has no devices; a
 * driver that is too old or fails to start is an error. */
comm_result_t cuda_load(int *device_count);

/* Sets the error for a driver call that returned `status`. */
__attribute__((cold)) void cuda_describe(int status, const char *call);

static inline comm_result_t cuda_check(int status, const char *call) {
    if (status == CUDA_OK) return COMM_SUCCESS;
    cuda_describe(status, call);
    return COMM_ERROR_CUDA;
}

#define CUDA_CALL(name, ...) cuda_check(cuda.name(__VA_ARGS__), #name)
#define CUDA_TRY(name, ...) COMM_TRY(CUDA_CALL(name, __VA_ARGS__))

#endif
