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
    """Some rows and classes of the logits, with their operands, which may end in zeros."""

    rows: slice  # among the kept tokens
    classes: slice
    width: int  # a column for each position of each class
    input: Tensor
    weight: Tensor  # with a row for each column
    bias: Tensor | None
    matrix: Any  # rows × pitch, in memory that the tiles share; None if nothing is stored


class Gradient(Protocol):
    """The gradient of a tile's logits, as r·T with a scale r for each row. A row has the same scale
    in all its tiles, and an ignored row has 0."""

    def add_to(self, sums: "Sums", tile: Tile) -> None:
        """Multiplies it by the tile's operands."""


class Demands(NamedTuple):
    """What the choice of tiles needs to know of a loss."""

    workspace: Callable[["Tiling"], int]  # the bytes that the loss itself allocates
    is_reduced: bool
    may_sum_in_forward: bool = True  # whether the gradient is known but for the upstream's factor
    has_own_gradients: bool = False  # for which backward needs the logits too
    ignores_rows: bool = True
    partial_values: int = 0  # the floats in a partial record of its epilogue, if it has one
    has_offsets: bool = False  # in its epilogue's gradient
    exact_entries: int = 0  # how many it gives its epilogue for each row, beyond the label
    is_exact: bool = False  # no logit may be rounded, and a fused GEMM must sum in a fixed order
    has_second_tile: bool = False  # it holds a tile of its own
    needs_whole_rows: bool = False
    reads_logits: bool = False  # even from a fused GEMM; such a loss has no gradient


class Loss(Protocol):
    """One pass of a loss. The engine calls a `begin`, the backend's choice of the methods that take
    a tile, and an `end`. Forward takes a row's slices from the last to the first."""

    layer: Layer
    settings: Settings
    demands: Demands
    target: Tensor  # a token is ignored if all its entries here are `ignore_index`
    ignore_index: int

    def begin_forward(self, saved: "Saved") -> None:
        """Leaves what backward needs in `saved.of_loss`."""

    def end_forward(self) -> list[Tensor]:
        """Returns the results. Until a backward pass begins, the first has an upstream of 1."""

    def begin_backward(self, saved: "Saved", upstreams: Sequence[Any]) -> None: ...

    def needs_logits(self, upstreams: Sequence[Any]) -> bool:
        """Whether the gradient takes more than the epilogue's exponentials."""

    def factor_on_sums(self) -> Tensor:
        """Returns what turns forward's gradients into backward's: 0-d, or one for each token."""

    def entries_beside_sums(self) -> "SparseRows | None":
        """Returns the entries of backward's gradient in whose places forward's had zeros."""

    def end_backward(self) -> list[Tensor | None]:
        """Returns the gradients of the tensors that follow the layer's."""

    def forward(self, tile: Tile) -> None:
        """Takes a tile of logits."""

    def gradient(self, tile: Tile, out: Tensor) -> Tensor | None:
        """Writes a Gradient's T to `out`, which lies over the logits. Returns its scales."""

    def forward_and_gradient(self, tile: Tile, out: Tensor) -> Tensor | None: ...

    def epilogue(self, tile: Tile, is_forward: bool) -> dict[str, Any]:
        """Returns the loss's arguments of a GEMM that computes it in its epilogue."""

    def after_epilogue(self, tile: Tile) -> None: ...


class Gemm(Protocol):
    """A backend makes a tile's logits, and has the loss turn them into a Gradient. One object
    serves both passes of a call. It must hold no operand."""

    is_fused: bool  # the loss is its epilogue, and it reads only aligned operands
    pitch_multiple: int  # of a tile's row stride; 0 if it takes any
    tile_dtype: Any  # or None, where the operands' dtype or the loss decides
    replaces: Any  # a backend whose default workspace it must not exceed, or None

    def __init__(self, tiling: "Tiling", like: Tensor) -> None: ...

    @staticmethod
    def serves(layer: Layer, settings: Settings, demands: Demands) -> bool: ...

    @staticmethod
    def workspace(tiling: "Tiling") -> int: ...

    def forward(self, tile: Tile, loss: Loss, is_kept: bool) -> None:
        """With `is_kept`, backward will find the tile's matrix as this leaves it."""

    def gradient(self, tile: Tile, loss: Loss, is_kept: bool) -> Gradient: ...

    def forward_and_gradient(self, tile: Tile, loss: Loss) -> Gradient: ...
