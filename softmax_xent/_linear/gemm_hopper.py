"""The backend for our own GEMM, which computes the loss in its epilogue and stores exponentials.

Apart from a few entries, a row's gradient is a multiple of its exponentials. So no kernel has to
pass over the tile (see csrc/core/gemm/problem.h).
"""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor, float32

from softmax_xent import _C
from softmax_xent._C import Source
from softmax_xent._linear.cublas import count_flops
from softmax_xent._linear.dense import DenseGradient
from softmax_xent._linear.layer import Layer, Settings
from softmax_xent._linear.protocols import Demands, Loss, Tile
from softmax_xent._linear.tiling import PITCH_MULTIPLE, Tiling


@functools.cache
def runs_on(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    if _C.runs_gemm(device.index):
        return True
    if torch.cuda.get_device_capability(device) == (9, 0):
        warnings.warn(
            "softmax_xent was built without its GEMM for this GPU, so linear_cross_entropy takes a "
            "slower path. Rebuild it from its source folder: TORCH_CUDA_ARCH_LIST=9.0 pip install "
            "--force-reinstall --no-deps .",
            stacklevel=1,
        )
    return False


class HopperGemm:
    is_fused = True
    pitch_multiple = PITCH_MULTIPLE
    tile_dtype: Any = None
    replaces = None

    def __init__(self, tiling: Tiling, like: Tensor) -> None:
        self._tiling = tiling
        self._shifts = like.new_empty(tiling.kept * tiling.needs_gradient, dtype=float32)

    @staticmethod
    def serves(layer: Layer, settings: Settings, demands: Demands) -> bool:
        """Whether this backend can run the call. All ranks of a sharded call agree on that."""
        (input, weight, _), shard = layer, settings.shard
        return (
            settings.dtype is torch.bfloat16
            and demands.partial_values > 0
            and weight.dim() == 2
            and input.numel() * (shard.all_classes if shard else weight.shape[0]) > 0
            and runs_on(input.device)
        )

    @staticmethod
    def workspace(tiling: Tiling) -> int:
        values = tiling.sizes.demands.partial_values
        floats = _C.gemm_scratch_floats(tiling.rows, tiling.classes, values) + tiling.kept
        return 4 * floats + DenseGradient.workspace(tiling)

    def forward(self, tile: Tile, loss: Loss, is_kept: bool) -> None:
        rows, values = tile.input.shape[0], self._tiling.sizes.demands.partial_values
        # Forward reaches the first slice last, so the other slices' maxima are known by then.
        writes_shifts = self._tiling.needs_gradient and tile.classes.start == 0
        count_flops(rows, self._tiling.sizes.hidden, tile.width)
        _C.gemm_forward(
            input=tile.input, linear_weight=tile.weight, linear_bias=tile.bias, classes=tile.width,
            tile=tile.matrix if is_kept else None,
            shifts=self._shifts[tile.rows] if writes_shifts else None,
            scratch=self._shifts.new_empty(_C.gemm_scratch_floats(rows, tile.width, values)),
            **loss.epilogue(tile, True),
        )  # fmt: skip
        loss.after_epilogue(tile)

    def gradient(self, tile: Tile, loss: Loss, is_kept: bool) -> DenseGradient:
        tiling, rows, of_loss = self._tiling, tile.input.shape[0], loss.epilogue(tile, False)
        source = Source.KEPT if is_kept else Source.RECOMPUTED
        if needs_logits := of_loss["entropy_upstream"] is not None:
            # The entropy's gradient needs the logits. In the first tile they come from the log of
            # the stored exponentials, which is good to 2⁻⁹, even if that tile had to be made again.
            # Other tiles, and exponentials that include a cap's slope, need the GEMM to store the
            # gradient.
            is_first = tiling.keeps_first_tile and tile.rows.start == tile.classes.start == 0
            source = source if is_first and not of_loss["settings"].softcap else Source.EXACT
        if source != Source.KEPT:
            count_flops(rows, tiling.sizes.hidden, tile.width)
        new = self._shifts.new_empty
        scales, offsets = new(rows), new(rows) if tiling.has_offsets and not needs_logits else None
        of_loss["row_scales"] = scales
        _C.gemm_backward(
            input=tile.input, linear_weight=tile.weight, linear_bias=tile.bias, classes=tile.width,
            tile=tile.matrix, shifts=self._shifts[tile.rows], source=source, row_offsets=offsets,
            scratch=new(_C.gemm_scratch_floats(rows, 0, 0)), **of_loss,
        )  # fmt: skip
        return DenseGradient(tile.matrix, scales, offsets)

    def forward_and_gradient(self, tile: Tile, loss: Loss) -> DenseGradient:
        self.forward(tile, loss, True)
        return self.gradient(tile, loss, True)


class HopperLogitsGemm(HopperGemm):
    """The backend for a top-k. Its epilogue stores float32 logits and their partial records."""

    tile_dtype: Any = float32

    @staticmethod
    def workspace(tiling: Tiling) -> int:
        pitch = tiling.classes + _C.SEGMENT_CLASSES
        return 4 * (tiling.rows * pitch + _C.gemm_scratch_floats(tiling.rows, 0, 0))

    def forward(self, tile: Tile, loss: Loss, is_kept: bool) -> None:
        rows, new = tile.input.shape[0], self._shifts.new_empty
        logits = new(rows, tile.width + -tile.width % _C.SEGMENT_CLASSES)
        count_flops(rows, self._tiling.sizes.hidden, tile.width)
        _C.gemm_logits(
            input=tile.input, linear_weight=tile.weight, linear_bias=tile.bias, classes=tile.width,
            tile=logits, scratch=new(_C.gemm_scratch_floats(rows, 0, 0)),
            **loss.epilogue(tile, True),
        )  # fmt: skip
        loss.forward(tile._replace(matrix=logits))
