"""What runs around the forward of a patched model."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from softmax_xent._deferred.source import may_defer
from softmax_xent._deferred.tensor import Deferred, with_real_logits
from softmax_xent._deferred.tracing import warn
from softmax_xent._transformers import notices, zero3
from softmax_xent._transformers.call import Call, running
from softmax_xent._transformers.head import class_count, find_heads, hook_heads
from softmax_xent._transformers.loss import TakingCrossEntropy, _Loss

_NAMES_OF_LOGITS = "logits", "prediction_logits"  # the second is in BERT's pre-training output


def _forward(model: Any, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Runs the model's own `forward`, with a head that defers if the logits may be skipped."""
    loss = getattr(model, "_softmax_xent_loss", None)
    if loss is None or keywords.get("fused_lm_head"):  # TRL's forward, which calls the backbone
        return forward(*arguments, **keywords)
    if running.calls and running.calls[-1].read_model is model:
        return forward(*arguments, **keywords)
    place = model._softmax_xent_place_of_labels
    labels = arguments[place] if place < len(arguments) else keywords.get("labels")
    if labels is not None:
        run = _with_labels
        if torch.compiler.is_compiling() and loss.is_hidden_by_compiler and loss.changes_the_loss():
            warn(notices.not_compiled(type(model).__name__))
            run = _with_labels_uncompiled
        return run(model, loss, lambda: forward(*arguments, **keywords))
    is_outermost = not running.calls
    if is_outermost and not notices.is_training(model):
        return forward(*arguments, **keywords)
    output = run_within(Call(), lambda: forward(*arguments, **keywords))
    if is_outermost:
        notices.after_unlabelled_call(model, loss, output)
    return output


def run_within(call: Call, forward: Callable[[], Any]) -> Any:
    running.calls.append(call)
    try:
        if not call.in_zero3 or torch.compiler.is_compiling():
            return forward()
        with zero3.hidden_from_hooks(call):
            return forward()
    finally:
        running.calls.pop()


def _with_labels(model: Any, loss: _Loss, forward: Callable[[], Any]) -> Any:
    call = Call(loss)
    call.obstacle = _reason_to_keep_logits(model, loss)
    meant_to_skip = not call.obstacle
    if meant_to_skip:
        find_heads(call, model, model)
        hook_heads(call)

    def watched_forward() -> Any:
        with TakingCrossEntropy(call, class_count(model.get_output_embeddings())):
            return forward()

    chosen = watched_forward if _needs_watching(model, call) else forward
    output = _without_deferred(run_within(call, chosen), meant_to_skip)
    call.close()
    notices.after_labelled_call(model, call, meant_to_skip)
    return output


_with_labels_uncompiled = torch.compiler.disable(
    _with_labels, reason="label_smoothing and z_loss cannot reach this model's compiled loss"
)


def _reason_to_keep_logits(model: Any, loss: _Loss) -> str:
    if loss.skip_logits == "always":
        return ""
    if not loss.skip_logits:
        return "it is patched with skip_logits=False"
    if not model.training or not torch.is_grad_enabled():
        return 'it was in evaluation mode or had no gradients, and skip_logits is not "always"'
    return ""


def _needs_watching(model: Any, call: Call) -> bool:
    """Whether to inspect every operation, to find the model's own `F.cross_entropy`.

    A deferred tensor finds that call at no cost. But smoothing and z-loss must not be lost, so they
    rely on that only after a call has shown that the deferred tensor reaches the loss.
    """
    loss = call.loss
    if not loss.has_own_loss:
        return False
    if not loss.changes_the_loss():
        return bool(call.obstacle and model.training)
    is_unsure = torch.compiler.is_compiling() or not loss.meets_deferred_logits
    return is_unsure or bool(call.obstacle) or not may_defer(call.heads[0].weight)


def _without_deferred(output: Any, may_drop_logits: bool) -> Any:
    """Logits that only the loss has used become None, and all others plain tensors."""

    def as_other(value: Any) -> Any:
        return with_real_logits(value, "the model returned them, or something made from them")

    def as_logits(value: Any) -> Any:
        is_unused = isinstance(value, Deferred) and not value.source.is_real
        was_taken = is_unused and value.state.head_call in value.source.taken_by_loss
        return None if was_taken and may_drop_logits else as_other(value)

    if type(output) is tuple:
        return tuple(map(as_logits, output))
    if not isinstance(output, dict):
        return as_other(output)
    # In place, since a ModelOutput may hold more than its constructor takes.
    for name, value in list(output.items()):
        output[name] = (as_logits if name in _NAMES_OF_LOGITS else as_other)(value)
        if output[name] is None and hasattr(output, "to_tuple"):
            OrderedDict.__delitem__(output, name)  # a ModelOutput has no key for a None
    return output
