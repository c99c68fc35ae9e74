"""Finds the transformers model within a wrapper, and tells what kind of model it is."""

import inspect
from typing import Any

from torch import nn


def models_in(wrapper: nn.Module, argument: str = "model") -> dict[str, Any]:
    """Returns the outermost transformers models that `wrapper` is or holds, by their paths."""
    try:
        from transformers.modeling_utils import PreTrainedModel
    except ImportError as error:
        raise ImportError("softmax_xent.hf needs transformers: pip install transformers") from error
    found: dict[str, Any] = {}
    waiting = [(argument, wrapper)] if isinstance(wrapper, nn.Module) else []
    while waiting:
        path, module = waiting.pop()
        if not isinstance(module, PreTrainedModel):
            waiting += [(f"{path}.{name}", child) for name, child in module.named_children()][::-1]
        elif not any(module is other for other in found.values()):
            found[path] = module
    if not found:
        kind = type(wrapper).__name__
        raise TypeError(f"{argument} must be or hold a transformers model, not {kind}")
    return found


def language_model_in(wrapper: nn.Module, argument: str = "model") -> Any:
    """Returns the one model that has a head, or else the only model."""
    found = models_in(wrapper, argument)
    with_head = {path: m for path, m in found.items() if m.get_output_embeddings() is not None}
    model, *others = (with_head or found).values()
    if others:
        listed = ", ".join(
            f"{path} ({type(m).__name__})" for path, m in (with_head or found).items()
        )
        raise ValueError(f"{argument} must hold one language model, not {listed}; pass one of them")
    return model


def names_in_code(model_class: type) -> set[str]:
    """Returns the globals and attributes that the methods of a model's own classes name."""
    methods = (
        inspect.unwrap(method)
        for base in model_class.__mro__
        if base.__module__ != "transformers.modeling_utils"
        for method in vars(base).values()
        if inspect.isfunction(method)
    )
    return {name for method in methods for name in method.__code__.co_names}


def is_encoder_decoder(model: Any) -> bool:
    """Also checks the text config, since a vision-language model may say so only there."""
    configs = model.config, getattr(model.config, "text_config", None)
    return any(getattr(config, "is_encoder_decoder", False) for config in configs)


def is_causal(model: Any) -> bool:
    """Whether each position's logits are for the next token."""
    if is_encoder_decoder(model):
        return False
    names = [base.__name__ for base in type(model).__mro__]
    # XLNet predicts each position's own token, in any order.
    if any(name.endswith(("ForMaskedLM", "ForPreTraining", "XLNetLMHeadModel")) for name in names):
        return False
    # XLM and Flaubert have one class for both causal and masked models.
    is_either = any(name.endswith("WithLMHeadModel") for name in names)
    return bool(getattr(model.config, "causal", True)) if is_either else True
