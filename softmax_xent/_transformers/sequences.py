"""Arranges a causal model's padded or packed batch, so that each sequence is scored as if alone.

Any causal model is right on a sequence that starts its row, however it counts positions and
whether or not it can mask. So padding moves to the end of its row. Packed sequences stay together
only in the models that are known to keep them apart, and otherwise each gets a row.
"""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from softmax_xent._deferred.tracing import warn
from softmax_xent._runtime import torch_private
from softmax_xent._transformers import keywords

# These mask their attention where position_ids restart, and mix tokens in no other way. Each has
# the first version of transformers in which that is known to hold.
MODEL_TYPES_THAT_PACK = {"qwen2_moe": (5, 0)} | dict.fromkeys([
    "cohere", "gemma", "gemma2", "gemma3_text", "gpt2", "granite", "llama", "mistral",
    "mixtral", "olmo2", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3",
], (4, 57))  # fmt: skip
# Inputs whose first two axes are those of the tokens, and inputs whose axes never are.
_PER_TOKEN = re.compile(
    r"input_ids|inputs_embeds|(cross_|image_)?attention_mask|(mm_)?token_type_ids|langs|seq_idx"
    r"|per_layer_inputs|image_embeds_position_mask|image_patches_indices"
)
_NOT_PER_TOKEN = re.compile(r"(pixel_|encoder_|qformer_|input_features).*|.*(grid_thw|sizes)")
_OF_PACKING = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"
_WORST_PADDING = 2  # warn if unpacking makes the batch more than this many times as large


class Arranged(NamedTuple):
    """A rearranged batch. The last two fields have the original batch's shape, (B, T)."""

    inputs: dict[str, Any]
    shape: tuple[int, ...]  # of the tokens in `inputs`
    # Whether a token of the same sequence predicts it; None if all are.
    is_predicted: Tensor | None = None
    # The flat index in `inputs` that predicts each token; None if none moved.
    predictors: Tensor | None = None


def arrange(wrapper: Any, model: Any, inputs: dict[str, Any], shape: torch.Size) -> Arranged:
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    given = [t for t in (mask, positions, *map(inputs.get, _OF_PACKING)) if isinstance(t, Tensor)]
    if not given or 0 in shape:
        return Arranged(inputs, shape)
    is_token = torch.ones(shape, dtype=torch.bool, device=given[0].device)
    if isinstance(mask, Tensor) and mask.dim() == 2:
        is_token = mask[:, -shape[1] :] != 0
    # A cache or a mask of the user's own making ties each token to its place. So does CPM-Ant,
    # which takes no mask, and needs its padding on the left.
    has_own_mask = mask is not None and getattr(mask, "shape", None) != shape
    if has_own_mask or keywords.caches_in(inputs):
        return _in_place(inputs, is_token)
    if model.config.model_type == "cpmant" and positions is None:
        return _in_place(inputs, is_token)

    is_moved = ~is_token & (is_token.flip(1).cumsum(1).flip(1) > 0)  # a token follows it
    order = is_moved.int().argsort(dim=1, stable=True)
    order = order + shape[1] * torch.arange(shape[0], device=order.device)[:, None]
    moved, unknown = _take(inputs, shape, order), _unknown_inputs(inputs, shape)
    is_token, is_moved = is_token.flatten()[order], is_moved.flatten()[order]
    starts = _starts(moved, is_token)
    is_packed = starts is not None and bool(starts.any())
    # A compiled call always rearranges, since checking for padding would break the graph.
    if not is_packed and (unknown or not torch.compiler.is_compiling()) and not is_moved.any():
        return Arranged(inputs, shape)
    if unknown:
        raise ValueError(
            f"{unknown[0]} may have a value for each token, so a batch with it must be padded on "
            "the right, and not packed"
        )

    is_first = torch.arange(shape[1], device=order.device).expand(shape) == 0
    places = torch.arange(shape.numel(), device=order.device).view(shape)
    new_shape: tuple[int, ...] = shape
    if starts is not None and is_packed:
        is_first = is_first | starts
        is_counted = _counts_from_0(moved.get("position_ids"), is_first, is_token)
        if is_counted and _keeps_sequences_apart(wrapper, model, shape[0]):
            # transformers looks for restarts only where there is neither a mask nor a cache.
            moved = moved | {"attention_mask": None, "use_cache": False}
        else:
            if is_counted:  # let the model number the positions, since some start at 2
                del moved["position_ids"]
            moved, places = _one_in_each_row(model, moved, is_first, is_token)
            new_shape = moved["attention_mask"].shape
    back = order.flatten().argsort().view(shape)
    is_predicted, predictors = ~(is_first | is_moved), (places - 1).clamp(min=0)
    return Arranged(moved, new_shape, is_predicted.flatten()[back], predictors.flatten()[back])


