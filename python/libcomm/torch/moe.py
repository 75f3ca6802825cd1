"""Dispatch and combine as PyTorch functions with autograd. Neither waits for the GPU."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._moe import MoE

__all__ = ["Dispatched", "combine", "dispatch"]


class Dispatched(NamedTuple):
    """A rank's rows. Those that hold no token have expert -1, weight 0 and any contents."""

    rows: Tensor  # [moe.rows, hidden]
    weights: Tensor  # [moe.rows] by expert, [moe.rows, top_k] by rank
    experts: Tensor  # the same shape: local experts
    counts: Tensor  # the rows of each local expert, or of each source rank
    handle: Tensor
    tokens: int


def _needs_gradient(*tensors: Tensor | None) -> bool:
    """Without one, a call saves the time that autograd's function takes on the host."""
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _dispatch(moe: MoE, tokens: Tensor, experts: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
    shape = (moe.rows,) if moe.layout == "expert" else (moe.rows, moe.width)
    rows = tokens.new_empty(moe.rows, moe.hidden)
    row_weights, row_experts = weights.new_empty(shape), experts.new_empty(shape)
    counts = experts.new_empty(moe.counts)
    handle = tokens.new_empty(moe.handle_bytes, dtype=torch.uint8)
    moe.dispatch(
        tokens,
        rows,
        handle,
        experts=experts,
        weights=weights,
        row_experts=row_experts,
        row_weights=row_weights,
        row_counts=counts,
    )
    return rows, row_weights, row_experts, counts, handle


def _combine(moe: MoE, rows: Tensor, weights: Tensor | None, dispatched: Dispatched) -> Tensor:
    tokens = rows.new_empty(dispatched.tokens, moe.hidden)
    moe.combine(rows, tokens, dispatched.handle, row_weights=weights)
    return tokens


class _Dispatch(torch.autograd.Function):
    """Its backward pass is a combine without weights."""

    @staticmethod
    def forward(
        ctx: Any, moe: MoE, tokens: Tensor, experts: Tensor, weights: Tensor
    ) -> tuple[Tensor, ...]:
        rows, row_weights, row_experts, counts, handle = _dispatch(moe, tokens, experts, weights)
        ctx.moe, ctx.shapes = moe, (tokens.shape, weights.shape)
        ctx.save_for_backward(handle)
        ctx.mark_non_differentiable(row_experts, counts, handle)
        return rows, row_weights, row_experts, counts, handle

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, rows: Tensor, row_weights: Tensor, *_: Tensor) -> tuple[Any, ...]:
        tokens, weights = rows.new_empty(ctx.shapes[0]), row_weights.new_empty(ctx.shapes[1])
        ctx.moe.combine(
            rows.contiguous(),
            tokens,
            ctx.saved_tensors[0],
            row_gradients=row_weights.contiguous(),
            gradients=weights,
        )
        return None, tokens, None, weights


class _Combine(torch.autograd.Function):
    """Its backward pass is a dispatch that reuses the handle."""

    @staticmethod
    def forward(
        ctx: Any, moe: MoE, rows: Tensor, weights: Tensor | None, dispatched: Dispatched
    ) -> Tensor:
        ctx.moe = moe
        kept_rows = None if weights is None else rows
        ctx.save_for_backward(dispatched.handle, dispatched.experts, kept_rows, weights)
        return _combine(moe, rows, weights, dispatched)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, tokens: Tensor) -> tuple[Any, ...]:
        moe, (handle, experts, outputs, weights) = ctx.moe, ctx.saved_tensors
        rows = tokens.new_zeros(moe.rows, moe.hidden)  # Unused rows must not reach a gradient.
        moe.dispatch(tokens.contiguous(), rows, handle)
        if weights is None:
            return None, rows, None, None
        products = torch.linalg.vecdot(rows.float(), outputs.float())
        return None, rows.mul_(weights[:, None]), products.where(experts >= 0, 0.0), None


def dispatch(moe: MoE, tokens: Tensor, experts: Tensor, weights: Tensor) -> Dispatched:
    """Takes [n, hidden] tokens to the ranks of their [n, top_k] experts, with their weights.

    All ranks run the backward pass or none, so all must use the result in their loss.
    """
    if experts.dtype == torch.int64:  # A number past 32 bits must stay an error.
        experts = experts.clamp(-(2**31), 2**31 - 1).int()
    run = _Dispatch.apply if _needs_gradient(tokens, weights) else _dispatch
    rows, row_weights, row_experts, counts, handle = run(
        moe, tokens.contiguous(), experts.contiguous(), weights.float().contiguous()
    )
    return Dispatched(rows, row_weights, row_experts, counts, handle, tokens.numel() // moe.hidden)


def combine(moe: MoE, rows: Tensor, dispatched: Dispatched, *, weighted: bool = True) -> Tensor:
    """Gives each token the sum of its rows, which by expert are first multiplied by their weights.

    By rank, or with `weighted` false, the caller has applied `dispatched.weights`.
    """
    weights = dispatched.weights if weighted and moe.layout == "expert" else None
    run = _Combine.apply if _needs_gradient(rows, weights) else _combine
    tokens: Tensor = run(moe, rows.contiguous(), weights, dispatched)
    return tokens
