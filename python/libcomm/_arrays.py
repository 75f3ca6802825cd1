"""Finds an array's memory through the protocol that it offers, without a copy."""

import ctypes
import functools
import math
import re
import sys
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint64, c_void_p, py_object
from typing import Any, NamedTuple

from ._library import TYPES
from ._streams import DEFAULT_STREAM


class View(NamedTuple):
    address: int
    length: int
    type: str
    element_bytes: int  # zero if the elements mean nothing as bytes, as Python objects do
    contiguous: bool
    writable: bool
    stream: int | None  # None for host memory
    owner: object  # keeps the memory alive

    def as_elements(self, count: int) -> tuple[int, int]:
        """The count and the comm_type_t of `count` elements. A type that C lacks goes as bytes."""
        if self.type in TYPES:
            return count, TYPES.index(self.type)
        return count * self.element_bytes, TYPES.index("uint8")


class _Tensor(ctypes.Structure):
    """DLTensor."""

    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("dimensions", c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("offset", c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    """DLManagedTensorVersioned."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", c_void_p * 2),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


_DLPACK_HOST = (1, 3)  # plain and pinned
_DLPACK_GPU = (2, 13)  # plain and managed
_DLPACK_READ_ONLY_OR_COPIED = 0b11
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_DLPACK_FLOAT8 = {10: "float8_e4m3", 12: "float8_e5m2"}
_INTERFACE_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex", "b": "bool"}
_BUFFER_KINDS = {
    **dict.fromkeys("bhilqn", "int"),
    **dict.fromkeys("BHILQN", "uint"),
    **dict.fromkeys("efd", "float"),
    **dict.fromkeys(("Zf", "Zd"), "complex"),
    "?": "bool",
}


def _python_function(name: str, result: type | None, *parameters: type) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_capsule_name = _python_function("PyCapsule_GetName", c_char_p, py_object)
_capsule_pointer = _python_function("PyCapsule_GetPointer", c_void_p, py_object, c_char_p)
_get_buffer = _python_function("PyObject_GetBuffer", None, py_object, c_void_p, ctypes.c_int)
_release_buffer = _python_function("PyBuffer_Release", None, c_void_p)


def _is_contiguous(shape: Sequence[int], strides: Sequence[int] | None, step: int) -> bool:
    if not strides or 0 in shape:
        return True
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size > 1 and stride != step:
            return False
        step *= size
    return True


def _from_buffer(memory: memoryview) -> View:
    address = 0
    if memory.c_contiguous:
        buffer = (c_void_p * 16)()  # room for a Py_buffer, which starts with the address
        _get_buffer(memory, buffer, 0b1100)  # PyBUF_ND | PyBUF_FORMAT
        address = buffer[0] or 0
        _release_buffer(buffer)
    kind = _BUFFER_KINDS.get(memory.format.lstrip("@=<"))
    name = f"{kind}{8 * memory.itemsize}" if kind else f"buffer format {memory.format!r}"
    has_objects = not kind and "O" in re.sub(":[^:]*:", "", memory.format)  # but for fields' names
    length, size = math.prod(memory.shape or ()), 0 if has_objects else memory.itemsize
    return View(address, length, name, size, memory.c_contiguous, not memory.readonly, None, memory)


def _from_interface(array: Any, interface: dict[str, Any], stream: int | None) -> View:
    """Takes __cuda_array_interface__, or with no stream NumPy's __array_interface__."""
    if interface.get("mask") is not None:
        raise TypeError("masked arrays are not supported")
    text, shape = interface["typestr"], interface["shape"]
    kind = _INTERFACE_KINDS.get(text[1]) if text[0] != ">" else None
    if stream and text[1:] in ("V1", "V2") and hasattr(array, "__dlpack__"):
        return _from_dlpack(array, stream)  # only DLPack has names for bfloat16 and float8
    dtype = getattr(array, "dtype", None)
    if kind:
        size = int(text[2:])
        name = f"{kind}{8 * size}"
    else:
        size = getattr(dtype, "itemsize", 0) or int(text[2:] if text[2:].isdecimal() else 0)
        name = repr(text if dtype is None else str(dtype))
    address, read_only = interface["data"]
    contiguous = _is_contiguous(shape, interface.get("strides"), size)
    size = 0 if text[1] == "O" or getattr(dtype, "hasobject", False) else size
    length = math.prod(shape)
    return View(address or 0, length, name, size, contiguous, not read_only, stream, array)


def _from_dlpack(array: Any, gpu_stream: int) -> View:
    device = array.__dlpack_device__()[0]
    if device not in _DLPACK_HOST + _DLPACK_GPU:
        raise TypeError("the array is neither in host memory nor on a CUDA device")
    stream = gpu_stream if device in _DLPACK_GPU else None
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # before DLPack 1.0, which exported no read-only arrays
        capsule = array.__dlpack__(stream=stream)
    label = _capsule_name(capsule)
    pointer = _capsule_pointer(capsule, label)
    if label == b"dltensor_versioned":
        versioned = _VersionedTensor.from_address(pointer)
        tensor, writable = versioned.tensor, not versioned.flags & _DLPACK_READ_ONLY_OR_COPIED
    else:
        tensor, writable = _Tensor.from_address(pointer), True
    kind = _DLPACK_KINDS.get(tensor.code, f"DLPack code {tensor.code}, bits ")
    name = _DLPACK_FLOAT8.get(tensor.code, f"{kind}{tensor.bits}")
    name += f"x{tensor.lanes}" if tensor.lanes != 1 else ""
    shape = tensor.shape[: tensor.dimensions]
    strides = tensor.strides[: tensor.dimensions] if tensor.strides else None
    address = (tensor.data or 0) + tensor.offset
    contiguous = _is_contiguous(shape, strides, 1)
    bits = tensor.bits * tensor.lanes
    size = 0 if bits % 8 else bits // 8
    return View(address, math.prod(shape), name, size, contiguous, writable, stream, capsule)


@functools.cache
def _torch_types(torch: Any) -> dict[object, str]:
    names = {name.replace("e4m3", "e4m3fn"): name for name in TYPES}
    return {
        getattr(torch, theirs): name for theirs, name in names.items() if hasattr(torch, theirs)
    }


def _from_torch(torch: Any, tensor: Any) -> View:
    """DLPack takes ten times as long as a plain tensor's own methods, and tells no stream."""
    stream = None
    if tensor.is_cuda:
        stream = torch._C._cuda_getCurrentRawStream(tensor.get_device()) or DEFAULT_STREAM
    name = _torch_types(torch).get(tensor.dtype)
    is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    if not (name and is_plain and (stream or tensor.is_cpu)):
        return _from_dlpack(tensor.detach(), stream or DEFAULT_STREAM)
    address, length, size = tensor.data_ptr(), tensor.numel(), tensor.element_size()
    return View(address, length, name, size, tensor.is_contiguous(), True, stream, tensor)


def view_of(array: Any) -> View:
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        return _from_torch(torch, array)
    if interface := getattr(array, "__cuda_array_interface__", None):
        return _from_interface(array, interface, interface.get("stream") or DEFAULT_STREAM)
    try:
        return _from_buffer(memoryview(array))
    except (TypeError, ValueError) as refusal:
        # NumPy offers no buffer for dates, or for types that other packages add.
        interface = getattr(array, "__array_interface__", {})
        if isinstance(interface.get("data"), tuple):
            return _from_interface(array, interface, None)
        if not hasattr(array, "__dlpack__"):
            raise TypeError(
                f"{type(array).__name__} is not an array: it has no buffer, "
                "__cuda_array_interface__ or __dlpack__"
            ) from refusal
    return _from_dlpack(array, DEFAULT_STREAM)
