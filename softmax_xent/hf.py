"""This package's losses for a Hugging Face `transformers` model, which keeps its own forward."""

import warnings
from typing import Any, Literal, TypeVar, overload

from torch import Tensor, nn, return_types

from softmax_xent._cross_entropy.checks import check_loss_constants as _check_loss_constants
from softmax_xent._deferred.fusion import fusion_of as _fusion_of
from softmax_xent._linear.checks import check_memory_options as _check_memory_options
from softmax_xent._linear.gemm_fp8 import warn_unserved as _warn_unserved
from softmax_xent._migrations.patched_models import _Head, _Patch  # noqa: F401, for pickles
from softmax_xent._stats import RowStats
from softmax_xent._stats import with_stats as _with_stats
from softmax_xent._transformers import models as _models
from softmax_xent._transformers import notices as _notices
from softmax_xent._transformers import patch as _patch
from softmax_xent._transformers import scoring as _scoring

# Pickled models name these as attributes of this module.
from softmax_xent._transformers.forward import _forward  # noqa: F401
from softmax_xent._transformers.head import _mark_input  # noqa: F401
from softmax_xent._transformers.loss import _Loss  # noqa: F401
from softmax_xent._transformers.notices import _BackboneHook  # noqa: F401
from softmax_xent._transformers.patch import _new_model  # noqa: F401

__all__ = ["distillation_loss", "explain", "log_probs", "patch", "top_log_probs", "unpatch"]

_Model = TypeVar("_Model", bound=nn.Module)


def patch(
    model: _Model,
    *,
    skip_logits: bool | Literal["always"] = True,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    memory_limit: int | None = None,
    fp8_backward: bool = False,
) -> _Model:
    """Makes a transformers language model compute its loss with this package, in place.

    It changes only this one instance. Where the model or its trainer passes it by, it warns once.
    If that would lose `label_smoothing` or `z_loss`, the call or its backward raises RuntimeError.

    Args:
        model: A causal, masked or sequence-to-sequence language model. It may be wrapped by PEFT,
            DDP, FSDP2 or `torch.compile`.
        skip_logits: In training with labels, fuses the head with the loss and makes no logits,
            where the head allows it. The output's `logits` is then None. `"always"` does so
            whenever there are labels, in evaluation too.
        label_smoothing: The share of each label that is spread evenly over all classes.
        z_loss: Adds z_loss·logsumexp(logits)² to each token's loss.
        memory_limit: The most bytes of workspace, as in `linear_cross_entropy`.
        fp8_backward: As in `linear_cross_entropy`, wherever the logits are skipped.

    Returns:
        `model` itself.

    Raises:
        TypeError: `model` neither is nor holds a transformers model.
        ValueError: `model` holds several language models, its head is fused, or the options cannot
            reach its loss.
        ImportError: transformers is not installed.
    """
    inner = _models.language_model_in(model)
    if not isinstance(skip_logits, bool) and skip_logits != "always":
        raise TypeError(f'skip_logits must be a bool or "always", not {skip_logits!r}')
    if (head := inner.get_output_embeddings()) is not None and any(map(_fusion_of, head.modules())):
        raise ValueError("model's head is fused; call softmax_xent.unfuse on it first")
    constants = _check_loss_constants(label_smoothing, z_loss)
    options = *constants, _check_limit(memory_limit, fp8_backward), fp8_backward
    if fp8_backward and not skip_logits:
        _warn_unserved("skip_logits is False")
    if cause := _patch.why_no_effect(inner):
        message = _notices.no_effect(type(inner).__name__, cause)
        if any(constants):
            raise ValueError(f"label_smoothing and z_loss cannot reach the loss. {message}")
        warnings.warn(message, stacklevel=2)
    _patch.remove(inner)
    if not cause:
        _patch.apply(inner, _patch.loss_for(inner, skip_logits, *options))
    return model


def unpatch(model: _Model) -> _Model:
    """Gives `model` its own loss back, in place, and returns it. An unpatched model stays as it is.

    Raises:
        TypeError: `model` neither is nor holds a transformers model.
    """
    for inner in _models.models_in(model).values():
        _patch.remove(inner)
    return model


def explain(model: nn.Module) -> str:
    """Says whether the last call of a patched model with labels skipped its logits, or why not.

    Raises:
        TypeError: `model` neither is nor holds a transformers model.
    """
    for inner in _models.models_in(model).values():
        if (loss := getattr(inner, "_softmax_xent_loss", None)) is not None:
            unused = f"This {type(inner).__name__} is patched, but has had no labels yet."
            return str(loss.explanation or unused)
    return f"This {type(model).__name__} is not patched, so its forward makes its logits."


