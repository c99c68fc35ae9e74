"""Logits that are not made until something other than the loss needs them.

A patched model must differ from an unpatched one only in memory, and in `logits` being None. So the
deferred tensor notes just the steps that a fused loss can take over. Any other use makes the
logits, and then goes to the plain tensor.

To autograd the deferred tensor is a view of that plain one. So what takes it without a call of
`__torch_function__`, as a model's own `autograd.Function` does, gets the right gradient too.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from softmax_xent._runtime.torch_private import swap_tensor_impl, tree_map_only
from softmax_xent._transformers import steps
from softmax_xent._transformers.call import running
from softmax_xent._transformers.formula import Formula
from softmax_xent._transformers.source import LazySource, Source, edits_while_compiled
from softmax_xent._transformers.steps import Kind, Logits

_PROPERTIES = "shape", "dtype", "device", "ndim", "is_cuda", "requires_grad"
_NEEDS_NO_VALUES = (
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    Tensor.size,
    Tensor.dim,
    Tensor.numel,
    Tensor.is_floating_point,
    torch.is_floating_point,
)


class Deferred(Tensor):
    source: Source
    state: Logits
    edits: int  # which the compiler had counted when this was made

    def is_as_noted(self) -> bool:
        """Whether its formula still holds, and one more operation can be deferred here."""
        if not self.source.may_go_on(self.state.plain):
            return False
        return self.edits == edits_while_compiled(self.state.plain)

    def made_real(self, cause: str) -> Tensor:
        self.source.make_real(cause)
        return self.state.plain

    def as_subclass(self, cls: Any) -> Any:
        """torch does not send this method to `__torch_function__`."""
        return self.made_real(_use_by(Tensor.as_subclass)).as_subclass(cls)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if function is functional.cross_entropy and running.calls:
            call = running.calls[-1]
            if call.drops_loss():
                return unused_loss(arguments[0])
            if call.loss is not None and call.loss.may_take_cross_entropy(call):
                return call.loss.take_cross_entropy(call, *arguments, **keywords)
        operands = arguments
        if function in steps.ADDS and len(arguments) == 2 and isinstance(arguments[1], Deferred):
            operands = arguments if isinstance(arguments[0], Deferred) else arguments[::-1]
        first = operands[0] if operands else None
        if isinstance(first, Deferred) and not first.source.is_real:
            if function in _NEEDS_NO_VALUES:
                return function(first.state.plain, *operands[1:], **keywords)
            result = None if keywords else first._after(function, operands[1:])
            if result is not None:
                return result
        return cls._call_on_real_logits(function, arguments, keywords)

    def _after(self, function: Any, arguments: Any) -> "Deferred | None":
        """Returns `function(self, *arguments)`, if that can be deferred."""
        source, state = self.source, self.state
        if not all(
            [each.is_as_noted() for each in (self, *arguments) if isinstance(each, Deferred)]
        ):
            return None
        of_same_source = (
            a.state if isinstance(a, Deferred) and a.source is source else a for a in arguments
        )
        step = steps.recognize(state, function, tuple(of_same_source))
        if step is None or step.kind is Kind.NOTHING:
            return None if step is None else self
        plain = source.after_step(state.plain, step)
        return stand_in_for(source, Logits(plain, step.layout, step.formula, state.head_call))

    @staticmethod
    def _call_on_real_logits(function: Any, arguments: Any, keywords: Any) -> Any:
        arguments, keywords = with_real_logits((arguments, keywords), _use_by(function))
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
            Deferred,
            lambda logits: logits.made_real(_use_by(function)).detach(),
            (arguments, keywords or {}),
        )
        return function(*arguments, **keywords)

    @staticmethod
    def _call_on_real_logits(function: Any, arguments: Any, keywords: Any) -> Any:
        taken: dict[int, tuple[Deferred, object]] = {}

        def take(logits: Deferred) -> Tensor:
            taken[id(logits.state.plain)] = (
                logits,
                _description(logits.made_real(_use_by(function))),
            )
            return logits.state.plain

        def give_back(result: Any) -> Any:
            """An autograd.Function would take the plain tensor for new, and replace its node."""
            return taken[id(result)][0] if id(result) in taken else result

        arguments, keywords = tree_map_only(Deferred, take, (arguments, keywords))
        result = function(*arguments, **keywords)
        for logits, before in taken.values():
            if _description(logits.state.plain) != before:
                _renew_view(logits)
        if type(result) in (tuple, list):
            return type(result)(map(give_back, result))
        return give_back(result)


def _description(plain: Tensor) -> object:
    """The properties in which a view does not follow its base, as after `detach_` or `t_`."""
    return plain.is_leaf, plain.requires_grad, plain.shape, plain.stride(), plain.data_ptr()


def _renew_view(logits: Deferred) -> None:
    with torch.inference_mode(False), torch.enable_grad():
        other = logits.state.plain.as_subclass(_Lazy)
    vars(other).update(vars(logits))  # it takes over the old view, which autograd may have saved
    swap_tensor_impl(logits, other)


def stand_in_for(source: Source, state: Logits) -> Deferred:
    is_lazy = isinstance(source, LazySource)
    logits: Deferred = state.plain.as_subclass(_Lazy if is_lazy else Deferred)
    logits.source, logits.state, logits.edits = source, state, edits_while_compiled(state.plain)
    if isinstance(source, LazySource):
        source.add_stand_in(logits)
    return logits


def with_real_logits(value: Any, cause: str) -> Any:
    """Returns a nest of containers with plain tensors in place of the deferred ones."""
    return tree_map_only(Deferred, lambda logits: logits.made_real(cause), value)


def unused_loss(logits: Tensor) -> Tensor:
    return torch.full((), torch.nan, device=logits.device)


def formula_of(logits: Tensor) -> Formula | None:
    """Returns the formula of logits that a fused loss may take here, or else None."""
    if not isinstance(logits, Deferred) or not logits.is_as_noted():
        return None
    if isinstance(logits.source, LazySource):
        logits.source.check_weights()
    return logits.state.formula


def _use_by(function: Any) -> str:
    if torch.compiler.is_compiling():
        return "an operation needed their values"
    is_property = getattr(function, "__name__", None) == "__get__"
    name = getattr(function.__self__ if is_property else function, "__name__", function)
    return f"`{name}` needed their values"
