"""Deferred logits as a formula of the head's operands, in the form that the linear losses take."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from softmax_xent._linear.checks import gemm_dtype

Layer = tuple[Tensor, Tensor, Tensor | None]  # hidden states, weight and bias


def linear_in(dtype: torch.dtype, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with torch.autocast(hidden.device.type, enabled=False):
        bias = None if bias is None else bias.to(dtype)
        return functional.linear(hidden.to(dtype), weight.to(dtype), bias)


class Formula(NamedTuple):
    """The logits are scale·x, or cap·tanh(scale·x / cap), where x = Σ hidden·weightᵀ + bias.

    The sum has more than one term under LoRA.
    """

    hiddens: tuple[Tensor, ...]
    weights: tuple[Tensor, ...]
    bias: Tensor | None
    dtype: torch.dtype  # of the head's GEMM
    under_autocast: bool
    scale: float = 1.0
    cap: float | None = None
    classes: int | None = None  # set once a slice has kept only the first classes

    @staticmethod
    def of_head(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> "Formula":
        dtype = gemm_dtype(hidden)
        casts = torch.is_autocast_enabled(hidden.device.type) and dtype != torch.float64
        return Formula((hidden,), (weight,), bias, dtype, casts)

    def but(self, **changes: Any) -> "Formula":
        """Like `_replace`, whose result torch 2.11 cannot pass out of a compiled graph."""
        fields: dict[str, Any] = dict(zip(self._fields, self, strict=True))
        return Formula(**(fields | changes))

    def times(self, factor: float) -> "Formula":
        return self.but(scale=self.scale * factor, cap=self.cap and self.cap * factor)

    def with_rows(self, choose: Callable[[Tensor], Tensor]) -> "Formula":
        return self.but(hiddens=tuple(choose(hidden) for hidden in self.hiddens))

    def may_add(self, dtype: torch.dtype) -> bool:
        """Whether a term of `dtype` can be added to x. A float32 term may be rounded to bfloat16,
        which has the same range, but not to float16."""
        is_rounded = self.dtype == torch.bfloat16 and dtype == torch.float32
        return self.cap is None and (dtype in (self.dtype, self.weights[0].dtype) or is_rounded)

    def plus_bias(self, added: Tensor) -> "Formula":
        added = (added.reshape(-1) / self.scale).to(self.weights[0].dtype)
        if self.classes is not None:
            added = functional.pad(added, (0, len(self.weights[0]) - self.classes))
        return self.but(bias=added if self.bias is None else self.bias + added)

    def plus(self, other: "Formula") -> "Formula":
        hiddens = tuple(hidden * (other.scale / self.scale) for hidden in other.hiddens)
        total = self.but(hiddens=self.hiddens + hiddens, weights=self.weights + other.weights)
        if other.bias is None:
            return total
        return total.plus_bias(other.bias[: self.classes] * other.scale)

    def layer(self) -> Layer:
        """Returns x as one linear layer, for use under `autocast`.

        Several terms are concatenated along the hidden axis. Merging their weights instead would
        round a small LoRA update away.
        """
        if len(self.weights) == 1:
            return self.hiddens[0], self.weights[0], self.bias
        return self.cast_layer()

    def cast_layer(self) -> Layer:
        """Like `layer`, but cast to the GEMM's dtype, so that it needs no autocast."""

        def joined(parts: Sequence[Tensor]) -> Tensor:
            cast = [part.to(self.dtype) for part in parts]
            return torch.cat(cast, -1) if len(cast) > 1 else cast[0]

        with torch.autocast(self.weights[0].device.type, enabled=False):
            bias = None if self.bias is None else self.bias.to(self.dtype)
            return joined(self.hiddens), joined(self.weights), bias

    def autocast(self) -> torch.autocast:
        """Returns a context with the autocast state that the head ran under."""
        device, casts = self.weights[0].device.type, self.under_autocast
        return torch.autocast(device, self.dtype if casts else None, casts)

    def logits(self, dtype: torch.dtype) -> Tensor:
        x = linear_in(self.dtype, *self.layer())[..., : self.classes].to(dtype)
        if self.cap is not None:
            return (x * (self.scale / self.cap)).tanh() * self.cap
        return x if self.scale == 1 else x * self.scale

    # An autograd node saves the tensors with `save_for_backward`, so that backward frees them.
    # These methods separate them from the other fields.

    def split(self) -> tuple[tuple[Any, ...], "Formula"]:
        rest = self.but(hiddens=(), weights=(), bias=None)
        return (*self.hiddens, *self.weights, self.bias), rest

    def with_tensors(self, tensors: Sequence[Any]) -> "Formula":
        terms = len(tensors) // 2
        hiddens, weights = tuple(tensors[:terms]), tuple(tensors[terms:-1])
        return self.but(hiddens=hiddens, weights=weights, bias=tensors[-1])
