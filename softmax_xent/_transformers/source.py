"""One call of a head: what its logits are made from, and the tensors that wait for them."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from softmax_xent._linear.checks import gemm_dtype
from softmax_xent._runtime import paths, torch_private
from softmax_xent._transformers.placeholders import (
    TANHS,
    DeferredLinear,
    DeferredScaling,
    DeferredTanh,
    Step,
    compute_logits,
)


def may_defer(*tensors: Any) -> bool:
    """Whether an operation on `tensors` here is watched by nothing but autograd or the compiler."""
    if not torch.is_grad_enabled():
        return False
    path = paths.choose(tensors[0], tensors)
    if torch.compiler.is_compiling():  # but not non-strict export, whose tensors are fake ones
        return path is paths.TRACED and all(t is None or paths.is_plain(t) for t in tensors)
    # A trace would miss a placeholder's values. A checkpoint runs its operations again, when the
    # logits may be real, and expects the same ones.
    return path is paths.EAGER and not torch_private.under_saved_tensor_hooks()


class Source:
    """The source under a compiler, which gets real logits and drops them if nothing uses them."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        # The model may go on to edit its hidden states or its bias, or to swap its weight's data.
        own_bias = None if bias is None else bias.clone()
        self.operands: tuple[Any, ...] = hidden.clone(), weight.view_as(weight), own_bias
        self.dtype = gemm_dtype(hidden)
        self.is_real = self.went_to_loss = False
        self._casts = torch.is_autocast_enabled(hidden.device.type) and self.dtype != torch.float64

    def linear(self) -> Tensor:
        return compute_logits(self.operands, self.dtype, ())

    def after_step(self, logits: Tensor, steps: tuple[Step, ...], dtype: torch.dtype) -> Tensor:
        """Applies the last of `steps` to `logits`, which gives a result of `dtype`."""
        return steps[-1](logits)

    def make_real(self) -> None:
        self.is_real = True

    def autocast(self) -> torch.autocast:
        """Autocast as it was at the head."""
        device = self.operands[0].device.type
        return torch.autocast(device, self.dtype if self._casts else None, self._casts)


class LazySource(Source):
    """The source of an eager call, which gets placeholders. It refers to them only weakly."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(hidden, weight, bias)
        self._weight_version = torch_private.version_of(weight)
        self._dispatch_modes = torch_private.dispatch_mode_count()
        self._stream = torch.cuda.current_stream(hidden.device) if hidden.is_cuda else None
        # The steps that lead to each placeholder, and the tensors that are to get its values.
        self._waiting: list[tuple[tuple[Step, ...], list[weakref.ref[Tensor]]]] = []
        self._stand_ins: list[weakref.ref[Tensor]] = []

    def linear(self) -> Tensor:
        placeholder: Tensor = DeferredLinear.apply(self.dtype, *self.operands)
        self._waiting.append(((), [weakref.ref(placeholder)]))
        return placeholder

    def after_step(self, logits: Tensor, steps: tuple[Step, ...], dtype: torch.dtype) -> Tensor:
        placeholder: Tensor
        if steps[-1].function in TANHS:
            placeholder, aliases = DeferredTanh.apply(logits, self, steps)
        else:
            placeholder, aliases = DeferredScaling.apply(logits, steps[-1], dtype), []
        self._waiting.append((steps, [weakref.ref(t) for t in (placeholder, *aliases)]))
        return placeholder

    def add_stand_in(self, stand_in: Tensor) -> None:
        """Registers the tensor that the model gets in place of the newest placeholder."""
        self._stand_ins.append(weakref.ref(stand_in))
        self._waiting[-1][1].append(self._stand_ins[-1])

    def make_real(self) -> None:
        if self.is_real:
            return
        self.check_weight()
        with self._as_at_the_head():
            made: dict[tuple[Step, ...], Tensor] = {}
            for steps, references in self._waiting:
                made[steps] = steps[-1](made[steps[:-1]]) if steps else super().linear()
                for reference in references:
                    if (tensor := reference()) is not None:
                        tensor.data = made[steps]
        self.is_real = True

    def close(self) -> None:
        """Ends the model's forward. Logits that it has kept must not wait for the next weights."""
        if any(reference() is not None for reference in self._stand_ins):
            self.make_real()
        self.operands = ()  # autograd's nodes outlive backward, and hold this object

    def check_weight(self) -> None:
        if torch_private.version_of(self.operands[1]) != self._weight_version:
            raise RuntimeError(
                "the head's weight was edited in place before its logits were used, so they cannot "
                "be made any more; pass skip_logits=False to softmax_xent.hf.patch"
            )

    @contextlib.contextmanager
    def _as_at_the_head(self) -> Iterator[None]:
        """Suspends the modes that the model has entered since the head. It suspends autograd too,
        since the placeholders already have their nodes."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch_private.without_modes(self._dispatch_modes))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            if self._stream is not None:
                reader = torch.cuda.current_stream(self._stream.device)
                if reader != self._stream:
                    stack.callback(reader.wait_stream, self._stream)
                stack.enter_context(torch.cuda.stream(self._stream))
            yield
