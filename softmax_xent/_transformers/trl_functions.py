"""Our forms of the two private functions from which TRL's trainers take their numbers.

Each takes the parameters of TRL's by their names, and has its conventions for the results.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from softmax_xent._cross_entropy.linear_functional import linear_cross_entropy
from softmax_xent._deferred.formula import Layer
from softmax_xent._distillation.functional import linear_distillation_loss
from softmax_xent._linear.checks import gemm_dtype
from softmax_xent._linear.gemm_fp8 import warn_unserved
from softmax_xent._linear.layer import Budget
from softmax_xent._log_probs.functional import linear_log_probs
from softmax_xent._runtime import paths

OPTIONAL_OUTPUTS = "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"
_PADDING = -1  # in TRL's lists of ids
# The sizes of TRL's own tiles. Its divergence holds two, each with 32768 float32 in a row.
_TILE_ROWS, _DIVERGENCE_ROW_BYTES = 4096, 2 * 32768 * 4

# The keywords of `trl.enable`.
options: dict[str, Any] = {}


class Unserved(Exception):
    """Says why a call must go to TRL's own function. It is raised before any work is done."""


def log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None = None,
    logit_scale: float = 1.0,
    outputs: tuple[str, ...] = OPTIONAL_OUTPUTS,
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
    vocab_size: int | None = None,
) -> tuple[Tensor | None, ...]:
    """Returns the targets' log-probabilities, each optional output, and those of `score_ids`."""
    cap = final_logit_softcapping
    _check_numbers(temperature=temperature, logit_scale=logit_scale, softcap=cap)
    if unknown := set(outputs) - {"log_probs", *OPTIONAL_OUTPUTS}:
        raise Unserved(f"it asks for {sorted(unknown)}")
    layer = hidden, weight, bias = _layer(hidden, weight, bias)
    classes = None if vocab_size is None else min(vocab_size, len(weight))
    row_bytes = chunk_size * gemm_dtype(hidden).itemsize
    # TRL has already dropped the rows that do not count.
    keywords: dict[str, Any] = options | {
        "linear_bias": bias, "logit_scale": logit_scale, "softcap": cap, "skip_ignored": False,
        "num_classes": classes, "memory_limit": _memory_limit(len(hidden), row_bytes, weight),
    }  # fmt: skip
    score = functools.partial(
        linear_log_probs, hidden, weight, temperature=temperature, ignore_index=_PADDING, **keywords
    )
    wants_stats = not {"entropy", "log_sum_sq_probs", "is_top1"}.isdisjoint(outputs)
    stats: Any = None
    if support_ids is None:
        ids = targets if score_ids is None else torch.cat([targets.unsqueeze(1), score_ids], 1)
        result = score(ids, return_stats=wants_stats)
        chosen, stats = result if wants_stats else (result, None)
        chosen, scores = (chosen, None) if score_ids is None else (chosen[:, 0], chosen[:, 1:])
    else:
        within = functools.partial(score, support=support_ids, fp8_backward=False)
        chosen = within(targets)
        scores = None if score_ids is None else _scores_within(within, score_ids, support_ids)
        # TRL's stats cover all classes, even with a support.
        if wants_stats:
            stats = score(targets, return_stats=True)[1]

    extras = dict.fromkeys(OPTIONAL_OUTPUTS)
    if "entropy" in outputs:
        extras["entropy"] = stats.entropy
    if "is_top1" in outputs:
        extras["is_top1"] = stats.argmax == targets
    with torch.no_grad():
        if "log_sum_sq_probs" in outputs:  # the squares are the terms at half the temperature
            keywords |= {"temperature": temperature / 2, "return_stats": True}
            squares = linear_log_probs(hidden, weight, targets, **keywords)[1]
            extras["log_sum_sq_probs"] = squares.logsumexp - 2 * stats.logsumexp
        if "mean_logits" in outputs:
            means = _mean_logits(layer, classes, targets, logit_scale, cap)
            extras["mean_logits"] = means / temperature
    return chosen, *extras.values(), scores


def _scores_within(within: Callable[[Tensor], Any], ids: Tensor, support: Tensor) -> Tensor:
    """Returns the ids' log-probabilities under a support. TRL normalises by the support's sum
    alone, whereas our support also includes the ids, so those outside it need a correction."""
    # One more id, known to be in the support.
    ids = torch.cat([ids, support.amax(1, keepdim=True)], 1)
    is_inside = (ids[:, :, None] == support[:, None]).any(2) | (ids == _PADDING)
    inside, joined = within(ids.where(is_inside, _PADDING)), within(ids)
    scores: Tensor = inside.where(is_inside, joined + (inside - joined)[:, -1:])
    return scores[:, :-1]


