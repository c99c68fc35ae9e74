"""The linear form's passes, with a temperature for each row and with several ids in each."""

from typing import Any

from torch import Tensor

from softmax_xent._cross_entropy.kernels import Extras
from softmax_xent._cross_entropy.options import Options
from softmax_xent._linear.exponential_passes import ExponentialPasses
from softmax_xent._linear.logit_passes import LogitPasses
from softmax_xent._linear.options import Operands, Settings
from softmax_xent._linear.passes import Passes, Walked
from softmax_xent._linear.saved import Saved
from softmax_xent._linear.tiles import Tile, part
from softmax_xent._log_probs.ids import Ids
from softmax_xent._runtime import storage


def passes_of(
    operands: Operands,
    settings: Settings,
    saved: Saved,
    temperature: Tensor | None,
    ids: Tensor | None,
) -> Passes:
    """`ids` has the shape (..., K), and the target of `operands` is then their chosen labels."""
    passes: Passes
    own_gemm = saved.tiling.sizes.own_gemm
    if ids is None:
        passes = (ExponentialPasses if own_gemm else LogitPasses)(operands, settings, saved)
    else:
        passes = (_IdsOnExponentials if own_gemm else _IdsOnLogits)(operands, settings, saved)
        passes.take_ids(ids)
    if temperature is not None:
        passes.take_temperature(temperature)
    return passes


class _WithIds(Passes):
    """A subclass gathers the ids' logits from each tile in forward."""

    _gathered: Ids | None = None  # during forward
    _upstream: Tensor | None = None  # of the kept rows' ids, during backward

    def take_ids(self, ids: Tensor) -> None:
        self._shape = ids.shape
        self._ids = self._of_kept_ids(ids)

    def forward(self, may_keep: bool) -> list[Tensor]:
        shard = self._settings.shard
        ids = self._gathered = Ids.of(self._ids, self._options.loss_dtype, shard is not None)
        _, *stats = super().forward(may_keep)
        self._saved.id_logits = shard.all_reduce(ids.id_logits) if shard else ids.id_logits
        results = ids.log_probs(ids.id_logits[:, :0], *self._on_whole_rows(self._extras))
        return [self._of_all(results, 0, self._shape), *stats]

    def backward(self, upstream: Tensor | None, *of_stats: Tensor | None) -> list[Tensor | None]:
        if upstream is not None:
            storage.check(upstream=upstream)
            self._upstream = self._of_kept_ids(upstream)
        return super().backward(None, *of_stats)

    def _walk_backward(self, upstream: Tensor | None, extras: Extras) -> Walked:
        if self._upstream is None:  # the stats' gradient is the same as with one id
            return super()._walk_backward(None, extras)
        assert self._saved.id_logits is not None
        ids = Ids(self._ids, self._saved.id_logits)
        total, of_ids = ids.for_backward(self._upstream, *self._on_whole_rows(extras))
        values = of_ids.entry_values
        assert values is not None
        extras = extras._replace(entry_classes=of_ids.entry_classes, entry_values=values)
        if self._sizes.own_gemm and values.numel():
            largest = values.gather(1, values.abs().argmax(1, keepdim=True))
            extras = extras._replace(largest_entry=largest)
        return super()._walk_backward(total.view(self._row_shape), extras)

    def _gather(self, tile: Tile, input: Tensor, **layer: Tensor | int | None) -> None:
        if self._gathered is not None:
            labels, options, _ = self._on_whole_rows(self._extras)
            extras = self._extras_of(tile, self._extras, self._saved.slice_records)
            ids = self._gathered.of_rows(tile.rows)
            ids.gather(input, part(labels, tile.rows), options, extras, **layer)

    def _of_kept_ids(self, values: Tensor) -> Tensor:
        kept, values = self._saved.kept, values.reshape(self._sizes.tokens, self._shape[-1])
        return values if kept is None else values.index_select(0, kept)

    def _on_whole_rows(self, extras: Extras) -> tuple[Tensor, Options, Extras]:
        assert self._labels is not None
        records, classes = self._saved.slice_records, self._sizes.all_classes
        extras = extras._replace(slice_records=records, all_classes=classes)
        return self._labels.view(-1), self._options._replace(dim=1), extras


class _IdsOnExponentials(_WithIds, ExponentialPasses):
    """No logit is stored, so a dot product gives each id's."""

    def _run(self, which_pass: int, tile: Tile, *arguments: Any, **fields: Any) -> None:
        super()._run(which_pass, tile, *arguments, **fields)
        layer = tile.layer
        self._gather(
            tile,
            tile.input,
            linear_weight=layer.weight,
            linear_bias=layer.bias,
            classes=layer.width,
        )


class _IdsOnLogits(_WithIds, LogitPasses):
    def _arguments(
        self, tile: Tile, matrix: Tensor, extras: Extras
    ) -> tuple[Tensor, Tensor, Extras]:
        self._gather(tile, matrix[:, : tile.layer.width])
        return super()._arguments(tile, matrix, extras)
