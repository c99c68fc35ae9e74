"""What a call decides before its first GEMM, and what its forward pass leaves for backward."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from softmax_xent._cross_entropy import kernels
from softmax_xent._linear import skipping, tiling
from softmax_xent._linear.options import Operands, Settings, whole_logits_like
from softmax_xent._linear.sizes import Sizes
from softmax_xent._linear.sums import Sums
from softmax_xent._linear.tiles import KeptTile


@dataclass
class Saved:
    tiling: tiling.Tiling
    kept: Tensor | None  # the tokens that are multiplied, unless all are
    state: Tensor | None  # holds the reduction's factor, once the labels have been counted
    has_walked_forward: bool = False
    slice_records: Tensor | None = None
    bare_loss: Tensor | None = None
    shifts: Tensor | None = None  # of our GEMM's exponentials
    id_logits: Tensor | None = None  # if a row has several ids
    # In float16, the prescale uses these two to bound each row's gradient.
    losses: Tensor | None = None
    entropy: Tensor | None = None
    # Backward consumes these three. Without them it repeats forward's steps, to the same bits.
    first_tile: list[KeptTile] = field(default_factory=list)
    first_teacher_tile: list[KeptTile] = field(default_factory=list)
    sums: Sums | None = None


def prepare(operands: Operands, settings: Settings, sizes: Sizes, skips: bool) -> Saved:
    """Chooses the tiles. With `skips`, it first waits for the labels."""
    limit = settings.memory_limit
    if limit is not None:
        tiling.check_limit(sizes, limit)
        tiling.warn_if_slow(sizes, limit)
    saved = Saved(tiling.choose(sizes, sizes.tokens, limit), None, None)
    if skips:
        saved.kept = skipping.find_kept(operands.target, sizes, settings.options.ignore_index)
    if saved.kept is not None:
        saved.tiling = tiling.choose(sizes, saved.kept.shape[0], limit)
    # Among the kept tokens, a kernel would report a bad label at the wrong position.
    if saved.kept is not None or not reduces_in_kernel(saved.tiling):
        saved.state = count_labels(operands, settings)
    return saved


def reduces_in_kernel(chosen: tiling.Tiling) -> bool:
    """Whether one launch sees every label before any gradient is computed. It then finds the
    mean's factor, and reports a bad label with its true position."""
    sizes = chosen.sizes
    if sizes.own_gemm:
        return not chosen.sums_in_forward
    if sizes.teacher is not None:  # a divergence's kernel sees no labels
        return False
    # The prescale of float16 needs each row's loss and stats. That launch leaves only bare losses.
    lacks_rows = sizes.dtype == torch.float16 and (sizes.has_sample_weight or sizes.has_stats)
    return chosen.is_one_tile and chosen.has_whole_rows and not lacks_rows


def count_labels(operands: Operands, settings: Settings) -> Tensor:
    logits = whole_logits_like(operands, settings)
    return kernels.count_labels(
        logits, operands.target, operands.weight, operands.normalizer, settings.options
    )
