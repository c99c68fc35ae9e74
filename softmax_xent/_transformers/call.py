"""One call of a model's forward, within which its head may defer the logits."""

import threading
from typing import Any

import torch
from torch import Tensor, nn

from softmax_xent._runtime import torch_private
from softmax_xent._transformers.source import LazySource, Source


def is_checkpointed() -> bool:
    return not torch.compiler.is_compiling() and torch_private.under_saved_tensor_hooks()


class Call:
    def __init__(self, loss: Any = None) -> None:
        self.loss = loss  # the patch's, which takes the model's own `F.cross_entropy`
        self.read_model: nn.Module | None = None  # the model whose logits the caller will read
        self.heads: list[nn.Module] = []  # the linear layers that may defer in this call
        self.sharded: list[nn.Module] = []  # the modules around them that FSDP manages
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

    def source_for(self, hidden: Tensor) -> Source:
        """Heads share a source where they can, since LoRA adds up the results of two."""
        kind = Source if torch.compiler.is_compiling() else LazySource
        last = self.sources[-1] if self.sources else None
        if last is None or type(last) is not kind or not last.may_go_on(hidden):
            self.sources.append(Source() if kind is Source else LazySource(hidden.device))
        return self.sources[-1]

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
