"""Gives a Hugging Face `transformers` model this loss. The model keeps its own forward."""

import inspect
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from softmax_xent import _checks, _deferred, _guess, cross_entropy, linear_cross_entropy
from softmax_xent._deferred import Deferred as _Deferred

__all__ = ["patch", "unpatch"]

_Model = TypeVar("_Model", bound=nn.Module)


def patch(
    model: _Model, *, skip_logits: bool = True, label_smoothing: float = 0.0, z_loss: float = 0.0
) -> _Model:
    """Replaces the loss of this one model, which may be wrapped by PEFT, DDP or `torch.compile`.

    Warns if the model would not use it.

    Args:
        skip_logits: In training with labels, makes no logits where the head allows it. The
            output's `logits` is then None.
    """
    inner = _transformer_in(model)
    from transformers.loss.loss_utils import ForCausalLMLoss, ForMaskedLMLoss

    _checks.check_flags(skip_logits=skip_logits)
    options = _checks.check_loss_constants(label_smoothing, z_loss)
    unpatch(inner)
    own_loss = inner.loss_function
    if not _names_its_loss_function(type(inner)):
        _report(inner, "computes its loss without self.loss_function")
    elif own_loss is not ForCausalLMLoss and own_loss is not ForMaskedLMLoss:
        _report(inner, f"has the loss {own_loss!r}, which is not the default of a language model")
    else:
        _Patch(inner, own_loss is ForCausalLMLoss, skip_logits, *options).apply()
    return model


def unpatch(model: _Model) -> _Model:
    """Undoes `patch`. It does nothing to a model that is not patched."""
    own = getattr(vars(_transformer_in(model)).get("_loss_function"), "__self__", None)
    if isinstance(own, _Patch):
        own.remove()
    return model


def _transformer_in(model: nn.Module) -> Any:
    try:
        from transformers import PreTrainedModel
    except ImportError as error:
        raise ImportError("softmax_xent.hf needs transformers: pip install transformers") from error
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise TypeError(f"model must be or hold a transformers model, not {type(model).__name__}")


def _names_its_loss_function(model_class: type) -> bool:
    methods = (
        inspect.unwrap(method)
        for base in model_class.__mro__
        if base.__module__ != "transformers.modeling_utils"
        for method in vars(base).values()
        if inspect.isfunction(method)
    )
    return any("loss_function" in method.__code__.co_names for method in methods)


def _report(model: nn.Module, cause: str) -> None:
    warnings.warn(
        f"softmax_xent has no effect on this {type(model).__name__}: it {cause}", stacklevel=3
    )


# A pickled model names these two classes and their attributes.


class _Head(nn.Linear):
    defers = False  # only within a patched forward

    def forward(self, input: Tensor) -> Tensor:
        # A checkpoint around the head would run it again, outside that forward.
        may_rerun = not torch.compiler.is_compiling() and _guess.under_saved_tensor_hooks()
        are_plain = all(type(t) in (Tensor, nn.Parameter) for t in (input, self.weight))
        if self.defers and are_plain and torch.is_grad_enabled() and not may_rerun:
            return _deferred.linear(input, self.weight, self.bias)
        return super().forward(input)


