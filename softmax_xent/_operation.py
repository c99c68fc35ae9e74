"""One forward and one backward function, made differentiable for eager and for traced calls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad

from softmax_xent import _storage
from softmax_xent._operator import Operator


def needs_reference(upstreams: Sequence[Tensor | None]) -> bool:
    """Whether somebody looks into this backward pass: a second derivative, or a transform."""
    for upstream in upstreams:
        if upstream is not None and (
            type(upstream) is not Tensor or is_legacy_batchedtensor(upstream)
        ):
            return True
    return is_grad_enabled() or _are_functorch_transforms_active() or forward_ad._current_level >= 0


def bare_apply(function: Any) -> Callable[..., Any]:
    """Function.apply only adds microseconds, and a check for torch.func, which never gets here."""
    apply: Callable[..., Any] = vars(torch._C._FunctionBase)["apply"].__get__(None, function)
    return apply


def refuse_tangents() -> None:
    if forward_ad._current_level >= 0:  # torch would take an operator's tangent to be zero
        raise NotImplementedError(
            "an exported softmax_xent call has no forward-mode derivative; call the function itself"
        )


class Operation:
    """`save` is torch's `setup_context`. `backward(ctx, by_reference, *upstreams)` returns the
    first arguments' gradients.
    """

    def __init__(
        self,
        schema: str,
        forward: Callable[..., Any],
        save: Callable[[Any, tuple[Any, ...], Any], None],
        backward: Callable[..., Sequence[Tensor | None]],
        fake: Callable[..., Any],
    ) -> None:
        def traced_forward(*arguments: Any) -> Any:
            refuse_tangents()
            return forward(*arguments)

        def gradients(ctx: Any, by_reference: bool, *upstreams: Tensor | None) -> tuple[Any, ...]:
            _storage.check_upstreams(upstreams)
            first = backward(ctx, by_reference, *upstreams)
            return *first, *(None,) * (len(ctx.needs_input_grad) - len(first))

        def eager_forward(ctx: Any, *arguments: Any) -> Any:
            result = forward(*arguments)
            save(ctx, arguments, result)
            return result

        self.forward = forward
        self.traced = Operator(schema, traced_forward, fake)
        self.traced.register_autograd(
            lambda ctx, *ups: gradients(ctx, is_grad_enabled(), *ups), save
        )
        methods = {
            "forward": staticmethod(eager_forward),
            "backward": staticmethod(lambda ctx, *ups: gradients(ctx, needs_reference(ups), *ups)),
        }
        function: Any = type(schema.partition("(")[0], (torch.autograd.Function,), methods)
        self.eager = bare_apply(function)

    def __call__(self, tracing: bool, *arguments: Any) -> Any:
        if tracing:
            return self.traced(*arguments)
        for argument in arguments if is_grad_enabled() else ():
            if getattr(argument, "requires_grad", False):
                return self.eager(*arguments)
        return self.forward(*arguments)
