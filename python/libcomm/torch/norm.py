"""All-reduce + residual + RMSNorm as a PyTorch operator, for CUDA graphs and torch.compile."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import _norm
from .._arrays import View
from .._communicator import Communicator
from .._library import call, query

__all__ = ["Normed", "all_reduce_norm"]

_FLOAT8_NAMES = {torch.float8_e4m3fn: "float8_e4m3", torch.float8_e5m2: "float8_e5m2"}
_NAMES = {torch.bfloat16: "bfloat16", torch.float16: "float16", torch.float32: "float32"}


class Normed(NamedTuple):
    normed: Tensor
    residual: Tensor
    scales: Tensor | None  # of shape (..., 1), if there is one for each token


def _empty_outputs(
    handle: int,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    epsilon: float,
    float8: torch.dtype | None,
    scale: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """An operator cannot return None, so scales that are not wanted are empty."""
    if x.shape[-1:] != weight.shape or (residual is not None and residual.shape != x.shape):
        raise ValueError(
            "all_reduce_norm: the residual must have the input's shape, and the weight its last "
            "dimension"
        )
    if float8 is not None and float8 not in _FLOAT8_NAMES:
        raise TypeError(f"float8 must be torch.float8_e4m3fn or torch.float8_e5m2, not {float8}")
    per_token = float8 is not None and scale is None
    return (
        x.new_empty(x.shape, dtype=float8),
        x.new_empty(x.shape),
        x.new_empty((*x.shape[:-1], 1) if per_token else 0, dtype=torch.float32),
    )


def _view(tensor: Tensor, role: str, device: torch.device) -> View:
    if tensor.device != device:
        raise ValueError(f"the {role} is on {tensor.device}, but the communicator is on {device}")
    name = _NAMES.get(tensor.dtype) or _FLOAT8_NAMES.get(tensor.dtype)
    if not name:
        raise TypeError(f"the {role} holds {tensor.dtype}, not bfloat16, float16 or float32")
    tensor = tensor.contiguous()
    return View(tensor.data_ptr(), tensor.numel(), name, tensor.itemsize, True, True, None, tensor)


def _run(
    handle: int,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    epsilon: float,
    float8: torch.dtype | None,
    scale: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    outputs = _empty_outputs(handle, x, residual, weight, epsilon, float8, scale)
    number = query("device", handle)
    device = torch.device("cuda", number) if number >= 0 else torch.device("cpu")
    tensors = {
        "input": x,
        "residual": residual,
        "weight": weight,
        "scale": scale,
        "normed": outputs[0],
        "new_residual": outputs[1],
        "token_scales": outputs[2] if float8 is not None and scale is None else None,
    }
    views = {role: _view(each, role, device) for role, each in tensors.items() if each is not None}
    stream = torch.cuda.current_stream(device).cuda_stream if number >= 0 else 0
    call("all_reduce_norm", *_norm.arguments(views, epsilon), handle, stream)
    return outputs


_operator = torch.library.custom_op("libcomm::all_reduce_norm", _run, mutates_args=())
_operator.register_fake(_empty_outputs)


def all_reduce_norm(
    comm: Communicator,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    epsilon: float,
    *,
    float8: torch.dtype | None = None,
    scale: Tensor | None = None,
) -> Normed:
    """Adds every rank's x to the residual, and norms the result over its last dimension.

    With `float8`, the normed rows have that type and are divided by `scale`, or without one by a
    scale for each token. It changes no input, runs on the current stream, and has no gradient.
    """
    normed, residual, scales = _operator(comm._handle, x, residual, weight, epsilon, float8, scale)
    return Normed(normed, residual, scales if float8 is not None and scale is None else None)
