"""Walks over the tiles, and gives each its operands in the form that the GEMMs want."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from softmax_xent._linear.options import Operands
from softmax_xent._linear.sizes import is_aligned
from softmax_xent._linear.tiling import Tiling
from softmax_xent._linear.torch_gemm import multiply


class Layer(NamedTuple):
    """The part of the linear layer for a range of classes. Its tensors may end in zeros."""

    classes: slice
    columns: slice  # one for each position of each class
    weight: Tensor  # with a row for each column
    bias: Tensor | None
    is_copy: bool  # whether the weight is our own

    @property
    def width(self) -> int:
        width: int = self.columns.stop - self.columns.start
        return width


class KeptTile(NamedTuple):
    """What forward keeps of a tile. It must hold no operand: a compiler may reuse an operand's
    memory after forward, and compute it again for backward."""

    memory: Tensor | None
    weight_copy: Tensor | None


class Tile(NamedTuple):
    rows: slice  # among the kept tokens
    input: Tensor
    layer: Layer
    memory: Tensor | None  # which all the tiles of a walk share, in the shape of the largest

    @property
    def is_first(self) -> bool:
        return self.rows.start == 0 and self.layer.classes.start == 0  # type: ignore[no-any-return]

    def kept(self) -> KeptTile:
        return KeptTile(self.memory, self.layer.weight if self.layer.is_copy else None)


def part(tensor: Tensor, span: slice, dim: int = 0) -> Tensor:
    """Slices one axis. Most calls have one tile, and would notice the time that a view takes."""
    length = span.stop - span.start
    return tensor if length == tensor.shape[dim] else tensor.narrow(dim, span.start, length)


def take_tokens(tensor: Tensor, batch_rank: int, tokens: slice | Tensor) -> Tensor:
    """`tensor.flatten(0, batch_rank - 1)[tokens]`, without a copy of the tokens not taken."""
    batch, rest = tensor.shape[:batch_rank], tensor.shape[batch_rank:]
    try:
        flat = tensor if batch_rank == 1 else tensor.view(batch.numel(), *rest)
    except RuntimeError:  # such as `hidden[:, :-1]`
        pass
    else:
        return part(flat, tokens) if isinstance(tokens, slice) else flat.index_select(0, tokens)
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

    def __init__(self, operands: Operands, tiling: Tiling, kept: Tensor | None) -> None:
        """`kept` lists the tokens to take, unless all are."""
        self._operands, self._tiling, self._kept = operands, tiling, kept
        self._sizes = tiling.sizes

    def for_each(
        self,
        visit: Callable[[Tile, bool], object],
        first: list[KeptTile] | None = None,
        in_reverse: bool = False,
        has_memory: bool = True,
    ) -> None:
        """Calls `visit(tile, is_filled)`. If `first` holds the first tile, that one is filled
        already. It is taken out of the list, so that it can be freed."""
        tiling, step, is_filled = self._tiling, -1 if in_reverse else 1, bool(first)
        memory, weight_copy = first.pop() if first else (None, None)
        if has_memory and memory is None:
            memory = self._new_memory()
        for classes in tiling.class_ranges[::step]:
            layer, weight_copy = self._layer(classes, weight_copy), None
            for rows in tiling.row_ranges[::step]:
                visit(Tile(rows, self._input(rows), layer, memory), is_filled)
                is_filled = False
            del layer  # freed before the next is allocated

    def of_whole_rows(self, rows: slice, earlier: KeptTile | None) -> Tile:
        """Returns one tile with all the classes, which reuses what an `earlier` one has."""
        memory, weight_copy = earlier or (self._new_memory(), None)
        layer = self._layer(slice(0, self._sizes.classes), weight_copy)
        return Tile(rows, self._input(rows), layer, memory)

    def matrix(self, tile: Tile) -> Tensor:
        """Returns the tile's memory, with a row for each token and its pitch as the width."""
        assert tile.memory is not None
        shape = tile.input.shape[0], self._sizes.pitch(tile.layer.width)
        if shape == tile.memory.shape:
            return tile.memory
        return tile.memory.view(-1)[: shape[0] * shape[1]].view(shape)

    def fill(self, tile: Tile) -> Tensor:
        """Computes the tile's logits with torch's GEMM, and returns its matrix."""
        layer, matrix = tile.layer, self.matrix(tile)
        if layer.bias is not None:
            multiply(matrix, tile.input, layer.weight.T, bias=layer.bias)
            return matrix
        for run in self._tiling.column_runs(layer.width):
            multiply(part(matrix, run, 1), tile.input, part(layer.weight, run).T)
        return matrix

    def _new_memory(self) -> Tensor:
        shape = self._tiling.padded_rows, self._tiling.widest_pitch
        return self._operands.input.new_empty(shape, dtype=self._sizes.dtype)

    def _layer(self, classes: slice, weight_copy: Tensor | None) -> Layer:
        sizes, bias = self._sizes, self._operands.linear_bias
        weight = part(self._operands.linear_weight, classes)
        columns = slice(classes.start * sizes.positions, classes.stop * sizes.positions)
        width = padded = columns.stop - columns.start
        # torch adds a bias before it rounds only if the result is contiguous.
        if self._tiling.pads_classes or (bias is not None and not sizes.own_gemm):
            padded = sizes.pitch(width)
        if bias is not None:
            bias = part(bias, classes).flatten().to(sizes.dtype).contiguous()
            if padded > width and not sizes.own_gemm:
                bias = functional.pad(bias, (0, padded - width))
        if padded == width and not sizes.copies_weight and self._is_readable(weight):
            return Layer(classes, columns, weight.flatten(0, -2), bias, is_copy=False)
        weight = self._padded(weight, padded) if weight_copy is None else weight_copy
        return Layer(classes, columns, weight, bias, is_copy=True)

    def _input(self, rows: slice) -> Tensor:
        whole, sizes = self._operands.input, self._sizes
        tokens = rows if self._kept is None else part(self._kept, rows)
        input = take_tokens(whole, whole.dim() - 1, tokens)
        is_dense = input.dtype is sizes.dtype and input.is_contiguous()
        if is_dense and sizes.padded_hidden == sizes.hidden and self._is_readable(input):
            return input
        return self._padded(input, input.shape[0])

    def _is_readable(self, operand: Tensor) -> bool:
        """Checked for each pass, since a compiler may give backward a copy of an operand."""
        return not self._sizes.own_gemm or (is_aligned(operand) and not operand.is_neg())

    def _padded(self, operand: Tensor, rows: int) -> Tensor:
        """Copies an operand into a matrix of the GEMMs' dtype and hidden size."""
        sizes, own_rows = self._sizes, operand.shape[:-1].numel()
        is_larger = rows > own_rows or sizes.padded_hidden > sizes.hidden
        new = operand.new_zeros if is_larger else operand.new_empty
        copy = new(rows, sizes.padded_hidden, dtype=sizes.dtype)
        copy[:own_rows, : sizes.hidden].view(operand.shape).copy_(operand)
        return copy
