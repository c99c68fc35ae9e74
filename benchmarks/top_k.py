"""Checks and times the top-k log-probabilities, of logits and of a linear layer."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import softmax_xent
from benchmarks import timing
from benchmarks.cases import LinearCase, Suite, TopKCase
from benchmarks.contenders import OURS, Step, Unsupported, compile_for_each_shape
from benchmarks.measure import Result, describe, race, time_copy
from benchmarks.post_training import gather_in_torch

# The check takes this many logits at a time, since all of them in float64 may not fit.
_CHECKED_LOGITS = 1 << 27


def _in_torch(case: TopKCase, *operands: Tensor) -> Sequence[Tensor]:
    logits = functional.linear(*operands) if case.hidden else operands[0]
    every = logits.log_softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32))
    values, indices = every.topk(case.k)
    return gather_in_torch(every, indices, True) if case.append_rest else values, indices


def _function(name: str, case: TopKCase) -> Callable[..., Sequence[Tensor]]:
    if name == OURS:
        ours = softmax_xent.linear_top_log_probs if case.hidden else softmax_xent.top_log_probs
        return partial(ours, k=case.k, append_rest=case.append_rest)
    if name == "torch":
        return partial(_in_torch, case)
    if name == "torch.compile":
        return compile_for_each_shape(lambda *operands: _in_torch(case, *operands))
    raise Unsupported


def _verify(case: TopKCase, operands: Sequence[Tensor]) -> None:
    """Near-ties may swap two ids, so it checks each id's own log-probability and not its place."""
    (values, indices), rows = (
        _function(OURS, case)(*operands),
        max(_CHECKED_LOGITS // case.classes, 1),
    )
    weights = [weight.double() for weight in operands[1:]]
    for own, ids, input in zip(
        *(t.split(rows) for t in (values, indices, operands[0])), strict=True
    ):
        logits = functional.linear(input.double(), *weights) if weights else input.double()
        exact = _in_torch(replace(case, hidden=0), logits)[0]
        errors = torch.cat(
            [own - exact, own[:, : case.k] - logits.log_softmax(1).gather(1, ids)], 1
        )
        if not errors.abs().max() <= 1e-3 or (ids.sort().values.diff() == 0).any():
            raise AssertionError("softmax_xent's result is wrong, so it was not timed")


def measure(suite: Suite, case: TopKCase, names: list[str]) -> Result:
    torch.manual_seed(0)
    if case.hidden:
        layer = LinearCase("", case.rows, case.hidden, case.classes, case.dtype, gradients=0)
        operands = [*layer.make_inputs(suite.device)[:2]]
        floor = timing.CLOCKS[suite.clock](partial(functional.linear, *operands))
        shape = f"{case.rows}×{case.hidden}×{case.classes} {str(case.dtype).removeprefix('torch.')}"
        result = Result(case.name, shape, floor, floor="GEMM")
    else:
        logits = torch.empty(case.rows, case.classes, dtype=case.dtype, device=suite.device)
        operands = [logits.normal_(std=3)]
        result = Result(case.name, describe(logits), time_copy(suite, logits))
    _verify(case, operands)

    def steps_of(name: str) -> list[Step]:
        return [partial(_function(name, case), *operands)]

    return race(suite, result, names, steps_of)
