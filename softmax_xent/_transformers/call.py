"""One call of a model's forward, within which its head may defer the logits."""

import threading
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from softmax_xent._deferred.formula import Layer
from softmax_xent._deferred.source import LazySource, Source, new_source
from softmax_xent._deferred.tensor import stand_in_for
from softmax_xent._runtime import torch_private


def is_checkpointed() -> bool:
    return not torch.compiler.is_compiling() and torch_private.under_saved_tensor_hooks()


class Call:
    def __init__(self, loss: Any = None) -> None:
        # The patch's `_Loss`, which also replaces the model's own `F.cross_entropy`.
        self.loss = loss
        self.read_model: nn.Module | None = None  # the model whose logits the caller will read
        self.heads: list[nn.Module] = []  # the linear layers that may defer in this call
        # Under ZeRO-3, the heads and the modules that hold them.
        self.in_zero3: list[nn.Module] = []
        self.copies_weight = False
        self.obstacle = ""  # why a head could not defer
        self.sources: list[Source] = []
        self.used_loss_function = self.used_cross_entropy = False
        self.grad_modes = torch_private.grad_modes()
        self.is_checkpointed = is_checkpointed()

    def drops_loss(self) -> bool:
        """Whether the model's own loss goes unused, as when `hf.log_probs` reads its logits."""
        return self.read_model is not None

    def is_in_own_grad_mode(self) -> bool:
        """Whether the grad mode is still that of the call's start. It is not within a reentrant
        checkpoint, whose code runs again after the call has ended."""
        modes = zip(self.grad_modes, torch_private.grad_modes(), strict=False)
        return all(then == now for then, now in modes)

    def defer(self, layer: Layer) -> Tensor:
        """Returns deferred logits. Layers share a source if they can, since LoRA adds two."""
        kind = Source if torch.compiler.is_compiling() else LazySource
        last = self.sources[-1] if self.sources else None
        if last is None or type(last) is not kind or not last.may_go_on(layer[0]):
            self.sources.append(new_source(OWNER, layer[0].device))
        return stand_in_for(self.sources[-1], self.sources[-1].linear(layer, self.copies_weight))

    def passed_by(self, cause: str) -> None:
        self.obstacle = cause

    def close(self) -> None:
        for source in self.sources:
            if isinstance(source, LazySource):
                source.close()

    def why_logits_were_made(self) -> str:
        """Returns the reason as part of a sentence, or "" if the logits were skipped."""
        if self.obstacle or not self.sources:
            return self.obstacle or "its forward did not call its head"
        for source in self.sources:
            if source.is_real:
                return source.cause
        return ""


class _Running(threading.local):
    """The calls that this thread is within, the innermost last."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.around_forward: Any = None  # a wrapper for the next forward, set by `read_logits`


running = _Running()


def unused_loss(logits: Tensor) -> Tensor:
    return torch.full((), torch.nan, device=logits.device)


class _Owner:
    """The `Owner` for all patched models. It reports nothing, since each call does when it ends."""

    outlives_forward = False
    remedy = "Pass skip_logits=False to softmax_xent.hf.patch"

    def take_loss(self, function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        if function is not functional.cross_entropy or not running.calls:
            return None
        call = running.calls[-1]
        if call.drops_loss():
            return unused_loss(arguments[0])
        if call.loss is not None and call.loss.may_take_cross_entropy(call):
            return call.loss.take_cross_entropy(call, *arguments, **keywords)
        return None

    def were_made(self, cause: str) -> None:
        pass

    def check_gradient_through(self, use: str) -> None:
        pass


OWNER = _Owner()
