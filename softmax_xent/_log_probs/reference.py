"""Log-probabilities in plain torch operations."""

import torch
from torch import Tensor

from softmax_xent._cross_entropy import reference
from softmax_xent._cross_entropy.options import Options
from softmax_xent._log_probs.temperature import is_usable
from softmax_xent._runtime.rows import accumulator


def log_probs(
    options: Options, input: Tensor, target: Tensor, temperature: Tensor | None
) -> list[Tensor]:
    """Returns the log-probabilities, and then any stats."""
    values = input.movedim(options.dim, -1).to(accumulator(input.dtype))
    classes, has_ids = values.shape[-1], target.dim() == input.dim()
    ids = target.long() if has_ids else target.long().unsqueeze(-1)
    counted = ids != options.ignore_index
    valid = counted & (ids >= 0) & (ids < classes)
    kept = valid.any(-1) & (valid == counted).all(-1)

    # Whatever a row that does not count holds, it must reach neither a result nor a gradient.
    values = values.where(kept.unsqueeze(-1), 1)
    if temperature is not None:
        temperature = temperature.where(kept, 1)
        temperature = temperature.where(is_usable(temperature), torch.nan).unsqueeze(-1)
    logs, logsumexp = reference.log_softmax(
        values, options.logit_scale, options.softcap, temperature
    )
    chosen = logs.gather(-1, ids.where(valid, 0)) if classes else logsumexp.unsqueeze(-1)
    blanks = torch.where(counted, torch.nan, 0).to(values.dtype)
    chosen = chosen.where(valid & kept.unsqueeze(-1), blanks)
    stats = reference.stats(values, logs, logsumexp, kept) if options.return_stats else []
    return [chosen if has_ids else chosen.squeeze(-1), *stats]
