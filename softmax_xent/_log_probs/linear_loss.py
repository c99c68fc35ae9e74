"""Log-probabilities as a loss of the linear engine: cross-entropy with unrounded logits, a
temperature for each row, and any number of ids in each."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from softmax_xent import _C
from softmax_xent._cross_entropy.kernels import Extras
from softmax_xent._cross_entropy.linear_loss import CrossEntropy
from softmax_xent._cross_entropy.options import Options
from softmax_xent._linear.cublas import multiply
from softmax_xent._linear.engine import Saved
from softmax_xent._linear.layer import Settings
from softmax_xent._linear.protocols import Demands, Tile
from softmax_xent._linear.sparse import SparseRows
from softmax_xent._linear.tiling import Tiling
from softmax_xent._log_probs.ids import Ids, choose_labels
from softmax_xent._log_probs.temperature import LOGITS_AT_A_TIME, Results, check_values

# Bytes that the entropy's variance needs for each logit of a slice, and each element of its weight.
_BYTES_PER_VARIANCE_LOGIT = 48


@functools.lru_cache(maxsize=256)
def _demands(of_one_id: Demands, ids: int | None, itemsize: int) -> Demands:
    def workspace(tiling: Tiling) -> int:
        return of_one_id.workspace(tiling) + tiling.sizes.tokens * itemsize * (6 + 16 * (ids or 0))

    return of_one_id._replace(workspace=workspace, is_exact=True, exact_entries=ids or 0)


class LogProbs(CrossEntropy):
    """Log-probabilities for the engine. With several ids in a row, one acts as the label (see
    csrc/core/ids.h)."""

    def __init__(self, settings: Settings, tensors: Sequence[Any], needs: Sequence[bool]) -> None:
        *layer, target, self._temperature = tensors
        super().__init__(settings, (*layer, target, None, None, None), (*needs[:3], *[False] * 4))
        self._count = target.shape[-1] if target.dim() == layer[0].dim() else None
        self._inputs, self._needs_temperature = {"temperature": self._temperature}, needs[4]
        self.demands = _demands(self.demands, self._count, self._options.loss_dtype.itemsize)
        self._ids: Ids | None = None

    def begin_forward(self, saved: Saved) -> None:
        if self._count is not None:
            ids, all_classes = self.target.long().contiguous(), saved.tiling.sizes.all_classes
            self._labels = choose_labels(ids, all_classes, self._options)
            self._ids = self._prepare_ids(saved.tokens.of_kept(ids, self._count), saved)
            # Forward leaves the ids' entries at 0, for backward to add.
            if saved.tiling.sums_in_forward:
                ids, zeros = self._ids.ids, torch.zeros_like(self._ids.id_logits)
                self._set_entries(ids.masked_fill(ids == self.ignore_index, -1).int(), zeros)
        if self._temperature is not None:
            check_values(self._temperature, self._labels, self.ignore_index)
        super().begin_forward(saved)

    def forward(self, tile: Tile) -> None:
        super().forward(tile)
        if self._ids is not None:
            logits, labels, extras = self._on_logits(tile)
            self._ids.of_rows(tile.rows).gather(logits, labels, self._options, extras)

    def after_epilogue(self, tile: Tile) -> None:
        if self._ids is not None:  # the GEMM stores no logits, so the ids' come from dot products
            first = tile.classes.start + (
                self.settings.shard.first_class if self.settings.shard else 0
            )
            own = SparseRows.within(first, tile.width, *self._ids.of_rows(tile.rows))
            own.take_logits(tile.input, tile.weight[: tile.width], tile.bias)

    def end_forward(self) -> list[Tensor]:
        results, ids, shard = super().end_forward(), self._ids, self.settings.shard
        if ids is not None:
            logits = shard.all_reduce(ids.id_logits) if shard else ids.id_logits
            values = ids.log_probs(logits[:, :0], *self._on_whole_rows())
            results[0] = self._tokens.of_all(values, 0, self.target.shape)
        copies = Results.of(results) if self._needs_temperature else None
        self._own.more = (
            (None, None, copies) if ids is None else (self._labels, ids.id_logits, copies)
        )
        return results

    def begin_backward(self, saved: Saved, upstreams: Sequence[Any]) -> None:
        self._upstreams, (upstream, *of_stats), self._entries = upstreams, upstreams, None
        labels, id_logits, self._results = saved.of_loss.more
        self._labels = self._labels if labels is None else labels
        super().begin_backward(saved, upstreams if self._count is None else (None, *of_stats))
        if self._count is None or upstream is None:
            return  # the stats' gradient is the same as with one id
        ids = Ids(saved.tokens.of_kept(self.target.long(), self._count), id_logits)
        upstream = saved.tokens.of_kept(upstream, self._count)
        self._upstream, entries = ids.for_backward(upstream, *self._on_whole_rows())
        self._set_entries(entries.entry_classes, entries.entry_values)

    def gradient(self, tile: Tile, out: Tensor) -> Tensor | None:
        if out.dtype is tile.matrix.dtype:
            return super().gradient(tile, out)
        fields = super().epilogue(tile, False)
        if out.dtype is torch.float16:
            fields["row_scales"] = tile.matrix.new_empty(out.shape[0])
        _C.narrow_gradient(input=tile.matrix, output=out, classes=tile.width, **fields)
        scales: Tensor | None = fields["row_scales"]
        return scales

    def end_backward(self) -> list[Tensor | None]:
        if not self._needs_temperature:
            return [None, None]
        call = self._temperature, self.target, self._upstreams, self.settings.options
        grad = self._results.gradient(*call, self._slices, self.settings.shard)
        return [None, grad.contiguous()]

    def _prepare_ids(self, ids: Tensor, saved: Saved) -> Ids:
        return Ids.of(ids, self._options.loss_dtype, self.settings.shard is not None)

    def _set_entries(self, classes: Any, values: Any) -> None:
        self._entries = {"entry_classes": classes, "entry_values": values}
        if values.numel() and self.settings.dtype.itemsize == 2:
            self._entries["largest_entry"] = values.gather(1, values.abs().argmax(1, keepdim=True))

    def _on_whole_rows(self) -> tuple[Any, Options, Extras]:
        records, classes = self._own.records, self._tiling.sizes.all_classes
        extras = self._extras._replace(slice_records=records, all_classes=classes)
        return self._kept_labels, self._options, extras

    def _slices(self) -> Iterator[Tensor]:
        """Yields the logits, a few classes at a time."""
        (input, weight, bias), sizes, logits = self.layer, self._tiling.sizes, LOGITS_AT_A_TIME
        if self.settings.memory_limit is not None:
            logits = min(logits, self.settings.memory_limit // _BYTES_PER_VARIANCE_LOGIT)
        width = max(logits // max(sizes.tokens, sizes.hidden, 1), 1)
        matrix = input.reshape(sizes.tokens, sizes.hidden).to(sizes.dtype)
        for first in range(0, sizes.classes, width):
            own = weight[first : first + width].to(sizes.dtype)
            products = matrix.new_empty(sizes.tokens, len(own), dtype=self._options.loss_dtype)
            multiply(products, matrix, own.T)
            if bias is not None:
                products += bias[first : first + width].to(sizes.dtype)
            yield products.view(*input.shape[:-1], len(own))
