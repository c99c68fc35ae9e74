"""The head of a patched model, which defers its logits within that model's forward."""

import threading
from typing import Any

import torch
from torch import Tensor, nn

from softmax_xent._linear.checks import gemm_dtype
from softmax_xent._runtime import torch_private
from softmax_xent._transformers import deferred
from softmax_xent._transformers.source import LazySource, Source, may_defer


class Call:
    """One call of a patched forward."""

    def __init__(self, head: "_Head | None") -> None:
        self.head = head  # the head that may defer its logits in this call, if any
        self.sources: list[LazySource] = []


class _Running(threading.local):
    """The calls that this thread is within, the innermost last."""

    def __init__(self) -> None:
        self.calls: list[Call] = []


running = _Running()


class _Head(nn.Linear):
    __module__ = "softmax_xent.hf"  # pickled models name it there

    def forward(self, input: Tensor) -> Tensor:
        operands = input, self.weight, self.bias
        calls = running.calls
        if not calls or calls[-1].head is not self or not _suits_fused_loss(*operands):
            return super().forward(input)
        if torch.compiler.is_compiling():
            return deferred.logits_of(Source(*operands))
        calls[-1].sources.append(LazySource(*operands))
        return deferred.logits_of(calls[-1].sources[-1])


def _suits_fused_loss(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Operands that do not fit each other go to `F.linear`, which raises as it would unpatched."""
    if not may_defer(input, weight, bias) or input.dim() < 2 or input.shape[-1] != weight.shape[1]:
        return False
    others = [weight] if bias is None else [weight, bias]
    dtype = gemm_dtype(input)
    return all(t.device == input.device and gemm_dtype(t) == dtype for t in others)


def find_head(model: Any) -> _Head | None:
    """Runs at each call, since resizing the embedding or adding an adapter replaces the head."""
    head = model.get_output_embeddings()
    if type(head) is nn.Linear and not torch.compiler.is_compiling():
        head.__class__ = _Head
    # Whatever wraps or hooks a head may change its output, or free its weight after the call.
    if type(head) is not _Head or torch_private.has_hooks(head) or "forward" in vars(head):
        return None
    return head


def restore_heads(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is _Head:
            vars(module).pop("defers", None)  # which the heads of release 0.3.0 have
            module.__class__ = nn.Linear  # type: ignore[assignment]
