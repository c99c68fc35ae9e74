"""Lets the trainers of TRL take their log-probabilities and divergences from this package."""

import importlib

from softmax_xent._runtime.checks import check_flags as _check_flags
from softmax_xent._transformers import trl_hooks as _trl_hooks

__all__ = ["disable", "enable"]


def enable(*, fp8_backward: bool = False) -> None:
    """Makes TRL's SFT, DPO, KTO, GRPO, RLOO and distillation trainers run on our kernels.

    It holds for the whole process, and for trainers that already exist. It replaces private
    functions of TRL 1.20 and 1.21, so it first checks their names and results. If those differ, it
    warns and changes nothing. A call that sets a keyword of a later TRL stays TRL's.

    Args:
        fp8_backward: As in `linear_cross_entropy`. It serves every trainer but distillation's.
            The latest call of `enable` sets it.

    Raises:
        ImportError: TRL is not installed.
    """
    _check_flags(fp8_backward=fp8_backward)
    try:
        importlib.import_module("trl")
    except ImportError as error:
        raise ImportError("softmax_xent.trl needs TRL: pip install trl") from error
    _trl_hooks.install(fp8_backward=fp8_backward)


def disable() -> None:
    """Gives TRL its own functions back. It does nothing unless `enable` has taken effect."""
    _trl_hooks.remove()
