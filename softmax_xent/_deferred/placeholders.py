"""Autograd nodes for logits that have no values yet.

Each node's result is a placeholder: a plain tensor whose elements all share one NaN, until it is
given its values. The node is made where the model would have made its own. So the gradient does not
depend on the grad mode, the hooks or the transforms under which the model first reads the logits.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from softmax_xent._deferred.steps import Kind, Step


def after_step(logits: Tensor, step: Step, status: Any) -> list[Tensor]:
    """Returns the placeholder for the step's result, followed by any saved alias of it."""
    if step.kind is Kind.VIEW:
        return [step.function(logits, *step.arguments)]
    if step.kind is Kind.TANH:
        placeholder, aliases = DeferredTanh.apply(logits, step, status)
        return [placeholder, *aliases]
    if step.kind is Kind.SUM:
        return [DeferredSum.apply(logits, step.arguments[0], step)]
    return [(DeferredCopy if step.kind is Kind.COPY else DeferredScaling).apply(logits, step)]


def _placeholder(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    # Not by `expand`, since autograd forbids editing a view that a Function returns.
    placeholder = torch.empty_strided(shape, (0,) * len(shape), dtype=dtype, device=device)
    # `fill_` on the whole would write the one element once for each logit.
    placeholder.as_strided([min(placeholder.numel(), 1)], [1]).fill_(torch.nan)
    return placeholder


def _result_of(step: Step, logits: Tensor) -> Tensor:
    return _placeholder(step.layout.shape, step.layout.dtype, logits.device)


class DeferredLinear(torch.autograd.Function):
    """The head's autograd node. In this and the following nodes, `upstream` is None if only the
    fused loss used the logits."""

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
    def forward(ctx: Any, logits: Tensor, step: Step) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.function, ctx.arguments = step.function, step.arguments
        return _result_of(step, logits)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        return None if upstream is None else ctx.function(upstream, *ctx.arguments), None


class DeferredSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, added: Tensor, step: Step) -> Tensor:
        ctx.set_materialize_grads(False)
        return _result_of(step, logits)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        return upstream, upstream, None  # autograd casts them, and sums a bias's over the rows


class DeferredCopy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, step: Step) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.shape = logits.shape
        ctx.save_for_backward(*(mask for mask in step.arguments if isinstance(mask, Tensor)))
        return _result_of(step, logits)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if upstream is None:
            return None, None
        if masks := ctx.saved_tensors:
            return upstream.new_zeros(ctx.shape).index_put_(masks, upstream), None
        return upstream.reshape(ctx.shape), None


class DeferredTanh(torch.autograd.Function):
    """Backward needs the tanh's result, so this also returns the alias that it saved. The source
    fills that in when it makes the logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, step: Step, status: Any) -> tuple[Tensor, Any]:
        result = _result_of(step, logits)
        alias = result.detach()
        ctx.set_materialize_grads(False)
        operands, ctx.formula = step.formula.split()
        ctx.save_for_backward(alias, *operands)
        ctx.status, ctx.class_axis = status, step.class_axis
        return result, [alias]  # in a list, or autograd would save a copy of it

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if upstream is None:
            return None, None, None
        result, *operands = ctx.saved_tensors
        if not ctx.status.is_real or torch.is_grad_enabled():  # the alias has no graph
            logits = ctx.formula.with_tensors(operands).logits(result.dtype)
            result = logits.movedim(-1, ctx.class_axis)
        return torch.ops.aten.tanh_backward(upstream, result), None, None
