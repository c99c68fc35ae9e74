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
        self.loss = loss  # the patch's, which takes the model's own `F.cross_entropy`
        self.read_model: nn.Module | None = None  # the model whose logits the caller will read
        self.heads: list[nn.Module] = []  # the linear layers that may defer in this call
        self.in_zero3: list[nn.Module] = []  # they and the modules around them, under ZeRO-3
        self.copies_weight = False
        self.obstacle = ""  # why a head could not defer
        self.sources: list[Source] = []
        self.used_loss_function = self.used_cross_entropy = False
        self.grad_modes = torch_private.grad_modes()
        self.is_checkpointed = is_checkpointed()

    def drops_loss(self) -> bool:
        """A reader of the logits has no use for the model's loss, which may then be anything."""
        return self.read_model is not None

    def is_in_own_grad_mode(self) -> bool:
        """A reentrant checkpoint changes the mode, and runs again after this call has ended."""
        modes = zip(self.grad_modes, torch_private.grad_modes(), strict=False)
        return all(then == now for then, now in modes)

    def defer(self, layer: Layer) -> Tensor:
        """Heads share a source where they can, since LoRA adds up the results of two."""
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
        """Returns a clause, which is empty if they were skipped."""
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
        self.around_forward: Any = None  # what is to start the next call, for a reader of logits


running = _Running()


def unused_loss(logits: Tensor) -> Tensor:
    return torch.full((), torch.nan, device=logits.device)


class _Owner:
    """Owns the logits of all calls. Each call reports on its own, once the model has returned."""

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
