"""A rank's slice of the classes, and what it exchanges with the others."""

from typing import Any, NamedTuple

from torch import Tensor
from torch import distributed as dist
from torch.nn import functional

from softmax_xent._runtime import checks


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
