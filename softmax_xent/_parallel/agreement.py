"""Makes the ranks of a sharded call agree that it is sound, before they exchange any records.

A rank that raised alone would leave the others waiting in a collective, and a collective whose
sizes differ between ranks aborts the process. So each rank first sends the same few integers,
whatever its arguments, and all ranks judge them alike.
"""

import math
import warnings
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from softmax_xent._cross_entropy.options import Options
from softmax_xent._parallel.shard import Shard
from softmax_xent._runtime.rows import row_shape

_Result = TypeVar("_Result")
_MESSAGE_BYTES = 1024

# What must be the same on every rank, in the words of the error message.
_SHARED = (
    "num_classes",
    "the number of rows",
    "the number of ids in each row",
    "ignore_index",
    "whether the logits are float64",
    "whether the linear form has float16 logits and probability targets",
    "whether target holds probabilities",
    "whether weight needs a gradient",
    "the hidden size",
    "whether input needs a gradient",
    "skip_ignored",
    "whether temperature needs a gradient",
)


class Call(NamedTuple):
    """What decides the collectives of one rank's call."""

    shard: Shard
    logits: Tensor  # this rank's, or a stand-in
    target: Tensor
    weight: Tensor | None
    options: Options
    hidden: Tensor | None = None  # the linear form's input
    skip_ignored: bool = False
    temperature: Tensor | None = None

    def numbers(self) -> list[int]:
        """Returns this rank's first class and class count, and then the values of `_SHARED`."""
        soft, hidden = self.target.is_floating_point(), self.hidden
        has_ids = not soft and self.target.dim() == self.logits.dim()
        return [
            self.shard.first_class,
            self.logits.shape[self.options.dim],
            self.shard.all_classes,
            math.prod(row_shape(self.logits.shape, self.options.dim)),
            self.target.shape[self.options.dim] if has_ids else 1,
            self.options.ignore_index,
            self.logits.dtype == torch.float64,
            self.logits.dtype == torch.float16 and soft and hidden is not None,
            soft,
            _needs_grad(self.weight),
            0 if hidden is None else hidden.shape[-1],
            _needs_grad(hidden),
            self.skip_ignored,
            _needs_grad(self.temperature),
        ]


def check_on_all_ranks(
    check: Callable[[], tuple[_Result, Call]], group: Any, input: object
) -> _Result:
    """Runs this rank's `check`, and returns its result if the call is sound on every rank."""
    if not dist.is_available() or not dist.is_initialized():
        raise RuntimeError("group: call torch.distributed.init_process_group first")
    if dist.get_rank(group) < 0:
        raise ValueError("group does not include this process")
    device = _device_for(group, input)
    is_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    if is_capturing or dist.get_backend(group) == "fake":  # neither can hear from other ranks
        return check()[0]
    try:
        result, call = check()
    except Exception as error:
        _gather(torch.tensor([True] * (len(_SHARED) + 4), device=device).long(), group)
        _gather_messages(f"{type(error).__name__}: {error}", device, group)
        raise
    own = torch.tensor([False, *call.numbers()], dtype=torch.int64, device=device)
    own = torch.cat([own, _checksum(call.target).to(device)])
    refused, firsts, counts, *shared, checksums = _gather(own, group).T.tolist()
    if any(refused):
        rank = refused.index(True)
        message = _gather_messages("", device, group)[rank]
        raise ValueError(f"rank {rank} refused its arguments, with {message}")
    for meaning, values in zip(_SHARED, shared, strict=True):
        if len(set(values)) > 1:
            raise ValueError(f"the ranks must agree on {meaning}, but they have {values}")
    _check_slices(firsts, counts, call.shard.all_classes)
    if len(set(checksums)) > 1:
        raise _difference_of_labels(call.target.to(device), call.shard)
    return result


def _needs_grad(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def _device_for(group: Any, input: object) -> torch.device:
    """Returns the input's device if the group has a backend for it, and else one that it has."""
    if isinstance(input, Tensor) and f"{input.device.type}:" in dist.get_backend_config(group):
        return input.device
    return torch.device("cpu" if "cpu:" in dist.get_backend_config(group) else "cuda")


def _gather(own: Tensor, group: Any) -> Tensor:
    gathered = own.new_empty(dist.get_world_size(group), *own.shape)
    dist.all_gather(list(gathered), own, group)
    return gathered


def _gather_messages(message: str, device: torch.device, group: Any) -> list[str]:
    padded = message.encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
    gathered = _gather(torch.tensor(list(padded), dtype=torch.uint8, device=device), group)
    return [bytes(text).decode(errors="ignore").rstrip() for text in gathered.tolist()]


def _checksum(target: Tensor) -> Tensor:
    """Hashes labels with their positions. Probabilities are sliced, so they are not compared."""
    if target.is_floating_point():
        return target.new_zeros(1, dtype=torch.int64)
    places = torch.arange(target.numel(), device=target.device)
    mixed = (target.long().flatten() + (places << 32)) * 0x2545F4914F6CDD1D  # it wraps around
    return (mixed ^ (mixed >> 29)).sum(0, keepdim=True)


def _check_slices(firsts: list[int], counts: list[int], all_classes: int) -> None:
    slices = [(first, first + count) for first, count in zip(firsts, counts, strict=True)]
    if any(a[1] > b[0] for a, b in pairwise(sorted(s for s in slices if s[0] < s[1]))):
        raise ValueError(f"class_offset gives the ranks slices that overlap: {slices}")
    if sum(counts) < all_classes:
        warnings.warn(
            f"num_classes is {all_classes}, but the ranks hold only the slices {slices}",
            RuntimeWarning,
            stacklevel=5,
        )


def _difference_of_labels(target: Tensor, shard: Shard) -> ValueError:
    labels = _gather(target.long().flatten().contiguous(), shard.group)
    position = int((labels != labels[0]).any(0).nonzero()[0])
    return ValueError(
        f"target must be the same on every rank, but at flat position {position} the ranks have "
        f"the labels {labels[:, position].tolist()}, for {shard.all_classes} classes"
    )
