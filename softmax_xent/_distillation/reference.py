"""The divergences in plain torch operations. csrc/core/losses/divergence.h explains their terms."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from softmax_xent._cross_entropy import reference
from softmax_xent._cross_entropy.options import Options
from softmax_xent._runtime.padding import unpadded
from softmax_xent._runtime.rows import accumulator, reduce


def distillation_loss(
    options: Options, input: Tensor, teacher: Tensor, mask: Tensor | None, normalizer: Tensor | None
) -> list[Tensor]:
    """Returns the loss, and then any stats."""
    assert options.divergence is not None
    beta, teacher_scale, teacher_cap = options.divergence
    values, teacher = (
        logits.movedim(options.dim, -1).to(accumulator(input.dtype))
        for logits in (unpadded(input, options.dim, options.num_classes), teacher.detach())
    )
    kept = values.new_full(values.shape[:-1], 1 if values.shape[-1] else 0, dtype=torch.bool)
    kept = kept if mask is None else kept & mask
    # A masked row may hold NaN, which must reach neither the loss nor the gradient.
    values, teacher = (logits.where(kept.unsqueeze(-1), 1) for logits in (values, teacher))
    logs, logsumexp = reference.log_softmax(values, options.logit_scale, options.softcap)
    teacher_logs, _ = reference.log_softmax(teacher, teacher_scale, teacher_cap)

    if beta == 0:
        terms = _kl_terms(teacher_logs, logs)
    elif beta == 1:
        terms = _kl_terms(logs, teacher_logs)
    else:
        terms = _mixture_terms(logs, teacher_logs, beta)
    loss = reduce(terms.sum(-1).where(kept, 0), kept.sum(), normalizer, options.reduction)
    stats = reference.stats(values, logs, logsumexp, kept) if options.return_stats else []
    return [loss.to(options.loss_dtype), *stats]


def _kl_terms(log_p: Tensor, log_q: Tensor) -> Tensor:
    p, q = log_p.exp(), log_q.exp()
    log_ratio = (log_q - log_p).masked_fill(p == 0, 0)
    is_small = (log_ratio.abs() < 1) & (p != 0)
    small = log_ratio.where(is_small, 0)
    return torch.where(is_small, p * (small.expm1() - small), q - p - p * log_ratio)


def _mixture_terms(logs: Tensor, teacher_logs: Tensor, beta: float) -> Tensor:
    from_student, from_teacher = (1 - beta) * logs.exp(), beta * teacher_logs.exp()
    largest = -math.log(torch.finfo(logs.dtype).tiny) / 2  # a second derivative squares its exp
    log_ratio = (logs - teacher_logs).masked_fill(from_student + from_teacher == 0, 0)
    log_ratio = log_ratio.clamp(-largest, largest)
    terms = -from_teacher * _log_mixed(log_ratio, 1 - beta)
    if logs.shape[-1] == 0:
        return terms
    # Where the teacher gives almost nothing to the student's top class, log(M/S) is near log(1 −
    # β). That part sums to a constant over S, so it is detached to keep the gradient precise.
    log_odds = math.log(beta / (1 - beta)) - log_ratio
    is_saturated = log_odds.gather(-1, logs.argmax(-1, keepdim=True)) < -math.log(16)
    from_limit = from_student * functional.softplus(log_odds, threshold=40)
    saturated = from_limit + from_student.detach() * math.log1p(-beta)
    return terms - saturated.where(is_saturated, from_student * _log_mixed(-log_ratio, beta))


def _log_mixed(x: Tensor, share: float) -> Tensor:
    """Returns log(1 − share + share·exp(x)). Far below 0, expm1's derivative is rounded away."""
    near = (share * x.clamp(min=-1).expm1()).log1p()
    if share < 0.5:
        return torch.where(x > -1, near, (share * x.exp() - share).log1p())
    return torch.where(x > -1, near, (1 - share + share * x.exp()).log())
