"""Where the gradients of the input, the weight and the bias are summed over tiles, in float32.

For a gradient r·T, the input's is r·(T·weight) and the weight's is Tᵀ·(r·input). The bias is a
weight whose input is 1.
"""

import torch
from torch import Tensor, float32

from softmax_xent import _C
from softmax_xent._linear.layer import Layer, Settings
from softmax_xent._linear.protocols import Tile
from softmax_xent._linear.sparse import SparseRows
from softmax_xent._linear.tiling import Tiling
from softmax_xent._linear.tokens import Tokens
from softmax_xent._runtime.shard import Shard


class Sums:
    """The three gradients' running sums. Tiles must be added in order. Each sum is allocated when
    it is first needed, so that it can reuse freed memory."""

    def __init__(self, tiling: Tiling) -> None:
        self.tiling, sizes = tiling, tiling.sizes
        self.weight = SumOverTokens(tiling, False) if sizes.needs_weight else None
        self.bias = SumOverTokens(tiling, True) if sizes.needs_bias else None
        self.of_classes: dict[str, Tensor] = {}  # values cached for the current slice of the weight
        self._input: Tensor | None = None
        self._scales: dict[int, Tensor] = {}  # row scales, keyed by the tile's first row

    @staticmethod
    def workspace(tiling: Tiling) -> int:
        sizes, width = tiling.sizes, tiling.most_width
        hidden, wide = sizes.padded_hidden, tiling.wide.itemsize
        total = 16 * sizes.tokens + 64 * tiling.padded_rows
        total += sizes.needs_bias * (width + sizes.classes * sizes.positions) * 48
        if sizes.needs_weight:
            total += width * hidden * tiling.weight_sums_dtype.itemsize * tiling.sums_weight_apart
        if sizes.needs_input:
            # `memory_limit` exempts a float32 copy of the input's gradient, or half a float64 one.
            is_apart = sizes.may_skip or sizes.input_dtype != sizes.dtype
            per_token = (hidden - sizes.hidden) * wide + hidden * (wide - 4) * is_apart
            total += sizes.tokens * per_token
        return total * tiling.needs_gradient

    def of_input(self, tile: Tile, scales: Tensor | None) -> Tensor:
        """Returns the sums of the tile's rows, which are multiplied by `scales` at the end. The
        first slice must overwrite them."""
        if self._input is None:
            shape = self.tiling.kept, tile.weight.shape[1]
            self._input = tile.weight.new_empty(shape, dtype=self.tiling.wide)
        if scales is not None:
            self._scales[tile.rows.start] = scales
        return self._input[tile.rows]

    def finish(
        self,
        layer: Layer,
        tokens: Tokens,
        factor: Tensor | None,
        entries: SparseRows | None,
        settings: Settings,
    ) -> list[Tensor | None]:
        """Returns the layer's gradients, times `factor`. The input's also gets the `entries`."""
        grads: list[Tensor | None] = [None, None, None]
        if factor is not None:  # copied, since a kernel cannot read a negated view or a zero tensor
            factor = factor.to(layer.input.device, self.tiling.wide, copy=True)
        if self.weight is not None:
            grads[1] = self.weight.finish(factor)
        if self.bias is not None and layer.bias is not None:
            grads[2] = self.bias.finish(factor).sum(1).to(settings.grad_dtype or layer.bias.dtype)
        if self._input is not None:
            scale, parts = factor, [*self._scales.values()]
            if parts:
                of_rows = torch.cat(parts) if parts[1:] else parts[0]
                scale = of_rows if factor is None else of_rows * factor
            if entries is not None:
                sums, scale = round_into(self._input, self._input, scale), None
                entries.add_times_weight(sums, layer.weight, self.tiling.sizes.dtype)
            shard = settings.shard if settings.reduce_input_grad else None
            grads[0] = self._input_gradient(self._input, tokens, scale, shard)
        of_weight = len(layer.weight) + settings.padding, *layer.weight.shape[1:]
        for place, shape in enumerate([layer.input.shape, of_weight, of_weight[:-1]]):
            if (grad := grads[place]) is not None and grad.shape != shape:
                grads[place] = grad.view(shape)
        return grads

    def _input_gradient(
        self, sums: Tensor, tokens: Tokens, scale: Tensor | None, shard: Shard | None
    ) -> Tensor:
        sizes = self.tiling.sizes
        # Each rank has its own scales, so they are applied before the all-reduce.
        if shard:
            sums, scale = shard.all_reduce(round_into(sums, sums, scale)), None
        shape, dtype = (sizes.tokens, sizes.hidden), sizes.input_dtype
        if tokens.kept is None and (sums.shape, sums.dtype) == (shape, dtype):
            return round_into(sums, sums, scale)
        result = (sums.new_empty if tokens.kept is None else sums.new_zeros)(shape, dtype=dtype)
        return round_into(result, sums[:, : sizes.hidden], scale, tokens.kept, self.tiling.rows)


