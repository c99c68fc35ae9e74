"""A few entries in each row of a tile's gradient, and their products (see csrc/core/sparse.h)."""

from typing import NamedTuple

from torch import Tensor

from softmax_xent import _C

# An index and its value; then the sorted indices, their order, and the copies within torch's sort.
_BYTES_PER_SLOT, _BYTES_PER_SORTED_SLOT = 8, 40


class SparseRows(NamedTuple):
    """Both are rows × slots. An empty slot's index is the number of classes."""

    indices: Tensor
    values: Tensor

    @staticmethod
    def workspace(slots: int, hidden: int, sums_tokens: bool) -> int:
        """`slots` counts those of all rows."""
        of_sum = slots * _BYTES_PER_SORTED_SLOT + slots // _C.SPARSE_CHUNK * hidden * 4
        return slots * _BYTES_PER_SLOT + of_sum * sums_tokens

    def add_times_weight(self, out: Tensor, weight: Tensor) -> None:
        _C.sparse_times_weight(
            indices=self.indices, values=self.values, linear_weight=weight, sums=out
        )

    def add_times_input(self, out: Tensor, input: Tensor, scales: Tensor) -> None:
        """Adds the transpose's product with scales·input. A stable sort orders each sum."""
        indices, order = self.indices.view(-1).sort(stable=True)
        chunks = len(indices) // _C.SPARSE_CHUNK
        _C.sparse_times_input(
            indices=indices, order=order, values=self.values, input=input, row_scales=scales,
            sums=out, chunk_sums=self.values.new_empty(chunks, input.shape[1]),
        )  # fmt: skip