class _Patch:
    """Stands in for the instance's `forward`, since PEFT calls that and so passes by any hook."""

    def __init__(
        self, model: Any, shifts: bool, skip_logits: bool, label_smoothing: float, z_loss: float
    ) -> None:
        self.model, self.shifts, self.skip_logits = model, shifts, skip_logits
        self.label_smoothing, self.z_loss = label_smoothing, z_loss
        self.replaced = {name: vars(model).get(name) for name in self._attributes()}
        self.awaits_first_loss = True
        names = list(inspect.signature(type(model).forward).parameters)[1:]
        self.place_of_labels = names.index("labels") if "labels" in names else len(names)

    def _attributes(self) -> dict[str, object]:
        return {
            "_loss_function": self.loss,
            "forward": self,
            "_replicate_for_data_parallel": self.replicate,
        }

    def apply(self) -> None:
        vars(self.model).update(self._attributes())
        self._find_head()

    def remove(self) -> None:
        # If something has wrapped the forward since, this stays beneath it and does nothing.
        self.skip_logits = self.awaits_first_loss = False
        attributes = vars(self.model)
        for name, ours in self._attributes().items():
            if attributes.get(name) == ours:
                del attributes[name]
                if self.replaced[name] is not None:
                    attributes[name] = self.replaced[name]
        for module in self.model.modules():
            if type(module) is _Head:
                vars(module).pop("defers", None)
                module.__class__ = nn.Linear  # type: ignore[assignment]

    def replicate(self) -> nn.Module:
        """DataParallel copies the attributes, so a replica would run the first GPU's model."""
        replica: nn.Module = type(self.model)._replicate_for_data_parallel(self.model)
        vars(replica).pop("forward")
        _Patch(replica, self.shifts, self.skip_logits, self.label_smoothing, self.z_loss).apply()
        return replica

    @property
    def __signature__(self) -> inspect.Signature:
        """Trainer and `generate` choose their arguments by it."""
        return inspect.signature(partial(type(self.model).forward, self.model))

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        model, place = self.model, self.place_of_labels
        forward = self.replaced["forward"] or partial(type(model).forward, model)
        if (arguments[place] if place < len(arguments) else keywords.get("labels")) is None:
            return forward(*arguments, **keywords)
        head = self._find_head() if model.training else None
        if head is None:
            output = forward(*arguments, **keywords)
        else:
            head.defers = True
            try:
                output = _without_deferred(forward(*arguments, **keywords))
            finally:
                head.defers = False
        if not torch.compiler.is_compiling() and self.awaits_first_loss:
            self.awaits_first_loss = False
            _report(model, "was given labels, and did not call self.loss_function")
        return output

    def _find_head(self) -> _Head | None:
        """At each call, since resizing the embedding or adding an adapter replaces the head."""
        head = self.model.get_output_embeddings() if self.skip_logits else None
        if type(head) is nn.Linear and not torch.compiler.is_compiling():
            head.__class__ = _Head
        # Whatever wraps or hooks a head may change its output, or free its weight after the call.
        if type(head) is not _Head or head._forward_hooks or head._forward_pre_hooks:
            return None
        is_watched = head._backward_hooks or head._backward_pre_hooks or "forward" in vars(head)
        return None if is_watched else head

    def loss(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | float | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **unknown: object,
    ) -> Any:
        self.awaits_first_loss = False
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
            isinstance(logits, _Deferred)
            and not logits.source.is_real
            and logits.shape[-1] == vocab_size
        ):
            source, (_, scale, cap) = logits.source, logits.meaning
            source.went_to_loss = True
            with source.autocast():
                loss = linear_cross_entropy(
                    source.hidden.flatten(0, -2), source.weight, labels,
                    linear_bias=source.bias, logit_scale=scale, softcap=cap, **options,
                )  # fmt: skip
        else:
            loss = cross_entropy(logits.reshape(-1, vocab_size), labels, **options)
        # DataParallel's count has axes, and dividing by it would give them to the loss.
        return loss.reshape(count.shape) if isinstance(count, Tensor) and count.dim() else loss


def _without_deferred(output: Any) -> Any:
    def as_logits(value: Any) -> Any:
        skipped = (
            isinstance(value, _Deferred) and value.source.went_to_loss and not value.source.is_real
        )
        return None if skipped else as_other(value)

    def as_other(value: Any) -> Any:
        return tree_map_only(_Deferred, _Deferred.made_real, value)

    if isinstance(output, Mapping):
        fields = {
            name: (as_logits if name == "logits" else as_other)(value)
            for name, value in output.items()
        }
        return type(output)(**fields)
    return tuple(map(as_logits, output)) if type(output) is tuple else as_other(output)
