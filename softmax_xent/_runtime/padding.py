"""Support for `num_classes`. The classes beyond it are padding, which no kernel reads."""

import torch
from torch import Tensor

from softmax_xent._runtime.checks import Metadata, as_integer


def check_num_classes(num_classes: int, logits: Metadata, dim: int, holder: str) -> Metadata:
    """Returns the metadata of the logits without their padding. Errors name the `holder`."""
    num_classes, shape = as_integer("num_classes", num_classes), logits[0]
    if not 0 <= num_classes <= shape[dim]:
        raise ValueError(f"num_classes is {num_classes}, but {holder} has {shape[dim]} classes")
    return with_classes(logits, dim, num_classes)


def with_classes(logits: Metadata, dim: int, classes: int) -> Metadata:
    shape = logits[0]
    return torch.Size([*shape[:dim], classes, *shape[dim + 1 :]]), logits[1], logits[2], logits[3]


def unpadded(tensor: Tensor, dim: int, num_classes: int | None) -> Tensor:
    """Returns a view of the classes that count."""
    if num_classes is None or tensor.shape[dim] <= num_classes:
        return tensor
    return tensor.narrow(dim, 0, num_classes)


def zero_padding(gradient: Tensor, dim: int, num_classes: int) -> None:
    if gradient.shape[dim] > num_classes:
        gradient.narrow(dim, num_classes, gradient.shape[dim] - num_classes).zero_()