class SumOverTokens:
    """A gradient that sums over the tokens: the weight's, or the bias's in several columns."""

    def __init__(self, tiling: Tiling, is_bias: bool) -> None:
        sizes = tiling.sizes
        self._tiling, self.is_bias = tiling, is_bias
        self._is_apart = is_bias or tiling.sums_weight_apart
        self._sums_dtype = tiling.wide if is_bias else tiling.weight_sums_dtype
        self._dtype = self._sums_dtype if is_bias else sizes.weight_dtype
        parts = _C.SCALE_PARTS if sizes.dtype.itemsize == 2 else 1
        rows = (sizes.classes + sizes.padding) * sizes.positions
        self._shape = rows, parts if is_bias else sizes.hidden
        self._result: Tensor | None = None
        # Whether the result already holds gradients, as `main_grad` does.
        self._keeps_result = False
        self.adds = False  # whether the latest tile must add to its sums, or overwrite them
        self._slice = slice(None)  # the result's rows that the sums stand for
        self._sums: Tensor | None = None
        self.divisor: Tensor | None = None  # in float16, what the sums' terms were divided by

    def add_to(self, result: Tensor) -> None:
        """Adds to `result` instead of a new tensor. Call it before backward's first
        tile."""
        self._result, self._keeps_result = result.view(self._shape), True

    def of(self, tile: Tile) -> Tensor:
        """Returns the sums of the tile's classes, with any padding, and sets `adds`."""
        self.adds = tile.rows.start > 0 or (self._keeps_result and not self._is_apart)
        tiling, first = self._tiling, tile.classes.start * self._tiling.sizes.positions
        if self._result is None and (tiling.is_sliced or not self._is_apart):
            self._result = tile.input.new_empty(self._shape, dtype=self._dtype)
        if self._result is not None and first > 0 and tile.rows.start == 0:
            self._round(self._result[self._slice], None)
        self._slice = slice(first, first + tile.width)
        if self._result is not None and not self._is_apart:
            self._sums = self._result[self._slice]
        elif self._sums is None:
            shape = tiling.widest_pitch, self._shape[1] if self.is_bias else tile.input.shape[1]
            self._sums = tile.input.new_empty(shape, dtype=self._sums_dtype)
        return self._sums

    def finish(self, factor: Tensor | None) -> Tensor:
        """Returns the gradient times `factor`. Only the last slice is multiplied, which is enough:
        a call with a factor summed in forward, and so has one slice."""
        assert self._sums is not None
        result = self._result
        result = self._sums.new_empty(self._shape, dtype=self._dtype) if result is None else result
        self._round(result[self._slice], factor)
        if self._tiling.sizes.padding and not self._keeps_result:
            result[self._slice.stop :].zero_()
        self._result = self._sums = None
        return result

    def _round(self, result: Tensor, scale: Tensor | None) -> None:
        assert self._sums is not None
        sums = self._sums[: result.shape[0], : result.shape[1]] if self._is_apart else result
        if self.divisor is not None:
            scale = self.divisor if scale is None else self.divisor * scale
        if self._keeps_result and self._is_apart:
            result.add_(sums) if scale is None else result.addcmul_(sums, scale)
        elif scale is not None or sums is not result:
            round_into(result, sums, scale)
        self.divisor = None


def round_into(
    result: Tensor, sums: Tensor, scale: Tensor | None, places: Tensor | None = None, step: int = 0
) -> Tensor:
    """Writes sums·scale to `result`, which may be `sums`. It may overwrite `sums` in any case.

    `scale` is 0-d, or has a value for each row. With `places`, it writes those rows of the result,
    and holds no more than `step` of them at a time.
    """
    if sums.is_cuda and sums.dtype is float32 and (scale is not None or places is not None):
        scale = sums.new_ones(()) if scale is None else scale
        _C.round_sums(sums=sums, scales=scale, places=places, result=result)
        return result
    if scale is not None:
        sums.mul_(scale.view(-1, 1) if scale.dim() else scale)
    if places is None:
        return result if result is sums else result.copy_(sums)
    for own_places, rows in zip(places.split(step), sums.split(step), strict=True):
        result.index_copy_(0, own_places, rows.to(result.dtype))
    return result
