"""The linear form's passes, with a temperature for each row and with several ids in each."""

from torch import Tensor

from softmax_xent._C import Pass
from softmax_xent._cross_entropy.kernels import Extras
from softmax_xent._cross_entropy.options import Options
from softmax_xent._linear.exponential_passes import ExponentialPasses
from softmax_xent._linear.logit_passes import LogitPasses
from softmax_xent._linear.options import Operands, Settings
from softmax_xent._linear.passes import Passes, Walked
from softmax_xent._linear.prescale import Prescale, Rows
from softmax_xent._linear.saved import Saved
from softmax_xent._linear.sums import Sums
from softmax_xent._linear.tiles import Tile, part
from softmax_xent._log_probs.ids import Ids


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
    """A subclass gathers the ids' logits from each tile, and scatters their gradients into it."""

    def take_ids(self, ids: Tensor) -> None:
        kept, self._shape = self._saved.kept, ids.shape
        ids = ids.view(self._sizes.tokens, ids.shape[-1])
        self._kept_ids = ids if kept is None else ids.index_select(0, kept)

    def forward(self, may_keep: bool) -> list[Tensor]:
        shard, wide = self._settings.shard, self._options.loss_dtype
        self._ids = Ids.of(self._kept_ids, wide, shard is not None)
        self._is_gathering = True
        _, *stats = super().forward(may_keep)
        self._saved.id_logits = self._ids.id_logits
        if shard:
            shard.all_reduce(self._ids.id_logits)
        nothing = self._ids.id_logits[:, :0]
        results = self._ids.log_probs(nothing, *self._on_whole_rows(self._extras))
        return [self._of_all(results, 0, self._shape), *stats]

    def backward(self, upstream: Tensor | None, *of_stats: Tensor | None) -> list[Tensor | None]:
        id_logits, kept = self._saved.id_logits, self._saved.kept
        assert id_logits is not None
        self._has_upstream = upstream is not None
        if upstream is None:
            upstream = id_logits.new_zeros(()).expand(self._shape)
        upstream = upstream.reshape(self._sizes.tokens, self._shape[-1])
        upstream = upstream if kept is None else upstream.index_select(0, kept)
        ids = Ids(self._kept_ids, id_logits).with_upstream(upstream, self._options.ignore_index)
        self._ids, self._is_gathering = ids, False
        return super().backward(None, *of_stats)

    def _walk_backward(self, upstream: Tensor | None, extras: Extras) -> Walked:
        assert self._ids.upstream is not None
        self._backward_extras = extras
        upstream = self._ids.upstream.view(self._row_shape) if self._has_upstream else None
        return super()._walk_backward(upstream, extras)

    def _on_whole_rows(self, extras: Extras) -> tuple[Tensor, Options, Extras]:
        assert self._labels is not None
        records, classes = self._saved.slice_records, self._sizes.all_classes
        extras = extras._replace(slice_records=records, all_classes=classes)
        return self._labels.view(-1), self._options._replace(dim=1), extras

    def _arguments_of_ids(self, tile: Tile, extras: Extras) -> tuple[Ids, Tensor, Extras]:
        assert self._labels is not None
        return (
            self._ids.of_rows(tile.rows),
            part(self._labels, tile.rows).view(-1),
            self._extras_of(tile, extras, self._saved.slice_records),
        )

    def _scatter(self, tile: Tile, row_scales: Tensor | None) -> None:
        ids, labels, extras = self._arguments_of_ids(tile, self._backward_extras)
        grad = self._tiles.matrix(tile)[:, : tile.layer.width]
        ids.scatter(grad, labels, self._options._replace(dim=1), extras, row_scales)


class _IdsOnExponentials(_WithIds, ExponentialPasses):
    """No logit is stored, so a dot product gives each id's."""

    def _walk_backward(self, upstream: Tensor | None, extras: Extras) -> Walked:
        largest = self._ids.largest_entries(*self._on_whole_rows(extras))
        return super()._walk_backward(upstream, extras._replace(largest_entry=largest))

    def _run(
        self,
        which_pass: int,
        tile: Tile,
        extras: Extras,
        tile_matrix: Tensor | None,
        shifts: Tensor | None,
        **fields: Tensor | int | None,
    ) -> None:
        super()._run(which_pass, tile, extras, tile_matrix, shifts, **fields)
        if which_pass == Pass.GRADIENT:
            row_scales = fields["row_scales"]
            assert isinstance(row_scales, Tensor)
            self._scatter(tile, row_scales)
        else:
            ids, labels, extras = self._arguments_of_ids(tile, self._extras)
            ids.gather(
                tile.input, labels, self._options, extras, linear_weight=tile.layer.weight,
                linear_bias=tile.layer.bias, classes=tile.layer.width,
            )  # fmt: skip


class _IdsOnLogits(_WithIds, LogitPasses):
    def _arguments(
        self, tile: Tile, matrix: Tensor, extras: Extras
    ) -> tuple[Tensor, Tensor, Extras]:
        if self._is_gathering:
            ids, labels, of_ids = self._arguments_of_ids(tile, self._extras)
            ids.gather(matrix[:, : tile.layer.width], labels, self._tile_options, of_ids)
        return super()._arguments(tile, matrix, extras)

    def _prescale(self, sums: Sums, rows: Rows) -> Prescale:
        assert self._ids.id_values is not None
        sizes = self._ids.id_values.abs().sum(1, keepdim=True)
        return super()._prescale(sums, rows._replace(upstream_size=sizes))

    def _add(self, tile: Tile, grad: Tensor, sums: Sums, chosen: Prescale | None) -> None:
        self._scatter(tile, None if chosen is None else chosen.inverses[tile.rows])
        super()._add(tile, grad, sums, chosen)
