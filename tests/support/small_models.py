"""Builds the language models of the installed transformers small, with random weights."""

import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.auto import modeling_auto

VOCABULARY = 211
MOST_PARAMETERS = 120_000_000
_KINDS = "CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT"

# The most that a config's number may be, by a pattern for its name. No other size depends on these.
_LIMITS = {
    r"(.*_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"(num_|n_)?(hidden_|encoder_|decoder_)?layers|n_layer|depth|num_blocks": 2,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|d_ff|d_inner|dff|mlp_dim)(_mlp)?": 32,
    r"(num|n|moe_num|zero)_(local_|routed_)?experts?(_num)?": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|top_k_experts|moe_k": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"max_position_embeddings|n_positions|max_seq_len": 512,
    r"max_source_positions": 64,
}
_WIDTH = (
    r"(.*_)?hidden_size|d_model|n_embd|dim|emb_dim|embed_dim|embedding_size|word_embed_proj_dim"
)
_HEADS = r"(num_|encoder_|decoder_)?(attention_|key_value_|kv_)?heads|n_heads?"
_HEAD_WIDTH = r"head_dim|d_kv|d_head|rotary_dim"
# Tried in turn, since some models have sizes of no common name that must fit the widths.
_WIDTHS = {_WIDTH: 64, _HEADS: 2, _HEAD_WIDTH: 32}, {_WIDTH: 256, _HEADS: 2, _HEAD_WIDTH: 128}, {}
# Some configs have no default for these.
_NEEDED = "vocab_size", "head_dim", "num_key_value_heads", "num_experts_per_tok"


def class_names() -> list[str]:
    mappings = (getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES") for kind in _KINDS)
    return sorted({name for mapping in mappings for name in mapping.values()})


def _shrunk(settings: dict[str, Any], limits: dict[str, int]) -> dict[str, Any]:
    result = {name: value for name, value in settings.items() if name != "per_layer_config"}
    layers = settings.get("num_hidden_layers")
    token_ids = iter(range(VOCABULARY - 1, 0, -1))
    for name, value in settings.items():
        limit = next((limits[key] for key in limits if re.fullmatch(key, name)), None)
        if isinstance(value, dict) and name in result and all(type(key) is str for key in value):
            result[name] = _shrunk(value, limits)
        elif re.fullmatch(r".*(token|bos|eos|pad)_(id|index)", name) and value is not None:
            result[name] = value if isinstance(value, int) and value < 3 else next(token_ids)
        elif isinstance(value, list) and len(value) == layers:
            # A hybrid model keeps two kinds of layer.
            result[name] = [value[0], next((v for v in value if v != value[0]), value[0])]
        elif limit and type(value) is int:
            result[name] = min(value, limit)
        elif limit and value is None and name in _NEEDED:
            result[name] = limit
        elif name == "use_cache":
            result[name] = False
    return result


def inputs_for(model: Any) -> dict[str, Tensor]:
    """Text, with sound or an image where the model needs one. Some labels are ignored."""
    tokens = torch.randint(3, VOCABULARY // 2, (2, 8))
    labels = tokens.roll(1, 0)
    labels[0, -3:] = -100
    config, name = model.config, model.main_input_name
    if name == "input_features" and hasattr(config, "num_mel_bins"):
        sound = torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions)
        return {name: sound, "labels": labels}
    if name == "input_values":
        return {name: torch.randn(2, 2000), "labels": labels}
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": labels}
    if name == "pixel_values" and hasattr(config, "vision_config"):
        side = config.vision_config.image_size
        inputs[name] = torch.randn(2, 3, side, side)
    return inputs


def _configs(model_class: Any) -> Iterator[Any]:
    defaults = model_class.config_class().to_dict()
    for widths in _WIDTHS:
        settings = _shrunk(defaults, _LIMITS | widths)
        if settings.get("is_encoder_decoder"):
            for name in "pad_token_id", "decoder_start_token_id":
                settings[name] = settings.get(name) or 0
        yield settings


def build(class_name: str) -> tuple[Any, dict[str, Tensor]]:
    """Returns a model in training mode, and inputs that give it a loss.

    Raises:
        Exception: The last error of transformers, if no small config gives a model that trains.
    """
    model_class, errors = getattr(transformers, class_name), []
    for settings in _configs(model_class):
        try:
            return _tried(model_class, settings)
        except Exception as error:
            errors.append(error)
    raise errors[0]


def _tried(model_class: Any, settings: dict[str, Any]) -> tuple[Any, dict[str, Tensor]]:
    config = model_class.config_class.from_dict(settings)
    with torch.device("meta"):
        if (count := model_class(config).num_parameters()) > MOST_PARAMETERS:
            raise ValueError(f"it still has {count} parameters")
    torch.manual_seed(0)
    model = model_class(config).float().train()
    inputs = inputs_for(model)
    loss = model(**inputs).loss
    loss.backward()
    if not all(
        t.isfinite().all() for t in (loss, *(p.grad for p in model.parameters())) if t is not None
    ):
        raise ValueError("its own loss or gradient is not finite")
    model.zero_grad()
    return model, inputs
