"""The options of a cross-entropy call, once they have been checked."""

from typing import NamedTuple

import torch

# An ignore_index that no label has, not even a float label that overflows.
IGNORE_NOTHING = 1 - 2**63


class Divergence(NamedTuple):
    beta: float
    teacher_logit_scale: float
    teacher_softcap: float  # 0 means no cap


class Options(NamedTuple):
    dim: int  # not negative
    ignore_index: int
    smoothing: float
    reduction: int
    from_logits: bool
    loss_dtype: torch.dtype
    logit_scale: float = 1.0
    softcap: float = 0.0  # 0 means no cap
    z_loss: float = 0.0
    return_stats: bool = False
    num_classes: int | None = None  # for padded logits; a linear form leaves it None
    inplace_backward: bool = False  # not in the schema, since a compiler plans its own memory
    # Log-probabilities and divergences run on these kernels too, and each sets one of these fields.
    gives_log_probs: bool = False  # the results and their upstream gradients change sign
    divergence: Divergence | None = None  # the target is a teacher's logits
    # With a support, the first `targets` ids of a row are its targets, and the others its support.
    targets: int | None = None
    append_rest: bool = False

    def has_subset(self) -> bool:  # not a property, which torch 2.10 cannot compile
        return self.targets is not None or self.append_rest

    def classes_of(self, logits: torch.Tensor) -> int:
        return logits.shape[self.dim] if self.num_classes is None else self.num_classes


SCHEMA = (
    "SymInt dim, SymInt ignore_index, float smoothing, SymInt reduction, bool from_logits, "
    "ScalarType loss_dtype, float logit_scale, float softcap, float z_loss, bool return_stats"
)
NUM_CLASSES = "SymInt? num_classes=None"
UNRECORDED = "inplace_backward", "gives_log_probs", "divergence", "targets", "append_rest"
