"""The forward and the backward pass: the loss kernel on each tile, and the sums over tiles."""

from dataclasses import dataclass

import torch
from torch import Tensor

from softmax_xent import _C
from softmax_xent._C import Derivative, Pass
from softmax_xent._cross_entropy import kernels
from softmax_xent._cross_entropy.kernels import Extras
from softmax_xent._linear import prescale, tiling
from softmax_xent._linear.options import Needs, Operands, Settings, whole_logits_like
from softmax_xent._linear.sums import Sums, add_column_sums
from softmax_xent._linear.tiles import Tile, Tiles, take_tokens
from softmax_xent._runtime import storage
from softmax_xent._runtime.rows import NONE, accumulator, row_shape
from softmax_xent._stats import BLANK_STATS


@dataclass
class Saved:
    """What forward leaves for backward."""

    needs: Needs
    tiling: tiling.Tiling
    state: Tensor  # holds the reduction's factor
    kept: Tensor | None  # the tokens that are multiplied, unless all are
    slice_records: Tensor | None = None
    bare_loss: Tensor | None = None
    # In float16, the prescale uses these two to bound each row's gradient.
    losses: Tensor | None = None
    entropy: Tensor | None = None
    # Backward consumes these two. Without them it repeats forward's steps, to the same bits.
    tile: Tile | None = None
    sums: Sums | None = None

    def release(self) -> tuple[Tile | None, Sums | None]:
        held, self.tile, self.sums = (self.tile, self.sums), None, None
        return held


def _prepare(operands: Operands, settings: Settings, needs: Needs) -> Saved:
    sizes, limit = tiling.Sizes.of(operands, settings, needs), settings.memory_limit
    if limit is not None:
        tiling.check_limit(sizes, limit)
        tiling.warn_if_slow(sizes, limit)
    logits = whole_logits_like(operands, settings)
    # The labels are checked here, since a tile would report a position within itself.
    state = kernels.count_labels(
        logits, operands.target, operands.weight, operands.normalizer, settings.options
    )
    kept = None
    if sizes.may_skip:
        kept = _is_counted(operands.target, sizes, settings).nonzero()[:, 0]
        kept = kept if len(kept) < sizes.tokens else None
    count = sizes.tokens if kept is None else len(kept)
    return Saved(needs, tiling.choose(sizes, count, limit), state, kept)


def _is_counted(labels: Tensor, sizes: tiling.Sizes, settings: Settings) -> Tensor:
    counted = labels.long() != settings.options.ignore_index
    return counted.reshape(sizes.tokens, sizes.positions).any(1)


