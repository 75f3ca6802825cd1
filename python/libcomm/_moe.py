"""Dispatch and combine for mixtures of experts, on arrays that the caller allocates."""

from __future__ import annotations

import ctypes
import operator
import os
import weakref
from ctypes import c_int, c_size_t, c_void_p
from typing import Any, Literal

from ._arrays import View
from ._communicator import Communicator, _operation, _Stream
from ._library import TYPES, call, number_of, wait_for

Layout = Literal["rank", "expert"]
Phase = Literal["whole", "send", "receive"]
_LAYOUTS = ("rank", "expert")
_PHASES = ("whole", "send", "receive")
_FLOAT8 = ("float8_e4m3", "float8_e5m2")
_SCALE_GROUP = 128


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class _Config(ctypes.Structure):
    _fields_ = (
        *_fields(c_size_t, "size"),
        *_fields(c_int, "experts top_k hidden max_tokens type layout"),
        *_fields(c_int, "alignment max_rows max_blocks"),
    )


class _Sizes(ctypes.Structure):
    _fields_ = (*_fields(c_size_t, "bytes handle_bytes"), *_fields(c_int, "rows local_experts"))


class _Dispatch(ctypes.Structure):
    _fields_ = (
        *_fields(c_size_t, "size count"),
        *_fields(c_void_p, "tokens experts weights rows row_experts row_weights row_counts handle"),
        *_fields(c_int, "reuses_handle phase float8"),
        *_fields(c_void_p, "scales row_scales"),
    )


class _Combine(ctypes.Structure):
    _fields_ = (
        *_fields(c_size_t, "size count"),
        *_fields(c_void_p, "rows row_weights tokens handle"),
        *_fields(c_int, "phase"),
        *_fields(c_void_p, "row_gradients gradients"),
    )


def _destroy(comm: Communicator, handle: int, creator: int) -> None:
    if os.getpid() == creator and comm._finalizer.alive:  # a forked child has only a copy
        call("moe_destroy", comm._handle, handle)


