// Compiles only if the seam's constants, structs and parameter lists agree with cuda.h.

// Makes cuda.h declare each version of a function under the name that the driver exports.
#define __CUDA_API_VERSION_INTERNAL // NOLINT(bugprone-reserved-identifier)
#include <cstddef>
#include <cuda.h>
#include <type_traits>

#include "device/cuda_driver.h"

template <typename Type>
constexpr bool is_number = std::is_integral_v<Type> || std::is_enum_v<Type>;

template <typename Ours, typename Theirs>
constexpr bool same_to_the_caller() {
    using std::is_pointer_v, std::is_same_v, std::remove_cv_t, std::remove_pointer_t;
    if constexpr (is_same_v<Ours, Theirs>) return true;
    if constexpr (is_number<Ours> && is_number<Theirs>) return sizeof(Ours) == sizeof(Theirs);
    if constexpr (is_pointer_v<Ours>) {
        using Target = remove_cv_t<remove_pointer_t<Ours>>;
        if constexpr (std::is_void_v<Target>)
            return is_pointer_v<Theirs> || is_same_v<Theirs, CUdeviceptr>;
        else if constexpr (is_pointer_v<Theirs>)
            return same_to_the_caller<Target, remove_cv_t<remove_pointer_t<Theirs>>>();
    }
    return false;
}

#define SAME_STRUCT(ours, theirs)                                                                  \
    static_assert(sizeof(ours) == sizeof(theirs), #ours " differs from " #theirs);                 \
    template <>                                                                                    \
    constexpr bool same_to_the_caller<ours, theirs>() {                                            \
        return true;                                                                               \
    }

#define SAME_FIELD(ours, our_field, theirs, their_field)                                           \
    static_assert(offsetof(ours, our_field) == offsetof(theirs, their_field) &&                    \
                      sizeof(ours::our_field) == sizeof(theirs{}.their_field),                     \
                  #our_field " differs from " #their_field);

SAME_STRUCT(cuda_allocation_properties, CUmemAllocationProp)
#define SAME_PROPERTY(ours, theirs)                                                                \
    SAME_FIELD(cuda_allocation_properties, ours, CUmemAllocationProp, theirs)
SAME_PROPERTY(type, type)
SAME_PROPERTY(handle_types, requestedHandleTypes)
SAME_PROPERTY(location_type, location.type)
SAME_PROPERTY(device, location.id)
SAME_PROPERTY(windows_only, win32HandleMetaData)
SAME_PROPERTY(compression, allocFlags.compressionType)
SAME_PROPERTY(rdma_capable, allocFlags.gpuDirectRDMACapable)
SAME_PROPERTY(usage, allocFlags.usage)

SAME_STRUCT(cuda_access, CUmemAccessDesc)
SAME_FIELD(cuda_access, location_type, CUmemAccessDesc, location.type)
SAME_FIELD(cuda_access, device, CUmemAccessDesc, location.id)
SAME_FIELD(cuda_access, flags, CUmemAccessDesc, flags)

SAME_STRUCT(cuda_affinity, CUexecAffinityParam)
SAME_FIELD(cuda_affinity, multiprocessors, CUexecAffinityParam, param.smCount.val)

SAME_STRUCT(cuda_launch_attribute, CUlaunchAttribute)
SAME_FIELD(cuda_launch_attribute, id, CUlaunchAttribute, id)
SAME_FIELD(cuda_launch_attribute, value, CUlaunchAttribute, value)

SAME_STRUCT(cuda_launch, CUlaunchConfig)
SAME_FIELD(cuda_launch, grid[0], CUlaunchConfig, gridDimX)
SAME_FIELD(cuda_launch, block[0], CUlaunchConfig, blockDimX)
SAME_FIELD(cuda_launch, shared_bytes, CUlaunchConfig, sharedMemBytes)
SAME_FIELD(cuda_launch, stream, CUlaunchConfig, hStream)
SAME_FIELD(cuda_launch, attributes, CUlaunchConfig, attrs)
SAME_FIELD(cuda_launch, attribute_count, CUlaunchConfig, numAttrs)

#define SAME_CONSTANT(ours, theirs, value)                                                         \
    static_assert(int(ours) == int(theirs), #ours " differs from " #theirs);
CUDA_CONSTANTS(SAME_CONSTANT)

template <typename... Ours, typename... Theirs>
constexpr bool same_parameters(int (*)(Ours...), CUresult (*)(Theirs...)) {
    if constexpr (sizeof...(Ours) == sizeof...(Theirs))
        return (same_to_the_caller<Ours, Theirs>() && ...);
    return false;
}

#define SAME_FUNCTION(name, symbol, ...)                                                           \
    static_assert(same_parameters(decltype(cuda.name){}, decltype(&(symbol)){}),                   \
                  #name " differs from " #symbol);
CUDA_FUNCTIONS(SAME_FUNCTION)

#if CUDA_VERSION >= 12040
SAME_STRUCT(cuda_fabric_handle, CUmemFabricHandle)
SAME_STRUCT(cuda_resource, CUdevResource)
SAME_FIELD(cuda_resource, multiprocessors, CUdevResource, sm.smCount)
SAME_STRUCT(cuda_multicast_properties, CUmulticastObjectProp)
SAME_FIELD(cuda_multicast_properties, devices, CUmulticastObjectProp, numDevices)
SAME_FIELD(cuda_multicast_properties, bytes, CUmulticastObjectProp, size)
SAME_FIELD(cuda_multicast_properties, handle_types, CUmulticastObjectProp, handleTypes)
CUDA_LATER_CONSTANTS(SAME_CONSTANT)
CUDA_LATER_FUNCTIONS(SAME_FUNCTION)
#endif
