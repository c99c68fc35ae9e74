"""Our GEMM stores the softmax's tail as bytes, and our FP8 GEMM multiplies them in backward.

Each row's label and large probabilities are exact entries instead (see csrc/core/gemm/tail.h).
"""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, float32, uint8

from softmax_xent import _C
from softmax_xent._C import Source
from softmax_xent._linear import gemm_hopper
from softmax_xent._linear.cublas import count_flops
from softmax_xent._linear.dense import DenseGradient, weighted_total
from softmax_xent._linear.gemm_hopper import HopperGemm
from softmax_xent._linear.layer import Layer, Settings
from softmax_xent._linear.protocols import Demands, Gradient, Loss, Tile
from softmax_xent._linear.sparse import SparseRows
from softmax_xent._linear.sums import SumOverTokens, Sums
from softmax_xent._linear.tiling import Tiling

UNDER_TRANSFORM = "torch.func, a second derivative or a tensor subclass makes all the logits"


def warn_unserved(cause: str) -> None:
    if not torch.compiler.is_compiling():
        message = f"fp8_backward is passed by, and this call takes the usual path, since {cause}"
        warnings.warn(message, stacklevel=1)


def why_unserved(layer: Layer, settings: Settings) -> str:
    if not gemm_hopper.runs_on(layer.input.device):
        return "it needs an H100 or H200, and a build for them"
    if settings.dtype is not torch.bfloat16:
        return f"it needs bfloat16 operands or autocast, and these are {settings.dtype}"
    return "it needs a 2-D weight and class labels, and cannot have both smoothing and a cap"


class TailGradient(NamedTuple):
    """A tile's gradient as scales·(tail + exact + offsets·class weights), with one scale and one
    offset for each row."""

    tail: Any  # the keywords that describe it to a kernel
    exact: SparseRows
    scales: Tensor
    offsets: Tensor | None
    class_weights: Tensor | None  # of the tile's classes

    def add_to(self, sums: Sums, tile: Tile) -> None:
        """The input's gradient comes first, so the weight's can reuse the FP8 weight's memory."""
        if sums.tiling.sizes.needs_input:
            self._add_to_input(sums, tile)
        if tile.rows.stop == sums.tiling.kept:
            sums.of_classes.clear()
        if sums.weight is not None:
            self._add_to_weight(sums.weight, tile, sums.tiling.sizes.hidden)
        if sums.bias is not None:
            self._add_to_bias(sums.bias.of(tile)[: tile.width], tile)

    def _add_to_input(self, sums: Sums, tile: Tile) -> None:
        weight, derived = tile.weight[: tile.width], sums.of_classes
        rows, hidden = tile.input.shape
        if tile.rows.start == 0:
            derived["bytes"] = weight.new_empty(
                _C.converted_weight_bytes(*weight.shape), dtype=uint8
            )
            _C.convert_weight(linear_weight=weight, converted=derived["bytes"])
            if self.offsets is not None:
                derived["total"] = weighted_total(weight, self.class_weights)
        out = sums.of_input(tile, self.scales)
        count_flops(rows, tile.width, sums.tiling.sizes.hidden)
        _C.tail_times_weight(
            converted=derived["bytes"], sums=out, adds=tile.classes.start > 0, left=self.offsets,
            right=derived.get("total"), **self.tail,
            scratch=out.new_empty(_C.input_product_bytes(rows, tile.width, hidden), dtype=uint8),
        )  # fmt: skip
        self.exact.add_times_weight(out, weight, weight.dtype)

    def _add_to_weight(self, sums: SumOverTokens, tile: Tile, true_hidden: int) -> None:
        (rows, hidden), left, right = tile.input.shape, None, None
        out = sums.of(tile)[: tile.width]
        if self.offsets is not None:
            # Ignored rows may hold NaN.
            counted = tile.input.masked_fill(self.scales[:, None] == 0, 0)
            left, right = self._weights(), weighted_total(counted, self.scales * self.offsets)
            del counted
        count_flops(tile.width, rows, true_hidden)
        _C.tail_times_input(
            input=tile.input, row_scales=self.scales, sums=out, adds=sums.adds, left=left,
            right=right, **self.tail,
            scratch=out.new_empty(_C.weight_product_bytes(rows, tile.width, hidden), dtype=uint8),
        )  # fmt: skip
        self.exact.add_times_input(out, tile.input, self.scales)

    def _add_to_bias(self, out: Tensor, tile: Tile) -> None:
        if tile.rows.start == 0:
            out.zero_()
        _C.sum_tail(row_scales=self.scales, sums=out, **self.tail)
        parts = tile.input.new_full((len(self.scales), out.shape[1]), 1 / out.shape[1])
        self.exact.add_times_input(out, parts, self.scales)
        if self.offsets is not None:
            out[:, 0].addcmul_(self._weights(), (self.scales * self.offsets).sum())

    def _weights(self) -> Tensor:
        weights = self.class_weights
        return self.scales.new_ones(self.tail["classes"]) if weights is None else weights


