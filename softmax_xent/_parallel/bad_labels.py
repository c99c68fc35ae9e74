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
    """Returns `run(target)`. An error on one rank would leave the others in a collective, so a
    label out of range gives a warning, and on the CPU too the NaN loss that it gives on a GPU.

    `logits` and `target` have their whole shapes.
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
            if options.has_subset():  # whose results are not one for each id
                nans = nans.sum(-1, keepdim=True)
            if type(loss) is not Tensor:  # a DTensor
                nans = type(loss).from_local(nans, loss.device_mesh)  # type: ignore[attr-defined]
            return loss + nans, *stats
    return run(target)


def warning_of_bad_ids(
    run: Callable[[Tensor], Sequence[Tensor]], target: Tensor, classes: int, options: Options
) -> Sequence[Tensor]:
    """The same for log-probabilities. To the check, each id is a row of its own."""
    logits = target.new_empty((), dtype=torch.float32).expand(*target.shape, classes)
    return warning_of_bad_labels(run, logits, target, options._replace(dim=target.dim()))
