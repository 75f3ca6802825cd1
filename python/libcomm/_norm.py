"""Checks the arrays of all_reduce_norm against each other."""

from collections.abc import Mapping

from ._arrays import View
from ._library import TYPES, Quantization

OUTPUTS = ("new_residual", "normed", "token_scales")


def _check(views: Mapping[str, View], role: str, length: int, type: str) -> None:
    view = views.get(role)
    if view and view.type != type:
        raise TypeError(f"all_reduce_norm: {role} holds {view.type}, not {type}")
    if view and view.length != length:
        raise ValueError(f"all_reduce_norm: {role} has {view.length} elements, not {length}")


def arguments(views: Mapping[str, View], epsilon: float) -> tuple[object, ...]:
    """Those of comm_all_reduce_norm, up to the communicator."""
    for role in ("input", "weight", "new_residual"):
        if role not in views:
            raise TypeError(f"all_reduce_norm needs an array for {role}, not None")
    send, normed, hidden = views["input"], views["normed"], views["weight"].length
    if not hidden or send.length % hidden:
        raise ValueError(
            f"all_reduce_norm: the input's {send.length} elements are not whole rows of the "
            f"weight's {hidden}"
        )
    tokens, is_float8 = send.length // hidden, normed.type.startswith("float8")
    scales = [views[role] for role in ("scale", "token_scales") if role in views]
    if len(scales) != is_float8:
        raise TypeError(
            "all_reduce_norm: 8-bit floats in normed need either scale or token_scales, "
            "and other types need neither"
        )
    _check(views, "weight", hidden, send.type)
    _check(views, "residual", send.length, send.type)
    _check(views, "new_residual", send.length, send.type)
    _check(views, "normed", send.length, normed.type if is_float8 else send.type)
    _check(views, "scale", 1, "float32")
    _check(views, "token_scales", tokens, "float32")
    quantization = None
    if scales:
        per_token = "token_scales" in views
        quantization = Quantization(TYPES.index(normed.type), per_token, scales[0].address)
    roles = ("input", "residual", "weight", "new_residual", "normed")
    addresses = [views[role].address if role in views else 0 for role in roles]
    return (*addresses, tokens, hidden, TYPES.index(send.type), float(epsilon), quantization)
