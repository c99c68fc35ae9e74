"""What the engine needs of a loss and of a GEMM backend, and what passes between them."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from torch import Tensor

from softmax_xent._linear.layer import Layer, Settings

if TYPE_CHECKING:
    from softmax_xent._linear.engine import Saved
    from softmax_xent._linear.sparse import SparseRows
    from softmax_xent._linear.sums import Sums
    from softmax_xent._linear.tiling import Tiling


class Tile(NamedTuple):
    """A block of the logits, with its operands. Those may be padded with zeros."""

    rows: slice  # counted among the tokens that were not skipped
    classes: slice
    width: int  # the number of columns: classes × positions
    input: Tensor
    weight: Tensor  # one row for each column
    bias: Tensor | None
    matrix: Any  # rows × pitch, in memory that the tiles share; None if nothing is stored


class Gradient(Protocol):
    """The gradient of a tile's logits, as r·T with a scale r for each row. A row has the same scale
    in all its tiles, and an ignored row has 0."""

    def add_to(self, sums: "Sums", tile: Tile) -> None:
        """Multiplies this gradient by the tile's operands, and adds the products to `sums`."""


class Demands(NamedTuple):
    """What the planner needs to know about a loss."""

    workspace: Callable[["Tiling"], int]  # the bytes that the loss itself allocates
    is_reduced: bool
    # Whether forward can compute the gradient, up to the upstream factor.
    may_sum_in_forward: bool = True
    # Whether a target or class weight needs a gradient, which takes the logits.
    has_own_gradients: bool = False
    ignores_rows: bool = True
    # The floats in one partial record; 0 if our GEMM cannot compute this loss.
    partial_values: int = 0
    has_offsets: bool = False  # whether the gradient has an offset for each row, as with smoothing
    exact_entries: int = 0  # how many entries of a row the loss computes itself, beside the label's
    is_exact: bool = False  # no logit may be rounded, and a fused GEMM must sum in a fixed order
    has_second_tile: bool = False  # whether the loss allocates a tile of its own too
    needs_whole_rows: bool = False
    # Whether the loss needs stored logits, as a top-k does; it then has no gradient.
    reads_logits: bool = False


class Loss(Protocol):
    """One pass of a loss. The engine calls a `begin_` method, the backend calls the methods that
    take a tile, and the engine then calls an `end_` method. Forward visits the slices of a row from
    the last to the first."""

    layer: Layer
    settings: Settings
    demands: Demands
    target: Tensor  # a token is ignored if all its entries here are `ignore_index`
    ignore_index: int

    def begin_forward(self, saved: "Saved") -> None:
        """Starts forward. What backward needs goes in `saved.of_loss`."""

    def end_forward(self) -> list[Tensor]:
        """Returns the results. Gradients computed in forward assume that the first result has an
        upstream gradient of 1."""

    def begin_backward(self, saved: "Saved", upstreams: Sequence[Any]) -> None: ...

    def needs_logits(self, upstreams: Sequence[Any]) -> bool:
        """Whether the gradient needs the logits themselves, and not only their exponentials."""

    def factor_on_sums(self) -> Tensor:
        """Returns the factor by which backward multiplies the gradients that forward summed. It is
        0-d, or has a value for each token."""

    def entries_beside_sums(self) -> "SparseRows | None":
        """Returns the entries that forward's gradient left at 0, for backward to add."""

    def end_backward(self) -> list[Tensor | None]:
        """Returns the gradients of the tensors that follow the layer's."""

    def forward(self, tile: Tile) -> None:
        """Adds a tile of logits to the results."""

    def gradient(self, tile: Tile, out: Tensor) -> Tensor | None:
        """Writes the T of a `Gradient` to `out`, which shares the logits' memory. Returns its r."""

    def forward_and_gradient(self, tile: Tile, out: Tensor) -> Tensor | None: ...

    def epilogue(self, tile: Tile, is_forward: bool) -> dict[str, Any]:
        """Returns the loss's keywords for a GEMM that computes it in its epilogue."""

    def after_epilogue(self, tile: Tile) -> None: ...


class Gemm(Protocol):
    """A backend computes a tile's logits, and calls the loss to turn them into a `Gradient`. One
    object serves both passes of a call, so like `Saved` it must not refer to an operand."""

    # Whether the loss runs in the GEMM's epilogue; such a GEMM needs aligned operands.
    is_fused: bool
    pitch_multiple: int  # what a tile's row stride must be a multiple of; 0 for any stride
    # None if the operands' dtype or the loss decides it.
    tile_dtype: Any
    # The backend that this one is an alternative to, whose default workspace it must fit.
    replaces: Any

    def __init__(self, tiling: "Tiling", like: Tensor) -> None: ...

    @staticmethod
    def serves(layer: Layer, settings: Settings, demands: Demands) -> bool: ...

    @staticmethod
    def workspace(tiling: "Tiling") -> int: ...

    def forward(self, tile: Tile, loss: Loss, is_kept: bool) -> None:
        """Computes a tile. With `is_kept`, it leaves the tile's matrix ready for backward."""

    def gradient(self, tile: Tile, loss: Loss, is_kept: bool) -> Gradient: ...

    def forward_and_gradient(self, tile: Tile, loss: Loss) -> Gradient: ...
