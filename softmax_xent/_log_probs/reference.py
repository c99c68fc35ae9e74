"""Log-probabilities in plain torch operations."""

import torch
from torch import Tensor

from softmax_xent._cross_entropy import reference
from softmax_xent._cross_entropy.options import Options
from softmax_xent._log_probs.temperature import is_usable
from softmax_xent._runtime.padding import unpadded
from softmax_xent._runtime.rows import accumulator


def log_probs(
    options: Options, input: Tensor, target: Tensor, temperature: Tensor | None
) -> list[Tensor]:
    """Returns the log-probabilities, and then any stats."""
    input = unpadded(input, options.dim, options.num_classes)
    values = input.movedim(options.dim, -1).to(accumulator(input.dtype))
    classes, has_ids = values.shape[-1], target.dim() == input.dim()
    ids = target.long() if has_ids else target.long().unsqueeze(-1)
    counted = ids != options.ignore_index
    valid = counted & (ids >= 0) & (ids < classes)
    kept = valid.any(-1) & (valid == counted).all(-1)

    # An ignored row may hold NaN, which must reach neither a result nor a gradient.
    values, places = values.where(kept.unsqueeze(-1), 1), ids.where(valid, 0)
    if temperature is not None:
        temperature = temperature.where(kept, 1)
        temperature = temperature.where(is_usable(temperature), torch.nan).unsqueeze(-1)
    transformed, scale, cap = values, options.logit_scale, options.softcap
    if options.has_subset():
        counts = torch.zeros_like(values)
        is_named = (
            counts.scatter_add(-1, places, valid.to(counts.dtype)) if classes else counts
        ) > 0
    if options.targets is not None:  # the support's mask comes after any cap
        is_outside = ~is_named & kept.unsqueeze(-1)
        transformed, scale = reference.before_rate(values.masked_fill(is_outside, 1), scale, cap)
        values, cap = values.masked_fill(is_outside, -torch.inf), 0.0
        transformed = transformed.masked_fill(is_outside, -torch.inf)
    logs, logsumexp = reference.log_softmax(transformed, scale, cap, temperature)
    chosen = logs.gather(-1, places) if classes else logsumexp.unsqueeze(-1)
    blanks = torch.where(counted, torch.nan, 0).to(values.dtype)
    if options.has_subset():
        blanks = blanks.sum(-1, keepdim=True).where(~kept.unsqueeze(-1), 0)
    chosen = chosen.where(valid & kept.unsqueeze(-1), blanks)
    if options.targets is not None:
        chosen = chosen[..., : options.targets]
    elif options.append_rest:
        chosen = torch.cat([chosen, _rest(logs, is_named).where(kept.unsqueeze(-1), blanks)], -1)
    stats = reference.stats(values, logs, logsumexp, kept) if options.return_stats else []
    return [chosen if has_ids else chosen.squeeze(-1), *stats]


def _rest(logs: Tensor, is_named: Tensor) -> Tensor:
    """Returns the log-probability of the unnamed classes. If they have most of the probability,
    log1p of the ids' share is the more precise formula."""
    of_ids = logs.exp().where(is_named, 0).sum(-1, keepdim=True)
    others = logs.masked_fill(is_named, -torch.inf)
    is_empty = (others == -torch.inf).all(-1, keepdim=True)  # it would have a NaN gradient
    total = others.masked_fill(is_empty, 0).logsumexp(-1, keepdim=True)
    total = total.masked_fill(is_empty, -torch.inf)
    return torch.where(of_ids < 0.5, of_ids.clamp(max=0.5).neg().log1p(), total)


def top_log_probs(options: Options, input: Tensor, temperature: Tensor | None) -> list[Tensor]:
    """Returns the values and the indices, with k on the last axis."""
    logits = input.movedim(options.dim, -1)
    ranked = logits.masked_fill(logits.isnan(), -torch.inf).sort(descending=True, stable=True)
    indices = ranked.indices[..., : options.targets].contiguous()
    return [log_probs(options._replace(targets=None), input, indices, temperature)[0], indices]
