"""The steps that several ids in a row need beside the loss's kernels (see csrc/core/ids.h)."""

from typing import NamedTuple

import torch
from torch import Tensor

from softmax_xent._C import IdStep, Pass
from softmax_xent._cross_entropy import kernels
from softmax_xent._cross_entropy.kernels import Extras
from softmax_xent._cross_entropy.options import Options
from softmax_xent._runtime import storage

# Each id searches its row for repeats. With more ids than this, it is quicker to sort them.
_MOST_UNSORTED = 256


def choose_labels(ids: Tensor, all_classes: int, options: Options) -> Tensor:
    """Returns the id that stands for each row in the loss's kernels. `ids` is (*rows, K)."""
    labels = ids.new_empty(ids.shape[:-1])
    nothing = ids.new_empty(*labels.shape, 0, dtype=torch.float32)
    kernels.prepare(nothing.shape, options._replace(dim=labels.dim())).run(
        Pass.LOSS, step=IdStep.CHOOSE_LABELS, input=nothing, target=labels, ids=ids,
        all_classes=all_classes,
    )  # fmt: skip
    return labels


def as_ids(target: Tensor) -> Tensor:
    storage.check(target=target)
    return target.long().contiguous()


class Ids(NamedTuple):
    """Some keywords of `_C.run`. Each is contiguous, and starts with the axes of the rows."""

    ids: Tensor
    id_logits: Tensor
    # Backward has these: the ids' upstream gradients, and their sum in each row.
    id_values: Tensor | None = None
    upstream: Tensor | None = None

    @classmethod
    def of(cls, ids: Tensor, dtype: torch.dtype, is_sharded: bool) -> "Ids":
        # Ranks add up their logits, and each leaves 0 for an id that it does not have.
        return cls(ids, (ids.new_zeros if is_sharded else ids.new_empty)(ids.shape, dtype=dtype))

    def of_rows(self, rows: slice) -> "Ids":
        return Ids._make(tensor if tensor is None else tensor[rows] for tensor in self)

    def with_upstream(self, upstream: Tensor, ignore_index: int) -> "Ids":
        ids, logits = self.ids, self.id_logits
        storage.check(upstream=upstream)
        values = upstream.where(ids != ignore_index, 0).contiguous()
        if ids.shape[-1] > _MOST_UNSORTED:
            ids, order = ids.sort(stable=True)
            logits, values = logits.gather(-1, order), values.gather(-1, order)
        return Ids(ids, logits, values, values.sum(-1))

    def gather(
        self,
        input: Tensor,
        labels: Tensor,
        options: Options,
        extras: Extras,
        **layer: Tensor | int | None,
    ) -> None:
        """Notes the logits of the ids in one slice. With a `layer`, `input` is hidden states."""
        self._run(Pass.LOSS, IdStep.GATHER, input, labels, options, extras, **layer)

    def log_probs(self, logits: Tensor, labels: Tensor, options: Options, extras: Extras) -> Tensor:
        """Gathers from `logits` first. The records in `extras` must be those of whole rows."""
        ids = self._replace(id_values=torch.empty_like(self.id_logits))
        ids._run(Pass.LOSS, IdStep.LOG_PROBS, logits, labels, options, extras)
        assert ids.id_values is not None
        return ids.id_values

    def scatter(
        self,
        grad: Tensor,
        labels: Tensor,
        options: Options,
        extras: Extras,
        row_scales: Tensor | None = None,
    ) -> None:
        """Writes the ids' entries of a slice of the gradient, divided by any `row_scales`."""
        self._scatter(grad, labels, options, extras, output=grad, row_scales=row_scales)

    def largest_entries(self, labels: Tensor, options: Options, extras: Extras) -> Tensor:
        """Returns each row's entry of the largest magnitude. The rows must have one axis."""
        entries = torch.empty_like(self.id_logits)
        self._scatter(entries[:, :0], labels, options, extras, id_entries=entries)
        if entries.numel() == 0:
            return entries.new_zeros(len(entries))
        return entries.gather(1, entries.abs().argmax(1, keepdim=True)).view(-1)

    def _scatter(
        self,
        like: Tensor,
        labels: Tensor,
        options: Options,
        extras: Extras,
        **fields: Tensor | None,
    ) -> None:
        are_sorted = self.ids.shape[-1] > _MOST_UNSORTED
        call = Pass.GRADIENT, IdStep.SCATTER, like, labels, options, extras
        self._run(*call, ids_are_sorted=are_sorted, **fields)

    def _run(
        self,
        which_pass: int,
        step: int,
        input: Tensor,
        labels: Tensor,
        options: Options,
        extras: Extras,
        **fields: Tensor | int | None,
    ) -> None:
        kernels.prepare(input.shape, options).run(
            which_pass, step=step, input=input, target=labels, **self._asdict(), **extras._asdict(),
            **fields,
        )  # fmt: skip
