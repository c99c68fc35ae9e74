"""When our own GEMM serves a call. It never stores a logit (see csrc/core/gemm/problem.h)."""

import functools
import warnings

import torch

from softmax_xent import _C
from softmax_xent._linear.options import Operands, Settings


def serves(operands: Operands, settings: Settings) -> bool:
    """The answer is the same on every rank of a sharded call."""
    input, weight, options = operands.input, operands.linear_weight, settings.options
    return (
        settings.dtype is torch.bfloat16
        and not operands.target.is_floating_point()
        and options.divergence is None
        and weight.dim() == 2
        and input.numel() > 0
        and (settings.shard.all_classes if settings.shard else weight.shape[0]) > 0
        # Smoothing's gradient needs a cap's slope, which the stored exponentials hide.
        and not (options.smoothing and options.softcap)
        and runs_on(input.device)
    )


@functools.cache
def runs_on(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    if _C.runs_gemm(device.index):
        return True
    if torch.cuda.get_device_capability(device) == (9, 0):
        warnings.warn(
            "softmax_xent was built without its GEMM for this GPU, so linear_cross_entropy takes a "
            "slower path. Rebuild it from its source folder: TORCH_CUDA_ARCH_LIST=9.0 pip install "
            "--force-reinstall --no-deps .",
            stacklevel=1,
        )
    return False
