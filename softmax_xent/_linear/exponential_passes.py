"""The passes on our own GEMM, whose tiles hold exponentials (see csrc/core/gemm/problem.h).

A row's gradient is its row of the tile times one scale. So the input's gradient is
scale·(tile·weight), the weight's is tileᵀ·(scale·input), and nothing passes over the tile.
"""

import torch
from torch import Tensor, float32

from softmax_xent import _C
from softmax_xent._C import Pass, Source
from softmax_xent._cross_entropy import kernels
from softmax_xent._cross_entropy.kernels import Extras
from softmax_xent._linear.options import Operands, Settings
from softmax_xent._linear.passes import Passes, Walked
from softmax_xent._linear.saved import Saved
from softmax_xent._linear.sizes import ALIGNMENT
from softmax_xent._linear.sums import Sums
from softmax_xent._linear.tiles import Tile, part
from softmax_xent._linear.torch_gemm import count_flops


class ExponentialPasses(Passes):
    def __init__(self, operands: Operands, settings: Settings, saved: Saved) -> None:
        super().__init__(operands, settings, saved, ())
        if self._options.dim != 1:
            self._options = self._options._replace(dim=1)
        self._kernel = kernels.prepare((self._tiling.kept, 0), self._options).run
        weight = operands.weight
        self._weight = None if weight is None else kernels.as_kernel_weight(weight, float32)

    def _walk_forward(self, extras: Extras, may_keep: bool) -> Tensor:
        saved, tiling, sizes = self._saved, self._tiling, self._sizes
        records = saved.slice_records = self._new_floats(tiling.kept, _C.SLICE_RECORD_VALUES)
        if self._needs.through_logits:
            saved.shifts = self._new_floats(tiling.kept)
        sums = self._new_sums() if may_keep and tiling.sums_in_forward else None
        keeps = may_keep and tiling.keeps_first_tile

        def visit(tile: Tile, _: bool) -> None:
            stores = sums is not None or (keeps and tile.is_first)
            self._run(
                Pass.LOSS,
                tile,
                extras,
                scratch=self._new_scratch(tile.input.shape[0], tile),
                tile_matrix=self._tiles.matrix(tile) if stores else None,
                # The first slice comes last, when most is known of each row's max.
                shifts=saved.shifts if tile.layer.classes.start == 0 else None,
            )
            if sums is not None:
                self._add(tile, sums, Source.KEPT, None, extras)
            elif stores:
                saved.first_tile = [tile.kept()]

        self._tiles.for_each(visit, in_reverse=sums is None, has_memory=keeps or sums is not None)
        # The logits are never rounded, so the records are joined as those of float32 logits.
        call = float32, self._labels, self._weight, self._operands.normalizer, self._options, extras
        if shard := self._settings.shard:
            loss, saved.state = shard.join(records, *call)
        else:
            loss, saved.state = kernels.join_slices(records, records, sizes.classes, *call)
        # Stored last: if a tile runs out of memory, a later backward must not find half a sum.
        saved.sums = sums
        return loss

    def _walk_backward(self, upstream: Tensor | None, extras: Extras) -> Walked:
        sums = self._new_sums()
        if not self._needs.through_logits:
            return sums, None, None
        # The entropy's gradient needs each logit. The log of a kept exponential gives it to 2⁻⁹,
        # unless that includes a cap's slope. The GEMM repeats rows for which that is too coarse.
        takes_logs = self._tiling.keeps_first_tile and not self._options.softcap
        if upstream is None:
            upstream = self._scale(None)

        def visit(tile: Tile, is_filled: bool) -> None:
            source = Source.KEPT if is_filled else Source.RECOMPUTED
            if extras.entropy_upstream is not None and not (tile.is_first and takes_logs):
                source = Source.EXACT
            self._add(tile, sums, source, upstream, extras)

        self._tiles.for_each(visit, self._saved.first_tile)
        return sums, None, None

    def _new_sums(self) -> Sums:
        sums = Sums(self._tiling, self._operands.input)
        sums.input_scale = self._new_floats(self._tiling.kept, 1)
        return sums

    def _add(
        self, tile: Tile, sums: Sums, source: int, upstream: Tensor | None, extras: Extras
    ) -> None:
        """Adds a tile's part of each gradient. An `upstream` of None stands for 1."""
        needs, input, grad = self._needs, tile.input, self._tiles.matrix(tile)
        scaled_input = torch.empty_like(input) if needs.linear_weight else None
        scaled_ones = input.new_empty(input.shape[0], ALIGNMENT) if needs.linear_bias else None
        assert sums.input_scale is not None
        self._run(
            Pass.GRADIENT,
            tile,
            extras,
            tile_matrix=grad,
            shifts=self._saved.shifts,
            source=source,
            scratch=None if extras.entropy_upstream is None else self._new_scratch(0, tile),
            state=self._saved.state,
            upstream=part(upstream, tile.rows)
            if upstream is not None and upstream.dim()
            else upstream,
            row_scales=part(sums.input_scale, tile.rows),
            scaled_input=scaled_input,
            scaled_ones=scaled_ones,
        )
        if scaled_input is not None:
            sums.add_to_weight(tile, grad, scaled_input)
        del scaled_input  # freed before the input's sums are allocated
        if scaled_ones is not None:
            sums.add_to_bias(tile, grad, scaled_ones)
        if needs.input:
            sums.add_to_input(tile, grad)

    def _run(
        self,
        which_pass: int,
        tile: Tile,
        extras: Extras,
        tile_matrix: Tensor | None,
        shifts: Tensor | None,
        **fields: Tensor | int | None,
    ) -> None:
        assert self._labels is not None
        if fields.get("source") != Source.KEPT:
            count_flops(tile.input.shape[0], self._sizes.hidden, tile.layer.width)
        self._kernel(
            which_pass,
            input=tile.input,
            linear_weight=tile.layer.weight,
            linear_bias=tile.layer.bias,
            classes=tile.layer.width,
            target=part(self._labels, tile.rows),
            weight=self._weight,
            tile=tile_matrix,
            shifts=None if shifts is None else part(shifts, tile.rows),
            **self._extras_of(tile, extras, self._saved.slice_records)._asdict(),
            **fields,
        )

    def _new_scratch(self, rows: int, tile: Tile) -> Tensor:
        """Has room for the partial records of this many rows."""
        values = self._sizes.partial_values
        return self._new_floats(_C.gemm_scratch_floats(rows, tile.layer.width, values))

    def _new_floats(self, *shape: int) -> Tensor:
        return self._operands.input.new_empty(shape, dtype=float32)
