"""The deferred tensor: logits that are not made until something other than the loss needs them.

A program must differ from one with plain logits only in memory. So the tensor records only the
operations that a fused loss can take over. Any other operation makes the logits, and then runs on
the plain tensor.

To autograd, the deferred tensor is a view of that plain one. So code that bypasses
`__torch_function__`, such as a model's own `autograd.Function`, gets the right gradient too.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from softmax_xent._cross_entropy.functional import cross_entropy
from softmax_xent._deferred import sharding, steps
from softmax_xent._deferred.formula import Formula
from softmax_xent._deferred.source import LazySource, Source, edits_while_compiled
from softmax_xent._deferred.steps import Kind, Logits
from softmax_xent._log_probs.functional import log_probs
from softmax_xent._runtime import torch_private
from softmax_xent._runtime.paths import DeferredLogits
from softmax_xent._runtime.torch_private import swap_tensor_impl, tree_map_only

_LOSSES = functional.cross_entropy, cross_entropy, log_probs
_BACKWARDS = Tensor.backward, torch.autograd.backward
_PROPERTIES = (
    "shape", "dtype", "device", "layout", "ndim", "is_cuda", "is_cpu", "is_nested", "requires_grad",
)  # fmt: skip
_NEEDS_NO_VALUES = (
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    Tensor.size,
    Tensor.dim,
    Tensor.numel,
    Tensor.__len__,
    Tensor.is_floating_point,
    torch.is_floating_point,
)


class Deferred(DeferredLogits):
    source: Source
    state: Logits
    edits: int  # `edits_while_compiled` when this tensor was created
    base: "Deferred | None" = None  # the tensor that this is a view of

    def is_as_noted(self) -> bool:
        """Whether its formula still holds, and one more operation can be deferred here."""
        if not self.source.may_go_on(self.state.plain):
            return False
        return self.edits == edits_while_compiled(self.state.plain)

    def made_real(self, cause: str) -> Tensor:
        self.source.make_real(cause)
        return self.state.plain

    def operands(self) -> list[Tensor]:
        """Returns the tensors that the logits' gradient flows to, so that hooks can go on those."""
        layers = (tensor for layer in self.source.layers for tensor in layer)
        tensors = self.state.plain, self.state.formula.bias, *layers
        return [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]

    def as_subclass(self, cls: Any) -> Any:
        """Forwards to `__torch_function__`, which torch does not call for this method."""
        return self.__torch_function__(Tensor.as_subclass, (), (self, cls))

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        all_deferred: list[Deferred] = []
        tree_map_only(Deferred, all_deferred.append, (arguments, keywords))
        owners = [each.source.owner for each in all_deferred]
        if function in _LOSSES and owners:
            result = owners[0].take_loss(function, arguments, keywords)
            if result is not None:
                return result
        operands = arguments
        if function in steps.ADDS and len(arguments) == 2 and isinstance(arguments[1], Deferred):
            operands = arguments if isinstance(arguments[0], Deferred) else arguments[::-1]
        first = operands[0] if operands else None
        if isinstance(first, Deferred) and not first.source.is_real:
            if function in _NEEDS_NO_VALUES:
                return function(first.state.plain, *operands[1:], **keywords)
            if isinstance(first.source, LazySource) and not keywords:
                # FSDP asks for these two of each module's output.
                if function == torch_private.get_base:
                    return first.base
                if function is Tensor.register_hook and sharding.is_hook_of_fsdp(operands[1]):
                    handles = [each.register_hook(operands[1]) for each in first.operands()]
                    return handles[0]
            result = None if keywords else first._after(function, operands[1:])
            if result is not None:
                return result
        result = cls._call_on_real_logits(function, arguments, keywords)
        if function is not log_probs and _may_pass_gradient(function, result):
            for owner in owners:
                owner.check_gradient_through(_name_of(function))
        return result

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
        state = Logits(plain, step.layout, step.formula, state.head_call, step.class_axis)
        result = stand_in_for(source, state)
        if step.kind is Kind.VIEW:
            result.base = self if self.base is None else self.base
        return result

    @staticmethod
    def _call_on_real_logits(function: Any, arguments: Any, keywords: Any) -> Any:
        arguments, keywords = with_real_logits((arguments, keywords), _use_by(function))
        return function(*arguments, **keywords)


class _Lazy(Deferred):
    """The deferred tensor of an eager call. torch.compile does not trace into it."""

    # In `logits.view(-1, logits.size(-1))` the graph breaks while `view` is on the stack. With the
    # built-in method there, the compiler would recompile for each new tensor.

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def view(self, *arguments: Any, **keywords: Any) -> Any:
        return Tensor.view(self, *arguments, **keywords)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def reshape(self, *arguments: Any, **keywords: Any) -> Any:
        return Tensor.reshape(self, *arguments, **keywords)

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

        def take(logits: Deferred) -> Tensor:
            logits.source.owner.check_gradient_through(_name_of(function))
            return logits.made_real(_use_by(function)).detach()

        arguments, keywords = tree_map_only(Deferred, take, (arguments, keywords or {}))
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
            """Returns the deferred tensor for its plain one. An autograd.Function would treat the
            plain one as a new output, and replace its autograd node."""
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
    """Returns the properties that `detach_` or `t_` change on a tensor, but not on its views."""
    return plain.is_leaf, plain.requires_grad, plain.shape, plain.stride(), plain.data_ptr()


def _renew_view(logits: Deferred) -> None:
    with torch.inference_mode(False), torch.enable_grad():
        other = logits.state.plain.as_subclass(_Lazy)
    vars(other).update(vars(logits))  # `other` gets the old view, which autograd may have saved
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


def formula_of(logits: Tensor, dim: int = -1) -> Formula | None:
    """Returns the formula of logits that a fused loss may take here along `dim`, or else None."""
    if not isinstance(logits, Deferred) or not logits.is_as_noted():
        return None
    rank = logits.state.plain.dim()
    if dim not in (logits.state.class_axis % rank, logits.state.class_axis % rank - rank):
        return None
    if isinstance(logits.source, LazySource):
        logits.source.check_weights()
    return logits.state.formula


def _may_pass_gradient(function: Any, result: object) -> bool:
    """Whether a gradient can flow from `result` to the logits. A deferred result does not count,
    since its own uses are checked."""
    # In an autograd.Function or a transform, `requires_grad` does not show that.
    is_hidden = torch_private.is_within_autograd_function() or torch_private.is_transformed()
    if is_hidden or function in _BACKWARDS:
        return True
    tensors: list[Tensor] = []
    tree_map_only(Tensor, tensors.append, result)
    return any(not isinstance(each, Deferred) and each.requires_grad for each in tensors)


def _name_of(function: Any) -> str:
    if torch.compiler.is_compiling():
        return "an operation"
    is_property = getattr(function, "__name__", None) == "__get__"
    return f"`{getattr(function.__self__ if is_property else function, '__name__', function)}`"


def _use_by(function: Any) -> str:
    return f"{_name_of(function)} needed their values"