def _in_place(inputs: dict[str, Any], is_token: Tensor) -> Arranged:
    is_first = is_token & ~functional.pad(is_token[:, :-1], (1, 0), value=True)
    if (starts := _starts(inputs, is_token)) is not None:
        if getattr(inputs.get("attention_mask"), "ndim", 2) == 2 and starts.any():
            raise ValueError("a packed batch, whose position_ids restart, cannot have a cache")
        is_first |= starts
    return Arranged(inputs, is_token.shape, ~is_first)


def _starts(inputs: dict[str, Any], is_token: Tensor) -> Tensor | None:
    """Marks the tokens that begin a row's later sequences, if any input can tell."""
    positions, ends, indices = map(inputs.get, ("position_ids", "cu_seq_lens_q", "seq_idx"))
    if positions is None and ends is None and indices is None:
        return None
    starts = torch.zeros_like(is_token)
    if ends is not None:
        starts.view(-1)[ends[:-1].long()] = True
    if indices is not None:
        starts[:, 1:] |= indices.diff() != 0
    if positions is not None:
        restarts = (positions.diff() < 0) | (positions[..., 1:] == 0)
        starts[:, 1:] |= restarts.all(0) if restarts.dim() == 3 else restarts  # as with images
    return starts & is_token & functional.pad(is_token[:, :-1], (1, 0), value=False)


def _take(inputs: dict[str, Any], shape: torch.Size, places: Tensor) -> dict[str, Any]:
    """Returns the inputs with the tokens at these flat places."""
    taken = dict(inputs)
    for name, value in inputs.items():
        if name == "position_ids" and value is not None:
            whole = value.expand(*value.shape[:-2], *shape)
            taken[name] = whole.flatten(-2)[..., places.to(value.device)]
        elif isinstance(value, Tensor) and _is_per_token(name) and value.shape[:2] == shape:
            taken[name] = value.flatten(0, 1)[places.to(value.device)]
    return taken


@torch_private.constant_when_compiled
def _is_per_token(name: str) -> bool | None:
    """Whether the input of this name has a value for each token, or None if we do not know it."""
    if name == "position_ids" or _PER_TOKEN.fullmatch(name):
        return True
    return False if _NOT_PER_TOKEN.fullmatch(name) else None


def _unknown_inputs(inputs: dict[str, Any], shape: torch.Size) -> list[str]:
    fitting = [name for name, value in inputs.items() if getattr(value, "shape", ())[:2] == shape]
    return [name for name in fitting if _is_per_token(name) is None]


def _counts_from_0(positions: Tensor | None, is_first: Tensor, is_token: Tensor) -> bool:
    if positions is None or positions.dim() != 2:
        return False
    expected = (positions.roll(1, 1) + 1).masked_fill(is_first, 0)
    return bool(((positions == expected) | ~is_token).all())


def is_known_to_pack(model_type: str) -> bool:
    import transformers

    version = tuple(map(int, transformers.__version__.split(".")[:2]))
    return model_type in MODEL_TYPES_THAT_PACK and version >= MODEL_TYPES_THAT_PACK[model_type]


def _keeps_sequences_apart(wrapper: Any, model: Any, rows: int) -> bool:
    is_known = is_known_to_pack(model.config.model_type)
    if not is_known or not type(model.base_model).__module__.startswith("transformers."):
        return False
    # PEFT's prompt learning puts tokens in front, and drops position_ids.
    if any(hasattr(module, "prompt_encoder") for module in wrapper.modules()):
        return False
    attention = str(getattr(model.config, "_attn_implementation", None))
    return attention in ("eager", "sdpa", "flex_attention") or ("flash" in attention and rows == 1)


def _one_in_each_row(
    model: Any, inputs: dict[str, Any], is_first: Tensor, is_token: Tensor
) -> tuple[dict[str, Any], Tensor]:
    """Gives each sequence a row of its own. Returns the inputs, and each token's new flat index."""
    inputs = {name: value for name, value in inputs.items() if name not in _OF_PACKING}
    name = type(model).__name__
    for key, value in inputs.items():
        if isinstance(value, Tensor) and not _is_per_token(key):
            raise ValueError(f"a packed batch of a {name} cannot have {key}; pad it instead")
    shape, sequences = is_first.shape, is_first.flatten().cumsum(0) - 1
    firsts, lengths = is_first.flatten().nonzero(), sequences.bincount()[:, None]
    steps = torch.arange(int(lengths.max()), device=firsts.device)
    sources = firsts + steps.minimum(lengths - 1)
    if sources.numel() > _WORST_PADDING * shape.numel():
        warn(
            f"softmax_xent runs each packed sequence in a row of its own, since this {name} may "
            "not keep them apart. The padding costs time and memory; batch them by length instead."
        )
    mask = (steps < lengths) & is_token.flatten()[sources]
    offsets = torch.arange(shape.numel(), device=firsts.device) - firsts[sequences, 0]
    rows = _take(inputs, shape, sources) | {"attention_mask": mask.long()}
    return rows, (sequences * len(steps) + offsets).view(shape)
