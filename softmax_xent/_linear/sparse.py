"""A few classes in each row: their logits, and their gradient's products (csrc/core/sparse.h)."""

from typing import NamedTuple

import torch
from torch import Tensor

from softmax_xent import _C

# A slot holds an index and a value. Sorting adds the sorted indices, their order and scratch.
_BYTES_PER_SLOT, _BYTES_PER_SORTED_SLOT = 8, 40


class SparseRows(NamedTuple):
    """A few entries for each row, as two arrays of rows × slots. An empty slot has the number of
    classes as its index."""

    indices: Tensor
    values: Tensor

    @classmethod
    def within(cls, first: int, count: int, classes: Tensor, values: Tensor) -> "SparseRows":
        """Keeps the entries whose classes lie in [first, first + count)."""
        shape = classes.shape[:-1].numel(), classes.shape[-1]
        indices = classes.clamp(first - 1, first + count).int().sub_(first)
        return cls(indices.masked_fill_(indices < 0, count).view(shape), values.view(shape))

    @staticmethod
    def workspace(slots: int, hidden: int, sums_tokens: bool, itemsize: int = 4) -> int:
        """Returns the bytes for `slots` slots over all rows, whose values have `itemsize` bytes."""
        of_sum = slots * _BYTES_PER_SORTED_SLOT + slots // _C.SPARSE_CHUNK * hidden * itemsize
        return slots * _BYTES_PER_SLOT + of_sum * sums_tokens

    def take_logits(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        """Computes the entries' logits into `values`. The weight and the bias are rounded to the
        input's dtype."""
        _C.sparse_logits(
            indices=self.indices, values=self.values, input=input, linear_weight=weight,
            linear_bias=None if bias is None else bias[:, None],
        )  # fmt: skip

    def add_times_weight(self, out: Tensor, weight: Tensor, dtype: torch.dtype) -> None:
        """Adds this matrix times the weight to `out`. The weight is first rounded to `dtype`."""
        _C.sparse_times_weight(
            indices=self.indices, values=self.values, linear_weight=weight, sums=out,
            like=out.new_empty(0, dtype=dtype),
        )  # fmt: skip

    def add_times_input(self, out: Tensor, input: Tensor, scales: Tensor | None = None) -> None:
        """Adds this matrix's transpose times scales·input to `out`. A stable sort fixes the order
        of each sum."""
        indices, order = self.indices.view(-1).sort(stable=True)
        chunks = len(indices) // _C.SPARSE_CHUNK
        _C.sparse_times_input(
            indices=indices, order=order, values=self.values, input=input, row_scales=scales,
            sums=out, chunk_sums=self.values.new_empty(chunks, input.shape[1]),
        )  # fmt: skip
