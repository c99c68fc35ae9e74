"""The options of a pointwise loss, once they have been checked."""

from typing import NamedTuple

import torch


class Options(NamedTuple):
    function: int  # of `_C.Function`
    reduction: int
    loss_dtype: torch.dtype
    margin: float = 0.0
    ignore_index: int | None = None


SCHEMA = "int function, int reduction, ScalarType loss_dtype, float margin, int? ignore_index"
