"""Checks and times softmax, its kin and the pointwise losses, beside torch and torch.compile."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import softmax_xent
from benchmarks.cases import FunctionCase, Suite
from benchmarks.contenders import OURS, Loss, Step, Unsupported, compile_for_each_shape
from benchmarks.measure import Result, assert_close, describe, race, time_copy


def _hinge(input: Tensor, target: Tensor) -> Tensor:
    return (1 - input * target).relu().mean()


def _focal(input: Tensor, target: Tensor) -> Tensor:
    """With the default α and γ."""
    miss = target * (-input).sigmoid() + (1 - target) * input.sigmoid()
    entropy = functional.binary_cross_entropy_with_logits(input, target, reduction="none")
    return ((0.75 - 0.5 * target) * miss**2 * entropy).mean()


def _huber(input: Tensor, target: Tensor, *, delta: float = 1.0) -> Tensor:
    error = (input - target).abs()
    return torch.where(error < delta, 0.5 * error**2, delta * (error - 0.5 * delta))


_LOSSES: dict[str, Loss] = {
    "binary_cross_entropy_with_logits": functional.binary_cross_entropy_with_logits,
    "hinge_loss": _hinge,
    "sigmoid_focal_loss": _focal,
    "huber": lambda input, target: _huber(input, target).mean(),
}
_OURS: dict[str, Loss] = {
    "sigmoid_focal_loss": partial(softmax_xent.sigmoid_focal_loss, reduction="mean"),
    "huber": softmax_xent.pointwise_loss(_huber),
}


def _function(name: str, case: FunctionCase) -> Loss:
    theirs = _LOSSES.get(case.function) or getattr(torch, case.function)
    if name == "torch.compile":
        return compile_for_each_shape(theirs)
    if name not in (OURS, "torch"):
        raise Unsupported
    if name == OURS:
        return _OURS.get(case.function) or getattr(softmax_xent, case.function)
    return theirs


def _step(function: Loss, input: Tensor, other: Any, upstream: Tensor) -> tuple[Tensor, ...]:
    result = function(input, other)
    return result, *(torch.autograd.grad(result, input, upstream) if input.requires_grad else ())


def _verify(case: FunctionCase, input: Tensor, other: Any, upstream: Tensor) -> None:
    """Compares every element with torch's in float64."""
    for _ in range(3):  # by the last, the upstream gradient has been guessed
        result, *grads = _step(_function(OURS, case), input, other, upstream)
    is_loss, total = case.function in _LOSSES, input.new_zeros((), dtype=torch.float64)
    batch = max(1, 2**25 // input[0].numel())
    for start in range(0, len(input), batch):
        part = slice(start, start + batch)
        wide = input.detach()[part].double().requires_grad_()
        share = len(wide) / len(input)
        up = upstream.double() * share if is_loss else upstream[part].double()
        own = other[part].double() if is_loss else other
        expected, grad = _step(_function("torch", case), wide, own, up)
        if is_loss:
            total += expected.detach() * share
            terms = up / wide.numel()
        else:
            assert_close(result[part], expected, expected + (case.function != "softmax"))
            terms = grad
        if case.function.endswith("softmax"):  # their gradients follow from the rounded result
            y, log = result.detach()[part].double(), case.function == "log_softmax"
            p, pull = (y.exp(), up) if log else (y, y * up)
            grad = pull - p * pull.sum(1, keepdim=True)
            terms = pull.abs() + p * pull.abs().sum(1, keepdim=True)
        if grads:
            assert_close(grads[0][part], grad, terms)
    if is_loss:
        assert_close(result, total, total)


def measure(suite: Suite, case: FunctionCase, names: list[str]) -> Result:
    torch.manual_seed(0)
    input = torch.empty(case.shape, dtype=case.dtype, device=suite.device).normal_(std=3)
    other: Tensor | int = 1
    if case.function in _LOSSES:
        other = torch.empty_like(input).random_(2)
        other = 2 * other - 1 if case.function == "hinge_loss" else other
    upstream = torch.rand_like(_function("torch", case)(input, other)) + 0.5
    arguments = input.requires_grad_(case.gradient), other, upstream
    _verify(case, *arguments)

    def steps_of(name: str) -> list[Step]:
        return [partial(_step, _function(name, case), *arguments)]

    # A pointwise loss reads two arrays and writes one, as a copy of one and a half does.
    copied = input.new_empty(input.numel() * (3 if case.function in _LOSSES else 2) // 2)
    result = Result(case.name, describe(input), time_copy(suite, copied.normal_()))
    return race(suite, result, names, steps_of)
