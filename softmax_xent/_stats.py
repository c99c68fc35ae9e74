"""What `return_stats=True` returns beside the loss. Pickles name this module."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

BLANK_STATS = 0, 0, -1  # of an ignored row


@dataclass(frozen=True, eq=False)
class RowStats:
    """Statistics of each row's softmax, which a loss returns with `return_stats=True`.

    Each field has the shape of the unreduced loss, and describes the logits after any scale and
    cap. An ignored row has 0, 0 and −1.

    Attributes:
        logsumexp: The log of the softmax's denominator. It is differentiable.
        entropy: The softmax's entropy, in nats. It is differentiable.
        argmax: The first class with the largest logit, as int64.
    """

    logsumexp: Tensor
    entropy: Tensor
    argmax: Tensor


# So that it can leave an exported program, a vmap or a checkpoint.
torch.export.register_dataclass(RowStats, serialized_type_name="softmax_xent.RowStats")


def with_stats(results: Sequence[Tensor]) -> Any:
    """Turns an Op's results, the loss and then any stats, into what a public function returns."""
    return (results[0], RowStats(*results[1:])) if len(results) > 1 else results[0]
