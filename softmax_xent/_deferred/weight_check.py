"""Notices that a head's weight has changed since it deferred its logits.

A version counter misses fused optimizers, and edits of `.data` or of a flat buffer. So logits that
may outlive a step also keep a few columns of the weight, which any update is likely to change.
"""

import torch
from torch import Tensor

from softmax_xent._runtime import storage, torch_private

_COLUMNS = 4


def version_of(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else torch_private.version_of(tensor)


class WeightCheck:
    def __init__(self, weight: Tensor, keeps_sample: bool) -> None:
        self._weight, self._version = weight, version_of(weight)
        self._sample = self._columns().clone() if keeps_sample else None

    def has_changed(self) -> bool:
        """Compares the version, and any sampled columns. The latter waits for the GPU."""
        weight = self._weight
        storage.check(["the head's weight"], [weight])
        if version_of(weight) != self._version:
            return True
        if self._sample is None or (weight.is_cuda and torch.cuda.is_current_stream_capturing()):
            return False
        return not torch.allclose(self._columns(), self._sample, 0, 0, equal_nan=True)

    def _columns(self) -> Tensor:
        return self._weight.detach()[:, :: max(self._weight.shape[1] // _COLUMNS, 1)]
