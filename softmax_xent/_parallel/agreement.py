"""Checks that all the ranks of a sharded call agree, before they exchange any records.

A rank that raised alone would leave the others waiting in a collective, and a collective whose
sizes differ between ranks aborts the process. So each rank first sends a fixed number of integers,
whatever its arguments, and every rank runs the same checks on them.
"""

import math
import struct
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from softmax_xent._cross_entropy.options import Divergence, Options
from softmax_xent._runtime import paths
from softmax_xent._runtime.rows import row_shape
from softmax_xent._runtime.shard import Shard

_Result = TypeVar("_Result")
_MESSAGE_BYTES = 1024
# A checksum first adds up elements that lie this far apart. It is a prime, so that it is unlikely
# to be a row's length.
_CHECKSUM_PERIOD = 4093
_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# What must be the same on every rank, in the words of the error message.
_SHARED_SIZES = (
    "num_classes",
    "the number of rows",
    "the number of ids in each row",
    "whether the logits are float64",
    "whether the linear form has float16 logits and probability targets",
    "whether target holds probabilities",
    "whether weight needs a gradient",
    "the hidden size",
    "whether input needs a gradient",
    "skip_ignored",
    "fp8_backward",
    "reduce_input_grad",
    "whether temperature needs a gradient",
)
_SHARED_OPTIONS = (
    "ignore_index",
    "reduction",
    "from_logits",
    "return_stats",
    "whether they want log-probabilities",
    "append_rest",
    "whether there is a support",
)
_SHARED_FLOATS = (
    "logit_scale, divided by any temperature",
    "softcap, divided by any temperature",
    "label_smoothing",
    "z_loss",
    "beta",
    "teacher_logit_scale",
    "teacher_softcap",
)
_SHARED_TENSORS = "target", "weight", "sample_weight", "normalizer", "temperature", "support"

_PLAIN_BESIDE_DTENSOR = (
    "{name} must be the same on every rank, since it is a plain tensor beside a DTensor, but it "
    "differs. Under FSDP2, where each rank has its own batch, compute the loss within the forward "
    "of the sharded module, or pass weight.full_tensor(grad_placements=[Partial('avg')] * "
    "weight.device_mesh.ndim). Otherwise give {name} its placements with DTensor.from_local"
)


