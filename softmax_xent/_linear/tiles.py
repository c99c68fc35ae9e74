"""Gives each tile its operands, in the form that the GEMMs want."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from softmax_xent._linear.layer import Layer
from softmax_xent._linear.protocols import Tile
from softmax_xent._linear.sizes import ALIGNMENT, is_usable
from softmax_xent._linear.tiling import WIDE, Tiling, pitch_of
from softmax_xent._linear.tokens import Tokens


class Buffers(NamedTuple):
    """The memory that the latest tile allocated. It holds no operand, so forward may save
    it."""

    memory: Tensor | None
    weight_copy: Tensor | None


def take_tokens(tensor: Tensor, batch_rank: int, tokens: slice | Tensor) -> Tensor:
    """`tensor.flatten(0, batch_rank - 1)[tokens]`, without a copy of the tokens not taken."""
    batch, rest = tensor.shape[:batch_rank], tensor.shape[batch_rank:]
    try:
        flat = tensor if batch_rank == 1 else tensor.view(batch.numel(), *rest)
    except RuntimeError:  # such as `hidden[:, :-1]`
        pass
    else:
        return flat[tokens] if isinstance(tokens, slice) else flat.index_select(0, tokens)
    if isinstance(tokens, slice):
        tokens = torch.arange(tokens.start, tokens.stop, device=tensor.device)
    # torch.unravel_index copies from the host, which a CUDA graph cannot capture.
    indices = []
    for size in reversed(batch):
        indices.append(tokens % size)
        tokens = tokens // size
    return tensor[tuple(reversed(indices))]


class Tiles:
    """Cuts a layer into tiles, which reuse one buffer. Forward and backward cut the same tiles,
    since a GEMM of another shape may round a logit differently."""

    def __init__(
        self,
        layer: Layer,
        tiling: Tiling,
        tokens: Tokens,
        kept: Buffers | None,
        stores: bool = True,
    ) -> None:
        """`kept` has the buffers that forward saved. Without `stores`, a fused GEMM gets none."""
        self._layer, self._kept = layer, tokens.kept
        self._tiling, self._sizes = tiling, tiling.sizes
        memory, weight_copy = kept or Buffers(None, None)
        self._classes: slice | None = None
        if memory is None and (stores or not self._sizes.gemm.is_fused):
            length = tiling.padded_rows * tiling.widest_pitch
            memory = layer.input.new_empty(length, dtype=self._sizes.tile_dtype)
        self.buffers = Buffers(memory, weight_copy)

    @staticmethod
    def workspace(tiling: Tiling) -> int:
        sizes, width, is_fused = tiling.sizes, tiling.most_width, tiling.sizes.gemm.is_fused
        stores = tiling.needs_gradient or not is_fused
        total = tiling.padded_rows * width * sizes.tile_dtype.itemsize * stores
        total = max(total - tiling.reused_bytes, 0) + 16 * sizes.tokens + 8 * width
        if sizes.copies_input or tiling.kept < sizes.tokens:
            itemsize = max(sizes.dtype.itemsize, sizes.input_dtype.itemsize)
            total += tiling.rows * (2 * sizes.padded_hidden * itemsize + 64)
        # With a bias, an odd slice gets a padded copy of the weight. The last slice may be odd.
        may_be_odd = sizes.positions > 1 or sizes.classes % ALIGNMENT or tiling.classes < WIDE
        pads_for_bias = sizes.has_bias and not is_fused and may_be_odd
        if sizes.copies_weight or tiling.pads_classes or pads_for_bias:
            total += width * sizes.padded_hidden * sizes.dtype.itemsize
        return total

    def cut(self, rows: slice, classes: slice) -> Tile:
        whole, sizes = self._layer.input, self._sizes
        width = (classes.stop - classes.start) * sizes.positions
        count = rows.stop - rows.start
        pitch = pitch_of(width, sizes.pads, sizes.gemm.pitch_multiple)
        if classes != self._classes:
            self._take_classes(classes, width, pitch)
        tokens = rows if self._kept is None else self._kept[rows]
        input = self._as_operand(take_tokens(whole, whole.dim() - 1, tokens), count)
        matrix = self.buffers.memory
        matrix = None if matrix is None else matrix.as_strided((count, pitch), (pitch, 1))
        return Tile(rows, classes, width, input, self._weight, self._bias, matrix)

    def _take_classes(self, classes: slice, width: int, pitch: int) -> None:
        (_, weight, bias), sizes = self._layer, self._sizes
        if self._classes is not None:  # the last copy is freed before the next is made
            self.buffers = self.buffers._replace(weight_copy=None)
            del self._weight
        # torch adds a bias before it rounds only if the result is contiguous.
        pads_bias = bias is not None and not sizes.gemm.is_fused
        length = pitch if self._tiling.pads_classes or pads_bias else width
        if bias is not None:
            bias = bias[classes].flatten().to(sizes.dtype).contiguous()
            bias = functional.pad(bias, (0, length - width)) if length > width else bias
        self._classes, self._bias, weight = classes, bias, weight[classes]
        if self.buffers.weight_copy is not None:
            self._weight: Tensor = self.buffers.weight_copy
        elif length == width and not sizes.copies_weight and not sizes.gemm.is_fused:
            self._weight = weight.flatten(0, -2)  # which may be transposed
        else:
            self._weight = self._as_operand(weight, length)
            if self._weight is not weight:
                self.buffers = self.buffers._replace(weight_copy=self._weight)

    def _as_operand(self, operand: Tensor, rows: int) -> Tensor:
        """Returns `operand` in the GEMMs' dtype and padded hidden size. Each pass decides anew
        whether that needs a copy, since a compiler may give backward other strides."""
        sizes = self._sizes
        shape = rows, sizes.padded_hidden
        if operand.shape == shape and is_usable(operand, sizes.dtype, sizes.gemm.is_fused):
            return operand
        is_padded = operand.numel() < rows * sizes.padded_hidden
        copy = (operand.new_zeros if is_padded else operand.new_empty)(shape, dtype=sizes.dtype)
        copy[: operand.shape[:-1].numel(), : sizes.hidden].view(operand.shape).copy_(operand)
        return copy
