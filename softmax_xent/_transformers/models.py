"""Finds the transformers model within a wrapper, and tells what kind of model it is."""

import inspect
from typing import Any

from torch import nn


def _named_models_in(wrapper: nn.Module, argument: str = "model") -> list[tuple[str, Any]]:
    """Returns the outermost transformers models that `wrapper` is or holds, with their paths."""
    try:
        from transformers import PreTrainedModel
    except ImportError as error:
        raise ImportError("softmax_xent.hf needs transformers: pip install transformers") from error

    def walk(path: str, module: nn.Module) -> list[tuple[str, Any]]:
        if isinstance(module, PreTrainedModel):
            return [(path, module)]
        children = module.named_children()
        return [found for name, child in children for found in walk(f"{path}.{name}", child)]

    found: list[tuple[str, Any]] = []
    for path, model in walk(argument, wrapper) if isinstance(wrapper, nn.Module) else ():
        if not any(model is other for _, other in found):
            found.append((path, model))
    if not found:
        kind = type(wrapper).__name__
        raise TypeError(f"{argument} must be or hold a transformers model, not {kind}")
    return found


def language_model_in(wrapper: nn.Module, argument: str = "model") -> tuple[Any, str, bool]:
    """Returns the first language model, or else the first model. If there are several models, it
    also returns a sentence that says so, and whether that choice was a guess."""
    found = _named_models_in(wrapper, argument)
    if len(found) == 1:
        return found[0][1], "", False
    with_head = [pair for pair in found if pair[1].get_output_embeddings() is not None]
    listed = ", ".join(f"{path} ({type(model).__name__})" for path, model in found)
    sentence = f"this {type(wrapper).__name__} holds several transformers models: {listed}"
    return (with_head or found)[0][1], sentence, len(with_head) != 1


def path_of(model: nn.Module, wrapper: nn.Module) -> str:
    return next(path for path, other in _named_models_in(wrapper) if other is model)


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
    if any(name.endswith(("ForMaskedLM", "ForPreTraining")) for name in names):
        return False
    # XLM's and Flaubert's one class is of either kind.
    is_either = any(name.endswith("WithLMHeadModel") for name in names)
    return bool(getattr(model.config, "causal", True)) if is_either else True
