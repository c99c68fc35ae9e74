"""The gradients of the input, the linear weight and the bias, summed over tiles in float32."""

import torch
from torch import Tensor
from torch.nn import functional

from softmax_xent import _C
from softmax_xent._linear.sizes import ALIGNMENT
from softmax_xent._linear.tiles import Tile, part
from softmax_xent._linear.tiling import Tiling
from softmax_xent._linear.torch_gemm import multiply
from softmax_xent._parallel.shard import Shard
from softmax_xent._runtime.rows import accumulator


def add_column_sums(out: Tensor, matrix: Tensor, weights: Tensor | None = None) -> None:
    """Uses a GEMM, since `sum` allocates scratch memory that `memory_limit` could not count."""
    weights = matrix.new_ones(len(matrix)) if weights is None else weights
    if out.dtype == matrix.dtype:  # unlike a GEMM, this never uses TF32
        out.addmv_(matrix.T, weights)
    else:
        multiply(out[None], weights[None], matrix, adds=True)


def without_nans(input: Tensor) -> Tensor:
    """Returns the input for the weight's gradient, which a NaN in an ignored row must not reach.
    A NaN in any other row still does, through the logits' gradient."""
    return input.nan_to_num()


def _round_into(result: Tensor, sums: Tensor, scale: Tensor | None) -> Tensor:
    """Writes sums·scale to `result`, which may be `sums`. It may overwrite `sums` in any case."""
    if scale is not None:
        if _round_by_kernel(result, sums, scale, None):
            return result
        sums.mul_(scale.to(sums.dtype))
    return result if result is sums else result.copy_(sums)


def _round_by_kernel(result: Tensor, sums: Tensor, scale: Tensor, places: Tensor | None) -> bool:
    """Like `_round_into`, to the rows `places` of the result. Returns whether a kernel serves."""
    if not sums.is_cuda or sums.dtype is not torch.float32 or sums.dim() != 2:
        return False
    _C.round_sums(sums, scale.float(), places, result)
    return True


