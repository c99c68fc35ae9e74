"""What a patched model has for its `loss_function`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from softmax_xent._cross_entropy.functional import cross_entropy
from softmax_xent._linear.functional import linear_cross_entropy
from softmax_xent._transformers.deferred import Deferred
from softmax_xent._transformers.placeholders import compute_logits
from softmax_xent._transformers.source import LazySource, may_defer


class _Loss:
    """A patched model's `loss_function`, which also holds the patch's options. It does not refer to
    the model, so copies may share it."""

    __module__ = "softmax_xent.hf"  # pickled models name it there, and these attributes

    def __init__(
        self, shifts: bool, skip_logits: bool, label_smoothing: float, z_loss: float
    ) -> None:
        self.shifts, self.skip_logits = shifts, skip_logits
        self.label_smoothing, self.z_loss = label_smoothing, z_loss
        self.awaits_first_call = True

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
        self.awaits_first_call = False
        if self.shifts and shift_labels is not None:
            labels = shift_labels
        elif self.shifts:
            labels = functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
        labels = labels.reshape(-1).to(logits.device)
        count = num_items_in_batch
        options: dict[str, Any] = {
            "ignore_index": ignore_index,
            "label_smoothing": self.label_smoothing,
            "z_loss": self.z_loss,
            "normalizer": count.reshape(()) if isinstance(count, Tensor) else count,
            "loss_dtype": torch.float32,
        }
        if (
            isinstance(logits, Deferred)
            and not logits.source.is_real
            and logits.shape[-1] == vocab_size
            and may_defer(logits.plain)
        ):
            loss = _fused_loss(logits, labels, options)
        else:
            loss = cross_entropy(logits.reshape(-1, vocab_size), labels, **options)
        # DataParallel's count has axes, and dividing by it would give them to the loss.
        return loss.reshape(count.shape) if isinstance(count, Tensor) and count.dim() else loss


def _fused_loss(logits: Deferred, labels: Tensor, options: dict[str, Any]) -> Any:
    source, (_, scale, cap) = logits.source, logits.meaning
    hidden, weight, bias = source.operands
    source.went_to_loss = True
    with source.autocast():
        loss = linear_cross_entropy(
            hidden.flatten(0, -2), weight, labels,
            linear_bias=bias, logit_scale=scale, softcap=cap, **options,
        )  # fmt: skip
    if not isinstance(source, LazySource):
        return loss
    source.check_weight()
    return _ThroughRealLogits.apply(loss, logits.plain, labels, source, logits.steps, options)


class _ThroughRealLogits(torch.autograd.Function):
    """Sends the loss's gradient through the logits if they were made after all.

    The model may then have hooked them, or its caller may ask for their gradient.
    """

    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: Tensor, labels: Tensor, *call: Any) -> Tensor:
        ctx.source, ctx.steps, ctx.options = call
        ctx.save_for_backward(labels, *ctx.source.operands)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.source.is_real:
            return upstream, None, None, None, None, None
        labels, *operands = ctx.saved_tensors
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Computed again, since the model may have edited its own since the loss.
            logits = compute_logits(operands, ctx.source.dtype, ctx.steps)
            loss = cross_entropy(logits.flatten(0, -2), labels, **ctx.options)
        (grad,) = torch.autograd.grad(loss, logits, upstream, create_graph=create_graph)
        return None, grad, None, None, None, None
