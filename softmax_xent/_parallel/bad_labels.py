"""Labels out of range, in a call that other ranks take part in."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from softmax_xent._cross_entropy import kernels
from softmax_xent._cross_entropy.options import Options
from softmax_xent._runtime.kernels import before_cuda_call
from softmax_xent._runtime.rows import NONE


def warning_of_bad_labels(
    run: Callable[[Tensor], Sequence[Tensor]], logits: Tensor, target: Tensor, options: Options
) -> Sequence[Tensor]:
    """Returns `run(target)`, with a warning and a NaN loss for a label out of range, on the CPU
    too. An error on one rank would leave the others waiting in a collective.

    `logits` and `target` have their unsharded shapes.
    """
    try:
        if logits.is_cuda:
            before_cuda_call(takes_labels=True)
        elif not target.is_floating_point():
            kernels.count_labels(logits, target, None, None, options)
    except IndexError as error:
        warnings.warn(str(error), RuntimeWarning, stacklevel=3)
        if not logits.is_cuda:
            labels = target.long()
            bad = (labels < 0) | (labels >= logits.shape[options.dim])
            loss, *stats = run(labels.masked_fill(bad, options.ignore_index))
            nans = torch.where(bad & (labels != options.ignore_index), torch.nan, 0).to(loss.dtype)
            if options.reduction != NONE:
                return loss + torch.nan, *stats
            # With a rest or a support, the results do not have the ids' shape.
            if options.has_subset():
                nans = nans.sum(-1, keepdim=True)
            if type(loss) is not Tensor:  # a DTensor
                nans = type(loss).from_local(nans, loss.device_mesh)  # type: ignore[attr-defined]
            return loss + nans, *stats
    return run(target)


def warning_of_bad_ids(
    run: Callable[[Tensor], Sequence[Tensor]], target: Tensor, classes: int, options: Options
) -> Sequence[Tensor]:
    """Like `warning_of_bad_labels`, for log-probabilities. It checks each id as a row."""
    logits = target.new_empty((), dtype=torch.float32).expand(*target.shape, classes)
    return warning_of_bad_labels(run, logits, target, options._replace(dim=target.dim()))
