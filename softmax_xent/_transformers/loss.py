"""The loss of a patched model: its `loss_function`, or in place of its own `F.cross_entropy`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from softmax_xent._cross_entropy.functional import cross_entropy
from softmax_xent._deferred import losses
from softmax_xent._deferred.tensor import Deferred, with_real_logits
from softmax_xent._transformers.call import OWNER, Call, is_checkpointed, running, unused_loss


class Step:
    """State shared by all the calls without labels since the last backward pass."""

    used_loss = False


class _Loss:
    """A patched model's `loss_function`, which also holds the patch's options and what it has seen.
    It does not refer to the model, so copies may share it."""

    __module__ = "softmax_xent.hf"  # pickled models store this module's name, and these attributes

    step: Step | None = None

    def __init__(
        self,
        shifts: bool,
        skip_logits: bool | str,
        label_smoothing: float,
        z_loss: float,
        memory_limit: int | None = None,
        fp8_backward: bool = False,
    ) -> None:
        self.shifts, self.skip_logits, self.memory_limit = shifts, skip_logits, memory_limit
        self.label_smoothing, self.z_loss, self.fp8_backward = label_smoothing, z_loss, fp8_backward
        self.has_own_loss = False  # the model's code may call `F.cross_entropy`
        # torch.compile puts a criterion that forward constructs straight into its graph.
        self.is_hidden_by_compiler = False
        # Whether a deferred tensor has reached the model's own loss.
        self.meets_deferred_logits = False
        # Whether the loss ran since the last backward of a call without labels.
        self.was_used = False
        self.explanation = ""
        self.warned: set[str] = set()

    def changes_the_loss(self) -> bool:
        return bool(self.label_smoothing or self.z_loss)

    def note_use(self) -> None:
        if torch.is_grad_enabled():  # a use in evaluation does not show that training uses the loss
            self.was_used = True

    def __call__(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | float | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **unknown: object,
    ) -> Any:
        if running.calls and running.calls[-1].drops_loss():
            return unused_loss(logits)
        self.note_use()
        for call in running.calls:
            call.used_loss_function = True
        if self.shifts and shift_labels is not None:
            labels = shift_labels
        elif self.shifts:
            labels = functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
        labels = labels.reshape(-1).to(logits.device)
        count = num_items_in_batch
        options: dict[str, Any] = {
            "ignore_index": ignore_index,
            "label_smoothing": self.label_smoothing,
            "normalizer": count.reshape(()) if isinstance(count, Tensor) else count,
            "loss_dtype": torch.float32,
        }
        loss = self._loss(logits.reshape(-1, vocab_size), labels, options)
        # Under DataParallel the count has an axis, and the model's own loss would have it too.
        return loss.reshape(count.shape) if isinstance(count, Tensor) and count.dim() else loss

    def may_take_cross_entropy(self, call: Call) -> bool:
        """Whether the model's `F.cross_entropy` may be replaced here. A call after `loss_function`
        is some other term. One inside a checkpoint would run again in backward, as torch's own."""
        if call.used_loss_function or not call.is_in_own_grad_mode():
            return False
        return call.is_checkpointed or not is_checkpointed()

    def take_cross_entropy(
        self, call: Call, input: Tensor, target: Tensor, *others: Any, **keywords: Any
    ) -> Any:
        """Takes what `F.cross_entropy` passes to `__torch_function__`."""
        self.note_use()
        call.used_cross_entropy = True
        if isinstance(input, Deferred):
            self.meets_deferred_logits = True
        options = losses.options_of_torchs_call(*others, **keywords)
        if self.label_smoothing:
            options["label_smoothing"] = self.label_smoothing
        target, options = with_real_logits((target, options), "they were a loss's target")
        return self._loss(input, target, options)

    def _loss(self, logits: Tensor, labels: Tensor, options: dict[str, Any]) -> Any:
        options["z_loss"] = self.z_loss
        if isinstance(logits, Deferred) and logits.source.owner is OWNER:
            of_head = {"memory_limit": self.memory_limit, "fp8_backward": self.fp8_backward}
            loss = losses.fused_cross_entropy(logits, labels, options, of_head)
            if loss is not None:
                return loss
            logits = logits.made_real(losses.UNFUSED)
        return cross_entropy(logits, labels, **options)


class TakingCrossEntropy(TorchFunctionMode):
    """Finds a model's `F.cross_entropy` on real logits. It costs each operation some host time."""

    def __init__(self, call: Call, classes: int | None) -> None:
        super().__init__()
        self.call, self.classes = call, classes

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        call, keywords = self.call, keywords or {}
        if function is functional.cross_entropy and running.calls[-1] is call:
            shape = arguments[0].shape
            is_of_head = len(shape) > 1 and shape[1] == self.classes
            if is_of_head and call.loss.may_take_cross_entropy(call):
                return call.loss.take_cross_entropy(call, *arguments, **keywords)
        return function(*arguments, **keywords)
