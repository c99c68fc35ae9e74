"""Log-probabilities with `append_rest`, as a loss of the linear engine. The tiles and records cover
only the classes that a row's ids do not name. The ids' logits are computed separately."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from softmax_xent import _C
from softmax_xent._cross_entropy import kernels
from softmax_xent._cross_entropy.kernels import Extras
from softmax_xent._linear.engine import Saved
from softmax_xent._linear.layer import Settings
from softmax_xent._linear.protocols import Demands, Tile
from softmax_xent._linear.tiling import Tiling
from softmax_xent._log_probs import sorted_ids
from softmax_xent._log_probs.ids import Ids
from softmax_xent._log_probs.linear_loss import LogProbs
from softmax_xent._log_probs.linear_op import LinearSubsetLogProbs
from softmax_xent._log_probs.sorted_ids import SortedIds, count_segments
from softmax_xent._log_probs.temperature import Results
from softmax_xent._stats import BLANK_STATS


@functools.lru_cache(maxsize=256)
def _demands(of_ids: Demands, ids: int) -> Demands:
    def workspace(tiling: Tiling) -> int:
        of_segments = (count_segments(tiling.classes) + 1) * _C.segment_values(True)
        values = tiling.rows * (of_segments + _C.SLICE_RECORD_VALUES)
        values += tiling.sizes.tokens * (4 + 6 * ids)
        return of_ids.workspace(tiling) + values * tiling.wide.itemsize

    return of_ids._replace(workspace=workspace)


class RestLogProbs(LogProbs):
    _sorted: SortedIds

    def __init__(self, settings: Settings, tensors: Sequence[Any], needs: Sequence[bool]) -> None:
        super().__init__(settings, tensors, needs)
        self.demands = _demands(self.demands, self.target.shape[-1])

    def _prepare_ids(self, ids: Tensor, saved: Saved) -> Ids:
        labels, all_classes = saved.tokens.of_kept(self._labels), saved.tiling.sizes.all_classes
        self._sorted = SortedIds.of(ids, labels, all_classes, self._options)
        return self._sorted.as_ids

    def forward(self, tile: Tile) -> None:
        logits, labels, extras = self._on_logits(tile)
        ids = self._sorted.as_ids.of_rows(tile.rows)
        ids.gather(logits, labels, self._options, extras)
        sorted_ids.sum_rest(logits, labels, self._options, extras, left_out=ids.ids)

    def epilogue(self, tile: Tile, is_forward: bool) -> dict[str, Any]:
        fields, ids = super().epilogue(tile, is_forward), self._sorted.ids[tile.rows]
        steps = torch.arange(count_segments(tile.width) + 1, device=ids.device)
        firsts = fields["first_class"] + steps * _C.SEGMENT_CLASSES
        starts = torch.searchsorted(ids, firsts.repeat(len(ids), 1), out_int32=True)
        return fields | {"left_out": ids, "left_out_starts": starts}

    def end_forward(self) -> list[Tensor]:
        own, shard = self._own, self.settings.shard
        labels, options, extras = self._on_whole_rows()
        assert own.records is not None
        call = shard, extras.all_classes, options.loss_dtype, labels, None, None, options, extras
        own.state = kernels.join_slices(own.records, *call)[1]
        if shard:
            shard.all_reduce(self._sorted.id_logits)
        values = self._sorted.log_probs(options, extras)
        results = [self._tokens.of_all(values, 0, (*self._row_shape, values.shape[1]))]
        for stat, blank in zip(extras.stats, BLANK_STATS, strict=False):
            results.append(self._tokens.of_all(stat, blank, self._row_shape))
        copies = Results.of(results) if self._needs_temperature else None
        own.more = self._labels, self._sorted, copies
        return results

    def begin_backward(self, saved: Saved, upstreams: Sequence[Any]) -> None:
        self._upstreams = upstreams
        self._labels, self._sorted, self._results = saved.of_loss.more
        self._begin(saved, None)
        rank = len(self._row_shape)
        kept = [u if u is None else saved.tokens.of_kept(u, *u.shape[rank:]) for u in upstreams]
        _, options, extras = self._on_whole_rows()
        gradient = self._sorted.gradient(kept, options, extras, self._needs_temperature)
        self._upstream, self._of_temperature = gradient.upstream, gradient.of_temperature
        self._extras = self._extras._replace(entropy_upstream=gradient.extras.entropy_upstream)
        self._set_entries(gradient.extras.entry_classes, gradient.extras.entry_values)

    def end_backward(self) -> list[Tensor | None]:
        if self._of_temperature is None:
            return [None, None]
        call = self._temperature, self._upstreams, self.settings.options, self._slices
        grad = self._tokens.of_all(self._of_temperature, 0, self._row_shape)
        return [None, grad.add_(self._results.through_entropy(*call, self.settings.shard))]

    def _extras_of(self, tile: Tile, for_gradient: bool) -> Extras:
        extras = super()._extras_of(tile, for_gradient)
        if not for_gradient:
            return extras
        labels = self._kept_labels[tile.rows]
        return sorted_ids.with_records_for_gradient(labels, self._options, extras)


class LinearRestLogProbs(LinearSubsetLogProbs):
    name = "linear_rest_log_probs"
    loss = RestLogProbs


linear_rest_op = LinearRestLogProbs()
