"""What `return_stats=True` returns beside the loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

BLANK_STATS = 0, 0, -1


@dataclass(frozen=True, eq=False)
class RowStats:
    """Each field has the shape of the unreduced loss. An ignored row gives 0, 0 and −1."""

    logsumexp: Tensor
    entropy: Tensor
    argmax: Tensor


# So that it can leave an exported program, a vmap or a checkpoint.
torch.export.register_dataclass(RowStats, serialized_type_name="softmax_xent.RowStats")


def present(results: Sequence[Tensor]) -> Any:
    """Inside the package, a call's results are the loss and then any stats."""
    return (results[0], RowStats(*results[1:])) if len(results) > 1 else results[0]
