"""A rank's slice of the classes, and what it exchanges with the others."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch import distributed as dist
from torch.nn import functional

from softmax_xent._cross_entropy import kernels
from softmax_xent._cross_entropy.kernels import Extras
from softmax_xent._cross_entropy.options import Options
from softmax_xent._runtime import checks
from softmax_xent._runtime.kernels import before_cuda_call
from softmax_xent._runtime.rows import NONE


class Shard(NamedTuple):
    first_class: int
    all_classes: int
    group: Any  # None is the default group

    @classmethod
    def of(cls, classes: int, num_classes: int, class_offset: int | None, group: Any) -> "Shard":
        """Returns the shard of this rank, which holds `classes` of the `num_classes` classes."""
        num_classes = checks.as_integer("num_classes", num_classes)
        rank = dist.get_rank(group)
        if class_offset is None:
            each = -(-num_classes // dist.get_world_size(group))
            class_offset = min(rank * each, num_classes)
            if classes != (expected := min(each, num_classes - class_offset)):
                raise ValueError(
                    f"rank {rank} holds {classes} classes, but torch.chunk gives it {expected} of "
                    f"num_classes={num_classes}; pass class_offset for another layout"
                )
        class_offset = checks.as_integer("class_offset", class_offset)
        if not 0 <= class_offset <= num_classes - classes:
            raise ValueError(
                f"class_offset is {class_offset}, so this rank's {classes} classes do not lie "
                f"within num_classes={num_classes}"
            )
        return cls(class_offset, num_classes, group)

    @property
    def ranks(self) -> int:
        return dist.get_world_size(self.group)

    def stand_ins(self, logits: Tensor, target: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        """Returns stand-ins for the logits and the target with all classes, for the checks."""
        shape = *logits.shape[:dim], self.all_classes, *logits.shape[dim + 1 :]
        if isinstance(target, Tensor) and target.shape == logits.shape:
            target = target.new_empty(()).expand(shape)
        elif isinstance(target, Tensor) and target.shape == shape:
            raise RuntimeError(
                f"target holds probabilities of all {self.all_classes} classes, but must hold only "
                f"this rank's, in the shape {list(logits.shape)}"
            )
        return logits.new_empty(()).expand(shape), target

    def join(
        self,
        slice_records: Tensor,
        dtype: torch.dtype,
        labels: Tensor | None,
        weight: Tensor | None,
        normalizer: Tensor | None,
        options: Options,
        extras: Extras,
    ) -> tuple[Tensor, Tensor]:
        """Merges all ranks' records into `slice_records`, and returns the loss and its state.

        Every rank joins the slices in one order, and so gets the same bits.
        """
        gathered = slice_records.new_empty(self.ranks, *slice_records.shape)
        if slice_records.numel():
            dist.all_gather(list(gathered), slice_records, self.group)
        call = dtype, labels, weight, normalizer, options, extras
        return kernels.join_slices(slice_records, gathered, self.all_classes, *call)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if tensor.numel():
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def gather_classes(self, by_class: Tensor) -> Tensor:
        """Gathers a tensor that has a value for each of this rank's classes."""
        after = self.all_classes - self.first_class - len(by_class)
        return self.all_reduce(functional.pad(by_class, (self.first_class, after)))


def warning_of_bad_labels(
    run: Callable[[Tensor], Sequence[Tensor]], logits: Tensor, target: Tensor, options: Options
) -> Sequence[Tensor]:
    """Returns `run(target)`. An error on one rank would leave the others in a collective, so a
    label out of range gives a warning, and on the CPU too the NaN loss that it gives on a GPU.

    `logits` and `target` have their whole shapes.
    """
    try:
        if logits.is_cuda:
            before_cuda_call(takes_labels=True)
        elif not target.is_floating_point():
            kernels.count_labels(logits, target, None, None, options)
    except IndexError as error:
        warnings.warn(str(error), RuntimeWarning, stacklevel=3)
        if not logits.is_cuda:
            labels = target.long()
            bad = (labels < 0) | (labels >= logits.shape[options.dim])
            loss, *stats = run(labels.masked_fill(bad, options.ignore_index))
            nans = torch.where(bad & (labels != options.ignore_index), torch.nan, 0).to(loss.dtype)
            if options.reduction != NONE:
                return loss + torch.nan, *stats
            if type(loss) is not Tensor:  # a DTensor
                nans = type(loss).from_local(nans, loss.device_mesh)  # type: ignore[attr-defined]
            return loss + nans, *stats
    return run(target)


def warning_of_bad_ids(
    run: Callable[[Tensor], Sequence[Tensor]], target: Tensor, classes: int, options: Options
) -> Sequence[Tensor]:
    """The same for log-probabilities. To the check, each id is a row of its own."""
    logits = target.new_empty((), dtype=torch.float32).expand(*target.shape, classes)
    return warning_of_bad_labels(run, logits, target, options._replace(dim=target.dim()))
