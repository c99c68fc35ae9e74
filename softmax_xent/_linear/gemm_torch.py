"""torch's GEMM stores a tile's logits, and the loss turns them into their gradient in place."""

from collections.abc import Callable

from torch import Tensor

from softmax_xent._linear.cublas import multiply
from softmax_xent._linear.dense import DenseGradient
from softmax_xent._linear.layer import Layer, Settings
from softmax_xent._linear.protocols import Demands, Loss, Tile
from softmax_xent._linear.tiling import Tiling, column_runs


class TorchGemm:
    is_fused = False
    pitch_multiple = 0
    tile_dtype = replaces = None

    def __init__(self, tiling: Tiling, like: Tensor) -> None:
        self._tiling = tiling

    @staticmethod
    def serves(layer: Layer, settings: Settings, demands: Demands) -> bool:
        return True

    @staticmethod
    def workspace(tiling: Tiling) -> int:
        sizes = tiling.sizes
        upcasts = sizes.upcasts and sizes.tile_dtype != sizes.dtype
        copies = 4 * (tiling.rows + tiling.most_width) * sizes.padded_hidden * upcasts
        return copies + DenseGradient.workspace(tiling)

    def fill(self, tile: Tile) -> None:
        matrix, bias = tile.matrix, tile.bias
        if bias is None:
            for run in column_runs(self._tiling, tile.width):
                multiply(matrix[:, run], tile.input, tile.weight[run].T)
        elif bias.dtype == matrix.dtype:
            multiply(matrix, tile.input, tile.weight.T, bias=bias)
        else:
            multiply(matrix.copy_(bias), tile.input, tile.weight.T, adds=True)

    def forward(self, tile: Tile, loss: Loss, is_kept: bool) -> None:
        self.fill(tile)
        loss.forward(tile)

    def gradient(self, tile: Tile, loss: Loss, is_kept: bool) -> DenseGradient:
        return self._differentiate(tile, loss.gradient, is_kept)

    def forward_and_gradient(self, tile: Tile, loss: Loss) -> DenseGradient:
        return self._differentiate(tile, loss.forward_and_gradient, False)

    def _differentiate(
        self, tile: Tile, step: Callable[[Tile, Tensor], Tensor | None], is_kept: bool
    ) -> DenseGradient:
        if not is_kept:
            self.fill(tile)
        out, dtype = tile.matrix, self._tiling.sizes.dtype
        if out.dtype is not dtype:  # the gradient takes the first half of each row's bytes
            out = out.view(dtype)[:, : out.shape[1]]
        scales = step(tile, out)
        if self._tiling.pads_classes:
            out[:, tile.width :].zero_()  # a NaN in an ignored row has reached the padding
        return DenseGradient(out, scales)
