"""Cross-entropy in plain torch operations."""

import torch
from torch import Tensor

from softmax_xent._cross_entropy.options import Options
from softmax_xent._runtime.padding import unpadded
from softmax_xent._runtime.rows import accumulator, reduce
from softmax_xent._stats import BLANK_STATS


def cross_entropy(
    options: Options,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    normalizer: Tensor | None,
    sample_weight: Tensor | None,
) -> list[Tensor]:
    """Returns the loss, and then any stats."""
    dtype = accumulator(input.dtype)
    values = unpadded(input, options.dim, options.num_classes).movedim(options.dim, -1).to(dtype)
    classes = values.shape[-1]
    weight = values.new_ones(classes) if weight is None else weight.to(dtype)

    if target.is_floating_point():
        shares = target.movedim(options.dim, -1).to(dtype)
        kept = counted = values.new_full(values.shape[:-1], 1 if classes else 0, dtype=torch.bool)
        denominator = kept.sum()
    else:
        labels = target.long()
        one_hot = labels.unsqueeze(-1) == torch.arange(classes, device=labels.device)
        counted = labels != options.ignore_index
        kept = one_hot.any(-1) & counted
        shares = (one_hot & kept.unsqueeze(-1)).to(dtype)
        # An ignored row may hold NaN, which must reach neither the loss nor the gradient.
        values = values.where(kept.unsqueeze(-1), 1)
        denominator = (shares * weight).sum()
        if options.smoothing:  # torch gives NaN here, since its label's term is 0/0
            denominator = denominator.where(denominator != 0, torch.nan)

    rows, *of_rows = _rows(values, _smooth(shares, options.smoothing) * weight, kept, options)
    if sample_weight is not None:
        rows = rows * sample_weight.where(kept, 0)
    rows = rows.where(kept, torch.where(counted, torch.nan, 0).to(dtype))
    return [
        reduce(rows, denominator, normalizer, options.reduction).to(options.loss_dtype),
        *of_rows,
    ]


def _smooth(shares: Tensor, smoothing: float) -> Tensor:
    if not smoothing:
        return shares
    return shares * (1 - smoothing) + smoothing / max(shares.shape[-1], 1)


def before_rate(logits: Tensor, scale: float, cap: float) -> tuple[Tensor, float]:
    """Returns values and a rate, whose product is the logits after the scale and any cap."""
    return ((logits * (scale / cap)).tanh(), cap) if cap else (logits, scale)


def log_softmax(
    logits: Tensor, scale: float, cap: float, temperature: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the log_softmax and the logsumexp along the last axis, which `temperature` has too.

    The largest term stays out of the sum, so that a confident row keeps its precision.
    """
    values, rate = before_rate(logits, scale, cap)
    classes = values.shape[-1]
    if classes == 0:
        return values, values.sum(-1)
    at_peak = values.argmax(-1, keepdim=True) == torch.arange(classes, device=values.device)
    peak = values.where(at_peak, 0).sum(-1, keepdim=True)
    zero_if_finite = peak.detach() * 0
    shifted, peak = (values - peak) * rate, peak * rate
    if temperature is not None:  # a masked class must not give the temperature a gradient of 0·inf
        masked, peak = shifted == -torch.inf, peak / temperature
        tempered = shifted.masked_fill(masked, 0) / temperature
        shifted = torch.where(masked, shifted / temperature.detach(), tempered)
    shifted = torch.where(at_peak, zero_if_finite, shifted)
    log_sum = torch.where(at_peak, zero_if_finite, shifted.exp()).sum(-1, keepdim=True).log1p()
    return shifted - log_sum, (peak + log_sum).squeeze(-1)


def stats(logits: Tensor, logs: Tensor, logsumexp: Tensor, kept: Tensor) -> list[Tensor]:
    """Returns the fields of a `RowStats`, given the results of `log_softmax`."""
    entropy = -(logs.exp() * logs.masked_fill(logs == -torch.inf, 0)).sum(-1)
    argmax = logits.argmax(-1) if logits.shape[-1] else torch.zeros_like(kept, dtype=torch.int64)
    pairs = zip((logsumexp, entropy, argmax), BLANK_STATS, strict=True)
    return [stat.where(kept, blank) for stat, blank in pairs]


def _rows(values: Tensor, mass: Tensor, kept: Tensor, options: Options) -> list[Tensor]:
    """Returns each row's loss, and then any stats."""
    # A class whose target mass is 0 contributes nothing, even if its probability is 0.
    if not options.from_logits:
        return [-(mass * values.masked_fill((mass == 0) & ~(values > 0), 1).log()).sum(-1)]
    logs, logsumexp = log_softmax(values, options.logit_scale, options.softcap)
    masked = logs == -torch.inf
    losses = -(mass * logs.masked_fill((mass == 0) & masked, 0)).sum(-1)
    if options.z_loss:
        losses = losses + options.z_loss * logsumexp.square()
    return [losses, *stats(values, logs, logsumexp, kept)] if options.return_stats else [losses]
