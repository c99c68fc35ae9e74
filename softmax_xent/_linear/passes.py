"""The forward and the backward pass: the loss kernels on each tile, and what lies between tiles."""

from dataclasses import dataclass

import torch
from torch import Tensor

from softmax_xent import _C, _kernels, _storage
from softmax_xent._kernels import Extras, Part, Recipe, RowResults
from softmax_xent._linear import lift, tiling
from softmax_xent._linear.call import Needs, Operands, Settings, whole_logits_like
from softmax_xent._linear.sums import Sums, add_column_sums
from softmax_xent._linear.tiles import Tile, Tiles, take_tokens
from softmax_xent._options import NONE, accumulator, row_shape
from softmax_xent._stats import BLANK_STATS


@dataclass
class Memo:
    """What forward leaves for backward."""

    needs: Needs
    tiling: tiling.Tiling
    state: Tensor  # holds the reduction's factor
    kept: Tensor | None  # the tokens that are multiplied, unless all are
    carries: Tensor | None = None
    bare_loss: Tensor | None = None
    # These two bound each row's gradient in float16.
    losses: Tensor | None = None
    entropy: Tensor | None = None
    # Backward uses these two up. Without them it repeats forward's steps, to the same bits.
    tile: Tile | None = None
    sums: Sums | None = None

    def release(self) -> tuple[Tile | None, Sums | None]:
        held, self.tile, self.sums = (self.tile, self.sums), None, None
        return held


def _prepare(operands: Operands, settings: Settings, needs: Needs) -> Memo:
    sizes, limit = tiling.Sizes.of(operands, settings, needs), settings.memory_limit
    if limit is not None:
        tiling.check_limit(sizes, limit)
        tiling.warn_if_slow(sizes, limit)
    logits = whole_logits_like(operands, settings)
    # Before the tiles, which would report a label's position within themselves.
    state = _kernels.count_labels(
        logits, operands.target, operands.weight, operands.normalizer, settings.options
    )
    kept = None
    if sizes.may_skip:
        kept = _is_counted(operands.target, sizes, settings).nonzero()[:, 0]
        kept = kept if len(kept) < sizes.tokens else None
    count = sizes.tokens if kept is None else len(kept)
    return Memo(needs, tiling.choose(sizes, count, limit), state, kept)


def _is_counted(labels: Tensor, sizes: tiling.Sizes, settings: Settings) -> Tensor:
    counted = labels.long() != settings.options.ignore_index
    return counted.reshape(sizes.tokens, sizes.positions).any(1)


