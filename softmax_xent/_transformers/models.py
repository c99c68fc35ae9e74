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

    def walk(path: str, module: nn.Module) -> None:
        if not isinstance(module, PreTrainedModel):
            for name, child in module.named_children():
                walk(f"{path}.{name}", child)
        elif not any(module is other for other in found.values()):
            found[path] = module

    if isinstance(wrapper, nn.Module):
        walk(argument, wrapper)
    if not found:
        kind = type(wrapper).__name__
        raise TypeError(f"{argument} must be or hold a transformers model, not {kind}")
    return found


def candidates(found: dict[str, Any]) -> list[str]:
    """Returns the paths of the language models, or of all the models if none has a head."""
    with_head = [path for path, model in found.items() if model.get_output_embeddings() is not None]
    return with_head or list(found)


def listed(found: dict[str, Any]) -> str:
    return ", ".join(f"{path} ({type(model).__name__})" for path, model in found.items())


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


def is_causal(model: Any) -> bool:
    """Whether each position's logits are for the next token."""
    if model.config.is_encoder_decoder:
        return False
    names = [base.__name__ for base in type(model).__mro__]
    # XLNet predicts each position's own token, in any order.
    if any(name.endswith(("ForMaskedLM", "ForPreTraining", "XLNetLMHeadModel")) for name in names):
        return False
    # XLM's and Flaubert's one class is of either kind.
    is_either = any(name.endswith("WithLMHeadModel") for name in names)
    return bool(getattr(model.config, "causal", True)) if is_either else True