def _mean_logits(
    layer: Layer, classes: int | None, targets: Tensor, scale: float, cap: float | None
) -> Tensor:
    hidden, weight, bias = layer
    weight, bias = weight[:classes], None if bias is None else bias[:classes]
    if cap is None:
        means = (hidden.float() * weight.mean(0, dtype=torch.float32)).sum(1)
        return scale * (means if bias is None else means + bias.mean(dtype=torch.float32))
    # A wholly smoothed loss is the logsumexp less the mean logit.
    losses, stats = linear_cross_entropy(
        hidden, weight, targets, linear_bias=bias, reduction="none", label_smoothing=1.0,
        logit_scale=scale, softcap=cap, loss_dtype=torch.float32, return_stats=True,
        skip_ignored=False,
    )  # fmt: skip
    return stats.logsumexp - losses


def divergence(
    student_hidden_states: Tensor,
    teacher_hidden_states: Tensor,
    student_lm_head_weight: Tensor,
    teacher_lm_head_weight: Tensor,
    completion_mask: Tensor,
    beta: float,
    num_items_in_batch: Tensor | int | None = None,
    student_lm_head_bias: Tensor | None = None,
    teacher_lm_head_bias: Tensor | None = None,
    student_logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    student_final_logit_softcapping: float | None = None,
    teacher_final_logit_softcapping: float | None = None,
    temperature: float = 1.0,
    vocab_size: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the loss, the sum of the student's entropies, and the number of rows that count."""
    transforms: dict[str, Any] = {
        "temperature": temperature,
        "logit_scale": student_logit_scale,
        "softcap": student_final_logit_softcapping,
        "teacher_logit_scale": teacher_logit_scale,
        "teacher_softcap": teacher_final_logit_softcapping,
    }
    _check_numbers(**transforms)
    if not 0 <= beta <= 1:
        raise Unserved(f"beta is {beta}")
    if options.get("fp8_backward"):
        warn_unserved("a divergence's target is a distribution")
    of_student = _gathered(student_lm_head_weight), _gathered(student_lm_head_bias)
    of_teacher = _gathered(teacher_lm_head_weight), _gathered(teacher_lm_head_bias)
    hidden, weight, bias = _layer(student_hidden_states, *of_student)
    *teacher, teacher_bias = _layer(teacher_hidden_states, *of_teacher)
    classes = None if vocab_size is None else min(vocab_size, len(weight))
    mask = completion_mask.to(hidden.device) != 0
    count = mask.sum()
    normalizer = count.clamp(min=1) if num_items_in_batch is None else num_items_in_batch
    loss, stats = linear_distillation_loss(
        hidden, weight, *teacher, linear_bias=bias, teacher_bias=teacher_bias, beta=beta,
        mask=mask, normalizer=normalizer, return_stats=True, num_classes=classes,
        memory_limit=_memory_limit(mask.numel(), _DIVERGENCE_ROW_BYTES, weight), **transforms,
    )  # fmt: skip
    return loss, stats.entropy.detach().sum(), count


def _memory_limit(rows: int, row_bytes: int, weight: Tensor) -> Any:
    """Returns the user's limit, or else TRL's own workspace: its tile, and float32 sums for a
    16-bit weight."""
    if (given := options.get("memory_limit")) is not None:
        return given
    has_sums = weight.requires_grad and torch.is_grad_enabled() and weight.itemsize == 2
    return Budget(min(rows, _TILE_ROWS) * row_bytes + 4 * weight.numel() * has_sums)


def _gathered(parameter: Any) -> Any:
    """Gathers a head that FSDP2 has left sharded. Each rank has its own batch, so the gradient must
    be averaged. A plain `full_tensor` would keep only this rank's."""
    if not paths.is_dtensor(parameter):
        return parameter
    from torch.distributed.tensor import Partial  # slow to import

    return parameter.full_tensor(grad_placements=[Partial("avg")] * parameter.device_mesh.ndim)


def _layer(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Layer:
    """Casts the layer as TRL does: to the hidden states' dtype, or to autocast's."""
    for tensor in hidden, weight, bias:
        if hasattr(tensor, "ds_id"):
            raise Unserved("DeepSpeed's ZeRO-3 has partitioned the head")
        if tensor is not None and not torch.compiler.is_compiling() and not paths.is_plain(tensor):
            raise Unserved(f"the head holds a {type(tensor).__name__}")
    if not (hidden.is_cuda or hidden.is_cpu) or hidden.dtype == torch.float64:
        raise Unserved(f"the hidden states are {hidden.dtype} on {hidden.device}")
    dtype = gemm_dtype(hidden)
    weight = weight if gemm_dtype(weight) == dtype else weight.to(dtype)
    return hidden, weight, bias if bias is None or gemm_dtype(bias) == dtype else bias.to(dtype)


def _check_numbers(**numbers: float | None) -> None:
    for name, number in numbers.items():
        if number is not None and not 0 < number < math.inf:
            raise Unserved(f"{name} is {number}")
