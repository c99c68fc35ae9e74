"""Cross-entropy as a loss of the linear engine. Log-probabilities and divergences build on it."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, float16, float32
from torch.nn import functional

from softmax_xent import _C
from softmax_xent._C import Derivative, Pass
from softmax_xent._cross_entropy import kernels
from softmax_xent._cross_entropy.kernels import NO_EXTRAS, Extras
from softmax_xent._cross_entropy.options import Options
from softmax_xent._linear.cublas import multiply
from softmax_xent._linear.engine import Saved
from softmax_xent._linear.layer import Layer, Settings, logits_like
from softmax_xent._linear.protocols import Demands, Tile
from softmax_xent._linear.sparse import SparseRows
from softmax_xent._linear.tiles import take_tokens
from softmax_xent._linear.tiling import Tiling
from softmax_xent._runtime.rows import NONE, accumulator
from softmax_xent._stats import BLANK_STATS


@dataclass
class Rows:
    """What forward saves for backward. Each array has a value for each row that was not skipped."""

    state: Any = None  # holds the mean's factor
    # Each row's max and sums; None if backward can sum a tile's rows again.
    records: Tensor | None = None
    bare_loss: Tensor | None = None
    assumed: Tensor | None = None  # the upstream gradient that forward's sums assume; None means 1
    more: Any = None  # whatever a subclass saves


@functools.lru_cache(maxsize=256)
def _demands(
    options: Options, target_bytes: int | None, has: tuple[bool, bool], needs: tuple[bool, bool]
) -> Demands:
    """Describes cross-entropy to the planner.

    `target_bytes` is the memory that copies of one probability take, or None for labels. `has` says
    whether there are class weights and sample weights. `needs` says whether the target and the
    class weights need a gradient.
    """

    def workspace(tiling: Tiling) -> int:
        sizes, wide = tiling.sizes, tiling.wide.itemsize
        # Values for each row: the labels and scratch, then losses, weights, bounds and upstreams.
        values = 8 + 8 * has[1] + 14 * options.return_stats + 16 * (sizes.dtype == float16)
        values += _C.SLICE_RECORD_VALUES * (tiling.has_records + 2 * sizes.ranks)
        total = wide * (sizes.tokens * sizes.positions * values + 2 * _C.state_doubles(0)) + 1024
        total += sizes.all_classes * sizes.positions * wide * (2 + 3 * needs[1])
        return total + tiling.rows * tiling.most_width * ((target_bytes or 0) + wide * needs[1])

    # With a cap, smoothing's gradient needs the cap's slope by itself. The epilogue stores only the
    # slope times the exponential.
    has_epilogue = target_bytes is None and not (options.smoothing and options.softcap)
    has_stats, is_smoothed = options.return_stats, options.smoothing != 0
    values = _C.gemm_partial_values(is_smoothed, has_stats or options.gives_log_probs, has_stats)
    return Demands(
        workspace, options.reduction != NONE, has_own_gradients=any(needs),
        ignores_rows=target_bytes is None, partial_values=values * has_epilogue,
        has_offsets=is_smoothed and not has[0],
    )  # fmt: skip


@functools.lru_cache(maxsize=256)
def _for_tiles(options: Options, dtype: torch.dtype) -> tuple[Options, Options]:
    """Returns the options for a 2-D tile, and the same with `reduction="none"`."""
    options = options._replace(dim=1)
    return options, options._replace(reduction=NONE, loss_dtype=accumulator(dtype))


class CrossEntropy:
    """Cross-entropy for the engine. An array with a value for each row has the shape (kept
    tokens,), or (kept tokens, positions)."""

    _own: Rows
    _extras: Extras
    _upstream: Tensor | None  # the loss's gradient: 0-d, one for each row, or None for 1
    _kept_labels: Any = None
    _entries: Any = None  # the fields of `Extras` that are passed only to the gradient's kernels
    _grad_target: Tensor | None = None
    _grad_weight: Tensor | None = None

    def __init__(self, settings: Settings, tensors: Sequence[Any], needs: Sequence[bool]) -> None:
        """`tensors` and `needs` are in the order of `Operands`."""
        input, linear_weight, bias, target, self._weight, sample_weight, self._normalizer = tensors
        self.layer, self.settings, self.target = Layer(input, linear_weight, bias), settings, target
        if settings.padding:
            self.layer = self.layer.without(settings.padding)
        self.ignore_index, self._needs = settings.options.ignore_index, needs
        self._options, self._unreduced = _for_tiles(settings.options, settings.dtype)
        self._labels: Any = None if target.is_floating_point() else target
        self._inputs = {"sample_weight": sample_weight}  # the inputs that have a value for each row
        by_position = linear_weight.shape[1:-1]
        self._row_shape = *input.shape[:-1], *by_position
        self._positions = (by_position.numel(),) if by_position else ()
        copied = 2 * target.itemsize * (not target.is_contiguous())
        has = self._weight is not None, sample_weight is not None
        target_bytes = copied if self._labels is None else None
        self.demands = _demands(self._options, target_bytes, has, (needs[3], needs[4]))

    def begin_forward(self, saved: Saved) -> None:
        tiling, is_fused, options = saved.tiling, saved.gemm.is_fused, self._options
        own, shape = Rows(), (tiling.kept, *self._positions)
        like = self.layer.input.new_empty(0, dtype=tiling.wide)
        if tiling.has_records:
            new = like.new_empty if is_fused else like.new_zeros
            own.records = new(*shape, _C.SLICE_RECORD_VALUES)
        # The mean's denominator is needed before any gradient. So the labels are counted first,
        # unless one launch sees them all. Counting also reports a bad label's true position.
        sees_all = is_fused or (tiling.is_one_tile and not options.divergence)
        if not sees_all or saved.tokens.kept is not None or tiling.sums_in_forward:
            own.state = self._count_labels()
        if tiling.sums_in_forward and self.settings.dtype.itemsize == 2 and not is_fused:
            # While the labels' probabilities are small, their entries are nearly equal, and so
            # their rounding errors add up. This scale makes them a power of two, which is exact.
            entry = own.state[0] * options.logit_scale * (1 - options.smoothing or 1)
            own.assumed = entry.frexp().mantissa.reciprocal().nan_to_num(1, 1, 1).clamp_(1, 2)
        saved.of_loss = own
        self._begin(saved, own.assumed)
        if self._needs[5] or options.return_stats:
            extras = self._extras.with_results(like, shape, self._needs[5], options.return_stats)
            self._extras, own.bare_loss = extras, extras.bare_loss
        is_by_tile = own.records is None and own.state is not None
        self._loss = like.new_empty(shape) if is_by_tile else None

    def forward(self, tile: Tile) -> None:
        (logits, target, extras), own = self._on_logits(tile), self._own
        call = Pass.LOSS, logits, target, self._weight
        if own.records is None and own.state is None:
            self._loss, own.state = kernels.forward(*call, self._normalizer, self._options, extras)
            return
        losses, _ = kernels.forward(*call, None, self._unreduced, extras)
        if self._loss is not None:
            self._loss[tile.rows] = losses

    def forward_and_gradient(self, tile: Tile, out: Tensor) -> Tensor | None:
        if self._loss is None:  # a kernel that stores records takes two passes
            self.forward(tile)
            return self.gradient(tile, out)
        logits, target, extras = self._on_logits(tile, for_gradient=True)
        scale = self._own.state[0] * self._upstream_of(tile)
        call = logits, target, self._weight, None, self._unreduced, extras, logits, scale
        self._loss[tile.rows] = kernels.forward(Pass.LOSS_AND_GRADIENT, *call)[0]
        return _share_scales(logits, extras.row_scales) if self._positions else extras.row_scales

    def epilogue(self, tile: Tile, is_forward: bool) -> dict[str, Any]:
        weight = self._weight
        return {
            "settings": kernels.prepare((0, 0), self._options).settings,
            "target": self._kept_labels[tile.rows],
            "weight": None if weight is None else kernels.as_kernel_weight(weight, float32),
            "state": None if is_forward else self._own.state,
            "upstream": None if is_forward else self._upstream_of(tile),
            **self._extras_of(tile, not is_forward)._asdict(),
        }

    def after_epilogue(self, tile: Tile) -> None:
        pass

    def end_forward(self) -> list[Tensor]:
        own, sizes, options, loss = self._own, self._tiling.sizes, self._options, self._loss
        if own.records is not None:
            dtype = float32 if sizes.gemm.is_fused else sizes.tile_dtype
            loss, own.state = kernels.join_slices(
                own.records, self.settings.shard, sizes.all_classes, dtype, self._kept_labels,
                self._weight, self._normalizer, options, self._extras,
            )  # fmt: skip
        assert loss is not None
        if loss.dim() and options.reduction != NONE:
            loss = loss.sum(dtype=torch.float64) * own.state[0]
            if self._normalizer is not None:
                loss *= torch.where(self._normalizer == 0, torch.nan, 1)
        stats = self._extras.stats if options.return_stats else ()
        results = [loss.to(options.loss_dtype), *stats]
        for place in range(options.reduction != NONE, len(results)):
            blank = (0, *BLANK_STATS)[place]
            results[place] = self._tokens.of_all(results[place], blank, self._row_shape)
        return results

    def begin_backward(self, saved: Saved, upstreams: Sequence[Any]) -> None:
        upstream, *of_stats = upstreams
        self._begin(saved, upstream)
        # If only the stats have a gradient, avoid the mean's factor, which may be infinite.
        if upstream is None:
            self._upstream, self._options = torch.zeros((), device="cpu"), self._unreduced
        elif self._options.reduction == NONE:
            self._upstream = saved.tokens.of_kept(upstream, *self._positions)
        if of_stats:
            of_stats = [each if each is None else self._of_kept(each) for each in of_stats]
            self._extras = self._extras.with_upstreams(of_stats)
        if self._needs[3]:
            self._grad_target = self.target.new_empty(self.target.shape)
        if self._needs[4]:
            shape = self._tiling.sizes.classes, self._tiling.sizes.positions
            self._grad_weight = self.target.new_zeros(shape, dtype=self._unreduced.loss_dtype)

    def needs_logits(self, upstreams: Sequence[Any]) -> bool:
        return len(upstreams) > 2 and upstreams[2] is not None  # whether the entropy has a gradient

    def factor_on_sums(self) -> Tensor:
        factor, labels, assumed = self._upstream, self._kept_labels, self._own.assumed
        assert factor is not None
        if factor.dim():  # an ignored row's upstream gradient may be infinite
            factor = factor if labels is None else factor.where(labels != self.ignore_index, 0)
            factor = factor.flatten()
        return factor if assumed is None else factor.to(assumed.device, assumed.dtype) / assumed

    def entries_beside_sums(self) -> SparseRows | None:
        if self._entries is None:
            return None
        entries = self._entries["entry_classes"], self._entries["entry_values"]
        return SparseRows.within(0, self._tiling.sizes.classes, *entries)

    def gradient(self, tile: Tile, out: Tensor) -> Tensor | None:
        logits, target, extras = self._on_logits(tile, for_gradient=True)
        upstream, sizes = self._upstream_of(tile), self._tiling.sizes
        call = Pass.GRADIENT, logits, target, self._weight, upstream, self._own.state, self._options
        unscaled = extras._replace(row_scales=None) if any(self._needs[3:5]) else extras
        if self._grad_target is not None:
            whole = self._grad_target.view(sizes.tokens, sizes.classes, *logits.shape[2:])
            kernels.backward(*call, unscaled, whole[tile.rows, tile.classes], Derivative.TARGET)
        if self._grad_weight is not None:
            terms = self._grad_weight.new_empty(logits.shape)
            kernels.backward(*call, unscaled, terms, Derivative.WEIGHT_PER_ROW)
            # A GEMM, since `sum` allocates scratch memory that `memory_limit` could not count.
            sums, ones = self._grad_weight[tile.classes], terms.new_ones(terms.shape[0], 1)
            multiply(sums.view(tile.width, 1), terms.flatten(1).T, ones, adds=True)
        kernels.backward(*call, extras, logits)
        return _share_scales(logits, extras.row_scales) if self._positions else extras.row_scales

    def end_backward(self) -> list[Tensor | None]:
        grad_weight, grad_sample_weight, shard = self._grad_weight, None, self.settings.shard
        if grad_weight is not None:
            grad_weight = shard.gather_classes(grad_weight.sum(1)) if shard else grad_weight.sum(1)
            grad_weight = grad_weight.to(self._weight.dtype)
        if self._own.bare_loss is not None and self._upstream is not None:
            scale = kernels.row_scale(self._upstream, self._own.state, self._options)
            of_kept = kernels.sample_weight_gradient(self._own.bare_loss, scale)
            grad_sample_weight = self._tokens.of_all(of_kept, 0, self._row_shape)
        return [self._grad_target, grad_weight, grad_sample_weight, None]

    def _begin(self, saved: Saved, upstream: Tensor | None) -> None:
        self._tiling, self._tokens, self._upstream = saved.tiling, saved.tokens, upstream
        self._own, self._extras = saved.of_loss, NO_EXTRAS
        if self._labels is not None:
            self._kept_labels = saved.tokens.of_kept(self._labels.long(), *self._positions)
        for name, values in self._inputs.items():
            if values is not None:
                self._extras = self._extras._replace(**{name: self._of_kept(values)})

    def _of_kept(self, values: Tensor) -> Any:
        return self._tokens.of_kept(values, *self._positions)

    def _upstream_of(self, tile: Tile) -> Tensor:
        upstream = torch.ones((), device="cpu") if self._upstream is None else self._upstream
        return upstream[tile.rows] if upstream.dim() else upstream

    def _count_labels(self) -> Tensor:
        logits = logits_like(*self.layer[:2], self.settings.dtype)
        options, shard = self.settings.options, self.settings.shard
        target = self.target if self._labels is None else self._labels
        logits = shard.stand_ins(logits, target, options.dim)[0] if shard else logits
        return kernels.count_labels(logits, target, self._weight, self._normalizer, options)

    def _extras_of(self, tile: Tile, for_gradient: bool) -> Extras:
        extras, records, sizes = self._extras, self._own.records, self._tiling.sizes
        if for_gradient and self._entries is not None:
            extras = extras._replace(**self._entries)
        if records is not None:
            shard = self.settings.shard
            extras = extras._replace(
                slice_records=records,
                other_slice_records=records if tile.classes.stop < sizes.classes else None,
                first_class=tile.classes.start + (shard.first_class if shard else 0),
                all_classes=sizes.all_classes,
            )
        return extras if self._tiling.rows >= self._tiling.kept else extras.of_rows(tile.rows)

    def _on_logits(self, tile: Tile, for_gradient: bool = False) -> tuple[Tensor, Tensor, Extras]:
        """Returns a kernel's logits, target and extras."""
        logits, extras = tile.matrix[:, : tile.width], self._extras_of(tile, for_gradient)
        if self._positions:
            logits = logits.unflatten(1, (tile.classes.stop - tile.classes.start, *self._positions))
        labels, rows = self._kept_labels, tile.rows
        target = self._probabilities(rows, tile.classes) if labels is None else labels[rows]
        if for_gradient and self.settings.dtype is float16:
            masses = None if self._signed_masses is None else self._signed_masses[rows]
            scales = logits.new_empty(logits.shape[0], *self._positions, dtype=float32)
            extras = extras._replace(row_scales=scales, signed_masses=masses)
        return logits, target, extras

    def _probabilities(self, rows: slice, classes: slice) -> Tensor:
        dim, count = self.settings.options.dim, classes.stop - classes.start
        target = take_tokens(self.target.narrow(dim, classes.start, count), dim, rows)
        return target.reshape(target.shape[0], count, *self._positions)

    @functools.cached_property
    def _signed_masses(self) -> Tensor | None:
        """For float16's row scales: a bound on Σ|q| for each row whose target mass q may be
        negative, and 0 for other rows. The kernel bounds the latter by their loss."""
        smoothing, weight, tiling = self._options.smoothing, self._weight, self._tiling
        weight = weight if weight is not None and weight.numel() else None
        if self._labels is not None and not (smoothing and weight is not None):
            return None
        sums = self.target.new_zeros(2, tiling.kept, *self._positions, dtype=float32)
        if self._labels is None:
            # A reduction over a strided axis would allocate more than a tile's copy does.
            for classes, rows in itertools.product(tiling.class_ranges, tiling.row_ranges):
                if (target := self._probabilities(rows, classes).contiguous()).numel():
                    sums[0, rows] += torch.linalg.vector_norm(target, 1, 1)
                    sums[1, rows] += target.amin(1) < 0
            sums = self.settings.shard.all_reduce(sums) if self.settings.shard else sums
        masses = sums[0].clamp(min=int(self._labels is not None)) * (1 - smoothing) + smoothing
        is_signed = sums[1] > 0
        if weight is not None:
            masses *= weight.abs().nan_to_num(0, 0, 0).max()
            is_signed |= weight.min() < 0
        return torch.where(is_signed, masses, 0)


def _share_scales(gradient: Tensor, scales: Tensor | None) -> Tensor | None:
    """Rescales all the positions of a token to their largest scale, because they share one row of
    the tile. Returns that scale for each token."""
    if scales is None:
        return None
    largest = functional.pad(scales, (0, 1), value=torch.finfo(float32).tiny).amax(1)
    gradient.mul_((scales / largest[:, None])[:, None])
    return largest.where(scales.any(1), 0)
