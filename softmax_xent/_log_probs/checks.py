"""Checks the arguments of `log_probs` and `linear_log_probs`."""

import torch
from torch import Tensor

from softmax_xent._cross_entropy import checks as loss_checks
from softmax_xent._cross_entropy.options import Options
from softmax_xent._runtime import checks
from softmax_xent._runtime.checks import Metadata, cached, metadata
from softmax_xent._runtime.rows import NONE, accumulator, row_shape
from softmax_xent._runtime.symbolic import shapes_match


def check_arguments(
    input: Tensor,
    logits: Metadata,
    target: Tensor,
    dim: int,
    temperature: float | Tensor,
    ignore_index: int,
    logit_scale: float,
    softcap: float | None,
    return_stats: bool,
    inplace_backward: bool = False,
) -> tuple[Options, Tensor | None]:
    """Returns the options, and each row's temperature unless that is a number.

    `logits` describes the logits of all classes, and `input` only gives their device. A number is
    folded into the scale and the cap. A tensor's gradient needs the stats, so it turns them on.
    """
    checks.check_flags(return_stats=return_stats, inplace_backward=inplace_backward)
    is_tensor = isinstance(temperature, Tensor)
    options = _check_options(
        logits,
        metadata("target", target),
        checks.as_integer("dim", dim),
        checks.as_integer("ignore_index", ignore_index),
        1.0 if is_tensor else checks.as_float("temperature", temperature),
        checks.as_constant("logit_scale", logit_scale),
        None if softcap is None else checks.as_constant("softcap", softcap),
        return_stats or is_tensor,
        inplace_backward,
    )
    if not isinstance(temperature, Tensor):
        return options, None
    if temperature.dim() == 0 and temperature.is_cpu:
        temperature = temperature.to(input.device)
    return options, loss_checks.for_each_row("temperature", temperature, input, logits, options.dim)


@cached
def _check_options(
    logits: Metadata,
    target: Metadata,
    dim: int,
    ignore_index: int,
    temperature: float,
    logit_scale: float,
    softcap: float | None,
    return_stats: bool,
    inplace_backward: bool,
) -> Options:
    dim = loss_checks.check_logits(logits, dim)
    checks.check_placement("target", target, logits[2])
    checks.check_ignore_index(ignore_index)
    _check_target(target[0], target[1], logits[0], dim)
    wide = accumulator(logits[1])
    scale, cap = loss_checks.tempered_scale_and_cap(logit_scale, softcap, temperature, wide)
    return Options(
        dim, ignore_index, 0.0, NONE, True, wide, scale, cap, 0.0, return_stats, inplace_backward,
        gives_log_probs=True,
    )  # fmt: skip


def _check_target(shape: torch.Size, dtype: torch.dtype, logits: torch.Size, dim: int) -> None:
    rows = row_shape(logits, dim)
    if not shapes_match(row_shape(shape, dim) if len(shape) == len(logits) else shape, rows):
        with_ids = ", ".join([*map(str, rows[:dim]), "K", *map(str, rows[dim:])])
        raise ValueError(
            f"target has shape {list(shape)}, but logits of shape {list(logits)} with classes on "
            f"axis {dim} need {list(rows)}, or [{with_ids}] for K ids in each row"
        )
    if dtype not in checks.LABEL_DTYPES:
        raise TypeError(f"target holds class ids, so its dtype must be an integer, not {dtype}")