class Sums:
    """Sums the gradients over tiles. Each `grad` is a tile's matrix, once that holds the gradient
    of the logits up to a scale. The tiles must come in order."""

    def __init__(self, tiling: Tiling, like: Tensor) -> None:
        # The sums are multiplied by these before their one rounding.
        self.input_scale: Tensor | None = None  # 0-d, or a column with a value for each kept token
        self.weight_scale: Tensor | None = None
        self.bias_scale: Tensor | None = None

        self._tiling, self._sizes, self._device = tiling, tiling.sizes, like.device
        self._wide = accumulator(self._sizes.dtype)
        # Each is allocated when it is first needed, so that it can reuse memory.
        self._input: Tensor | None = None
        self._weight_sums: Tensor | None = None
        self._weight: Tensor | None = None
        self._bias: Tensor | None = None

    def multiply_by(self, upstream: Tensor) -> None:
        # A kernel reads the scales, and a negated view or a zero tensor holds no values.
        upstream = upstream.to(self._device, self._wide, copy=True)
        scales = self.input_scale, self.weight_scale, self.bias_scale
        self.input_scale, self.weight_scale, self.bias_scale = (
            upstream if scale is None else upstream * scale for scale in scales
        )

    def add_to_input(self, tile: Tile, grad: Tensor) -> None:
        layer = tile.layer
        if self._input is None:
            self._input = self._new(self._tiling.kept, self._sizes.padded_hidden, self._wide)
        for run in self._tiling.column_runs(layer.width, is_summed=True):
            operands = part(grad, run, 1), part(layer.weight, run)
            multiply(part(self._input, tile.rows), *operands, layer.columns.start + run.start > 0)

    def add_to_weight(self, tile: Tile, grad: Tensor, input: Tensor) -> None:
        tiling, columns = self._tiling, tile.layer.columns
        if tiling.sums_weight_apart and self._weight_sums is None:
            shape = tiling.widest_pitch, self._sizes.padded_hidden
            self._weight_sums = self._new(*shape, tiling.weight_sums_dtype)
        sums = (
            part(self._weight_result(), columns) if self._weight_sums is None else self._weight_sums
        )
        self._add_transposed(sums, tile, grad, input)
        if tiling.is_sliced and tile.rows.stop == tiling.kept:
            self._round_weight(columns)

    def add_to_bias(self, tile: Tile, grad: Tensor, weights: Tensor | None) -> None:
        """`weights` has a value for each token, or a row of ALIGNMENT parts of one."""
        width, columns = tile.layer.width, tile.layer.columns
        if weights is not None and weights.dim() == 2:
            if self._bias is None:
                rows = max(self._all_columns(), self._tiling.widest_pitch)
                self._bias = self._new(rows, ALIGNMENT, self._wide)
            self._add_transposed(self._bias[columns.start :], tile, grad, weights)
            return
        if self._bias is None:
            self._bias = grad.new_zeros(self._all_columns(), dtype=self._wide)
        runs = [slice(0, width)] if self._tiling.pads_classes else self._tiling.column_runs(width)
        for run in runs:
            add_column_sums(self._bias[columns][run], grad[:, run], weights)

    def input_gradient(
        self, input: Tensor, kept: Tensor | None, shard: Shard | None
    ) -> Tensor | None:
        sums, self._input, scale, hidden = self._input, None, self.input_scale, self._sizes.hidden
        if sums is None:
            return None
        if shard:  # scaled before the sum over ranks, since each rank has its own scales
            sums, scale = shard.all_reduce(_round_into(sums, sums, scale)), None
        sums = part(sums, slice(0, hidden), 1)
        if kept is None:
            fits = sums.dtype == input.dtype and hidden == self._sizes.padded_hidden
            result = sums if fits else self._new(sums.shape[0], hidden, input.dtype)
            return _shaped_like(_round_into(result, sums, scale), input)
        result = input.new_zeros(self._sizes.tokens, hidden)
        if scale is not None and _round_by_kernel(result, sums, scale, kept):
            return _shaped_like(result, input)
        for rows in self._tiling.row_ranges:
            rounded = self._new(rows.stop - rows.start, hidden, input.dtype)
            own_scale = scale if scale is None or scale.dim() == 0 else scale[rows]
            result.index_copy_(0, kept[rows], _round_into(rounded, sums[rows], own_scale))
        return _shaped_like(result, input)

    def weight_gradient(self, linear_weight: Tensor) -> Tensor | None:
        if self._weight is None and self._weight_sums is None:
            return None
        if not self._tiling.is_sliced:
            self._round_weight(slice(0, self._all_columns()))
        result, self._weight, self._weight_sums = self._weight_result(), None, None
        return _shaped_like(result, linear_weight)

    def bias_gradient(self, bias: Tensor | None) -> Tensor | None:
        if self._bias is None or bias is None:
            return None
        sums = self._bias if self._bias.dim() == 1 else self._bias[: self._all_columns()].sum(1)
        return _shaped_like(_round_into(bias.new_empty(len(sums)), sums, self.bias_scale), bias)

    def _add_transposed(self, sums: Tensor, tile: Tile, grad: Tensor, right: Tensor) -> None:
        # Zeros pad the tokens, since a GEMM for the last few would pass over all the sums again.
        rows, pitch = grad.shape
        if padding := self._sizes.summed_length(rows) - rows:
            assert tile.memory is not None
            grad = tile.memory.view(-1)[: (rows + padding) * pitch].view(-1, pitch)
            grad[rows:].zero_()
            right = functional.pad(right, (0, 0, 0, padding))
        for run in self._tiling.column_runs(tile.layer.width):
            multiply(part(sums, run), part(grad, run, 1).T, right, tile.rows.start > 0)

    def _new(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(rows, columns, dtype=dtype, device=self._device)

    def _all_columns(self) -> int:
        return self._sizes.classes * self._sizes.positions

    def _weight_result(self) -> Tensor:
        if self._weight is None:
            sizes = self._sizes
            self._weight = self._new(self._all_columns(), sizes.hidden, sizes.weight_dtype)
        return self._weight

    def _round_weight(self, columns: slice) -> None:
        sums = result = part(self._weight_result(), columns)
        if self._weight_sums is not None:
            sums = self._weight_sums[: len(result), : self._sizes.hidden]
        _round_into(result, sums, self.weight_scale)


def _shaped_like(gradient: Tensor, operand: Tensor) -> Tensor:
    return gradient if gradient.shape == operand.shape else gradient.view(operand.shape)