class Fp8Gemm:
    is_fused = True
    pitch_multiple = _C.TAIL_PITCH_MULTIPLE
    tile_dtype = uint8
    replaces = HopperGemm

    def __init__(self, tiling: Tiling, like: Tensor) -> None:
        self._tiling = tiling
        count = _C.tail_exponents(tiling.rows, tiling.classes)
        self._exponents = like.new_empty(count, dtype=float32)  # those of the latest stored tile

    @staticmethod
    def serves(layer: Layer, settings: Settings, demands: Demands) -> bool:
        return HopperGemm.serves(layer, settings, demands)

    @staticmethod
    def workspace(tiling: Tiling) -> int:
        sizes, rows, classes = tiling.sizes, tiling.rows, tiling.classes
        hidden, demands = sizes.padded_hidden, sizes.demands
        of_forward = 4 * _C.gemm_scratch_floats(rows, classes, demands.partial_values)
        slots = rows * (_C.EXACT_SLOTS + demands.exact_entries)
        total = SparseRows.workspace(slots, hidden, tiling.sums_tokens) + 20 * classes + 40 * hidden
        total += _C.input_product_bytes(rows, classes, hidden)
        if sizes.needs_weight:
            total += max(_C.weight_product_bytes(rows, classes, hidden), 2 * rows * hidden)
        allocates = tiling.is_one_tile and sizes.needs_weight and not sizes.has_main_grad
        reused = 2 * classes * sizes.hidden * allocates
        of_weight = max(_C.converted_weight_bytes(classes, hidden) - reused, 0) * sizes.needs_input
        return 4 * _C.tail_exponents(rows, classes) + of_weight + max(of_forward, total)

    def forward(self, tile: Tile, loss: Loss, is_kept: bool) -> None:
        rows, sizes = tile.input.shape[0], self._tiling.sizes
        count_flops(rows, sizes.hidden, tile.width)
        floats = _C.gemm_scratch_floats(rows, tile.width, sizes.demands.partial_values)
        call: Any = _layer_of(tile) | loss.epilogue(tile, True)
        call["scratch"] = self._exponents.new_empty(floats)
        if is_kept:
            _C.tail_forward(tile=tile.matrix, exponents=self._exponents, **call)
        else:
            _C.gemm_forward(tile=None, shifts=None, **call)
        loss.after_epilogue(tile)

    def gradient(self, tile: Tile, loss: Loss, is_kept: bool) -> Gradient:
        if not tile.matrix.numel():  # every row is ignored, or this rank has no class
            return DenseGradient(tile.input.new_empty(tile.matrix.shape))
        rows, new = tile.input.shape[0], self._exponents.new_empty
        call: Any = _layer_of(tile) | loss.epilogue(tile, False)
        given = call["entry_classes"]
        slots = _C.EXACT_SLOTS + (0 if given is None else given.shape[1])
        exact = SparseRows(new(rows, slots, dtype=torch.int32), new(rows, slots))
        scales, offsets = new(rows), new(rows) if call["settings"].smoothing else None
        tail = {"tile": tile.matrix, "exponents": self._exponents, "tail_rows": new(rows, 2)}
        if not is_kept:
            count_flops(rows, self._tiling.sizes.hidden, tile.width)
        _C.tail_backward(
            source=Source.KEPT if is_kept else Source.RECOMPUTED, row_offsets=offsets,
            exact_indices=exact.indices, exact_values=exact.values, **call | {"row_scales": scales},
            scratch=new(_C.gemm_scratch_floats(rows, 0, 0)), **tail,
        )  # fmt: skip
        weights = call["weight"]
        weights = None if weights is None else weights.narrow(0, call["first_class"], tile.width)
        return TailGradient(tail | {"classes": tile.width}, exact, scales, offsets, weights)

    def forward_and_gradient(self, tile: Tile, loss: Loss) -> Gradient:
        self.forward(tile, loss, True)
        return self.gradient(tile, loss, True)


def _layer_of(tile: Tile) -> dict[str, Any]:
    operands = {"input": tile.input, "linear_weight": tile.weight, "linear_bias": tile.bias}
    return operands | {"classes": tile.width}
