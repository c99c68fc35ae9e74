"""Makes the logits, tile by tile."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from softmax_xent._linear.call import Operands
from softmax_xent._linear.tiling import Tiling, column_runs, pitch


class Tile(NamedTuple):
    rows: slice  # among the kept tokens
    classes: slice
    input: Tensor
    linear_weight: Tensor  # with a row for each of the logits' columns
    logits: Tensor  # with a column for each position of each class


def take_tokens(tensor: Tensor, batch_rank: int, tokens: slice | Tensor) -> Tensor:
    """`tensor.flatten(0, batch_rank - 1)[tokens]`, without a copy of the tokens not taken."""
    batch, rest = tensor.shape[:batch_rank], tensor.shape[batch_rank:]
    try:
        flat = tensor.view(batch.numel(), *rest)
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
    """Each tile overwrites the one before. Forward and backward cut the same tiles, since products
    of other shapes may round a logit the other way."""

    def __init__(
        self, operands: Operands, tiling: Tiling, kept: Tensor | None, ignored: Tensor | None
    ) -> None:
        """`kept` lists the tokens to take, or else `ignored` marks those to take as zeros."""
        self._operands, self._tiling, self._kept, self._ignored = operands, tiling, kept, ignored
        self._dtype = tiling.sizes.dtype

    def for_each(self, visit: Callable[[Tile], object]) -> None:
        tiling = self._tiling
        size = tiling.rows * pitch(tiling.classes * tiling.sizes.positions)
        memory = self._operands.input.new_empty(size, dtype=self._dtype)
        for classes in tiling.class_ranges():
            linear_weight = self._linear_weight(classes)
            for rows in tiling.row_ranges():
                visit(self._tile(rows, classes, linear_weight, memory))
            del linear_weight  # before the next is made

    def _linear_weight(self, classes: slice) -> Tensor:
        part = self._operands.linear_weight[classes]
        if self._tiling.sizes.copies_weight:
            part = part.new_empty(part.shape, dtype=self._dtype).copy_(part)
        return part.flatten(0, -2)

    def _input(self, rows: slice) -> Tensor:
        whole = self._operands.input
        input = take_tokens(
            whole, whole.dim() - 1, rows if self._kept is None else self._kept[rows]
        )
        if self._ignored is not None:  # a NaN there would reach the weight's gradient
            input = torch.where(self._ignored[rows], 0, input)
        input = input.to(self._dtype)  # frees the copy before
        return input.contiguous()

    def _tile(self, rows: slice, classes: slice, linear_weight: Tensor, memory: Tensor) -> Tile:
        input, bias = self._input(rows), self._operands.linear_bias
        width = len(linear_weight)
        logits = memory.as_strided((len(input), width), (pitch(width), 1))
        if bias is not None:
            bias = bias[classes].flatten().to(self._dtype)
        for run in column_runs(width):
            if bias is None:
                torch.mm(input, linear_weight[run].T, out=logits[:, run])
            else:
                torch.addmm(bias[run], input, linear_weight[run].T, out=logits[:, run])
        return Tile(rows, classes, input, linear_weight, logits)
