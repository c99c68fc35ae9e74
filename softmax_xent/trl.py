"""Lets the trainers of TRL take their log-probabilities and divergences from this package."""

import importlib

from softmax_xent._linear.checks import check_memory_options as _check_memory_options
from softmax_xent._transformers import trl_hooks as _trl_hooks

__all__ = ["disable", "enable"]


def enable(*, memory_limit: int | None = None, fp8_backward: bool = False) -> None:
    """Makes TRL's SFT, DPO, KTO, GRPO, RLOO and distillation trainers run on our kernels.

    It holds for the whole process, and for trainers that already exist. It replaces private
    functions of TRL 1.20 and 1.21, so it first checks their names and results. If those differ, it
    warns and changes nothing. A call that sets a keyword of a later TRL stays TRL's.

    Args:
        memory_limit: The most bytes of workspace, as in `linear_cross_entropy`. By default the
            workspace is no larger than that of TRL's own kernels. A larger limit buys time.
        fp8_backward: As in `linear_cross_entropy`. It serves every trainer but distillation's.

    The latest call of `enable` sets both.

    Raises:
        ImportError: TRL is not installed.
    """
    memory_limit = _check_memory_options(memory_limit, True, fp8_backward)
    try:
        importlib.import_module("trl")
    except ImportError as error:
        raise ImportError("softmax_xent.trl needs TRL: pip install trl") from error
    _trl_hooks.install(memory_limit=memory_limit, fp8_backward=fp8_backward)


def disable() -> None:
    """Gives TRL its own functions back. It does nothing unless `enable` has taken effect."""
    _trl_hooks.remove()