class Passes:
    """Runs either pass of one call. Its arrays of rows have the shape (kept tokens, positions)."""

    def __init__(
        self, operands: Operands, settings: Settings, needs: Needs, saved: Saved | None = None
    ) -> None:
        storage.check(**operands._asdict())
        self.saved = saved = saved or _prepare(operands, settings, needs)
        self._operands, self._settings, self._options = operands, settings, settings.options
        self._tiling, self._sizes = saved.tiling, saved.tiling.sizes
        self._logits = whole_logits_like(operands, settings)
        self._wide = accumulator(settings.dtype)
        self._tile_options = self._options._replace(dim=1, reduction=NONE, loss_dtype=self._wide)
        self._sample_weight = self._of_kept(operands.sample_weight)
        self._labels = ignored = None
        if not operands.target.is_floating_point():
            self._labels = self._of_kept(operands.target.long())
            if not self._sizes.may_skip:
                ignored = ~_is_counted(operands.target, self._sizes, settings)[:, None]
        self._tiles = Tiles(operands, saved.tiling, saved.kept, ignored)

    def forward(self, may_keep: bool) -> list[Tensor]:
        """Returns the loss and any stats. `may_keep` lets `saved` hold large buffers."""
        losses, stats = self._walk_forward(may_keep)
        stats = [self._of_all(stat, blank) for stat, blank in zip(stats, BLANK_STATS, strict=False)]
        if self._options.reduction == NONE:
            loss = self._of_all(losses, 0)
        else:
            loss = losses.sum(dtype=torch.float64) * self.saved.state[0]
            if (normalizer := self._operands.normalizer) is not None:
                loss *= torch.where(normalizer == 0, torch.nan, 1)
        # A copy, since autograd forbids editing a view that a Function returns.
        return [loss.to(self._options.loss_dtype, copy=True), *(stat.clone() for stat in stats)]

    def backward(self, upstream: Tensor | None, *of_stats: Tensor | None) -> list[Tensor | None]:
        """Returns a gradient or None for each of the operands."""
        storage.check_upstreams((upstream, *of_stats))
        saved, operands, needs = self.saved, self._operands, self.saved.needs
        extras = Extras(self._sample_weight).with_upstreams([*map(self._of_kept, of_stats)])
        scale = saved.state.new_zeros(())
        if upstream is not None:
            scale = self._keep(upstream) if upstream.dim() else upstream
            scale = kernels.row_scale(scale, saved.state, self._options)
        in_forward = (
            self._tiling.sums_in_forward and upstream is not None and not extras.has_upstreams
        )
        if (
            (self._tiling.has_slice_records and saved.slice_records is None)
            or (needs.sample_weight and saved.bare_loss is None)
            or (self._sizes.dtype == torch.float16 and not in_forward and saved.losses is None)
        ):
            self._walk_forward(may_keep=False)

        grad_target = grad_weight = grad_sample_weight = None
        if in_forward and upstream is not None:
            if saved.sums is None:
                self._walk_forward(may_keep=True)
            _, sums = saved.release()
            assert sums is not None
            sums.scale = upstream if sums.scale is None else upstream * sums.scale
        else:
            sums, grad_target, grad_weight = self._walk_backward(scale, extras)
        if saved.bare_loss is not None:
            grad = kernels.sample_weight_gradient(saved.bare_loss, scale)
            grad_sample_weight = self._of_all(grad, 0)
        grad_linear_weight = sums.weight_gradient(operands.linear_weight)
        return [
            sums.input_gradient(operands.input, saved.kept, self._settings.shard),
            grad_linear_weight,
            sums.bias_gradient(operands.linear_bias),
            grad_target,
            grad_weight,
            grad_sample_weight,
            None,
        ]

    def _walk_forward(self, may_keep: bool) -> tuple[Tensor, list[Tensor]]:
        saved, shape = self.saved, (self._tiling.kept, self._sizes.positions)
        losses = self._logits.new_empty(shape, dtype=self._wide)
        extras = Extras(self._sample_weight).with_results(
            losses, shape, saved.needs.sample_weight, self._options.return_stats
        )
        if self._tiling.has_slice_records:
            saved.slice_records = losses.new_zeros(*shape, _C.SLICE_RECORD_VALUES)
        in_forward, sums, scale = may_keep and self._tiling.sums_in_forward, None, saved.state[0]

        def visit(tile: Tile) -> None:
            nonlocal sums, scale, extras
            # The sums are set up after the first GEMM is queued, so that the GPU is not idle.
            if in_forward and sums is None:
                sums = self._new_sums(scale, extras, in_forward=True)
                scale, extras = self._prescale_forward(scale, extras, sums.prescale)
            logits, target, own_extras = self._kernel_arguments(tile, extras)
            which_pass = Pass.LOSS if sums is None else Pass.LOSS_AND_GRADIENT
            call = logits, target, self._operands.weight, None, self._tile_options, own_extras
            grad_and_scale = (None, None) if sums is None else (logits, scale)
            losses[tile.rows] = kernels.forward(which_pass, *call, *grad_and_scale)[0]
            if sums is not None:
                sums.add(tile)
            elif may_keep and self._tiling.is_one_tile and any(saved.needs[:5]):
                saved.tile = tile

        self._tiles.for_each(visit)
        if (shard := self._settings.shard) and saved.slice_records is not None:
            call = self._labels, self._operands.weight, None, self._tile_options, extras
            losses, _ = shard.join(saved.slice_records, self._settings.dtype, *call)
        # Stored last: if a tile runs out of memory, a later backward must not find half a sum.
        saved.bare_loss, saved.sums = extras.bare_loss, sums
        if self._sizes.dtype == torch.float16:
            if sums is not None and sums.prescale is not None and sums.prescale.ratios is not None:
                losses.mul_(sums.prescale.ratios)  # exact, as these are powers of two
            saved.losses, saved.entropy = losses, extras.entropy
        return losses, extras.stats

    def _walk_backward(
        self, scale: Tensor, extras: Extras
    ) -> tuple[Sums, Tensor | None, Tensor | None]:
        """Returns the sums, and the gradients of the target and of the class weights."""
        operands, needs, sizes = self._operands, self.saved.needs, self._sizes
        held = self.saved.release()[0]
        sums = self._new_sums(scale, extras, in_forward=False)
        prescaled_scale, prescaled = scale, extras
        if sums.prescale is not None:
            factors = sums.prescale.factors()
            prescaled_scale = scale.double() * factors
            of_logsumexp, of_entropy = (
                upstream if upstream is None else (upstream * factors).to(self._wide)
                for upstream in (extras.logsumexp_upstream, extras.entropy_upstream)
            )
            prescaled = extras.with_upstreams([of_logsumexp, of_entropy])
        by_class = sizes.classes, sizes.positions
        grad_target = operands.target.new_empty(sizes.tokens, *by_class) if needs.target else None
        grad_weight = scale.new_zeros(by_class, dtype=self._wide) if needs.weight else None

        def derive(tile: Tile, derivative: int, output: Tensor | None = None) -> Tensor:
            own_scale, all_extras = (
                (prescaled_scale, prescaled) if output is None else (scale, extras)
            )
            logits, target, own_extras = self._kernel_arguments(tile, all_extras)
            upstream = own_scale.expand(self._tiling.kept, sizes.positions)[tile.rows]
            call = logits, target, operands.weight, upstream, self.saved.state, self._tile_options
            output = logits if output is None else output
            return kernels.backward(Pass.GRADIENT, *call, own_extras, output, derivative)

        def visit(tile: Tile) -> None:
            if grad_target is not None:
                derive(tile, Derivative.TARGET, grad_target[tile.rows, tile.classes])
            if grad_weight is not None:
                terms = grad_weight.new_empty(len(tile.logits), *grad_weight[tile.classes].shape)
                derive(tile, Derivative.WEIGHT_PER_ROW, terms)
                add_column_sums(grad_weight[tile.classes].flatten(), terms.flatten(1))
            if needs.through_logits:
                derive(tile, Derivative.LOGITS)
                sums.add(tile)

        if held is not None:
            visit(held)
        elif any(needs[:5]):
            self._tiles.for_each(visit)
        if grad_target is not None:
            grad_target = grad_target.view(operands.target.shape)
        if grad_weight is None or operands.weight is None:
            return sums, grad_target, None
        shard, of_classes = self._settings.shard, grad_weight.sum(1)
        return (
            sums,
            grad_target,
            (shard.gather_classes(of_classes) if shard else of_classes).to(operands.weight.dtype),
        )

    def _new_sums(self, scale: Tensor, extras: Extras, in_forward: bool) -> Sums:
        dtype, saved, chosen = self._sizes.dtype, self.saved, None
        if dtype == torch.float16 or (in_forward and dtype == torch.bfloat16):
            known = () if in_forward else (saved.losses, saved.entropy)
            rows = prescale.Rows(self._labels, *known)
            chosen = prescale.choose(scale.double(), extras, rows, self._operands, self._settings)
        return Sums(self._tiling, self._operands.input, chosen)

    def _prescale_forward(
        self, scale: Tensor, extras: Extras, chosen: prescale.Prescale | None
    ) -> tuple[Tensor, Extras]:
        """A forward pass takes one scale, so the tokens' own factors join their sample weights."""
        if chosen is None:
            return scale, extras
        if chosen.ratios is not None:
            weights = (1 if extras.sample_weight is None else extras.sample_weight) / chosen.ratios
            weights = weights.to(self._wide).expand(self._tiling.kept, self._sizes.positions)
            extras = extras._replace(sample_weight=weights.contiguous())
        return scale * chosen.shared, extras

    def _kernel_arguments(self, tile: Tile, extras: Extras) -> tuple[Tensor, Tensor, Extras]:
        """Returns the logits, the target and the extras of one tile."""
        rows, classes, dim = tile.rows, tile.classes, self._options.dim
        logits = tile.logits.unflatten(1, (classes.stop - classes.start, self._sizes.positions))
        if self._labels is not None:
            target = self._labels[rows]
        else:
            target = self._operands.target.narrow(dim, classes.start, logits.shape[1])
            target = take_tokens(target, dim, rows).reshape(logits.shape)
        records, shard = self.saved.slice_records, self._settings.shard
        extras = extras._replace(
            slice_records=records,
            other_slice_records=records if classes.start else None,  # those of the tiles before
            first_class=classes.start + (shard.first_class if shard else 0),
            all_classes=self._sizes.all_classes,
        )
        return logits, target, extras.of_rows(rows)

    def _of_kept(self, values: Tensor | None) -> Tensor | None:
        return None if values is None else self._keep(values)

    def _keep(self, values: Tensor) -> Tensor:
        values, kept = values.reshape(self._sizes.tokens, self._sizes.positions), self.saved.kept
        return values.contiguous() if kept is None else values.index_select(0, kept)

    def _of_all(self, values: Tensor, blank: int) -> Tensor:
        if self.saved.kept is not None:
            whole = values.new_full((self._sizes.tokens, self._sizes.positions), blank)
            values = whole.index_copy_(0, self.saved.kept, values)
        return values.view(row_shape(self._logits.shape, self._options.dim))
