"""The options of a pointwise loss, once they have been checked."""

from typing import NamedTuple

import torch

from softmax_xent import _C


class Options(NamedTuple):
    function: int  # of `_C.Function`
    reduction: int
    loss_dtype: torch.dtype
    margin: float = 0.0
    ignore_index: int | None = None
    # These three are the focal loss's.
    positive_weight: float = 1.0
    negative_weight: float = 1.0
    gamma: float = 0.0


SCHEMA = "int function, int reduction, ScalarType loss_dtype, float margin, int? ignore_index"
FOCAL_SCHEMA = (
    "int reduction, ScalarType loss_dtype, float positive_weight, float negative_weight, "
    "float gamma"
)


def focal_options(reduction: int, loss_dtype: torch.dtype, *numbers: float) -> Options:
    """Builds the options from the values of `FOCAL_SCHEMA`."""
    return Options(_C.Function.FOCAL, reduction, loss_dtype, 0.0, None, *numbers)
