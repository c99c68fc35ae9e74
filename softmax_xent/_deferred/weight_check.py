"""Notices that a head's weight has changed since it deferred its logits.

A version counter misses fused optimizers, and edits of `.data` or of a flat buffer. So logits that
may outlive a step also keep a few columns of the weight, which any update is likely to change.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from softmax_xent._runtime import storage, torch_private

_COLUMNS = 4


class _OptimizerSteps:
    """Counts the steps of all optimizers."""

    count = 0

    def __call__(self, *_: Any) -> None:
        self.count += 1


@functools.cache
def _optimizer_steps() -> _OptimizerSteps:
    register_optimizer_step_post_hook(steps := _OptimizerSteps())
    return steps


def version_of(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else torch_private.version_of(tensor)


class WeightCheck:
    def __init__(self, weight: Tensor, keeps_sample: bool) -> None:
        self._weight, self._version = weight, version_of(weight)
        self._sample = self._columns().clone() if keeps_sample else None
        self._steps = _optimizer_steps().count if keeps_sample else 0

    def has_changed(self, may_wait: bool) -> bool:
        """Without `may_wait`, it waits for a GPU only if some optimizer has taken a step."""
        weight = self._weight
        storage.check(["the head's weight"], [weight])
        if version_of(weight) != self._version:
            return True
        if self._sample is None or (weight.is_cuda and torch.cuda.is_current_stream_capturing()):
            return False
        if weight.is_cuda and not may_wait and self._steps == _optimizer_steps().count:
            return False
        return not torch.allclose(self._columns(), self._sample, 0, 0, equal_nan=True)

    def _columns(self) -> Tensor:
        return self._weight.detach()[:, :: max(self._weight.shape[1] // _COLUMNS, 1)]
