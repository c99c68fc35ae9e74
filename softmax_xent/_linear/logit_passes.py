"""The passes on torch's GEMM, whose tiles hold logits. The loss kernel turns each tile into its
gradient in place."""

import torch
from torch import Tensor

from softmax_xent import _C
from softmax_xent._C import Derivative, Pass
from softmax_xent._cross_entropy import kernels
from softmax_xent._cross_entropy.kernels import Extras
from softmax_xent._linear import prescale
from softmax_xent._linear.options import Operands, Settings
from softmax_xent._linear.passes import Passes, Walked
from softmax_xent._linear.prescale import Prescale
from softmax_xent._linear.saved import Saved, count_labels, reduces_in_kernel
from softmax_xent._linear.sums import Sums, add_column_sums, without_nans
from softmax_xent._linear.tiles import Tile, part, take_tokens
from softmax_xent._runtime.rows import NONE, accumulator


class LogitPasses(Passes):
    """Its arrays of rows have the shape (kept tokens, positions)."""

    def __init__(self, operands: Operands, settings: Settings, saved: Saved) -> None:
        super().__init__(operands, settings, saved, (saved.tiling.sizes.positions,))
        self._wide = accumulator(settings.dtype)
        self._tile_options = self._options._replace(dim=1, reduction=NONE, loss_dtype=self._wide)

    def _backward_needs_forward(self) -> bool:
        return self._has_records() or self._sizes.dtype == torch.float16

    def _has_records(self) -> bool:
        return self._sizes.gives_log_probs or not self._tiling.has_whole_rows

    def _walk_forward(self, extras: Extras, may_keep: bool) -> Tensor:
        saved, operands = self._saved, self._operands
        if self._has_records():
            shape = *self._row_shape, _C.SLICE_RECORD_VALUES
            saved.slice_records = operands.input.new_zeros(shape, dtype=self._wide)
        if may_keep and self._tiling.sums_in_forward:
            return self._reduce(self._sum_in_forward(extras), extras)
        in_kernel = reduces_in_kernel(self._tiling)
        loss = None if in_kernel else operands.input.new_empty(self._row_shape, dtype=self._wide)

        def visit(tile: Tile, _: bool) -> None:
            nonlocal loss
            logits, target, own_extras = self._arguments(tile, self._tiles.fill(tile), extras)
            call = Pass.LOSS, logits, target, operands.weight
            if loss is None:
                options = self._options._replace(dim=1)
                if self._sizes.dtype == torch.float16:
                    saved.losses = logits.new_empty(self._row_shape, dtype=self._wide)
                    own_extras = own_extras._replace(bare_loss=saved.losses)
                loss, saved.state = kernels.forward(*call, operands.normalizer, options, own_extras)
            else:
                loss[tile.rows] = kernels.forward(*call, None, self._tile_options, own_extras)[0]
            if may_keep and self._tiling.keeps_first_tile and tile.is_first:
                saved.first_tile = [tile.kept()]

        self._tiles.for_each(visit, in_reverse=True)
        assert loss is not None
        if (shard := self._settings.shard) and saved.slice_records is not None:
            call = self._labels, operands.weight, None, self._tile_options, extras
            loss, _ = shard.join(saved.slice_records, self._settings.dtype, *call)
        return loss if in_kernel else self._reduce(loss, extras)

    def _reduce(self, losses: Tensor, extras: Extras) -> Tensor:
        saved, dtype = self._saved, self._options.loss_dtype
        if self._sizes.dtype == torch.float16:  # copies, since the caller may edit its results
            saved.losses = losses.clone()
            saved.entropy = None if extras.entropy is None else extras.entropy.clone()
        if not self._sizes.is_reduced:
            return losses.to(dtype)
        assert saved.state is not None
        loss = losses.sum(dtype=torch.float64) * saved.state[0]
        if (normalizer := self._operands.normalizer) is not None:
            loss *= torch.where(normalizer == 0, torch.nan, 1)
        return loss.to(dtype)

    def _sum_in_forward(self, extras: Extras) -> Tensor:
        """Leaves the sums for an upstream gradient of 1 in `_saved`, and returns the losses."""
        assert self._saved.state is not None
        operands, state = self._operands, self._saved.state
        is_16_bit = self._sizes.dtype.itemsize == 2
        losses = operands.input.new_empty(self._row_shape, dtype=self._wide)
        sums = Sums(self._tiling, operands.input)
        scale = state[0]
        chosen: Prescale | None = None
        one = state.new_ones((), device="cpu")

        def in_one_pass(tile: Tile, _: bool) -> None:
            nonlocal chosen, scale, extras
            matrix = self._tiles.fill(tile)
            # This comes after the first GEMM is queued, so that the GPU is not idle.
            if is_16_bit and chosen is None:
                rows = prescale.Rows(self._row_shape, one, state, extras, self._labels)
                chosen = self._prescale(sums, rows)
                scale, extras = scale * chosen.factors[-1, 0], self._with_ratios(extras, chosen)
            logits, target, own_extras = self._arguments(tile, matrix, extras)
            call = logits, target, operands.weight, None, self._tile_options, own_extras
            losses[tile.rows] = kernels.forward(Pass.LOSS_AND_GRADIENT, *call, logits, scale)[0]
            self._add(tile, matrix, sums, chosen)

        # Any row of an unreduced loss may get a large upstream gradient, so each has a prescale of
        # its own, which depends on its loss. A kernel that stores records takes two passes as well.
        def in_two_passes(tile: Tile, _is_filled: bool) -> None:
            matrix = self._tiles.fill(tile)
            logits, target, own_extras = self._arguments(tile, matrix, extras)
            call, options = (logits, target, operands.weight), self._tile_options
            own, _state = kernels.forward(Pass.LOSS, *call, None, options, own_extras)
            losses[tile.rows] = own
            tile_call = operands._replace(target=target), self._settings._replace(options=options)
            labels = None if self._labels is None else part(self._labels, tile.rows)
            rows = prescale.Rows(own.shape, one, state, own_extras, labels, own)
            factors = one
            if sums.input_scale is not None:
                factors, _, inverses, *_ = prescale.of_each_row(rows, *tile_call)
                sums.input_scale[tile.rows] = inverses[:-1]
            kernels.backward(Pass.GRADIENT, *call, factors, state, options, own_extras, logits)
            self._add_to_input(tile, matrix, sums)

        if is_16_bit and not self._sizes.is_reduced:
            sums.input_scale = torch.empty_like(losses)
        needs_loss_first = sums.input_scale is not None or self._has_records()
        self._tiles.for_each(in_two_passes if needs_loss_first else in_one_pass)
        if chosen is not None and not chosen.is_shared:
            losses.mul_(chosen.ratios())
        # Stored last: if a tile runs out of memory, a later backward must not find half a sum.
        self._saved.sums = sums
        return losses

    def _walk_backward(self, upstream: Tensor | None, extras: Extras) -> Walked:
        operands, needs, sizes, saved = self._operands, self._needs, self._sizes, self._saved
        if saved.state is None:
            saved.state = count_labels(operands, self._settings)
        state, sums, chosen = saved.state, Sums(self._tiling, operands.input), None
        if sizes.dtype == torch.float16:
            given = state.new_zeros(()) if upstream is None else upstream
            known = self._labels, saved.losses, saved.entropy
            rows = prescale.Rows(self._row_shape, given, state, extras, *known)
            chosen = self._prescale(sums, rows)
            prescaled = chosen.upstreams, chosen.applied_to(extras)
        else:
            prescaled = self._scale(upstream), extras
        by_class = sizes.classes, sizes.positions
        grad_target = operands.target.new_empty(sizes.tokens, *by_class) if needs.target else None
        grad_weight = state.new_zeros(by_class, dtype=self._wide) if needs.weight else None

        def derive(tile: Tile, matrix: Tensor, derivative: int, output: Tensor | None) -> None:
            scale, all_extras = prescaled if output is None else (self._scale(upstream), extras)
            logits, target, own_extras = self._arguments(tile, matrix, all_extras)
            scale = part(scale.expand(self._row_shape), tile.rows)
            call = logits, target, operands.weight, scale, state, self._tile_options, own_extras
            kernels.backward(Pass.GRADIENT, *call, logits if output is None else output, derivative)

        def visit(tile: Tile, is_filled: bool) -> None:
            matrix = self._tiles.matrix(tile) if is_filled else self._tiles.fill(tile)
            classes = tile.layer.classes
            if grad_target is not None:
                derive(tile, matrix, Derivative.TARGET, grad_target[tile.rows, classes])
            if grad_weight is not None:
                terms = grad_weight.new_empty(len(matrix), *grad_weight[classes].shape)
                derive(tile, matrix, Derivative.WEIGHT_PER_ROW, terms)
                add_column_sums(grad_weight[classes].flatten(), terms.flatten(1))
            if needs.through_logits:
                derive(tile, matrix, Derivative.LOGITS, None)
                self._add(tile, matrix, sums, chosen)

        if needs.through_logits or needs.target or needs.weight:
            self._tiles.for_each(visit, saved.first_tile)
        if grad_target is not None:
            grad_target = grad_target.view(operands.target.shape)
        if grad_weight is None or operands.weight is None:
            return sums, grad_target, None
        shard, of_classes = self._settings.shard, grad_weight.sum(1)
        of_classes = shard.gather_classes(of_classes) if shard else of_classes
        return sums, grad_target, of_classes.to(operands.weight.dtype)

    def _arguments(
        self, tile: Tile, matrix: Tensor, extras: Extras
    ) -> tuple[Tensor, Tensor, Extras]:
        """Returns the logits, the target and the extras of one tile, for the loss kernel."""
        rows, classes, dim = tile.rows, tile.layer.classes, self._options.dim
        logits = part(matrix, slice(0, tile.layer.width), 1)
        logits = logits.view(matrix.shape[0], classes.stop - classes.start, self._sizes.positions)
        if self._labels is not None:
            target = part(self._labels, rows)
        else:
            target = part(self._operands.target, classes, dim)
            target = take_tokens(target, dim, rows).reshape(logits.shape)
        return logits, target, self._extras_of(tile, extras, self._saved.slice_records)

    def _prescale(self, sums: Sums, rows: prescale.Rows) -> Prescale:
        """Chooses the prescale, and has `sums` divide it out."""
        input = self._operands.input if self._needs.linear_weight else None
        chosen = prescale.choose(rows, self._operands, self._settings, input)
        sums.input_scale, sums.weight_scale = chosen.input_scale(), chosen.weight_scale()
        sums.bias_scale = chosen.bias_scale() if self._needs.linear_bias else None
        return chosen

    def _with_ratios(self, extras: Extras, chosen: Prescale) -> Extras:
        """A forward pass takes one scale, so the tokens' own factors join their sample weights."""
        if chosen.is_shared:
            return extras
        weights = (1 if extras.sample_weight is None else extras.sample_weight) / chosen.ratios()
        weights = weights.to(self._wide).expand(self._row_shape)
        return extras._replace(sample_weight=weights.contiguous())

    def _add(self, tile: Tile, grad: Tensor, sums: Sums, chosen: Prescale | None) -> None:
        if self._needs.linear_weight:
            input = chosen.weighted_input(tile.input, tile.rows) if chosen else tile.input
            input = without_nans(input) if self._has_ignored_rows() else input
            sums.add_to_weight(tile, grad, input)
        if self._needs.linear_bias:
            sums.add_to_bias(tile, grad, chosen.weighted_ones(tile.rows) if chosen else None)
        if self._needs.input:
            self._add_to_input(tile, grad, sums)

    def _add_to_input(self, tile: Tile, grad: Tensor, sums: Sums) -> None:
        if self._tiling.pads_classes and self._has_ignored_rows():
            grad[:, tile.layer.width :].zero_()  # a NaN in an ignored row has reached the padding
        sums.add_to_input(tile, grad)

    def _has_ignored_rows(self) -> bool:
        return self._labels is not None and not self._sizes.may_skip
