"""The softmax over a row's ids, alone or beside the rest (see csrc/core/id_softmax.h)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from softmax_xent import _C
from softmax_xent._C import IdSoftmaxStep
from softmax_xent._cross_entropy import kernels
from softmax_xent._cross_entropy.kernels import Extras
from softmax_xent._cross_entropy.options import Options
from softmax_xent._log_probs.ids import Ids, choose_labels
from softmax_xent._log_probs.temperature import check_values
from softmax_xent._runtime.kernels import for_shape
from softmax_xent._runtime.rows import accumulator


def checked_row_labels(
    ids: Tensor, temperature: Tensor | None, all_classes: int, options: Options
) -> Tensor:
    """Reports any bad id or temperature, and returns the id that acts as each row's label."""
    labels = choose_labels(ids.long().contiguous(), all_classes, options)
    like = labels.new_empty((), dtype=torch.float32).expand(*labels.shape, all_classes)
    kernels.count_labels(like, labels, None, None, options._replace(dim=labels.dim()))
    check_values(temperature, labels, options.ignore_index)
    return labels


class Gradient(NamedTuple):
    """`upstream` and `extras` are for the kernel that computes the rest's gradient. `extras` also
    holds the ids' entries."""

    upstream: Tensor
    extras: Extras
    of_temperature: Tensor | None  # with `append_rest`, the caller must add the entropy's part


class SortedIds(NamedTuple):
    """Each row's ids in ascending order. The tensors are contiguous, and start with the axes of the
    rows. In every method, the records in `extras` are those of the rest, or None for a support."""

    labels: Tensor
    ids: Tensor  # an ignored id is replaced by the number of classes
    order: Tensor | None  # each id's place before the sort
    id_logits: Tensor

    @classmethod
    def of(cls, ids: Tensor, labels: Tensor, all_classes: int, options: Options) -> "SortedIds":
        ids = ids.long().contiguous()
        ids, order = ids.masked_fill(ids == options.ignore_index, all_classes).sort(stable=True)
        # Ranks add up the logits, and each writes only those of its own classes.
        return cls(labels, ids, order, ids.new_zeros(ids.shape, dtype=options.loss_dtype))

    @property
    def as_ids(self) -> Ids:
        return Ids(self.ids, self.id_logits)

    def log_probs(self, options: Options, extras: Extras) -> Tensor:
        """Returns the log-probabilities in the ids' original order, and writes any stats."""
        columns = self._targets(options) + options.append_rest
        values = self.id_logits.new_empty(*self.labels.shape, columns)
        self._run(IdSoftmaxStep.LOG_PROBS, options, extras, values=values)
        return values

    def gradient(
        self,
        upstreams: Sequence[Tensor | None],
        options: Options,
        extras: Extras,
        needs_temperature: bool,
        output: Tensor | None = None,
    ) -> Gradient:
        """Computes the ids' gradients. It also writes them to `output`, the logits' gradient."""
        (upstream, *of_stats), new, rows = upstreams, self.id_logits.new_empty, self.labels.shape
        if upstream is None:
            upstream = new(*rows, self._targets(options)).zero_()
        extras = extras.with_upstreams(of_stats)._replace(
            entry_classes=torch.empty_like(self.ids, dtype=torch.int32),
            entry_values=torch.empty_like(self.id_logits),
        )
        of_rest, of_temperature = new(rows), new(rows) if needs_temperature else None
        of_entropy = None if extras.entropy_upstream is None else new(rows)
        self._run(
            IdSoftmaxStep.GRADIENT, options, extras, output, values=upstream.contiguous(),
            rest_upstream=of_rest, rest_entropy_upstream=of_entropy,
            temperature_gradient=of_temperature,
        )  # fmt: skip
        return Gradient(of_rest, extras.with_upstreams([None, of_entropy]), of_temperature)

    def _targets(self, options: Options) -> int:
        return self.ids.shape[-1] if options.targets is None else options.targets

    def _run(
        self, step: int, options: Options, extras: Extras, output: Any = None, **fields: Any
    ) -> None:
        if output is None:
            options = options._replace(dim=self.labels.dim())
        _run(
            _C.id_softmax, self.id_logits[..., :0] if output is None else output, self.labels,
            options, extras, step=step, ids=self.ids, order=self.order, id_logits=self.id_logits,
            targets=self._targets(options), output=output, **fields,
        )  # fmt: skip


def sum_rest(
    logits: Tensor, labels: Tensor, options: Options, extras: Extras, **fields: Any
) -> None:
    """Merges a slice's record into those in `extras`. `fields` say which classes it leaves out:
    `left_out`, or the top k, which it writes to `top_indices` and `top_logits`."""
    logits = logits.movedim(options.dim, -1)
    logits = logits if logits.stride(-1) == 1 else logits.contiguous()
    if "partials" not in fields:
        fields["partials"] = new_partials(logits, logits.shape, options.return_stats)
    _run(_C.sum_segments, logits, labels, options._replace(dim=labels.dim()), extras, **fields)


def new_partials(like: Tensor, shape: Sequence[int], keeps_stats: bool) -> Tensor:
    """Allocates the partial records for logits of this shape."""
    sizes = *shape[:-1], count_segments(shape[-1]), _C.segment_values(keeps_stats)
    return like.new_empty(sizes, dtype=accumulator(like.dtype))


def count_segments(classes: int) -> int:
    return -(-classes // _C.SEGMENT_CLASSES)


def with_records_for_gradient(labels: Tensor, options: Options, extras: Extras) -> Extras:
    """Replaces the rest's records with those that a gradient's kernel takes."""
    records: Any = extras.slice_records
    copies = torch.empty_like(records)
    _run(
        _C.id_softmax, records[..., :0], labels, options._replace(dim=labels.dim()), extras,
        step=IdSoftmaxStep.REST_FOR_GRADIENT, records_for_gradient=copies,
    )  # fmt: skip
    return extras._replace(slice_records=copies)


def _run(
    kernel: Any, input: Tensor, labels: Tensor, options: Options, extras: Extras, **fields: Any
) -> None:
    settings = kernels.prepare(input.shape, options).settings
    for_shape(kernel, input.shape)(
        settings=settings, input=input, target=labels, **extras._asdict(), **fields
    )
