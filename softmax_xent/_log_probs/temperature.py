"""A temperature for each row: the check of its values, and its gradient.

Let z be the tempered logits and H the entropy. T times the derivative by T is −(log p + H) for a
log-probability, and −(logsumexp − H) for the logsumexp. For the entropy it is the variance of z
under the softmax. So only the entropy needs another pass over the logits.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from softmax_xent._cross_entropy import reference
from softmax_xent._cross_entropy.options import Options
from softmax_xent._runtime.shard import Shard

# The variance takes this many logits at a time, and holds several arrays of that size.
LOGITS_AT_A_TIME = 1 << 24


def is_usable(temperature: Tensor) -> Tensor:
    return (temperature > 0) & (temperature < torch.inf)


def check_values(temperature: Tensor | None, labels: Tensor, ignore_index: int) -> None:
    """Raises on the CPU for a bad temperature. On a GPU that would need a wait, so the row's
    results are NaN instead."""
    if temperature is None or not temperature.is_cpu:
        return
    bad = temperature.masked_select(~is_usable(temperature) & (labels.long() != ignore_index))
    if bad.numel():
        raise ValueError(f"temperature must be positive and finite, but holds {bad[0].item()}")


class Results(NamedTuple):
    """Copies of forward's results, since the caller may edit its own."""

    log_probs: Tensor
    logsumexp: Tensor
    entropy: Tensor
    is_kept: Tensor

    @classmethod
    def of(cls, results: Sequence[Tensor]) -> "Results":
        log_probs, logsumexp, entropy, argmax = results
        return cls(log_probs.clone(), logsumexp.clone(), entropy.clone(), argmax >= 0)

    def gradient(
        self,
        temperature: Tensor,
        target: Tensor,
        upstreams: Sequence[Tensor | None],
        options: Options,
        slices: Callable[[], Iterable[Tensor]],
        shard: Shard | None,
    ) -> Tensor:
        """Returns the temperature's gradient. `slices()` yields this rank's logits in parts, with
        the classes on the last axis."""
        of_log_probs, of_logsumexp = upstreams[:2]
        total = torch.zeros_like(temperature)
        if of_log_probs is not None:
            # A masked class has a log-probability of −inf at every temperature.
            counts = (target.long() != options.ignore_index) & (self.log_probs != -torch.inf)
            has_ids = target.dim() > temperature.dim()
            entropy = self.entropy[..., None] if has_ids else self.entropy
            terms = (of_log_probs * (self.log_probs + entropy)).where(counts, 0)
            total -= terms.sum(-1) if has_ids else terms
        if of_logsumexp is not None:
            total -= of_logsumexp * (self.logsumexp - self.entropy)
        total.div_(temperature).masked_fill_(~self.is_kept, 0)
        return total.add_(self.through_entropy(temperature, upstreams, options, slices, shard))

    def through_entropy(
        self,
        temperature: Tensor,
        upstreams: Sequence[Tensor | None],
        options: Options,
        slices: Callable[[], Iterable[Tensor]],
        shard: Shard | None,
    ) -> Tensor | float:
        """Returns the part of `gradient` that comes from the entropy's."""
        if (upstream := upstreams[2]) is None:
            return 0.0
        variance = torch.zeros_like(temperature)
        for logits in slices():
            variance += self._squared_deviations(logits.to(variance.dtype), temperature, options)
        variance = shard.all_reduce(variance) if shard else variance
        return (upstream * variance).div_(temperature).masked_fill_(~self.is_kept, 0)

    def _squared_deviations(self, logits: Tensor, temperature: Tensor, options: Options) -> Tensor:
        values, rate = reference.before_rate(logits, options.logit_scale, options.softcap)
        logs = values * (rate / temperature[..., None]) - self.logsumexp[..., None]
        terms = logs.exp()
        deviations = logs.add_(self.entropy[..., None]).masked_fill_(terms == 0, 0)
        return terms.mul_(deviations.square_()).sum(-1)
