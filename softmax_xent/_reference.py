"""The loss in plain torch operations: for other devices, tensor subclasses, and any derivative
beyond the first."""

from typing import Any

import torch
from torch import Tensor

from softmax_xent._options import NONE, SUM, Options, accumulator


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    normalizer: Tensor | None,
    options: Options,
) -> Tensor:
    dim, ignore_index, smoothing, reduction, from_logits, loss_dtype = options
    dtype = accumulator(input.dtype)
    values = input.movedim(dim, -1).to(dtype)
    classes = values.shape[-1]
    weight = values.new_ones(classes) if weight is None else weight.to(dtype)

    if target.is_floating_point():
        shares = target.movedim(dim, -1).to(dtype)
        rows = _row_losses(values, _smooth(shares, smoothing) * weight, from_logits)
        denominator = rows.new_full((), rows.numel() if classes else 0)
    else:
        labels = target.long()
        one_hot = labels.unsqueeze(-1) == torch.arange(classes, device=labels.device)
        counted = labels != ignore_index
        kept = (one_hot.any(-1) & counted).unsqueeze(-1)
        shares = (one_hot & kept).to(dtype)
        # Whatever a row that does not count holds, it must reach neither loss nor gradient.
        rows = _row_losses(values.where(kept, 1), _smooth(shares, smoothing) * weight, from_logits)
        rows = rows.where(kept.squeeze(-1), torch.where(counted, torch.nan, 0).to(dtype))
        denominator = (shares * weight).sum()
        if smoothing:  # torch divides the label's term apart, and that is 0/0
            denominator = denominator.where(denominator != 0, torch.nan)

    if reduction == NONE:
        return rows.to(loss_dtype)
    if reduction == SUM:
        return rows.sum().to(loss_dtype)
    if normalizer is None:
        return (rows.sum() / denominator).to(loss_dtype)
    empty = normalizer == 0
    mean = rows.sum() / normalizer.where(~empty, 1)
    return torch.where(empty, torch.nan, mean).to(loss_dtype)


def gradients(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    normalizer: Tensor | None,
    options: Options,
    upstream: Tensor,
    needs: tuple[bool, ...],
) -> list[Tensor | None]:
    """The gradients in torch operations, which autograd and its transforms can see into."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view for each role, or a target computed from the input would be counted twice.
        roles: list[Any] = [t if t is None else t.view_as(t) for t in (input, target, weight)]
        loss = cross_entropy(roles[0], roles[1], roles[2], normalizer, options)
    wanted = [t for t, needed in zip(roles, needs, strict=True) if needed]
    grads = iter(torch.autograd.grad(loss, wanted, upstream, create_graph=create_graph))
    return [next(grads) if needed else None for needed in needs]


def _smooth(shares: Tensor, smoothing: float) -> Tensor:
    if not smoothing:
        return shares
    return shares * (1 - smoothing) + smoothing / max(shares.shape[-1], 1)


def _log_softmax(values: Tensor) -> Tensor:
    """The largest term stays out of the sum, so that a confident row keeps its precision."""
    classes = values.shape[-1]
    if classes == 0:
        return values
    at_peak = values.argmax(-1, keepdim=True) == torch.arange(classes, device=values.device)
    peak = values.where(at_peak, 0).sum(-1, keepdim=True)
    zero_if_finite = peak.detach() * 0
    shifted = torch.where(at_peak, zero_if_finite, values - peak)
    rest = torch.where(at_peak, zero_if_finite, shifted.exp()).sum(-1, keepdim=True)
    return shifted - rest.log1p()


def _row_losses(values: Tensor, mass: Tensor, from_logits: bool) -> Tensor:
    # A class without mass contributes nothing, even at a probability of 0.
    if from_logits:
        logs = _log_softmax(values)
        logs = logs.masked_fill((mass == 0) & (logs == -torch.inf), 0)
    else:
        logs = values.masked_fill((mass == 0) & ~(values > 0), 1).log()
    return -(mass * logs).sum(-1)