class Passes:
    """Here an array with a value for each row has the shape (kept tokens, positions)."""

    def __init__(
        self, operands: Operands, settings: Settings, needs: Needs, memo: Memo | None = None
    ) -> None:
        _storage.check(**operands._asdict())
        self.memo = memo = memo or _prepare(operands, settings, needs)
        self._operands, self._settings, self._options = operands, settings, settings.options
        self._tiling, self._sizes = memo.tiling, memo.tiling.sizes
        self._logits = whole_logits_like(operands, settings)
        self._wide = accumulator(settings.dtype)
        self._tile_options = self._options._replace(dim=1, reduction=NONE, loss_dtype=self._wide)
        self._sample_weight = self._of_kept(operands.sample_weight)
        self._labels = ignored = None
        if not operands.target.is_floating_point():
            self._labels = self._of_kept(operands.target.long())
            if not self._sizes.may_skip:
                ignored = ~_is_counted(operands.target, self._sizes, settings)[:, None]
        self._tiles = Tiles(operands, memo.tiling, memo.kept, ignored)

    def forward(self, holds: bool) -> list[Tensor]:
        """Returns the loss and any stats. With `holds`, the memo gets what saves backward work."""
        losses, stats = self._walk_forward(holds)
        stats = [self._of_all(stat, blank) for stat, blank in zip(stats, BLANK_STATS, strict=False)]
        if self._options.reduction == NONE:
            loss = self._of_all(losses, 0)
        else:
            loss = losses.sum(dtype=torch.float64) * self.memo.state[0]
            if (normalizer := self._operands.normalizer) is not None:
                loss *= torch.where(normalizer == 0, torch.nan, 1)
        # A copy, since autograd forbids editing a view that a Function returns.
        return [loss.to(self._options.loss_dtype, copy=True), *(stat.clone() for stat in stats)]

    def backward(self, upstream: Tensor | None, *of_stats: Tensor | None) -> list[Tensor | None]:
        """Returns a gradient or None for each of the operands."""
        _storage.check_upstreams((upstream, *of_stats))
        memo, operands, needs = self.memo, self._operands, self.memo.needs
        extras = Extras.of_backward(self._sample_weight, *map(self._of_kept, of_stats))
        scale = memo.state.new_zeros(())
        if upstream is not None:
            scale = self._keep(upstream) if upstream.dim() else upstream
            scale = _kernels.row_scale(scale, memo.state, self._options)
        is_early = self._tiling.is_early and upstream is not None and not extras.has_upstreams
        if (
            (self._tiling.has_carries and memo.carries is None)
            or (needs.sample_weight and memo.bare_loss is None)
            or (self._sizes.dtype == torch.float16 and not is_early and memo.losses is None)
        ):
            self._walk_forward(holds=False)

        grad_target = grad_weight = grad_sample_weight = None
        if is_early and upstream is not None:
            if memo.sums is None:
                self._walk_forward(holds=True)
            _, sums = memo.release()
            assert sums is not None
            sums.scale = upstream if sums.scale is None else upstream * sums.scale
        else:
            sums, grad_target, grad_weight = self._walk_backward(scale, extras)
        if memo.bare_loss is not None:
            grad = _kernels.sample_weight_gradient(memo.bare_loss, scale)
            grad_sample_weight = self._of_all(grad, 0)
        grad_linear_weight = sums.weight_gradient(operands.linear_weight)
        return [
            sums.input_gradient(operands.input, memo.kept, self._settings.shard),
            grad_linear_weight,
            sums.bias_gradient(operands.linear_bias),
            grad_target,
            grad_weight,
            grad_sample_weight,
            None,
        ]

    def _walk_forward(self, holds: bool) -> tuple[Tensor, list[Tensor]]:
        memo, shape = self.memo, (self._tiling.kept, self._sizes.positions)
        losses = self._logits.new_empty(shape, dtype=self._wide)
        bare_loss, stats = RowResults.empty(
            losses, shape, memo.needs.sample_weight, self._options.return_stats
        )
        extras = Extras(self._sample_weight, RowResults(bare_loss, stats))
        if self._tiling.has_carries:
            memo.carries = losses.new_zeros(*shape, _C.CARRY_VALUES)
        is_early, sums, scale = holds and self._tiling.is_early, None, memo.state[0]

        def visit(tile: Tile) -> None:
            nonlocal sums, scale, extras
            # No sooner, since the GPU may be idle until the first tile.
            if is_early and sums is None:
                sums = self._new_sums(scale, extras, is_early=True)
                scale, extras = self._lift_forward(scale, extras, sums.lift)
            logits, target, recipe, own_extras = self._kernel_arguments(tile, extras)
            which_pass = _kernels.LOSS if sums is None else _kernels.LOSS_AND_GRADIENT
            call = logits, target, self._operands.weight, None, recipe, own_extras
            grad_and_scale = (None, None) if sums is None else (logits, scale)
            losses[tile.rows] = _kernels.forward(which_pass, *call, *grad_and_scale)[0]
            if sums is not None:
                sums.add(tile)
            elif holds and self._tiling.is_one_tile and any(memo.needs[:5]):
                memo.tile = tile

        self._tiles.for_each(visit)
        if (shard := self._settings.shard) and memo.carries is not None:
            call = self._labels, self._operands.weight, None, self._tile_options, extras
            losses, _ = shard.join(memo.carries, self._settings.dtype, *call)
        # Only now: if a tile runs out of memory, a later backward must not find half a sum.
        memo.bare_loss, memo.sums = bare_loss, sums
        if self._sizes.dtype == torch.float16:
            if sums is not None and sums.lift is not None and sums.lift.ratios is not None:
                losses.mul_(sums.lift.ratios)  # powers of two, so this undoes the lift exactly
            memo.losses, memo.entropy = losses, stats[1] if stats else None
        return losses, list(stats)

    def _walk_backward(
        self, scale: Tensor, extras: Extras
    ) -> tuple[Sums, Tensor | None, Tensor | None]:
        """Also returns the gradients of the target and of the class weights."""
        operands, needs, sizes = self._operands, self.memo.needs, self._sizes
        held = self.memo.release()[0]
        sums = self._new_sums(scale, extras, is_early=False)
        lifted_scale, lifted = scale, extras
        if sums.lift is not None:
            factors = sums.lift.factors()
            lifted_scale = scale.double() * factors
            of_logsumexp, of_entropy = (
                upstream if upstream is None else (upstream * factors).to(self._wide)
                for upstream in (extras.logsumexp_upstream, extras.entropy_upstream)
            )
            lifted = Extras.of_backward(extras.sample_weight, of_logsumexp, of_entropy)
        by_class = sizes.classes, sizes.positions
        grad_target = operands.target.new_empty(sizes.tokens, *by_class) if needs.target else None
        grad_weight = scale.new_zeros(by_class, dtype=self._wide) if needs.weight else None

        def derive(tile: Tile, derivative: int, output: Tensor | None = None) -> Tensor:
            own_scale, all_extras = (lifted_scale, lifted) if output is None else (scale, extras)
            logits, target, recipe, own_extras = self._kernel_arguments(tile, all_extras)
            upstream = own_scale.expand(self._tiling.kept, sizes.positions)[tile.rows]
            call = logits, target, operands.weight, upstream, self.memo.state, recipe, own_extras
            output = logits if output is None else output
            return _kernels.backward(_kernels.GRADIENT, *call, output, derivative)

        def visit(tile: Tile) -> None:
            if grad_target is not None:
                derive(tile, _kernels.OF_TARGET, grad_target[tile.rows, tile.classes])
            if grad_weight is not None:
                terms = grad_weight.new_empty(len(tile.logits), *grad_weight[tile.classes].shape)
                derive(tile, _kernels.OF_WEIGHT, terms)
                add_column_sums(grad_weight[tile.classes].flatten(), terms.flatten(1))
            if needs.through_logits:
                derive(tile, _kernels.OF_LOGITS)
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
            (shard.whole_of(of_classes) if shard else of_classes).to(operands.weight.dtype),
        )

    def _new_sums(self, scale: Tensor, extras: Extras, is_early: bool) -> Sums:
        dtype, memo, chosen = self._sizes.dtype, self.memo, None
        if dtype == torch.float16 or (is_early and dtype == torch.bfloat16):
            known = () if is_early else (memo.losses, memo.entropy)
            rows = lift.Rows(self._labels, *known)
            chosen = lift.choose(scale.double(), extras, rows, self._operands, self._settings)
        return Sums(self._tiling, self._operands.input, chosen)

    def _lift_forward(
        self, scale: Tensor, extras: Extras, chosen: lift.Lift | None
    ) -> tuple[Tensor, Extras]:
        """A forward pass takes one scale, so the tokens' own factors join their sample weights."""
        if chosen is None:
            return scale, extras
        if chosen.ratios is not None:
            weights = (1 if extras.sample_weight is None else extras.sample_weight) / chosen.ratios
            weights = weights.to(self._wide).expand(self._tiling.kept, self._sizes.positions)
            extras = extras._replace(sample_weight=weights.contiguous())
        return scale * chosen.shared, extras

    def _kernel_arguments(
        self, tile: Tile, extras: Extras
    ) -> tuple[Tensor, Tensor, Recipe, Extras]:
        rows, classes, dim = tile.rows, tile.classes, self._options.dim
        logits = tile.logits.unflatten(1, (classes.stop - classes.start, self._sizes.positions))
        if self._labels is not None:
            target = self._labels[rows]
        else:
            target = self._operands.target.narrow(dim, classes.start, logits.shape[1])
            target = take_tokens(target, dim, rows).reshape(logits.shape)
        carries, shard = self.memo.carries, self._settings.shard
        first_class = classes.start + (shard.first_class if shard else 0)
        part = Part(
            carries, carries if classes.start else None, first_class, self._sizes.all_classes
        )
        recipe = Recipe.of(logits.shape, self._tile_options)
        return logits, target, recipe, extras.of_tile(rows, part)

    def _of_kept(self, values: Tensor | None) -> Tensor | None:
        return None if values is None else self._keep(values)

    def _keep(self, values: Tensor) -> Tensor:
        values, kept = values.reshape(self._sizes.tokens, self._sizes.positions), self.memo.kept
        return values.contiguous() if kept is None else values.index_select(0, kept)

    def _of_all(self, values: Tensor, blank: int) -> Tensor:
        if self.memo.kept is not None:
            whole = values.new_full((self._sizes.tokens, self._sizes.positions), blank)
            values = whole.index_copy_(0, self.memo.kept, values)
        return values.view(row_shape(self._logits.shape, self._options.dim))
