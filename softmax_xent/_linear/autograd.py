"""The three ways in: an autograd.Function, functional operators, and plain torch operations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from softmax_xent import _agreement, _guess, _reference, _shard, _storage, _traced, _unseen
from softmax_xent._linear import tiling
from softmax_xent._linear.call import Needs, Operands, Settings, logits_like
from softmax_xent._linear.passes import Memo, Passes
from softmax_xent._operation import needs_reference
from softmax_xent._operator import Operator

_COUNT = len(Operands._fields)


def by_reference(operands: Operands, settings: Settings) -> list[Tensor]:
    input, linear_weight, linear_bias, target, weight, sample_weight, normalizer = operands
    _storage.check(**operands._asdict())
    dtype = settings.dtype
    bias = None if linear_bias is None else linear_bias.flatten().to(dtype)
    logits = functional.linear(input.to(dtype), linear_weight.flatten(0, -2).to(dtype), bias)
    logits = logits.reshape(*input.shape[:-1], *linear_weight.shape[:-1])
    return _reference.results(logits, target, weight, normalizer, sample_weight, settings.options)


def _reference_gradients(ctx: Any, upstreams: Sequence[Tensor | None]) -> list[Tensor | None]:
    return _reference.gradients(
        lambda *roles: by_reference(Operands(*roles), ctx.settings),
        ctx.saved_tensors[:_COUNT], ctx.needs_input_grad[:_COUNT], upstreams,
    )  # fmt: skip


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        *tensors, ctx.settings, needs = arguments
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        passes = Passes(Operands(*tensors), ctx.settings, needs)
        # Checkpointing and offloading are there to free what forward would hold for backward.
        results = passes.forward(holds=not _guess.under_saved_tensor_hooks())
        ctx.memo = passes.memo
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor | None) -> tuple[Tensor | None, ...]:
        memo: Memo = ctx.memo
        if all(upstream is None for upstream in upstreams):
            memo.release()
            return (None,) * (_COUNT + 2)
        if needs_reference(upstreams):
            if ctx.settings.shard:
                _shard.refuse_second_derivatives()
            memo.release()
            return *_reference_gradients(ctx, upstreams), None, None
        passes = Passes(Operands(*ctx.saved_tensors), ctx.settings, memo.needs, memo)
        return *passes.backward(*upstreams[:3]), None, None


def eager(operands: Operands, settings: Settings) -> Sequence[Tensor]:
    results: Sequence[Tensor] = _LinearCrossEntropy.apply(*operands, settings, Needs.of(operands))
    return results


def check_sharded(operands: Operands, settings: Settings) -> _agreement.Call:
    """Raises what `eager` would raise on this rank alone, and describes its collectives."""
    assert settings.shard is not None
    if settings.memory_limit is not None:
        sizes = tiling.Sizes.of(operands, settings, Needs.of(operands))
        tiling.check_limit(sizes, settings.memory_limit)
    logits = logits_like(operands.input, operands.linear_weight, settings.dtype)
    return _agreement.Call(
        settings.shard, logits, operands.target, operands.weight, settings.options,
        operands.input, settings.skip_ignored,
    )  # fmt: skip


_OPERANDS = (
    "Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor target, Tensor? weight, "
    "Tensor? sample_weight, Tensor? normalizer"
)
_SETTINGS = f"SymInt needs, ScalarType dtype, SymInt? memory_limit, {_traced.OPTIONS}"


def _as_bits(needs: Sequence[bool]) -> int:
    return sum(1 << place for place, needed in enumerate(needs) if needed)


def _parse(tensors: Sequence[Any], bits: int, *flat: Any) -> tuple[Operands, Settings, Needs]:
    needs = Needs(*(bool(bits >> place & 1) for place in range(_COUNT)))
    return Operands(*tensors), Settings.of_flat(*flat), needs


def _compute_results(*arguments: Any) -> list[Tensor]:
    """The loss and any stats, and then a tensor that backward's buffers may be tied to."""
    operands, settings, needs = _parse(arguments[:_COUNT], *arguments[_COUNT:])
    _traced.before_forward(operands.input)
    holds = any(needs) and _unseen.is_allowed(operands.input)
    passes, anchor = Passes(operands, settings, needs), operands.input.new_zeros(1)
    results = passes.forward(holds and not _guess.under_saved_tensor_hooks())
    if holds:
        _unseen.tie(anchor, passes.memo, (needs, operands.input.shape))
    return [*results, anchor]


def _fake_results(input: Tensor, linear_weight: Tensor, *rest: Any) -> list[Tensor]:
    settings = Settings.of_flat(*rest[_COUNT - 1 :])
    logits = logits_like(input, linear_weight, settings.dtype)
    return [*_traced.fake_results(logits, settings.options), input.new_empty(1)]


def _compute_gradients(anchor: Tensor, *arguments: Any) -> list[Tensor]:
    """Those that are needed."""
    operands, settings, needs = _parse(arguments[3 : 3 + _COUNT], *arguments[3 + _COUNT :])
    memo = _unseen.untie(anchor, (needs, operands.input.shape))
    grads = Passes(operands, settings, needs, memo).backward(*arguments[:3])
    return [grad for grad in grads if grad is not None]


def _fake_gradients(anchor: Tensor, *arguments: Any) -> list[Tensor]:
    operands, _, needs = _parse(arguments[3 : 3 + _COUNT], *arguments[3 + _COUNT :])
    pairs = zip(operands, needs, strict=True)
    return [t.new_empty(t.shape) for t, needed in pairs if needed and t is not None]


_results = Operator(
    f"linear_results({_OPERANDS}, {_SETTINGS}) -> Tensor[]", _compute_results, _fake_results
)
_gradients = Operator(
    "linear_gradients(Tensor anchor, Tensor? upstream, Tensor? of_logsumexp, Tensor? of_entropy, "
    f"{_OPERANDS}, {_SETTINGS}) -> Tensor[]",
    _compute_gradients,
    _fake_gradients,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.settings = Settings.of_flat(*inputs[_COUNT + 1 :])
    ctx.mark_non_differentiable(output[-1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:_COUNT], output[-1])


def _backward(ctx: Any, upstreams: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad
    if torch.is_grad_enabled():  # an exported program may be differentiated twice
        return *_reference_gradients(ctx, upstreams[:-1]), *(None for _ in needs[_COUNT:])
    *tensors, anchor = ctx.saved_tensors
    three = (*upstreams[:-1], None, None)[:3]
    grads = iter(_gradients(anchor, *three, *tensors, _as_bits(needs), *ctx.settings.flat()))
    return tuple(next(grads) if needed else None for needed in needs)


_results.register_autograd(_backward, _save)


def traced(operands: Operands, settings: Settings) -> Sequence[Tensor]:
    results: list[Tensor] = _results(*operands, _as_bits(Needs.of(operands)), *settings.flat())
    return results[:-1]
