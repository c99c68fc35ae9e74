"""Checks the arguments of `log_probs`, `top_log_probs` and their linear forms."""

import torch
from torch import Tensor

from softmax_xent import _C
from softmax_xent._cross_entropy import checks as loss_checks
from softmax_xent._cross_entropy.options import Options
from softmax_xent._runtime import checks
from softmax_xent._runtime.checks import Metadata, cached, metadata
from softmax_xent._runtime.padding import check_num_classes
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
    append_rest: bool = False,
    support: Tensor | None = None,
    num_classes: int | None = None,
) -> tuple[Options, Tensor | None]:
    """Returns the options, and each row's temperature unless that is a number.

    `logits` describes the logits of all classes, and `input` only gives their device. A number is
    folded into the scale and the cap. A tensor's gradient needs the stats, so it turns them on.
    """
    checks.check_flags(
        return_stats=return_stats, inplace_backward=inplace_backward, append_rest=append_rest
    )
    if num_classes is not None:
        dim = loss_checks.check_logits(logits, checks.as_integer("dim", dim))
        logits = check_num_classes(num_classes, logits, dim, "input")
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
        append_rest,
        None if support is None else metadata("support", support),
    )
    if num_classes is not None:
        options = options._replace(num_classes=logits[0][dim])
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
    append_rest: bool,
    support: Metadata | None,
) -> Options:
    dim = loss_checks.check_logits(logits, dim)
    checks.check_placement("target", target, logits[2])
    checks.check_ignore_index(ignore_index)
    _check_target(target[0], target[1], logits[0], dim)
    targets = None
    if support is not None:
        _check_support(support, logits, dim, append_rest)
        targets = target[0][dim] if len(target[0]) == len(logits[0]) else 1
    wide = accumulator(logits[1])
    scale, cap = loss_checks.tempered_scale_and_cap(logit_scale, softcap, temperature, wide)
    return Options(
        dim, ignore_index, 0.0, NONE, True, wide, scale, cap, 0.0, return_stats, None,
        inplace_backward, gives_log_probs=True, targets=targets, append_rest=append_rest,
    )  # fmt: skip


def _check_target(shape: torch.Size, dtype: torch.dtype, logits: torch.Size, dim: int) -> None:
    rows = row_shape(logits, dim)
    if not shapes_match(row_shape(shape, dim) if len(shape) == len(logits) else shape, rows):
        raise ValueError(
            f"target has shape {list(shape)}, but logits of shape {list(logits)} with classes on "
            f"axis {dim} need {list(rows)}, or {_with_ids(rows, dim)} for K ids in each row"
        )
    if dtype not in checks.LABEL_DTYPES:
        raise TypeError(f"target holds class ids, so its dtype must be an integer, not {dtype}")


def _check_support(support: Metadata, logits: Metadata, dim: int, append_rest: bool) -> None:
    if append_rest:
        raise ValueError("append_rest cannot be used with a support, which leaves no rest")
    checks.check_placement("support", support, logits[2])
    (shape, dtype, *_), rows = support, row_shape(logits[0], dim)
    if len(shape) != len(logits[0]) or not shapes_match(row_shape(shape, dim), rows):
        raise ValueError(
            f"support has shape {list(shape)}, but logits of shape {list(logits[0])} with classes "
            f"on axis {dim} need {_with_ids(rows, dim)}, for K ids in each row"
        )
    if dtype not in checks.LABEL_DTYPES:
        raise TypeError(f"support holds class ids, so its dtype must be an integer, not {dtype}")


def _with_ids(rows: tuple[int, ...], dim: int) -> str:
    return f"[{', '.join([*map(str, rows[:dim]), 'K', *map(str, rows[dim:])])}]"


def check_top_arguments(
    input: Tensor,
    logits: Metadata,
    k: int,
    dim: int,
    temperature: float | Tensor,
    logit_scale: float,
    softcap: float | None,
    append_rest: bool,
) -> tuple[Options, Tensor | None]:
    """Like `check_arguments`, for a top-k. `logits` must describe the unpadded classes."""
    dim = loss_checks.check_logits(logits, checks.as_integer("dim", dim))
    labels = torch.empty((), dtype=torch.int64, device=logits[2]).expand(row_shape(logits[0], dim))
    options, temperatures = check_arguments(
        input, logits, labels, dim, temperature, -100, logit_scale, softcap, False,
        append_rest=append_rest,
    )  # fmt: skip
    k, classes = checks.as_integer("k", k), logits[0][dim]
    if not 1 <= k <= _C.LARGEST_K:
        raise ValueError(f"k must be from 1 to {_C.LARGEST_K}, but got {k}")
    if k > classes:
        raise ValueError(f"k is {k}, but there are only {classes} classes")
    temperatures = None if temperatures is None else temperatures.detach()
    return options._replace(targets=k, return_stats=False), temperatures
