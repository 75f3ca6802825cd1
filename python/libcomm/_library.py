"""comm.h through ctypes, which releases the GIL for the length of each call."""

import ctypes
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any, Literal

from . import _interrupts

Memory = Literal["auto", "host", "gpu"]
Op = Literal["sum", "prod", "max", "min", "avg"]

# In the order of comm_memory_t, comm_op_t and comm_type_t.
MEMORIES = ("auto", "host", "gpu")
OPS = ("sum", "prod", "max", "min", "avg")
TYPES = (
    *("int8", "uint8", "int32", "uint32", "int64", "uint64"),
    *("float16", "float32", "float64", "bfloat16", "float8_e4m3", "float8_e5m2"),
)


class Error(RuntimeError):
    """A failure with libcomm's message. `code` is its comm_result_t."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(message, code)
        self.code = code

    def __str__(self) -> str:
        return str(self.args[0])


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


class Config(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("memory", c_int),
        ("nonblocking", c_int),
        ("max_blocks", c_int),
        ("reproducible", c_int),
        ("name", c_char_p),
    )


class Quantization(ctypes.Structure):
    _fields_ = (("type", c_int), ("per_token", c_int), ("scales", c_void_p))


def _operation(buffers: int, integers: int) -> list[type]:
    """Buffers and a count; the type and other integers; the communicator and the stream."""
    return [*[c_void_p] * buffers, c_size_t, *[c_int] * integers, c_void_p, c_void_p]


_NUMBERS = (c_int, c_size_t, c_void_p)
_PARAMETERS: dict[str, list[type]] = {
    "get_version": [POINTER(c_int)],
    "get_last_error": [c_void_p],
    "set_default": [c_char_p, c_char_p],
    "get_unique_id": [POINTER(UniqueId)],
    "init_rank_config": [POINTER(c_void_p), c_int, UniqueId, c_int, POINTER(Config)],
    "split": [c_void_p, c_int, c_int, POINTER(c_void_p), POINTER(Config)],
    "revoke": [c_void_p],
    "lost_ranks": [c_void_p, POINTER(c_int), c_int, POINTER(c_int)],
    "shrink": [c_void_p, POINTER(c_int), c_int, POINTER(c_void_p), POINTER(Config)],
    "finished_count": [c_void_p, POINTER(c_size_t)],
    "suspend": [c_void_p],
    "resume": [c_void_p],
    "mem_stats": [c_void_p, POINTER(c_size_t), POINTER(c_size_t), POINTER(c_int)],
    "get_grow_id": [c_void_p, POINTER(UniqueId)],
    "grow": [c_void_p, c_int, POINTER(UniqueId), POINTER(c_void_p), POINTER(Config)],
    "synchronize": [c_void_p],
    "finalize": [c_void_p],
    "destroy": [c_void_p],
    "abort": [c_void_p],
    "get_async_error": [c_void_p, POINTER(c_int)],
    "count": [c_void_p, POINTER(c_int)],
    "rank": [c_void_p, POINTER(c_int)],
    "device": [c_void_p, POINTER(c_int)],
    "group_start": [],
    "group_end": [],
    "all_reduce": _operation(2, 2),
    "all_reduce_norm": [
        *[c_void_p] * 5,
        *(c_size_t, c_size_t, c_int, ctypes.c_float, POINTER(Quantization), c_void_p, c_void_p),
    ],
    "all_gather": _operation(2, 1),
    "reduce_scatter": _operation(2, 2),
    "reduce": _operation(2, 3),
    "broadcast": _operation(2, 2),
    "all_to_all": _operation(2, 1),
    "gather": _operation(2, 2),
    "scatter": _operation(2, 2),
    "send": _operation(1, 2),
    "recv": _operation(1, 2),
    "window_create": [c_void_p, c_void_p, c_size_t, POINTER(c_void_p)],
    "window_destroy": [c_void_p, c_void_p],
    "window_peer_pointer": [c_void_p, c_void_p, c_int, c_size_t, POINTER(c_void_p)],
    "put": [c_void_p, c_size_t, c_int, c_int, c_void_p, c_size_t, c_int, c_void_p, c_void_p],
    "signal": [c_int, c_int, c_void_p, c_void_p],
    "wait_signal": [c_int, c_int, c_int, c_void_p, c_void_p],
    "all_to_all_v": [
        *(c_void_p, c_size_t, c_void_p, c_void_p, c_void_p, c_size_t, c_size_t),
        *(c_void_p, c_int, c_void_p, c_void_p),
    ],
    "moe_get_sizes": [c_void_p] * 3,
    "moe_create": [c_void_p, c_void_p, POINTER(c_void_p)],
    "moe_destroy": [c_void_p] * 2,
    "moe_dispatch": [c_void_p] * 4,
    "moe_combine": [c_void_p] * 4,
}

_library = ctypes.CDLL(str(Path(__file__).parent / "lib" / "libcomm.so.0"))
_functions = {name: _library[f"comm_{name}"] for name in _PARAMETERS}
for _name, _function in _functions.items():
    _function.argtypes = _PARAMETERS[_name]
_functions["get_last_error"].restype = c_char_p


def check(result: int, handle: int | None = None) -> None:
    if result:
        raise Error(_functions["get_last_error"](handle).decode(errors="replace"), result)


def bind(name: str, *arguments: Any) -> Callable[[], int]:
    """Gives the call of comm_NAME, with its integers checked and converted."""
    converted = []
    for argument, parameter in zip(arguments, _PARAMETERS[name], strict=True):
        # ctypes would wrap it without a word, into some other rank's number.
        if parameter is c_int and c_int(argument).value != operator.index(argument):
            raise OverflowError(f"{name}: {argument} does not fit a C int")
        converted.append(parameter(argument) if parameter in _NUMBERS else argument)
    return functools.partial(_functions[name], *converted)


def call(name: str, *arguments: object) -> None:
    """Calls comm_NAME, and raises its failure."""
    check(bind(name, *arguments)())


def _revoke(handles: Iterable[int]) -> None:
    for handle in handles:
        _functions["revoke"](handle)


def wait_for(name: str, handle: int, *arguments: object) -> None:
    """As call, for a call on `handle` that may wait. Ctrl-C revokes the communicator to end it."""
    check(_interrupts.run(bind(name, handle, *arguments), lambda: _revoke([handle])))


def create(name: str, parents: Sequence[int], child: c_void_p, *arguments: object) -> None:
    """As call, for a call that makes the communicator `child`, which Ctrl-C aborts to end it."""

    def end() -> None:
        _functions["abort"](child)
        _revoke(parents)

    try:
        check(_interrupts.run(bind(name, *parents, *arguments), end))
    except KeyboardInterrupt:
        _functions["abort"](child)  # in case the call has succeeded: nobody will get it
        raise


def _run_group(calls: Sequence[Callable[[], int]]) -> int:
    steps = [_functions["group_start"], *calls, _functions["group_end"]]
    # This loop runs in C, so not even a signal handler can raise with the group half made.
    *_, result = map(operator.methodcaller("__call__"), steps)
    return int(result)


def call_as_group(calls: Sequence[Callable[[], int]], handles: Iterable[int]) -> None:
    """Starts all of the calls that `bind` gave, or none: the group's end repeats any refusal.

    Ctrl-C revokes the communicators `handles` if the calls wait.
    """
    whole = calls[0] if len(calls) == 1 else functools.partial(_run_group, calls)
    check(_interrupts.run(whole, lambda: _revoke(handles)))


def query(name: str, *arguments: object) -> int:
    """Calls a function whose last parameter receives an int."""
    value = c_int()
    call(name, *arguments, value)
    return value.value


def number_of(word: str, words: tuple[str, ...], parameter: str) -> int:
    if word not in words:
        raise ValueError(f"{parameter} is {word!r}, but must be one of {', '.join(words)}")
    return words.index(word)


def unique_id() -> bytes:
    """Makes the id of one new communicator. Send it to every rank by any means."""
    result = UniqueId()
    call("get_unique_id", result)
    return bytes(result)


def version() -> str:
    number = query("get_version")
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"
