"""Logits that are not made until something other than the loss needs them.

A patched model must differ from an unpatched one only in memory, and in `logits` being None. So the
deferred tensor notes just what the fused loss can take: scalar multiplies and divides, one tanh,
`float` and `contiguous`. Any other use makes the logits, and then goes to the plain tensor.

To autograd the deferred tensor is a view of that plain one. So what takes it without a call of
`__torch_function__`, as a model's own `autograd.Function` does, gets the right gradient too.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from softmax_xent._runtime.torch_private import swap_tensor_impl, tree_map_only
from softmax_xent._transformers.placeholders import TANHS, Step
from softmax_xent._transformers.source import LazySource, Source, may_defer

_MULTIPLIES = Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul
_DIVIDES = Tensor.div, Tensor.__truediv__, Tensor.true_divide, torch.div
_PROPERTIES = "shape", "dtype", "device", "ndim", "is_cuda", "requires_grad"
_NEEDS_NO_VALUES = (
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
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
        """Returns the meaning of `function(logits, *arguments)`: None if it has no such form, and
        `self` if the result is the same tensor."""
        if function in _MULTIPLIES + _DIVIDES and len(arguments) == 1:
            (number,) = arguments
            if isinstance(number, (int, float)) and 0 < number < math.inf:
                factor = number if function in _MULTIPLIES else 1 / number
                return Meaning(self.dtype, self.scale * factor, self.cap and self.cap * factor)
        if function in TANHS and self.cap is None:
            return Meaning(self.dtype, self.scale, 1.0)
        to_dtype = function is Tensor.to and len(arguments) == 1
        if function is Tensor.float or (to_dtype and arguments[0] is torch.float32):
            return self if self.dtype is torch.float32 else self._replace(dtype=torch.float32)
        return self if function is Tensor.contiguous and not arguments else None


class Deferred(Tensor):
    source: Source
    plain: Tensor  # a placeholder, until a lazy source is made real
    steps: tuple[Step, ...]  # the operations since the head
    meaning: Meaning

    def made_real(self) -> Tensor:
        self.source.make_real()
        return self.plain

    def as_subclass(self, cls: Any) -> Any:
        """torch does not send this method to `__torch_function__`."""
        return self.made_real().as_subclass(cls)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        first, keywords = arguments[0] if arguments else None, keywords or {}
        if isinstance(first, Deferred) and not first.source.is_real:
            if function in _NEEDS_NO_VALUES:
                return function(first.plain, *arguments[1:], **keywords)
            meaning = None if keywords else first.meaning.after(function, arguments[1:])
            if meaning is first.meaning:
                return first
            if meaning is not None and may_defer(first.plain):
                steps = *first.steps, Step(function, arguments[1:])
                plain = first.source.after_step(first.plain, steps, meaning.dtype)
                return _stand_in_for(plain, first.source, steps, meaning)
        return cls._call_on_real_logits(function, arguments, keywords)

    @staticmethod
    def _call_on_real_logits(function: Any, arguments: Any, keywords: Any) -> Any:
        arguments, keywords = tree_map_only(Deferred, Deferred.made_real, (arguments, keywords))
        return function(*arguments, **keywords)


class _Lazy(Deferred):
    """The deferred tensor of an eager call. A compiler that meets it leaves it to Python."""

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, *call: Any, **keywords: Any) -> Any:
        return super().__torch_function__(*call, **keywords)

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        """Handles an operation that is called from C++, which autograd has already recorded."""
        arguments, keywords = tree_map_only(
            Deferred, lambda logits: logits.made_real().detach(), (arguments, keywords or {})
        )
        return function(*arguments, **keywords)

    @staticmethod
    def _call_on_real_logits(function: Any, arguments: Any, keywords: Any) -> Any:
        taken: dict[int, tuple[Deferred, object]] = {}

        def take(logits: Deferred) -> Tensor:
            taken[id(logits.plain)] = logits, _description(logits.made_real())
            return logits.plain

        def give_back(result: Any) -> Any:
            """An autograd.Function would take the plain tensor for new, and replace its node."""
            return taken[id(result)][0] if id(result) in taken else result

        arguments, keywords = tree_map_only(Deferred, take, (arguments, keywords))
        result = function(*arguments, **keywords)
        for logits, before in taken.values():
            if _description(logits.plain) != before:
                _renew_view(logits)
        if type(result) in (tuple, list):
            return type(result)(map(give_back, result))
        return give_back(result)


def _description(plain: Tensor) -> object:
    """The properties in which a view does not follow its base, as after `detach_` or `t_`."""
    return plain.is_leaf, plain.requires_grad, plain.shape, plain.stride(), plain.data_ptr()


def _renew_view(logits: Deferred) -> None:
    with torch.inference_mode(False), torch.enable_grad():
        other = logits.plain.as_subclass(_Lazy)
    vars(other).update(vars(logits))  # it takes over the old view, which autograd may have saved
    swap_tensor_impl(logits, other)


def _stand_in_for(
    plain: Tensor, source: Source, steps: tuple[Step, ...], meaning: Meaning
) -> Deferred:
    logits: Deferred = plain.as_subclass(_Lazy if isinstance(source, LazySource) else Deferred)
    logits.source, logits.plain, logits.steps, logits.meaning = source, plain, steps, meaning
    if isinstance(source, LazySource):
        source.add_stand_in(logits)
    return logits


def logits_of(source: Source) -> Deferred:
    return _stand_in_for(source.linear(), source, (), Meaning(source.dtype))
