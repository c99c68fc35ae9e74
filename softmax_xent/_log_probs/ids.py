"""The steps that several ids in a row need beside the loss's kernels (see csrc/core/ids.h)."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from softmax_xent import _C
from softmax_xent._C import IdStep
from softmax_xent._cross_entropy import kernels
from softmax_xent._cross_entropy.kernels import Extras
from softmax_xent._cross_entropy.options import Options
from softmax_xent._runtime.kernels import for_shape

# Each id searches its row for repeats. With more ids than this, it is quicker to sort them.
_MOST_UNSORTED = 256


def choose_labels(ids: Tensor, all_classes: int, options: Options) -> Tensor:
    """Picks one id in each row to act as its label in the loss's kernels. `ids` is (*rows, K)."""
    labels = ids.new_empty(ids.shape[:-1])
    nothing = ids.new_empty(*labels.shape, 0, dtype=torch.float32)
    _run_step(
        IdStep.CHOOSE_LABELS, nothing, labels, options._replace(dim=labels.dim()), ids=ids,
        all_classes=all_classes,
    )  # fmt: skip
    return labels


class Ids(NamedTuple):
    """Some keywords of `_C.ids`. Each is contiguous, and starts with the axes of the rows."""

    ids: Tensor
    id_logits: Tensor

    @classmethod
    def of(cls, ids: Tensor, dtype: torch.dtype, is_sharded: bool) -> "Ids":
        # No kernel writes the logit of an ignored id, or of an id that another rank holds. An
        # all-reduce or a sort reads them all, so then they start at 0.
        are_all_read = is_sharded or ids.shape[-1] > _MOST_UNSORTED
        return cls(ids, (ids.new_zeros if are_all_read else ids.new_empty)(ids.shape, dtype=dtype))

    def of_rows(self, rows: slice) -> "Ids":
        return Ids(self.ids[rows], self.id_logits[rows])

    def gather(self, logits: Tensor, labels: Tensor, options: Options, extras: Extras) -> None:
        """Copies the logits of those ids that lie in this slice."""
        _run_step(IdStep.GATHER, logits, labels, options, **self._asdict(), **extras._asdict())

    def log_probs(self, logits: Tensor, labels: Tensor, options: Options, extras: Extras) -> Tensor:
        """Gathers the ids' logits, and returns their log-probabilities. The records in `extras`
        must cover whole rows."""
        results = torch.empty_like(self.id_logits)
        fields = self._asdict() | extras._asdict()
        _run_step(IdStep.LOG_PROBS, logits, labels, options, id_values=results, **fields)
        return results

    def for_backward(
        self, upstream: Tensor, labels: Tensor, options: Options, extras: Extras
    ) -> tuple[Tensor, Extras]:
        """Returns each row's upstream gradient, and `extras` with the ids' own gradients. Its
        records must be those of whole rows."""
        (ids, logits), sorts = self, self.ids.shape[-1] > _MOST_UNSORTED
        upstream = upstream.where(ids != options.ignore_index, 0).contiguous()
        if sorts:
            ids, order = ids.sort(stable=True)
            logits, upstream = logits.gather(-1, order), upstream.gather(-1, order)
        classes, total = torch.empty_like(ids, dtype=torch.int32), upstream.sum(-1)
        extras = extras._replace(entry_classes=classes, entry_values=torch.empty_like(logits))
        options = options._replace(dim=labels.dim())
        _run_step(
            IdStep.ENTRIES, logits[..., :0], labels, options, ids=ids, id_logits=logits,
            id_values=upstream, upstream=total, ids_are_sorted=sorts, **extras._asdict(),
        )  # fmt: skip
        return total, extras


def _run_step(step: int, input: Tensor, labels: Tensor, options: Options, **fields: Any) -> None:
    settings = kernels.prepare(input.shape, options).settings
    for_shape(_C.ids, input.shape)(
        settings=settings, step=step, input=input, target=labels, **fields
    )
