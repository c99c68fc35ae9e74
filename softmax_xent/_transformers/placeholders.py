"""Autograd nodes for logits that have no values yet.

Each node's result is a placeholder: a plain tensor whose elements all share one NaN, until it is
given its values. The node is made where the model would have made its own. So the gradient does not
depend on the grad mode, the hooks or the transforms under which the model first reads the logits.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

TANHS = Tensor.tanh, torch.tanh


class Step(NamedTuple):
    """An operation on the logits: a tanh, or else a scaling or a cast."""

    function: Callable[..., Tensor]
    arguments: tuple[Any, ...]

    def __call__(self, logits: Tensor) -> Tensor:
        return self.function(logits, *self.arguments)


def compute_logits(operands: Sequence[Any], dtype: torch.dtype, steps: Sequence[Step]) -> Tensor:
    """Computes the logits in `dtype` from a head's hidden states, weight and bias."""
    hidden, weight, bias = operands
    with torch.autocast(hidden.device.type, enabled=False):
        bias = None if bias is None else bias.to(dtype)
        logits = functional.linear(hidden.to(dtype), weight.to(dtype), bias)
    for step in steps:
        logits = step(logits)
    return logits


def _placeholder(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    # Not by `expand`, since autograd forbids editing a view that a Function returns.
    strides = (0,) * len(shape)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device).fill_(torch.nan)


class DeferredLinear(torch.autograd.Function):
    """Here and below, the upstream gradient is None if only the fused loss used the logits."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, hidden: Tensor, weight: Tensor, _: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight)
        return _placeholder((*hidden.shape[:-1], len(weight)), dtype, hidden.device)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if upstream is None:
            return None, None, None, None
        hidden, weight = ctx.saved_tensors
        _, needs_hidden, needs_weight, needs_bias = ctx.needs_input_grad
        tokens, dtype = hidden.shape[:-1].numel(), upstream.dtype
        rows = upstream.reshape(tokens, len(weight))
        return (
            None,
            (rows @ weight.to(dtype)).view(hidden.shape) if needs_hidden else None,
            rows.T @ hidden.reshape(tokens, weight.shape[1]).to(dtype) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
        )


class DeferredScaling(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, step: Step, dtype: torch.dtype) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.step = step
        return _placeholder(logits.shape, dtype, logits.device)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        return None if upstream is None else ctx.step(upstream), None, None


class DeferredTanh(torch.autograd.Function):
    """Also returns the alias of its result that it has saved, which needs the values too."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, source: Any, steps: Sequence[Step]) -> tuple[Tensor, Any]:
        result = _placeholder(logits.shape, logits.dtype, logits.device)
        alias = result.detach()
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(alias, *source.operands)
        ctx.source, ctx.steps = source, steps
        return result, [alias]  # in a list, or autograd would save a copy of it

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if upstream is None:
            return None, None, None
        result, *operands = ctx.saved_tensors
        if not ctx.source.is_real or torch.is_grad_enabled():  # the alias has no graph
            result = compute_logits(operands, ctx.source.dtype, ctx.steps)
        return torch.ops.aten.tanh_backward(upstream, result), None, None
