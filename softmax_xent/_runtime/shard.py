"""A rank's slice of the classes, and what it exchanges with the others."""

from typing import Any, NamedTuple

from torch import Tensor
from torch import distributed as dist
from torch.nn import functional

from softmax_xent._runtime import checks
from softmax_xent._runtime.padding import unpadded


class Shard(NamedTuple):
    first_class: int
    all_classes: int
    group: Any  # None is the default group

    @classmethod
    def of(cls, classes: int, num_classes: int, class_offset: int | None, group: Any) -> "Shard":
        """Returns the shard of this rank, which holds `classes` classes, any padding included."""
        num_classes = checks.as_integer("num_classes", num_classes)
        if num_classes < 0:
            raise ValueError(f"num_classes must not be negative, but got {num_classes}")
        rank = dist.get_rank(group)
        if class_offset is None:
            each = -(-num_classes // dist.get_world_size(group))
            if classes < (expected := min(each, num_classes - rank * each)):
                raise ValueError(
                    f"rank {rank} holds {classes} classes, but torch.chunk gives it {expected} of "
                    f"num_classes={num_classes}; pass class_offset for another layout"
                )
            class_offset = rank * max(classes, each)  # padded slices are equally long
        class_offset = checks.as_integer("class_offset", class_offset)
        if class_offset < 0:
            raise ValueError(f"class_offset must not be negative, but got {class_offset}")
        return cls(min(class_offset, num_classes), num_classes, group)

    def own_classes(self, held: int) -> int:
        """Returns how many of the classes that this rank holds are not padding."""
        return min(held, self.all_classes - self.first_class)

    @property
    def ranks(self) -> int:
        return dist.get_world_size(self.group)

    def unpadded_target(self, logits: Tensor, target: Tensor, dim: int) -> Tensor:
        """Probabilities may be padded as this rank's logits are."""
        if not isinstance(target, Tensor) or target.shape != logits.shape:
            return target
        return unpadded(target, dim, self.own_classes(logits.shape[dim]))

    def stand_ins(self, logits: Tensor, target: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        """Returns stand-ins for the logits and the target with all classes, for the checks."""
        logits = unpadded(logits, dim, self.own_classes(logits.shape[dim]))
        shape = *logits.shape[:dim], self.all_classes, *logits.shape[dim + 1 :]
        if isinstance(target, Tensor) and target.shape == logits.shape:
            target = target.new_empty(()).expand(shape)
        elif isinstance(target, Tensor) and target.shape == shape:
            raise RuntimeError(
                f"target holds probabilities of all {self.all_classes} classes, but must hold only "
                f"this rank's, in the shape {list(logits.shape)}"
            )
        return logits.new_empty(()).expand(shape), target

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank gets the parts in one order, so a sum over them has the same bits on each."""
        gathered = tensor.new_empty(self.ranks, *tensor.shape)
        if tensor.numel():
            dist.all_gather(list(gathered), tensor, self.group)
        return gathered

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if tensor.numel():
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def gather_classes(self, by_class: Tensor) -> Tensor:
        """Gathers a tensor that has a value for each of this rank's classes."""
        after = self.all_classes - self.first_class - len(by_class)
        return self.all_reduce(functional.pad(by_class, (self.first_class, after)))
