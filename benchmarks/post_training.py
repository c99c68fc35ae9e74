"""Checks and times log-probabilities and divergences on logits, beside any installed peer."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

import softmax_xent
from benchmarks import timing
from benchmarks.cases import DivergenceCase, LogProbsCase, Suite
from benchmarks.contenders import OURS, Step, Unsupported, compile_for_each_shape, prepare_trl
from benchmarks.measure import Result, describe, race, time_copy

Case = LogProbsCase | DivergenceCase
# Takes the logits and the ids or the teacher's logits, and returns the differentiable results.
Function = Callable[[Tensor, Tensor], Sequence[Tensor]]

# The check takes this many logits at a time, since all of them in float64 may not fit.
_CHECKED_LOGITS = 1 << 25


def _log_softmax(logits: Tensor) -> Tensor:
    return logits.log_softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32))


def divergence_in_torch(logits: Tensor, teacher: Tensor, beta: float) -> Tensor:
    student, teacher = _log_softmax(logits), _log_softmax(teacher)

    def kl(log_p: Tensor, log_q: Tensor) -> Tensor:
        return (log_p.exp() * (log_p - log_q)).sum(1).mean()

    if beta in (0, 1):
        return kl(student, teacher) if beta else kl(teacher, student)
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)


def gather_in_torch(log_probs: Tensor, ids: Tensor, append_rest: bool) -> Tensor:
    chosen = log_probs.gather(1, ids)
    if not append_rest:
        return chosen
    return torch.cat([chosen, log_probs.scatter(1, ids, -torch.inf).logsumexp(1, True)], 1)


def _in_torch(case: Case, logits: Tensor, other: Tensor) -> Sequence[Tensor]:
    if isinstance(case, DivergenceCase):
        return [divergence_in_torch(logits, other, case.beta)]
    every = _log_softmax(logits)
    chosen = gather_in_torch(every, other, case.append_rest)
    return [chosen, -(every.exp() * every).sum(1)] if case.entropy else [chosen]


def _ours(case: Case, logits: Tensor, other: Tensor) -> Sequence[Tensor]:
    if isinstance(case, DivergenceCase):
        loss = softmax_xent.distillation_loss(
            logits, other, beta=case.beta, return_stats=case.stats
        )
        return [loss[0] if case.stats else loss]
    if not case.entropy:
        return [softmax_xent.log_probs(logits, other, append_rest=case.append_rest)]
    chosen, stats = softmax_xent.log_probs(logits, other, return_stats=True)
    return [chosen, stats.entropy]


def _liger(case: DivergenceCase, logits: Tensor, teacher: Tensor) -> Sequence[Tensor]:
    from liger_kernel.transformers.functional import liger_jsd

    return [liger_jsd(logits.log_softmax(1), teacher.log_softmax(1), beta=case.beta)]


def _trl(case: LogProbsCase, logits: Tensor, ids: Tensor) -> Sequence[Tensor]:
    from trl.kernels.logprob_entropy import selective_log_softmax_and_entropy

    chosen, entropy = selective_log_softmax_and_entropy(logits, ids[:, 0])
    return [chosen[:, None], entropy] if case.entropy else [chosen[:, None]]


def _function(name: str, case: Case, on_gpu: bool) -> Function:
    if name in (OURS, "torch"):
        return partial(_ours if name == OURS else _in_torch, case)
    if name == "torch.compile":
        return compile_for_each_shape(lambda logits, other: _in_torch(case, logits, other))
    if (
        name == "Liger"
        and on_gpu
        and isinstance(case, DivergenceCase)
        and find_spec("liger_kernel")
    ):
        return partial(_liger, case)
    if name == "TRL" and on_gpu and isinstance(case, LogProbsCase) and case.ids == 1:
        prepare_trl()
        return partial(_trl, case)
    raise Unsupported


def _step(
    function: Function, logits: Tensor, other: Tensor, upstreams: Sequence[Tensor]
) -> list[Tensor]:
    results = function(logits, other)
    grads = torch.autograd.grad(results, logits, upstreams) if logits.requires_grad else ()
    return [*results, *grads]


def _verify(case: Case, logits: Tensor, other: Tensor, upstreams: Sequence[Tensor]) -> None:
    """Compares every result, and each row of the gradient by its norm, with torch's in float64."""
    for _ in range(3):  # by the last, the upstream gradient has been guessed
        ours = [t.detach() for t in _step(partial(_ours, case), logits, other, upstreams)]
    is_reduced, rows = isinstance(case, DivergenceCase), max(_CHECKED_LOGITS // case.shape[1], 1)
    errors, total = [], ours[0].new_zeros((), dtype=torch.float64)
    for first in range(0, len(logits), rows):
        part = slice(first, first + rows)
        wide = logits.detach()[part].double().requires_grad_(logits.requires_grad)
        share = len(wide) / len(logits)
        own = [u.double() * share if is_reduced else u[part].double() for u in upstreams]
        given = other[part].double() if is_reduced else other[part]
        exact = [t.detach() for t in _step(partial(_in_torch, case), wide, given, own)]
        if logits.requires_grad:
            error = (ours[-1][part] - exact[-1]).norm(dim=1) / exact[-1].norm(dim=1)
            errors.append(error.max() - torch.finfo(logits.dtype).eps / 2)
        if is_reduced:
            total += exact[0] * share
        else:
            pairs = zip(ours[: len(upstreams)], exact, strict=False)
            errors += [(actual[part] / wanted - 1).abs().max() for actual, wanted in pairs]
    errors += [(ours[0] / total - 1).abs()] if is_reduced else []
    if not torch.stack(errors).max() <= 2e-5:
        raise AssertionError("softmax_xent's result is wrong, so it was not timed")


def make_inputs(case: Case, device: str) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Returns the logits, the ids or the teacher's logits, and the upstream gradients."""
    torch.manual_seed(0)
    logits = torch.empty(case.shape, dtype=case.dtype, device=device).normal_(std=3)
    if isinstance(case, DivergenceCase):
        teacher = torch.empty_like(logits, dtype=case.teacher_dtype).normal_(std=3)
        return logits.requires_grad_(), teacher, [torch.ones((), device=device)]
    ids = torch.randint(case.shape[1], (case.shape[0], case.ids), device=device)
    upstreams = [torch.randn(result.shape, device=device) for result in _ours(case, logits, ids)]
    return logits.requires_grad_(case.gradient), ids, upstreams


def measure(suite: Suite, case: Case, names: list[str]) -> Result:
    logits, other, upstreams = make_inputs(case, suite.device)
    _verify(case, logits, other, upstreams)

    def steps_of(name: str) -> list[Step]:
        return [partial(_step, _function(name, case, logits.is_cuda), logits, other, upstreams)]

    if isinstance(case, DivergenceCase):
        add = partial(
            torch.add, logits.detach(), other.to(logits.dtype), out=torch.empty_like(logits)
        )
        result = Result(case.name, describe(logits), timing.CLOCKS[suite.clock](add), floor="add")
        del add
    else:
        result = Result(case.name, describe(logits), time_copy(suite, logits.detach()))
    return race(suite, result, names, steps_of)
