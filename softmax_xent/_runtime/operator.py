"""Custom operators whose floats may change from call to call without a recompile."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from softmax_xent._runtime.symbolic import as_tensor, is_symbolic

_library = torch.library.Library("softmax_xent", "FRAGMENT")


def parameter_names(parameters: str) -> list[str]:
    """Returns the names in a schema's list of parameters."""
    return [parameter.split()[-1] for parameter in parameters.split(", ")]


class Operator:
    """An operator of torch's dispatcher, which `function` implements on every device.

    The compiler makes a new graph for each value of a `float` argument. So a schema with floats
    gets a second operator, which takes them as 0-d CPU tensors. A call goes there once one of them
    is symbolic. `fake` serves both operators, so it must not read those values.
    """

    def __init__(
        self,
        schema: str,
        function: Callable[..., Any],
        fake: Callable[..., Any],
        mutates_args: Sequence[str] = (),
    ) -> None:
        name, bracket, signature = schema.partition("(")
        parameters = signature.partition(") ->")[0].split(", ")
        self._floats = [place for place, text in enumerate(parameters) if text.startswith("float ")]

        def define(name: str, function: Any, signature: str, *tags: torch.Tag) -> Any:
            operator = torch.library.custom_op(
                f"softmax_xent::{name}",
                function,
                mutates_args=mutates_args,
                schema=bracket + signature,
                tags=tags,
            )
            operator.register_fake(fake)
            return getattr(torch.ops.softmax_xent, name).default

        def from_tensors(*arguments: Any) -> Any:
            return function(*self._with_floats(arguments, float))

        self._variants = [define(name, function, signature)]
        if self._floats:
            signature = re.sub(r"\bfloat ", "Tensor ", signature)
            # A CUDA graph would replay the numbers that the host read during its capture.
            unsafe = torch.Tag.cudagraph_unsafe
            self._variants.append(define(f"{name}_scheduled", from_tensors, signature, unsafe))

    def register(self, dispatch_key: str, kernel: Callable[..., Any]) -> None:
        for variant in self._variants:
            _library.impl(variant, kernel, dispatch_key)

    def __call__(self, *arguments: Any) -> Any:
        for place in self._floats:
            if isinstance(arguments[place], Tensor) or is_symbolic(arguments[place]):
                return self._variants[1](*self._with_floats(arguments, _on_the_cpu))
        return self._variants[0](*arguments)

    def _with_floats(self, arguments: Sequence[Any], convert: Callable[[Any], Any]) -> list[Any]:
        return [convert(a) if place in self._floats else a for place, a in enumerate(arguments)]


def _on_the_cpu(number: float | Tensor) -> Tensor:
    return number if isinstance(number, Tensor) else as_tensor(number, "cpu")
