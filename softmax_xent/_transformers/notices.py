"""The warnings, errors and explanations for a model or trainer that bypasses the patch.

It is a warning if only speed or memory is lost, and an error if the loss would lack an option.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from softmax_xent._deferred.tracing import is_exporting, warn
from softmax_xent._transformers import trl_hooks
from softmax_xent._transformers.call import Call, running
from softmax_xent._transformers.loss import Step, _Loss

_WITHOUT_LABELS = (
    "it was called without labels, so its loss was computed elsewhere{lost}. Pass labels to the "
    "model. With Trainer, drop compute_loss_func, and give label_smoothing to hf.patch in place of "
    "label_smoothing_factor. A loss of your own can call model.loss_function or hf.log_probs"
)
_AROUND_FORWARD = (
    "its trainer went around its forward, as TRL's do{lost}. For TRL, call "
    "softmax_xent.trl.enable() in place of hf.patch. For label_smoothing and z_loss, use "
    "transformers' own Trainer"
)
_COMPILE_LAYERS = "Compile its layers or its backbone, and not the whole model"


def not_compiled(name: str) -> str:
    return (
        f"softmax_xent runs this {name} uncompiled when it has labels, since torch.compile would "
        f"hide its loss from label_smoothing and z_loss. {_COMPILE_LAYERS}."
    )


def no_effect(name: str, cause: str) -> str:
    return f"softmax_xent has no effect on this {name}: it {cause}"


def _warn_once(loss: _Loss, topic: str, message: str) -> None:
    if torch.compiler.is_compiling():  # reading the set would cause a recompile
        warn(message)
    elif topic not in loss.warned:
        loss.warned.add(topic)
        warn(message)


def _report_passed_by(loss: _Loss, topic: str, message: str) -> None:
    if loss.changes_the_loss():
        raise RuntimeError(message)
    _warn_once(loss, topic, message)


def _lost_options(loss: _Loss) -> str:
    return ", without the patch's label_smoothing and z_loss" if loss.changes_the_loss() else ""


def after_labelled_call(model: nn.Module, call: Call, meant_to_skip: bool) -> None:
    loss, name, cause = call.loss, type(model).__name__, call.why_logits_were_made()
    if call.used_loss_function or call.used_cross_entropy:
        what = f"made its logits, since {cause}" if cause else "skipped its logits"
        loss.explanation = f"The last call of this {name} with labels {what}."
        if cause and meant_to_skip:
            remedy = "Pass skip_logits=False to softmax_xent.hf.patch if that is expected."
            _warn_once(loss, "logits", f"This {name} {what}. That costs memory. {remedy}")
        return
    own = f"computed a loss of its own{_lost_options(loss)}"
    if torch.compiler.is_compiling() and loss.is_hidden_by_compiler:
        cause, own = "torch.compile hid its loss", f"{own}. {_COMPILE_LAYERS}"
    loss.explanation = f"The last call of this {name} with labels made its logits, since {cause}."
    loss.explanation += f" It {own}."
    if meant_to_skip or model.training or loss.changes_the_loss():
        missed = "did not call self.loss_function, nor F.cross_entropy on logits that we can follow"
        _report_passed_by(loss, "loss", no_effect(name, f"was given labels, {missed}, and {own}"))


def is_training(module: nn.Module) -> bool:
    return module.training and torch.is_grad_enabled()


def after_unlabelled_call(model: nn.Module, loss: _Loss, output: Any) -> None:
    _report_in_backward(loss, type(model).__name__, _WITHOUT_LABELS, output)


class _BackboneHook:
    """Detects a trainer that calls the model's backbone, and never the model's forward."""

    __module__ = "softmax_xent.hf"  # pickled models store this module's name, and these attributes

    def __init__(self, loss: _Loss, name: str) -> None:
        self.loss, self.name = loss, name

    def __call__(self, backbone: nn.Module, inputs: Any, output: Any) -> None:
        if not is_training(backbone) or running.calls:
            return
        if self.loss.changes_the_loss() or not trl_hooks.replaced:
            _report_in_backward(self.loss, self.name, _AROUND_FORWARD, output)


def _report_in_backward(loss: _Loss, name: str, cause: str, output: Any) -> None:
    """Reports in backward, since only that shows that the call was part of a training step."""
    message = f"softmax_xent has no effect on this step of {name}: "
    message += cause.format(lost=_lost_options(loss))
    if not torch.compiler.is_compiling():
        _watch_backward(loss, message, output)
    elif is_exporting():
        return
    elif loss.changes_the_loss():
        _watch_backward_uncompiled(loss, message, output)
    else:
        warn(message)  # warn now, since a compiled hook cannot


def _watch_backward(loss: _Loss, message: str, output: Any) -> None:
    if "step" in loss.warned and not loss.changes_the_loss():
        return
    loss.step = loss.step or Step()
    values = output.values() if isinstance(output, dict) else output
    for value in values if isinstance(output, (dict, tuple)) else [output]:
        if isinstance(value, Tensor) and value.requires_grad:
            value.register_hook(functools.partial(_report_unless_used, loss, loss.step, message))


_watch_backward_uncompiled = torch.compiler.disable(
    _watch_backward, reason="backward must check that label_smoothing and z_loss reached the loss"
)


def _report_unless_used(loss: _Loss, step: Step, message: str, grad: Tensor) -> None:
    if loss.step is step:
        step.used_loss, loss.was_used, loss.step = loss.was_used, False, None
    if not step.used_loss:
        _report_passed_by(loss, "step", message)
