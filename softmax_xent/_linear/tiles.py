"""Makes the logits, tile by tile."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from softmax_xent._linear.options import Operands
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
    """Each tile overwrites the one before. Forward and backward cut the same tiles, since GEMMs
    of other shapes may round a logit the other way."""

    def __init__(
        self, operands: Operands, tiling: Tiling, kept: Tensor | None, ignored: Tensor | None
    ) -> None:
        """`kept` lists the tokens to take, or else `ignored` marks those to take as zeros."""
        self._operands, self._tiling, self._kept, self._ignored = operands, tiling, kept, ignored
        self._dtype = tiling.sizes.dtype

    def for_each(self, visit: Callable[[Tile], object]) -> None:
        tiling = self._tiling
        size = tiling.rows * tiling.widest_pitch
        memory = self._operands.input.new_empty(size, dtype=self._dtype)
        for classes in tiling.class_ranges():
            layer = self._layer(classes)
            for rows in tiling.row_ranges():
                visit(self._tile(rows, classes, *layer, memory))
            del layer  # freed before the next is allocated

    def _layer(self, classes: slice) -> tuple[Tensor, Tensor | None]:
        """Returns the weight and the bias of some classes. With a bias, both are padded to the
        pitch, since torch adds a bias before rounding only if the result is contiguous."""
        weight, bias = self._operands.linear_weight[classes], self._operands.linear_bias
        width, hidden = weight.shape[:-1].numel(), weight.shape[-1]
        padded = width if bias is None else pitch(width)
        if bias is not None:
            bias = functional.pad(bias[classes].flatten().to(self._dtype), (0, padded - width))
        if padded == width and not self._tiling.sizes.copies_weight:
            return weight.flatten(0, -2), bias
        copy = weight.new_empty(padded, hidden, dtype=self._dtype)
        copy[:width].view(weight.shape).copy_(weight)
        copy[width:].zero_()
        return copy, bias

    def _input(self, rows: slice) -> Tensor:
        whole = self._operands.input
        input = take_tokens(
            whole, whole.dim() - 1, rows if self._kept is None else self._kept[rows]
        )
        if self._ignored is not None:  # a NaN there would reach the weight's gradient
            input = torch.where(self._ignored[rows], 0, input)
        input = input.to(self._dtype)  # on its own line, to free the previous copy first
        return input.contiguous()

    def _tile(
        self, rows: slice, classes: slice, weight: Tensor, bias: Tensor | None, memory: Tensor
    ) -> Tile:
        input = self._input(rows)
        width = (classes.stop - classes.start) * self._tiling.sizes.positions
        logits = memory[: len(input) * pitch(width)].view(len(input), pitch(width))
        if bias is None:
            for run in column_runs(width):
                torch.mm(input, weight[run].T, out=logits[:, run])
        else:
            torch.addmm(bias, input, weight.T, out=logits)
        return Tile(rows, classes, input, weight[:width], logits[:, :width])
