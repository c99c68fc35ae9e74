"""What the choice of tiles depends on, and the widths that the GEMMs want."""

import math
from typing import NamedTuple

import torch

from softmax_xent import _C
from softmax_xent._linear import own_gemm
from softmax_xent._linear.options import Needs, Operands, Settings
from softmax_xent._linear.torch_gemm import has_wide_gemm, safe_length
from softmax_xent._runtime import storage
from softmax_xent._runtime.rows import NONE

# On an H100, cuBLAS takes 7 times as long on 50257 columns as on 50256, whatever their pitch. From
# this width on, the last few columns get a GEMM of their own. A narrower weight is padded.
WIDE = 1024
ALIGNMENT = _C.GEMM_ALIGNMENT
PITCH_MULTIPLE = 64

# Skipping ignored rows makes the host wait for the GPU. That cannot pay below this many
# multiply-adds, whose three GEMMs take about as long as the host needs for a call.
WORTH_A_WAIT = 1 << 35


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def is_aligned(tensor: torch.Tensor) -> bool:
    """Whether our GEMM can read a matrix where it lies."""
    return tensor.is_contiguous() and tensor.data_ptr() % (ALIGNMENT * tensor.itemsize) == 0


class Sizes(NamedTuple):
    tokens: int
    classes: int
    all_classes: int  # over all ranks
    ranks: int  # 0 if the classes are not sharded
    positions: int
    hidden: int
    padded_hidden: int
    dtype: torch.dtype
    input_dtype: torch.dtype
    weight_dtype: torch.dtype
    on_gpu: bool
    upcasts: bool  # whether the gradients' GEMMs take float32 copies of their operands
    own_gemm: bool
    pads: bool  # whether odd sizes are padded with zeros, for the tensor cores
    copies_input: bool
    copies_weight: bool
    has_bias: bool
    target_copy_bytes: int  # for each logit
    has_sample_weight: bool
    has_stats: bool
    is_smoothed: bool
    weighs_probabilities: bool  # class weights beside probability targets
    is_reduced: bool
    may_skip: bool
    needs: Needs
    gives_log_probs: bool
    ids: int | None = None  # in each row, if the target has an axis for them
    teacher: "Sizes | None" = None  # of a divergence

    @classmethod
    def of(cls, operands: Operands, settings: Settings, needs: Needs) -> "Sizes":
        input, weight, target = operands.input, operands.linear_weight, operands.target
        dtype, options, shard = settings.dtype, settings.options, settings.shard
        *batch, hidden = input.shape
        classes, *by_position, _ = weight.shape
        tokens, positions = math.prod(batch), math.prod(by_position)
        all_classes, ranks = (shard.all_classes, shard.ranks) if shard else (classes, 0)
        soft, on_gpu = target.is_floating_point(), input.is_cuda
        may_skip = settings.skip_ignored and not soft
        if may_skip and on_gpu:
            work = tokens * all_classes * positions * hidden  # the same on every rank
            may_skip = work >= WORTH_A_WAIT and not torch.cuda.is_current_stream_capturing()

        is_own = own_gemm.serves(operands, settings)
        pads = is_own or (on_gpu and dtype.itemsize == 2)
        padded_hidden = safe_length(round_up(hidden, ALIGNMENT)) if pads else hidden
        if is_own:
            input_fits, weight_fits = is_aligned(input), is_aligned(weight)
        else:
            input_fits = input.is_contiguous() and soft  # with labels, `without_nans` makes a copy
            weight_fits = weight.is_contiguous() or _is_transposed(weight)
        return cls(
            tokens,
            classes,
            all_classes,
            ranks,
            positions,
            hidden,
            padded_hidden,
            dtype,
            input.dtype,
            weight.dtype,
            on_gpu,
            dtype.itemsize == 2 and not has_wide_gemm(input.device, dtype),
            is_own,
            pads,
            not input_fits or input.dtype != dtype or padded_hidden > hidden,
            not weight_fits or weight.dtype != dtype or padded_hidden > hidden,
            operands.linear_bias is not None,
            2 * target.itemsize if soft and not target.is_contiguous() else 0,
            operands.sample_weight is not None,
            options.return_stats,
            options.smoothing != 0,
            soft and operands.weight is not None,
            options.reduction != NONE,
            may_skip,
            needs,
            options.gives_log_probs,
        )

    @property
    def class_multiple(self) -> int:
        """A slice of the classes must be a multiple of this, unless it is the last."""
        if self.teacher is not None:  # a divergence's kernel takes whole rows
            return max(self.classes, 1)
        return _C.GEMM_GROUP_CLASSES if self.own_gemm and self.gives_log_probs else 1

    @property
    def partial_values(self) -> int:
        """The floats in each of our GEMM's partial records."""
        counts_peaks = self.has_stats or self.gives_log_probs
        return _C.gemm_partial_values(self.is_smoothed, counts_peaks, self.has_stats)

    def summed_length(self, rows: int) -> int:
        """Returns the rows of a tile with their padding, for a GEMM that sums over them."""
        return safe_length(rows) if self.pads else rows

    def pitch(self, width: int) -> int:
        """Returns the row stride, in elements, of a tile with `width` columns."""
        if self.own_gemm or (width % ALIGNMENT and (self.pads or width >= WIDE)):
            return round_up(width, PITCH_MULTIPLE)
        return 2 if width == 1 else width  # torch would round a single column before it adds a bias


def _is_transposed(weight: torch.Tensor) -> bool:
    storage.check(linear_weight=weight)
    return weight.dim() == 2 and weight.T.is_contiguous()
