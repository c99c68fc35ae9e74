"""`top_log_probs` and its linear form as `Op`s (see csrc/core/top_k.h).

Their results are the values and the indices, with k on the last axis. `Options.targets` is that k.
"""

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from softmax_xent import _C
from softmax_xent._cross_entropy.options import Options
from softmax_xent._linear.engine import Saved
from softmax_xent._linear.layer import Layer, Settings, logits_like
from softmax_xent._linear.protocols import Demands, Tile
from softmax_xent._linear.tiling import Tiling
from softmax_xent._log_probs import op, reference, sorted_ids
from softmax_xent._log_probs.linear_loss import LogProbs
from softmax_xent._log_probs.linear_op import LinearSubsetLogProbs
from softmax_xent._log_probs.sorted_ids import SortedIds, count_segments
from softmax_xent._log_probs.subset_op import SubsetLogProbs
from softmax_xent._log_probs.temperature import check_values
from softmax_xent._runtime.checks import under_autocast
from softmax_xent._runtime.op import Forward, Tensors
from softmax_xent._runtime.rows import row_shape


def _new_top(labels: Tensor, options: Options) -> SortedIds:
    """Allocates the ids and logits of a top-k. The labels give only the shape of the rows."""
    shape: Any = *labels.shape, options.targets
    logits = labels.new_empty(shape, dtype=options.loss_dtype)
    return SortedIds(labels, labels.new_empty(shape), None, logits)


def _empty_results(options: Options, logits: Tensor) -> Sequence[Tensor]:
    k: Any = options.targets
    rows = row_shape(logits.shape, options.dim)
    values = logits.new_empty(*rows, k + 1 if options.append_rest else k, dtype=options.loss_dtype)
    return values, logits.new_empty(*rows, k, dtype=torch.int64)


class _OnlyForward:
    takes_labels = has_gradient = False

    def check_labels(self, settings: Any, tensors: Tensors) -> Tensors:
        return tensors


class TopLogProbs(_OnlyForward, SubsetLogProbs):
    name = "top_log_probs"
    tensor_schema = "Tensor input, Tensor? temperature"

    def forward(
        self, settings: op.Settings, tensors: Tensors, needs: Sequence[bool], may_keep: bool
    ) -> Forward:
        (input, temperature), options = tensors, settings.options
        labels = input.new_zeros(row_shape(input.shape, options.dim), dtype=torch.int64)
        check_values(temperature, labels, options.ignore_index)
        top = _new_top(labels, options)
        records = top.id_logits.new_empty(*labels.shape, _C.SLICE_RECORD_VALUES)
        extras = op.slice_of(settings, input, records, temperature)
        call = input, labels, options, extras
        sorted_ids.sum_rest(*call, top_indices=top.ids, top_logits=top.id_logits)
        return (top.log_probs(options, extras), top.ids), None, None

    def fake(self, settings: op.Settings, tensors: Tensors) -> Sequence[Tensor]:
        return _empty_results(settings.options, tensors[0])

    def reference(self, settings: op.Settings, tensors: Tensors) -> Sequence[Tensor]:
        return reference.top_log_probs(settings.options, *tensors)


@functools.lru_cache(maxsize=256)
def _demands(of_one_id: Demands, k: int) -> Demands:
    def workspace(tiling: Tiling) -> int:
        of_tile = tiling.rows * count_segments(tiling.classes) * _C.segment_values(False)
        # For each token: the top k logits, and a copy of both results in the batch's shape.
        of_tokens = tiling.sizes.tokens * (4 + 4 * k)
        return of_one_id.workspace(tiling) + (of_tile + of_tokens) * tiling.wide.itemsize

    return of_one_id._replace(
        workspace=workspace, ignores_rows=False, needs_whole_rows=True, reads_logits=True
    )


class Top(LogProbs):
    """A loss of the linear engine that has only a forward pass."""

    _top: SortedIds

    def __init__(self, settings: Settings, tensors: Sequence[Any], needs: Sequence[bool]) -> None:
        *layer, temperature = tensors
        labels = layer[0].new_zeros(layer[0].shape[:-1], dtype=torch.int64)
        super().__init__(settings, (*layer, labels, temperature), (False,) * 5)
        self.demands = _demands(self.demands, settings.options.targets)
        self._partials: dict[str, Any] = {}

    def begin_forward(self, saved: Saved) -> None:
        super().begin_forward(saved)
        self._top = _new_top(self._kept_labels, self._options)

    def forward(self, tile: Tile) -> None:
        (logits, labels, extras), top = self._on_logits(tile), self._top.as_ids.of_rows(tile.rows)
        sorted_ids.sum_rest(
            logits, labels, self._options, extras, top_indices=top.ids, top_logits=top.id_logits,
            has_partials=bool(self._partials), **self._partials,
        )  # fmt: skip
        self._partials = {}

    def epilogue(self, tile: Tile, is_forward: bool) -> dict[str, Any]:
        shape = len(tile.input), tile.width
        self._partials = {"partials": sorted_ids.new_partials(tile.input, shape, False)}
        return super().epilogue(tile, is_forward) | self._partials

    def end_forward(self) -> list[Tensor]:
        results = self._top.log_probs(*self._on_whole_rows()[1:]), self._top.ids
        return [self._tokens.of_all(each, 0, (*self._row_shape, each.shape[1])) for each in results]


class LinearTopLogProbs(_OnlyForward, LinearSubsetLogProbs):
    name = "linear_top_log_probs"
    tensor_schema = "Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor? temperature"
    loss = Top

    def fake(self, settings: Settings, tensors: Tensors) -> Sequence[Tensor]:
        logits = logits_like(tensors[0], tensors[1], settings.dtype)
        return _empty_results(settings.options, logits)

    def reference(self, settings: Settings, tensors: Tensors) -> Sequence[Tensor]:
        # The GEMM runs in the wide dtype, since rounded logits would tie and give other classes.
        operands: Any = [each if each is None else each.to(settings.dtype) for each in tensors[:3]]
        kind = tensors[0].device.type
        with torch.autocast(kind, enabled=False) if under_autocast(kind) else nullcontext():
            logits = Layer(*operands).logits(settings.options.loss_dtype, None)
        return reference.top_log_probs(settings.options, logits, tensors[3])


top_log_probs_op = TopLogProbs()
linear_top_log_probs_op = LinearTopLogProbs()
