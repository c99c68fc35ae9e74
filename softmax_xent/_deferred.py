"""Logits that are not made until something other than the loss needs them.

A deferred tensor notes what a model does between its head and its loss: scalar multiplies and
divides, one tanh, `float` and `contiguous`. Any other use makes the real logits, by the very
operations that were noted.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from softmax_xent._checks import under_autocast

_MULTIPLIES = Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul
_DIVIDES = Tensor.div, Tensor.__truediv__, Tensor.true_divide, torch.div
_TANHS = Tensor.tanh, torch.tanh
_NEEDS_NO_VALUES = (
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "is_cuda")),
    Tensor.size,
    Tensor.dim,
    Tensor.numel,
    Tensor.is_floating_point,
)


class Meaning(NamedTuple):
    """The logits are scale·x, or cap·tanh(scale·x / cap), for the head's output x."""

    dtype: torch.dtype
    scale: float = 1.0
    cap: float | None = None

    def after(self, function: Any, arguments: tuple[Any, ...]) -> "Meaning | None":
        """None if the result has no such form."""
        if function in _MULTIPLIES + _DIVIDES and len(arguments) == 1:
            (number,) = arguments
            if isinstance(number, (int, float)) and 0 < number < math.inf:
                factor = number if function in _MULTIPLIES else 1 / number
                return Meaning(self.dtype, self.scale * factor, self.cap and self.cap * factor)
        if function in _TANHS and self.cap is None:
            return Meaning(self.dtype, self.scale, 1.0)
        to_dtype = function is Tensor.to and len(arguments) == 1
        if function is Tensor.float or (to_dtype and arguments[0] is torch.float32):
            return Meaning(torch.float32, self.scale, self.cap)
        return self if function is Tensor.contiguous and not arguments else None


class Source:
    """One call of a head, and every step that was noted since."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        # The model may go on to edit its hidden states. The views end this call's part of the
        # graph, even where the weight is tied to the embedding.
        self.hidden, self.weight = hidden.clone(), weight.view_as(weight)
        self.bias = None if bias is None else bias.view_as(bias)
        device = hidden.device.type
        casts = under_autocast(device) and hidden.dtype != torch.float64
        self.dtype = torch.get_autocast_dtype(device) if casts else hidden.dtype
        self._casts = casts
        self.steps: list[tuple[int, Callable[..., Tensor], tuple[Any, ...]]] = []
        self.is_real = self.went_to_loss = False
        self._values: list[Tensor] = []

    def autocast(self) -> torch.autocast:
        """As it was at the head."""
        return torch.autocast(
            self.hidden.device.type, self.dtype if self._casts else None, self._casts
        )

    def value(self, index: int) -> Tensor:
        """The head's output, or that of step `index` − 1. All are made before any can be edited."""
        with torch.enable_grad(), self.autocast():
            if not self._values:
                self._values.append(functional.linear(self.hidden, self.weight, self.bias))
            for parent, function, arguments in self.steps[len(self._values) - 1 :]:
                self._values.append(function(self._values[parent], *arguments))
        return self._values[index]


class Deferred(Tensor):
    """A compiler sees this on the real logits, and drops those where nothing uses them."""

    source: Source
    step: int
    meaning: Meaning

    def made_real(self) -> Tensor:
        self.source.is_real = True
        return self.source.value(self.step)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        first, keywords = arguments[0] if arguments else None, keywords or {}
        if isinstance(first, Deferred) and not first.source.is_real:
            if function in _NEEDS_NO_VALUES:
                with torch._C.DisableTorchFunctionSubclass():
                    return function(*arguments, **keywords)
            meaning = None if keywords else first.meaning.after(function, arguments[1:])
            if meaning is not None and torch.is_grad_enabled():
                first.source.steps.append((first.step, function, arguments[1:]))
                return _defer(first.source, meaning)
        arguments, keywords = tree_map_only(Deferred, Deferred.made_real, (arguments, keywords))
        return function(*arguments, **keywords)


class _Hollow(Deferred):
    """Has no memory."""

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        arguments, keywords = tree_map_only(
            Deferred, lambda logits: logits.made_real().detach(), (arguments, keywords or {})
        )
        return function(*arguments, **keywords)


class _MakeHollow(torch.autograd.Function):
    """Gives it a gradient, since a model's own autograd.Function takes it with no notice."""

    @staticmethod
    def forward(ctx: Any, source: Source, dtype: torch.dtype, *operands: Tensor | None) -> Tensor:
        ctx.source, ctx.step = source, len(source.steps)
        shape = *source.hidden.shape[:-1], len(source.weight)
        return Tensor._make_wrapper_subclass(
            _Hollow, shape, dtype=dtype, device=source.hidden.device
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        source, needs = ctx.source, ctx.needs_input_grad
        operands = zip((source.hidden, source.weight, source.bias), needs[2:], strict=True)
        wanted = [operand for operand, needed in operands if needed]
        grads = iter(
            torch.autograd.grad(source.value(ctx.step), wanted, upstream, retain_graph=True)
        )
        return tuple(next(grads) if needed else None for needed in needs)


def _defer(source: Source, meaning: Meaning) -> Deferred:
    step = len(source.steps)
    logits: Deferred
    if torch.compiler.is_compiling():
        logits = source.value(step).as_subclass(Deferred)
    else:
        logits = _MakeHollow.apply(source, meaning.dtype, source.hidden, source.weight, source.bias)
    logits.source, logits.step, logits.meaning = source, step, meaning
    return logits


def linear(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Deferred:
    source = Source(hidden, weight, bias)
    return _defer(source, Meaning(source.dtype))
