"""The operations on logits that a fused loss can take over, and what each does to their formula."""

import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from softmax_xent._deferred.formula import Formula
from softmax_xent._runtime import paths
from softmax_xent._runtime.torch_private import is_view

_MULTIPLIES = Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul
_DIVIDES = Tensor.div, Tensor.__truediv__, Tensor.true_divide, torch.div
_TANHS = Tensor.tanh, torch.tanh
_RESHAPES = Tensor.view, Tensor.reshape, torch.reshape, Tensor.flatten, torch.flatten
_PERMUTES = (
    Tensor.transpose, torch.transpose, Tensor.permute, torch.permute, Tensor.movedim, torch.movedim,
    Tensor.mT.__get__,  # type: ignore[attr-defined]
)  # fmt: skip
ADDS = Tensor.add, Tensor.__add__, Tensor.__radd__, torch.add


class Logits(NamedTuple):
    """What is known of a deferred tensor."""

    plain: Tensor  # in an eager call, a placeholder until the logits are made
    layout: Tensor  # has the real logits' shape, strides and dtype, perhaps on the meta device
    formula: Formula
    head_call: int  # the index of the head's call in `Source.layers`
    class_axis: int = -1  # counted from the front, unless it is the last


class Kind(enum.Enum):
    """The kinds of deferred operation. Each has its own derivative in placeholders.py."""

    NOTHING = "returns the same tensor"
    SCALING = "multiplies by a number, or casts"
    TANH = "tanh"
    SUM = "adds a bias or other deferred logits"
    VIEW = "views them in another shape or order, or some of them"
    COPY = "copies the rows, or those that a mask selects"


class Step(NamedTuple):
    """The operation `function(logits, *arguments)`, with the formula and layout of its result."""

    kind: Kind
    function: Callable[..., Tensor]
    arguments: tuple[Any, ...]
    formula: Formula
    layout: Tensor
    class_axis: int = -1


def recognize(logits: Logits, function: Any, arguments: tuple[Any, ...]) -> Step | None:
    """Returns the step for `function(logits, *arguments)`, or None if it cannot be deferred. Any
    other deferred tensors among the arguments are passed as `Logits`."""
    only = arguments[0] if len(arguments) == 1 else None
    if function in _MULTIPLIES + _DIVIDES:
        return _scaling(logits, function, only)
    if function in _TANHS and logits.formula.cap is None:
        return _elementwise(Kind.TANH, logits, function, (), logits.formula.but(cap=1.0))
    if function is Tensor.float and not arguments:
        return _cast(logits, torch.float32)
    if function is Tensor.to:
        return _cast(logits, only)
    if function is Tensor.contiguous and not arguments:
        kind = Kind.NOTHING if logits.layout.is_contiguous() else Kind.COPY
        layout = logits.layout.contiguous()
        return Step(kind, function, (), logits.formula, layout, logits.class_axis)
    if logits.class_axis != -1:  # once the classes have moved, only a loss may follow
        return None
    if function in ADDS:
        return _sum(logits, only)
    has_tensors = any(isinstance(a, (Tensor, Logits)) for a in arguments)
    if function in _PERMUTES and not has_tensors:
        return _permutation(logits, function, arguments)
    if function in _RESHAPES and not has_tensors:
        return _reshape(logits, function, arguments)
    if function is Tensor.__getitem__:
        return _masking(logits, only) if isinstance(only, Tensor) else _slicing(logits, only)
    return None


def _elementwise(
    kind: Kind,
    logits: Logits,
    function: Any,
    arguments: tuple[Any, ...],
    formula: Formula,
    dtype: torch.dtype | None = None,
) -> Step:
    layout = torch.empty_like(logits.layout, dtype=dtype)
    return Step(kind, function, arguments, formula, layout, logits.class_axis)


def _scaling(logits: Logits, function: Any, number: object) -> Step | None:
    if not isinstance(number, (int, float)) or not 0 < number < math.inf:
        return None
    formula = logits.formula.times(number if function in _MULTIPLIES else 1 / number)
    return _elementwise(Kind.SCALING, logits, function, (number,), formula)


def _cast(logits: Logits, to: object) -> Step | None:
    if not isinstance(to, (torch.dtype, torch.device)):
        return None
    if to in (logits.plain.dtype, logits.plain.device):
        return Step(Kind.NOTHING, Tensor.to, (to,), logits.formula, logits.layout)
    if isinstance(to, torch.dtype) and to in (torch.float32, logits.formula.dtype):
        return _elementwise(Kind.SCALING, logits, Tensor.to, (to,), logits.formula, to)
    return None