@overload
def log_probs(
    model: nn.Module, *, return_stats: Literal[False] = ..., **keywords: Any
) -> Tensor: ...
@overload
def log_probs(
    model: nn.Module, *, return_stats: Literal[True], **keywords: Any
) -> tuple[Tensor, RowStats]: ...
@overload
def log_probs(model: nn.Module, *, return_stats: bool, **keywords: Any) -> Any: ...
def log_probs(
    model: nn.Module,
    *,
    labels: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    return_stats: bool = False,
    memory_limit: int | None = None,
    fp8_backward: bool = False,
    append_rest: bool = False,
    support: Tensor | None = None,
    **inputs: Any,
) -> Any:
    """Runs `model(**inputs)`, and returns each label's log-probability under the model's logits.

    It needs no `patch`, and leaves the model as it was. It warns if it has to make the logits. A
    causal model scores each sequence of a padded or packed batch as if it were alone.

    Args:
        model: A transformers language model, which may be wrapped as for `patch`.
        labels: Token ids of shape (B, T) or (B, T, K), with −100 where none counts. By default
            they are `input_ids`, less the padding that `attention_mask` marks.
        temperature: Divides the model's logits. A tensor must broadcast to the result.
        return_stats: Also returns the tempered softmax's logsumexp, entropy and argmax.
        memory_limit: The most bytes of workspace, as in `linear_cross_entropy`.
        fp8_backward: As in `linear_cross_entropy`, if the logits are skipped.
        append_rest: Ends each position's results with that of all the other tokens.
        support: Token ids of shape (B, T, K), padded with −100 and unshifted as the labels are.
            Each position's softmax is then over these and its labels alone.
        **inputs: The model's own inputs.

    Returns:
        Float32 log-probabilities, with 0 for an ignored label. A causal model's labels are shifted,
        which gives the shape (B, T−1), and other models give (B, T). With `return_stats`, the pair
        of them and a `RowStats`.

    Raises:
        ValueError: The labels are missing or do not fit the inputs.
        TypeError: The model would ignore one of `inputs`.
    """
    task = _scoring.Task("model", model, labels, inputs, takes_ids=True)
    of_head = {
        "memory_limit": _check_limit(memory_limit, fp8_backward),
        "fp8_backward": fp8_backward,
    }
    options = {"temperature": temperature, "return_stats": return_stats, "append_rest": append_rest}
    return _with_stats(_scoring.model_log_probs(task, of_head, support, **options))


def top_log_probs(
    model: nn.Module,
    k: int,
    *,
    labels: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    append_rest: bool = False,
    memory_limit: int | None = None,
    **inputs: Any,
) -> return_types.topk:
    """Runs `model(**inputs)` under `no_grad`, and returns the k likeliest tokens at each position.

    Args:
        model: A transformers language model, which may be wrapped as for `patch`.
        k: How many tokens to return, from 1 to 1024.
        labels: As in `log_probs`, of shape (B, T). Only whether a label is −100 matters.
        temperature: Divides the model's logits.
        append_rest: Ends `values` with the log-probability of all the other tokens.
        memory_limit: The most bytes of workspace, as in `linear_cross_entropy`.
        **inputs: The model's own inputs.

    Returns:
        The named pair `(values, indices)` of `softmax_xent.top_log_probs`, for the positions that
        `log_probs` scores. Where a label is ignored, the values are 0 and the indices −100.

    Raises:
        ValueError: As in `log_probs`, or `k` is out of range.
    """
    task = _scoring.Task("model", model, labels, inputs)
    of_head = {"memory_limit": _check_limit(memory_limit)}
    options = {"temperature": temperature, "append_rest": append_rest}
    values, indices = _scoring.model_top_log_probs(task, k, of_head, **options)
    return return_types.topk((values, indices))


def distillation_loss(
    student: nn.Module,
    teacher: nn.Module,
    *,
    labels: Tensor | None = None,
    beta: float = 0.0,
    temperature: float = 1.0,
    normalizer: float | Tensor | None = None,
    num_classes: int | None = None,
    memory_limit: int | None = None,
    **inputs: Any,
) -> Tensor:
    """Runs both models on `inputs`, and returns their mean divergence at the labelled positions.

    The teacher runs under `no_grad`, in whichever of training and evaluation mode it is in.

    Args:
        student: A transformers language model, which may be wrapped as for `patch`.
        teacher: Another one, with the same classes.
        labels: As in `log_probs`. Only whether a label is −100 matters to the loss.
        beta: 0 for the forward KL, 1 for the reverse KL, and between them the generalised JSD.
        temperature: Divides both models' logits.
        normalizer: Replaces the mean's denominator.
        num_classes: Only this many of the first classes count, in heads that are padded.
        memory_limit: The most bytes of workspace, as in `linear_distillation_loss`.
        **inputs: The inputs of both models, which cannot share a cache.

    Raises:
        ValueError: As in `log_probs`, or the models' class counts differ.
    """
    return _scoring.model_divergence(
        _scoring.Task("student", student, labels, inputs),
        _scoring.Task("teacher", teacher, labels, inputs),
        _check_limit(memory_limit), beta=beta, temperature=temperature, normalizer=normalizer,
        num_classes=num_classes,
    )  # fmt: skip


def _check_limit(memory_limit: int | None, fp8_backward: bool = False) -> int | None:
    return _check_memory_options(memory_limit, True, fp8_backward)
