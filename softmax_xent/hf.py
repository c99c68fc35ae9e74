"""Gives a Hugging Face `transformers` model this loss. The model keeps its own forward."""

import inspect
from typing import Any, TypeVar

from torch import nn

from softmax_xent._cross_entropy.checks import check_loss_constants as _check_loss_constants
from softmax_xent._runtime.checks import check_flags as _check_flags
from softmax_xent._transformers import patch as _patch

# Pickled models name these five as attributes of this module.
from softmax_xent._transformers.head import _Head  # noqa: F401
from softmax_xent._transformers.loss import _Loss
from softmax_xent._transformers.migration import _Patch  # noqa: F401
from softmax_xent._transformers.patch import _forward, _new_model  # noqa: F401

__all__ = ["patch", "unpatch"]

_Model = TypeVar("_Model", bound=nn.Module)


def patch(
    model: _Model, *, skip_logits: bool = True, label_smoothing: float = 0.0, z_loss: float = 0.0
) -> _Model:
    """Makes a transformers language model compute its loss with this package, in place.

    It changes only this one instance, and warns if the model would not use the new loss.

    Args:
        model: A transformers model. It may be wrapped by PEFT, DDP or `torch.compile`.
        skip_logits: In training with labels, fuses the head with the loss and makes no logits,
            where the head allows it. The output's `logits` is then None.
        label_smoothing: The share of each label that is spread evenly over all classes.
        z_loss: Adds z_loss·logsumexp(logits)² to each token's loss.

    Returns:
        `model` itself.

    Raises:
        TypeError: `model` neither is nor holds a transformers model.
        ImportError: transformers is not installed.
    """
    inner = _transformer_in(model)
    from transformers.loss.loss_utils import ForCausalLMLoss, ForMaskedLMLoss

    _check_flags(skip_logits=skip_logits)
    options = _check_loss_constants(label_smoothing, z_loss)
    unpatch(inner)
    own_loss = inner.loss_function
    if not _names_its_loss_function(type(inner)):
        _patch.report_no_effect(inner, "computes its loss without self.loss_function")
    elif own_loss is not ForCausalLMLoss and own_loss is not ForMaskedLMLoss:
        cause = f"has the loss {own_loss!r}, which is not the default of a language model"
        _patch.report_no_effect(inner, cause)
    else:
        _patch.apply(inner, _Loss(own_loss is ForCausalLMLoss, skip_logits, *options))
    return model


def unpatch(model: _Model) -> _Model:
    """Gives `model` its own loss back, in place, and returns it. An unpatched model stays as it is.

    Raises:
        TypeError: `model` neither is nor holds a transformers model.
    """
    _patch.remove(_transformer_in(model))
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