class MoE:
    """comm.h's comm_moe_t, which every rank creates together.

    `rows` is the number that the caller's arrays of rows need, `width` the number of weights that
    go with each, and `handle_bytes` the size of a handle, which is an array of uint8. `bytes` is
    the memory that it takes itself, once it is opened.
    """

    def __init__(
        self,
        comm: Communicator,
        *,
        experts: int,
        top_k: int,
        hidden: int,
        max_tokens: int,
        dtype: str = "bfloat16",
        layout: Layout = "expert",
        alignment: int = 0,
        max_rows: int = 0,
        max_blocks: int = 0,
    ) -> None:
        numbers = (
            *(experts, top_k, hidden, max_tokens),
            *(number_of(dtype, TYPES, "dtype"), number_of(layout, _LAYOUTS, "layout")),
            *(alignment, max_rows, max_blocks),
        )
        for number in numbers:
            if c_int(number).value != operator.index(number):
                raise OverflowError(f"{number} does not fit a C int")
        self._config, sizes = _Config(ctypes.sizeof(_Config), *numbers), _Sizes()
        call(
            "moe_get_sizes",
            comm._live_handle(),
            ctypes.addressof(self._config),
            ctypes.addressof(sizes),
        )
        self.comm, self.top_k, self.hidden, self.dtype = comm, top_k, hidden, dtype
        self.layout = layout
        self.bytes: int = sizes.bytes
        self.handle_bytes: int = sizes.handle_bytes
        self.rows: int = sizes.rows
        self.local_experts: int = sizes.local_experts
        self.width = 1 if layout == "expert" else top_k
        self.counts = self.local_experts if layout == "expert" else comm.nranks
        self._handle = 0
        self._finalizer: weakref.finalize[Any, MoE] | None = None

    def open(self) -> MoE:
        """Called by every rank: takes the memory."""
        if not self._handle:
            handle = c_void_p()
            wait_for("moe_create", self.comm._live_handle(), ctypes.addressof(self._config), handle)
            self._handle = handle.value or 0
            self._finalizer = weakref.finalize(self, _destroy, self.comm, self._handle, os.getpid())
        return self

    def close(self) -> None:
        """Frees the memory once the operations that have been started are done."""
        self._handle = 0
        if self._finalizer:
            self._finalizer()

    def __enter__(self) -> MoE:  # noqa: PYI034, as Python 3.10 has no Self
        return self.open()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _count(self, tokens: View) -> int:
        if tokens.length % self.hidden:
            raise ValueError(f"{tokens.length} elements are no whole tokens of {self.hidden}")
        return tokens.length // self.hidden

    def _submit(
        self,
        name: str,
        arguments: _Dispatch | _Combine,
        arrays: dict[str, tuple[object, str, int, bool]],
        stream: _Stream,
    ) -> None:
        """`arrays` has each field's array, type and length, and whether it is written."""
        if not self._handle:
            raise ValueError("the MoE is not open: call open(), or use it in a with statement")
        views = []
        for field, (array, kind, length, written) in arrays.items():
            if array is None:
                continue
            view = self.comm._view(array, f"array `{field}`", written)
            if view.type != kind:
                raise TypeError(f"{name}: `{field}` holds {view.type}, but must hold {kind}")
            if view.length != length:
                raise ValueError(f"{name}: `{field}` has {view.length} elements, not {length}")
            setattr(arguments, field, view.address)
            views.append(view)
        views[0] = views[0]._replace(owner=(views[0].owner, arguments, self))  # for a group
        self.comm._submit(name, (ctypes.addressof(arguments), self._handle), views, stream)

    @_operation
    def dispatch(
        self,
        tokens: object,
        rows: object,
        handle: object,
        *,
        experts: object = None,
        weights: object = None,
        row_experts: object = None,
        row_weights: object = None,
        row_counts: object = None,
        scales: object = None,
        row_scales: object = None,
        phase: Phase = "whole",
        stream: _Stream = None,
    ) -> None:
        """Takes the tokens to their experts' ranks. Without `experts`, it reuses the handle.

        If `rows` holds 8-bit floats, the tokens are quantised, unless they come with `scales`.
        """
        count = self._count(self.comm._view(tokens, "array `tokens`", False))
        given = self.comm._view(rows, "array `rows`", True).type
        row_type = given if given in _FLOAT8 else self.dtype
        arguments = _Dispatch(ctypes.sizeof(_Dispatch), count, reuses_handle=experts is None)
        arguments.phase = number_of(phase, _PHASES, "phase")
        arguments.float8 = TYPES.index(row_type) if row_type in _FLOAT8 else 0
        groups = self.hidden // _SCALE_GROUP
        arrays = {
            "tokens": (
                tokens,
                self.dtype if scales is None else row_type,
                count * self.hidden,
                False,
            ),
            "experts": (experts, "int32", count * self.top_k, False),
            "weights": (weights, "float32", count * self.top_k, False),
            "scales": (scales, "float32", count * groups, False),
            "handle": (handle, "uint8", self.handle_bytes, True),
            "row_experts": (row_experts, "int32", self.rows * self.width, True),
            "row_weights": (row_weights, "float32", self.rows * self.width, True),
            "row_counts": (row_counts, "int32", self.counts, True),
            "row_scales": (row_scales, "float32", self.rows * groups, True),
            "rows": (rows, row_type, self.rows * self.hidden, True),
        }
        self._submit("moe_dispatch", arguments, arrays, stream)

    @_operation
    def combine(
        self,
        rows: object,
        tokens: object,
        handle: object,
        *,
        row_weights: object = None,
        row_gradients: object = None,
        gradients: object = None,
        phase: Phase = "whole",
        stream: _Stream = None,
    ) -> None:
        """Each token = the sum of its rows, by expert each times its weight if those are given."""
        count = self._count(self.comm._view(tokens, "array `tokens`", True))
        arguments = _Combine(ctypes.sizeof(_Combine), count)
        arguments.phase = number_of(phase, _PHASES, "phase")
        arrays = {
            "rows": (rows, self.dtype, self.rows * self.hidden, False),
            "row_weights": (row_weights, "float32", self.rows * self.width, False),
            "row_gradients": (row_gradients, "float32", self.rows * self.width, False),
            "handle": (handle, "uint8", self.handle_bytes, False),
            "gradients": (gradients, "float32", count * self.top_k, True),
            "tokens": (tokens, self.dtype, count * self.hidden, True),
        }
        self._submit("moe_combine", arguments, arrays, stream)