class Call(NamedTuple):
    """One rank's view of what all ranks must agree on."""

    shard: Shard
    logits: Tensor  # this rank's, or a stand-in
    target: Tensor
    weight: Tensor | None
    options: Options
    hidden: Tensor | None = None  # the linear form's input
    skip_ignored: bool = False
    temperature: Tensor | None = None
    sample_weight: Tensor | None = None
    normalizer: Tensor | None = None
    fp8_backward: bool = False
    support: Tensor | None = None
    reduce_input_grad: bool = True

    def sizes(self) -> list[int]:
        """Returns this rank's first class and class count, and then the `_SHARED_SIZES`."""
        soft, hidden = self.target.is_floating_point(), self.hidden
        has_ids = not soft and self.target.dim() == self.logits.dim()
        return [
            self.shard.first_class,
            self.shard.own_classes(self.logits.shape[self.options.dim]),
            self.shard.all_classes,
            math.prod(row_shape(self.logits.shape, self.options.dim)),
            self.target.shape[self.options.dim] if has_ids else 1,
            self.logits.dtype == torch.float64,
            self.logits.dtype == torch.float16 and soft and hidden is not None,
            soft,
            _needs_grad(self.weight),
            0 if hidden is None else hidden.shape[-1],
            _needs_grad(hidden),
            self.skip_ignored,
            self.fp8_backward,
            self.reduce_input_grad,
            _needs_grad(self.temperature),
        ]

    def tensors(self) -> list[Tensor | None]:
        """Returns the `_SHARED_TENSORS`. Probabilities are sliced, so they are left out."""
        labels = None if self.target.is_floating_point() else self.target
        return [
            labels,
            self.weight,
            self.sample_weight,
            self.normalizer,
            self.temperature,
            self.support,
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
    if not _hears_others(group, device):
        return check()[0]
    try:
        result, call = check()
        own = _summary([False, *call.sizes()], call.options, call.tensors(), device)
    except Exception as error:
        count = 3 + len(_SHARED_SIZES + _SHARED_OPTIONS + _SHARED_FLOATS + _SHARED_TENSORS)
        _gather(torch.ones(count, dtype=torch.int64, device=device), group)
        _gather_messages(f"{type(error).__name__}: {error}", device, group)
        raise
    refused, firsts, counts, *shared = _gather(own, group).T.tolist()
    if any(refused):
        rank = refused.index(True)
        message = _gather_messages("", device, group)[rank]
        raise ValueError(f"rank {rank} refused its arguments, with {message}")
    checksums = _check_numbers(_SHARED_SIZES + _SHARED_OPTIONS, shared)
    _check_slices(firsts, counts, call.shard.all_classes)
    for name, values in zip(_SHARED_TENSORS, checksums, strict=True):
        if len(set(values)) > 1 and name == "target":
            raise _difference_of_labels(call.target.to(device), call.shard)
        if len(set(values)) > 1:
            raise ValueError(f"{name} must be the same on every rank, but it differs")
    return result


def check_on_mesh(mesh: Any, options: Options, tensors: dict[str, Tensor | None]) -> None:
    """Raises unless all the ranks of a DTensor's mesh have the same options and plain tensors."""
    groups = mesh.get_all_groups()
    device = _device_for(groups[0], next(iter(tensors.values())))
    if mesh.size() == 1 or not _hears_others(groups[0], device):
        return
    gathered = _summary([], options, [*tensors.values()], device)
    for group in groups:
        gathered = _gather(gathered, group)
    checksums = _check_numbers(_SHARED_OPTIONS, gathered.flatten(0, -2).T.tolist())
    for name, values in zip(tensors, checksums, strict=True):
        if len(set(values)) > 1:
            raise ValueError(_PLAIN_BESIDE_DTENSOR.format(name=name))


def _hears_others(group: Any, device: torch.device) -> bool:
    is_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    return not is_capturing and dist.get_backend(group) != "fake"


def _summary(
    first: list[int], options: Options, tensors: list[Tensor | None], device: torch.device
) -> Tensor:
    """Returns `first`, the `_SHARED_OPTIONS`, the bits of the `_SHARED_FLOATS`, and checksums."""
    flags = [options.from_logits, options.return_stats, options.gives_log_probs]
    flags += [options.append_rest, options.targets is not None]
    floats = options.logit_scale, options.softcap, options.smoothing, options.z_loss
    packed = struct.pack("7d", *floats, *options.divergence or Divergence(0, 0, 0))
    numbers = *first, options.ignore_index, options.reduction, *flags, *struct.unpack("7q", packed)
    summary = torch.tensor([*numbers, *[0] * len(tensors)], dtype=torch.int64, device=device)
    for place, tensor in enumerate(tensors, len(numbers)):
        if tensor is not None and not paths.is_dtensor(tensor) and not tensor.is_meta:
            summary[place] = _checksum(tensor)
    return summary


def _check_numbers(integers: tuple[str, ...], columns: list[list[int]]) -> list[list[int]]:
    """Checks the named integers and then the `_SHARED_FLOATS`, and returns the other columns."""
    for meaning, column in zip(integers + _SHARED_FLOATS, columns, strict=False):
        values: list[Any] = column
        if meaning in _SHARED_FLOATS:
            values = [struct.unpack("d", struct.pack("q", bits))[0] for bits in column]
        if len(set(values)) > 1:
            raise ValueError(f"the ranks must agree on {meaning}, but they have {values}")
    return columns[len(integers + _SHARED_FLOATS) :]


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


def _checksum(tensor: Tensor) -> Tensor:
    """Hashes the elements' bits with their positions, in one read. All the sums wrap around."""
    flat = tensor.detach().resolve_neg().flatten().contiguous()
    flat = flat.view(_INTEGERS_BY_SIZE[flat.itemsize]) if flat.is_floating_point() else flat.long()
    whole = len(flat) - len(flat) % _CHECKSUM_PERIOD
    sums = flat[:whole].view(-1, _CHECKSUM_PERIOD).sum(0, dtype=flat.dtype)
    values = torch.cat([sums, flat[whole:]]).long()
    places = torch.arange(len(flat), len(flat) + len(values), device=flat.device)
    mixed = (values + (places << 32)) * 0x2545F4914F6CDD1D
    return (mixed ^ (mixed >> 29)).sum()


def _check_slices(firsts: list[int], counts: list[int], all_classes: int) -> None:
    slices = [(first, first + count) for first, count in zip(firsts, counts, strict=True)]
    if any(a[1] > b[0] for a, b in pairwise(sorted(s for s in slices if s[0] < s[1]))):
        raise ValueError(f"the ranks' slices overlap: {slices}; pass each its own class_offset")
    if sum(counts) < all_classes:
        raise ValueError(
            f"num_classes is {all_classes}, but the ranks hold only the slices {slices}"
        )


def _difference_of_labels(target: Tensor, shard: Shard) -> ValueError:
    labels = _gather(target.long().flatten().contiguous(), shard.group)
    position = int((labels != labels[0]).any(0).nonzero()[0])
    return ValueError(
        f"target must be the same on every rank, but at flat position {position} the ranks have "
        f"the labels {labels[:, position].tolist()}, for {shard.all_classes} classes"
    )
