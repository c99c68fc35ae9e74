"""The options of a user's loss, once they have been checked."""

from typing import NamedTuple

import torch

from softmax_xent._user_loss.graph import MAX_KEYWORDS


class Options(NamedTuple):
    graph: str  # its text, so that an exported program needs nothing of the user's code
    reduction: int
    loss_dtype: torch.dtype
    keywords: tuple[float, ...]


SCHEMA = "str graph, int reduction, ScalarType loss_dtype, " + ", ".join(
    f"float keyword{place}" for place in range(MAX_KEYWORDS)
)
