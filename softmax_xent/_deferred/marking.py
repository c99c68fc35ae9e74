"""Gets `F.linear` to return deferred logits.

A head keeps its class, on which quantisers and adapters match. A forward pre-hook marks its input,
and torch then sends the head's `F.linear` here, with whatever weight the head has passed it.
"""

from typing import Any, Protocol

import torch
from torch import Tensor

from softmax_xent._deferred.formula import Layer
from softmax_xent._deferred.source import may_defer
from softmax_xent._linear.checks import gemm_dtype
from softmax_xent._runtime import torch_private

WATCHED = (
    "its head ran under saved-tensor hooks, a transform or a tracer, on a tensor subclass, or on a "
    "device other than the CPU and CUDA"
)


class Marker(Protocol):
    """The code that marked a head's input, and that creates its deferred logits."""

    def defer(self, layer: Layer) -> Tensor:
        """Returns deferred logits."""

    def passed_by(self, cause: str) -> None:
        """Receives the reason why the head could not defer its logits."""


class Marked(Tensor):
    plain: Tensor
    marker: Marker | None  # cleared once the head has used it, since a hook may keep the input

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        given = arguments[0] if arguments else None
        arguments, keywords = torch_private.tree_map_only(
            Marked, lambda marked: marked.plain, (arguments, keywords or {})
        )
        if not isinstance(given, Marked) or (marker := given.marker) is None:
            return function(*arguments, **keywords)
        if function is not torch_private.linear:
            result = function(*arguments, **keywords)
            if result is given.plain:  # as from a cast to the same dtype
                return given
            if isinstance(result, Tensor):
                marker.passed_by("its head's input went through another operation than F.linear")
            return result
        given.marker, layer = None, _layer_of(*arguments, **keywords)
        if cause := obstacle(*layer):
            marker.passed_by(cause)
            return function(*layer)
        return marker.defer(layer)


class _MarkedEagerly(Marked):
    """The marked input of an eager call. torch.compile does not trace into it."""

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, *call: Any, **keywords: Any) -> Any:
        return super().__torch_function__(*call, **keywords)


def _layer_of(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Layer:
    return input, weight, bias


def mark(input: Tensor, marker: Marker) -> Marked:
    marked: Marked = input.as_subclass(Marked if torch.compiler.is_compiling() else _MarkedEagerly)
    marked.plain, marked.marker = input, marker
    return marked


def unmarked(input: Any) -> Any:
    return input.plain if isinstance(input, Marked) else input


def obstacle(input: Tensor, weight: Tensor, bias: Tensor | None) -> str:
    """Returns why this layer cannot defer its logits, as part of a sentence, or "" if it can."""
    if not may_defer(input, weight, bias):
        return WATCHED
    # Operands that do not fit each other go to `F.linear`, which raises as it always would.
    others, dtype = [weight] if bias is None else [weight, bias], gemm_dtype(input)
    fits = input.dim() >= 2 and weight.dim() == 2 and input.shape[-1] == weight.shape[1]
    fits = fits and (bias is None or bias.shape == weight.shape[:1]) and dtype.is_floating_point
    if fits and all(t.device == input.device and gemm_dtype(t) == dtype for t in others):
        return ""
    return "its head got no batch of hidden states that fit its weight"
