"""Checks the keywords that are passed on to a model, which ignores any that it does not know."""

import inspect
from typing import Any

from torch import nn

# What a model takes through its `**kwargs`. Tokenizers may give token_type_ids to any model.
_OF_ANY_MODEL = (
    "output_hidden_states", "output_attentions", "output_router_logits", "return_dict", "use_cache",
    "past_key_values", "cache_position", "position_ids", "token_type_ids", "is_causal", "seq_idx",
    "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "adapter_names",
    "attention_mask", "input_ids",
)  # fmt: skip
# These only concern the model's own loss, which is not used.
_REMEDIES = {
    "mask": "give the positions that do not count the label -100",
    "reduction": "reduce the result of hf.log_probs, or pass normalizer=1 for a summed divergence",
    "shift_labels": "pass the labels unshifted, as labels",
    "num_items_in_batch": "divide by it, or give it to hf.distillation_loss as normalizer",
    "ignore_index": "use the label -100",
}
_CACHES = "past_key_values", "cache", "cache_params", "mems", "state", "past_buckets_states"


def check(wrapper: nn.Module, model: nn.Module, inputs: dict[str, Any]) -> None:
    for name in inputs:
        if name in _REMEDIES:
            raise TypeError(f"{name} would go to the model and have no effect; {_REMEDIES[name]}")
        if name in _OF_ANY_MODEL or _takes(model, name):
            continue
        # A wrapper may take it, or a part to which the model passes its keywords on.
        if not any(_takes(module, name) for module in wrapper.modules()):
            raise TypeError(f"{name} is no input of this {type(model).__name__}, which ignores it")


def caches_in(inputs: dict[str, Any]) -> list[str]:
    return [name for name in _CACHES if inputs.get(name) is not None]


def _takes(module: nn.Module, name: str) -> bool:
    """Whether the module's forward names this parameter. torch's own layers do not count, since a
    model passes them no keywords."""
    forward = type(module).forward
    is_layer = forward.__module__.startswith("torch.")
    return not is_layer and name in inspect.signature(forward).parameters
