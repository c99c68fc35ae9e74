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

    @classmethod
    def of(cls, ids: Tensor, dtype: torch.dtype, is_sharded: bool) -> "Ids":
        # No kernel writes the logit of an ignored id, or of one that another rank has. Yet ranks
        # add up all of them, and a sort moves all of them.
        are_all_read = is_sharded or ids.shape[-1] > _MOST_UNSORTED
        return cls(ids, (ids.new_zeros if are_all_read else ids.new_empty)(ids.shape, dtype=dtype))

    def of_rows(self, rows: slice) -> "Ids":
        return Ids(self.ids[rows], self.id_logits[rows])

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
        results = torch.empty_like(self.id_logits)
        self._run(Pass.LOSS, IdStep.LOG_PROBS, logits, labels, options, extras, id_values=results)
        return results

    def for_backward(
        self, upstream: Tensor, labels: Tensor, options: Options, extras: Extras
    ) -> tuple[Tensor, Extras]:
        """Returns each row's upstream gradient, and `extras` with the ids' own gradients. Its
        records must be those of whole rows."""
        storage.check(upstream=upstream)
        (ids, logits), sorts = self, self.ids.shape[-1] > _MOST_UNSORTED
        upstream = upstream.where(ids != options.ignore_index, 0).contiguous()
        if sorts:
            ids, order = ids.sort(stable=True)
            logits, upstream = logits.gather(-1, order), upstream.gather(-1, order)
        classes, total = torch.empty_like(ids, dtype=torch.int32), upstream.sum(-1)
        extras = extras._replace(entry_classes=classes, entry_values=torch.empty_like(logits))
        options = options._replace(dim=labels.dim())
        Ids(ids, logits)._run(
            Pass.GRADIENT, IdStep.ENTRIES, logits[..., :0], labels, options, extras,
            id_values=upstream, upstream=total, ids_are_sorted=sorts,
        )  # fmt: skip
        return total, extras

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
