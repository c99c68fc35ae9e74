"""The sizes and flags of a call from which the planner chooses its tiles."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from softmax_xent import _C
from softmax_xent._linear.cublas import has_wide_gemm, safe_length
from softmax_xent._linear.layer import Layer, Settings
from softmax_xent._linear.protocols import Demands, Gemm

ALIGNMENT = _C.GEMM_ALIGNMENT

# Skipping ignored rows makes the host wait for the GPU. That cannot pay below this many
# multiply-adds, whose three GEMMs take about as long as the host needs for a call.
WORTH_A_WAIT = 1 << 35


@functools.cache
def memory_of(device: torch.device) -> int:
    """Returns a GPU's bytes, or 0 for the CPU."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0


def is_usable(operand: Tensor, dtype: torch.dtype, is_fused: bool) -> bool:
    """Whether a GEMM can read an operand without a copy."""
    is_dense = operand.dtype is dtype and operand.is_contiguous() and not operand.is_neg()
    return is_dense and not (is_fused and operand.data_ptr() % (ALIGNMENT * operand.itemsize))


class Sizes(NamedTuple):
    tokens: int
    classes: int
    all_classes: int  # over all ranks
    padding: int  # classes beyond `classes`, whose gradient is 0
    ranks: int  # 0 if the classes are not sharded
    positions: int
    hidden: int
    padded_hidden: int
    dtype: torch.dtype
    tile_dtype: torch.dtype
    input_dtype: torch.dtype
    weight_dtype: torch.dtype  # the dtype of the weight's gradient
    has_main_grad: bool
    is_main_grad_usable: bool  # whether a GEMM can add to `main_grad` without a copy
    gpu_bytes: int  # 0 on the CPU
    budget: int | None
    upcasts: bool  # whether a float32 result takes float32 copies of a GEMM's operands
    pads: bool  # whether odd sizes are padded with zeros, for the tensor cores
    copies_input: bool
    copies_weight: bool
    has_bias: bool
    may_skip: bool
    needs_input: bool  # these three say which operands get a gradient
    needs_weight: bool
    needs_bias: bool
    gemm: type[Gemm]
    demands: Demands

    @classmethod
    def of(
        cls,
        layer: Layer,
        settings: Settings,
        needs: Sequence[bool],
        gemm: type[Gemm],
        demands: Demands,
    ) -> "Sizes":
        (input, weight, bias), dtype, shard = layer, settings.dtype, settings.shard
        *batch, hidden = input.shape
        classes, *by_position, _ = weight.shape
        tokens, positions = math.prod(batch), math.prod(by_position)
        all_classes, ranks = (shard.all_classes, shard.ranks) if shard else (classes, 0)
        may_skip = settings.skip_ignored and demands.ignores_rows
        if may_skip and input.is_cuda:
            work = tokens * all_classes * positions * hidden  # the same on every rank
            may_skip = work >= WORTH_A_WAIT and not torch.cuda.is_current_stream_capturing()

        is_16_bit, is_fused = dtype.itemsize == 2, gemm.is_fused
        pads = is_fused or (input.is_cuda and is_16_bit)
        padded = safe_length(hidden + -hidden % ALIGNMENT) if pads else hidden
        # torch's GEMM also takes a transposed weight.
        is_transposed = not is_fused and weight.dtype is dtype and weight.stride() == (1, classes)
        keeps_logits = demands.is_exact and not is_fused
        main_grad = None if settings.main_grad_of is None else settings.main_grad_of.main_grad
        weight_dtype = settings.grad_dtype or weight.dtype if main_grad is None else main_grad.dtype
        return cls(
            tokens, classes, all_classes, settings.padding, ranks, positions, hidden, padded, dtype,
            gemm.tile_dtype or (torch.float32 if is_16_bit and keeps_logits else dtype),
            input.dtype, weight_dtype, main_grad is not None,
            main_grad is not None and is_usable(main_grad, weight_dtype, True),
            memory_of(input.device), settings.budget,
            is_16_bit and not has_wide_gemm(input.device, dtype), pads,
            padded > hidden or not is_usable(input, dtype, is_fused),
            padded > hidden or not (is_transposed or is_usable(weight, dtype, is_fused)),
            bias is not None, may_skip, needs[0], needs[1], needs[2], gemm, demands,
        )  # fmt: skip