def _sum(logits: Logits, other: object) -> Step | None:
    formula, plain = logits.formula, logits.plain
    if isinstance(other, Logits):
        added = other.plain
        fits = added.shape == plain.shape and other.formula.cap is None and other.class_axis == -1
        fits = fits and len(other.formula.weights[0]) == len(formula.weights[0])
        if not fits or added.device != plain.device or not formula.may_add(other.formula.dtype):
            return None
        formula = formula.plus(other.formula)
    elif isinstance(other, Tensor) and _is_bias(other, plain) and formula.may_add(other.dtype):
        added = other.clone()  # the model may go on to edit it
        formula = formula.plus_bias(added)
    else:
        return None
    dtype = torch.promote_types(plain.dtype, added.dtype)
    return _elementwise(Kind.SUM, logits, torch.add, (added,), formula, dtype)


def _is_bias(tensor: Tensor, logits: Tensor) -> bool:
    if not _is_plain_beside(tensor, logits) or not 0 < tensor.dim() <= logits.dim():
        return False
    return tensor.numel() == tensor.shape[-1] == logits.shape[-1]


def _is_plain_beside(tensor: Tensor, logits: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided
    return paths.is_plain(tensor) and is_dense and tensor.device == logits.device


def _permutation(logits: Logits, function: Any, arguments: tuple[Any, ...]) -> Step:
    layout, last = function(logits.layout, *arguments), logits.plain.dim() - 1
    # Axis i of this tensor has size i, so the permuted shape is the permutation.
    order = function(torch.empty(*range(last + 1), device="meta"), *arguments).shape
    rows = [axis for axis in order if axis != last]
    formula = logits.formula.with_rows(lambda hidden: hidden.permute(*rows, last))
    class_axis = -1 if order[-1] == last else [*order].index(last)
    return Step(Kind.VIEW, function, arguments, formula, layout, class_axis)


def _reshape(logits: Logits, function: Any, arguments: tuple[Any, ...]) -> Step | None:
    before = logits.layout
    layout = function(before, *arguments)
    if layout.dim() < 2 or layout.shape[-1] != before.shape[-1] or layout.dtype != before.dtype:
        return None
    if layout is before:
        return Step(Kind.NOTHING, function, arguments, logits.formula, layout)
    rows = layout.shape[:-1]
    formula = logits.formula.with_rows(lambda hidden: hidden.reshape(*rows, hidden.shape[-1]))
    # The result must be a view exactly where torch's is, or an in-place edit would act differently.
    shares = torch.compiler.is_compiling() or is_view(layout, before)
    return Step(Kind.VIEW if shares else Kind.COPY, function, arguments, formula, layout)


def _slicing(logits: Logits, index: Any) -> Step | None:
    entries = index if isinstance(index, tuple) else (index,)
    if not entries or not all(map(_is_basic_index, entries)):
        return None
    last = entries[-1]
    reaches_classes = any(entry is ... for entry in entries) or len(entries) >= logits.plain.dim()
    of_rows = index
    if reaches_classes and last is not ...:
        if not isinstance(last, slice) or last.start not in (None, 0) or last.step is not None:
            return None
        of_rows = *entries[:-1], slice(None)
    layout = logits.layout[index]
    if layout.dim() < 2:
        return None
    formula = logits.formula.with_rows(lambda hidden: hidden[of_rows])
    if layout.shape[-1] != logits.plain.shape[-1]:
        formula = formula.but(classes=layout.shape[-1])
    return Step(Kind.VIEW, Tensor.__getitem__, (index,), formula, layout)


def _is_basic_index(entry: object) -> bool:
    if isinstance(entry, slice):
        return not any(isinstance(end, Tensor) for end in (entry.start, entry.stop, entry.step))
    return entry is ... or type(entry) is int


def _masking(logits: Logits, mask: Tensor) -> Step | None:
    plain = logits.plain
    is_mask = _is_plain_beside(mask, plain) and mask.dtype == torch.bool
    if not is_mask or mask.shape != plain.shape[:-1]:
        return None
    mask = mask.clone()  # the model may go on to edit it
    formula = logits.formula.with_rows(lambda hidden: hidden[mask])
    layout = logits.layout.new_empty(formula.hiddens[0].shape[0], plain.shape[-1])
    return Step(Kind.COPY, Tensor.__getitem__, (mask,), formula, layout)
