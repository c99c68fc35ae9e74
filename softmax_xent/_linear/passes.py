"""The forward and the backward pass, as far as they are the same whichever GEMM makes the tiles."""

from torch import Tensor

from softmax_xent._cross_entropy import kernels
from softmax_xent._cross_entropy.kernels import NO_EXTRAS, Extras
from softmax_xent._linear.options import Operands, Settings
from softmax_xent._linear.saved import Saved
from softmax_xent._linear.sums import Sums
from softmax_xent._linear.tiles import Tile, Tiles
from softmax_xent._runtime import storage
from softmax_xent._stats import BLANK_STATS

# What a walk backward returns: the sums, and the gradients of the target and the class weights.
Walked = tuple[Sums, Tensor | None, Tensor | None]


class Passes:
    """Runs either pass of one call. Its arrays of rows hold only the kept tokens."""

    def __init__(
        self, operands: Operands, settings: Settings, saved: Saved, positions: tuple[int, ...]
    ) -> None:
        """`positions` are the axes that an array of rows has after that of the tokens."""
        self._operands, self._settings, self._options = operands, settings, settings.options
        self._saved, self._tiling, self._sizes = saved, saved.tiling, saved.tiling.sizes
        self._needs, self._row_shape = self._sizes.needs, (self._tiling.kept, *positions)
        self._tiles = Tiles(operands, saved.tiling, saved.kept)
        self._labels, self._extras = None, NO_EXTRAS
        if not operands.target.is_floating_point():
            self._labels = self._of_kept(operands.target.long())
        if operands.sample_weight is not None:
            self._extras = Extras(self._of_kept(operands.sample_weight))

    def take_temperature(self, temperature: Tensor) -> None:
        self._extras = self._extras._replace(temperature=self._of_kept(temperature))

    def _walk_forward(self, extras: Extras, may_keep: bool) -> Tensor:
        """Returns the loss, and fills the results in `extras`. An unreduced loss is an array of
        rows. With `may_keep`, it leaves the first tile or the sums in `_saved`."""
        raise NotImplementedError

    def _walk_backward(self, upstream: Tensor | None, extras: Extras) -> Walked:
        raise NotImplementedError

    def _backward_needs_forward(self) -> bool:
        """Whether `_walk_backward` reads what `_walk_forward` leaves."""
        return True

    def forward(self, may_keep: bool) -> list[Tensor]:
        """Returns the loss and any stats. `may_keep` lets backward have large buffers."""
        loss, stats = self._run_forward(may_keep)
        return [loss if self._sizes.is_reduced else self._of_all(loss, 0)] + [
            self._of_all(stat, blank) for stat, blank in zip(stats, BLANK_STATS, strict=False)
        ]

    def backward(self, upstream: Tensor | None, *of_stats: Tensor | None) -> list[Tensor | None]:
        """Returns a gradient or None for each of the operands."""
        storage.check_upstreams((upstream, *of_stats))
        saved, operands, extras = self._saved, self._operands, self._extras
        if of_stats:
            extras = extras.with_upstreams([s if s is None else self._of_kept(s) for s in of_stats])
        if upstream is not None and not self._sizes.is_reduced:
            upstream = self._of_kept(upstream)

        grad_target = grad_weight = None
        if self._tiling.sums_in_forward and upstream is not None and not extras.has_upstreams:
            sums = self._take_forward_sums(upstream)
        else:
            saved.sums = None
            needs_forward = self._needs.sample_weight or self._backward_needs_forward()
            if needs_forward and not saved.has_walked_forward:
                self._run_forward(may_keep=self._tiling.keeps_first_tile)
            sums, grad_target, grad_weight = self._walk_backward(upstream, extras)
        grad_linear_weight = sums.weight_gradient(operands.linear_weight)
        return [
            sums.input_gradient(operands.input, saved.kept, self._settings.shard),
            grad_linear_weight,
            sums.bias_gradient(operands.linear_bias),
            grad_target,
            grad_weight,
            self._sample_weight_gradient(upstream),
            None,
        ]

    def _run_forward(self, may_keep: bool) -> tuple[Tensor, list[Tensor]]:
        extras, results = self._extras, (self._needs.sample_weight, self._sizes.has_stats)
        if any(results):
            like = self._operands.input.new_empty(0, dtype=self._sizes.dtype)
            extras = extras.with_results(like, self._row_shape, *results)
        loss = self._walk_forward(extras, may_keep)
        self._saved.bare_loss, self._saved.has_walked_forward = extras.bare_loss, True
        return loss, extras.stats

    def _take_forward_sums(self, upstream: Tensor) -> Sums:
        if self._saved.sums is None:
            self._run_forward(may_keep=True)
        sums, self._saved.sums = self._saved.sums, None
        assert sums is not None
        if not self._sizes.is_reduced:
            if self._labels is not None:  # an ignored row's upstream gradient may be infinite
                upstream = upstream.where(self._labels != self._options.ignore_index, 0)
            upstream = upstream.reshape(-1, 1)
        sums.multiply_by(upstream)
        return sums

    def _sample_weight_gradient(self, upstream: Tensor | None) -> Tensor | None:
        if (bare_loss := self._saved.bare_loss) is None:
            return None
        return self._of_all(kernels.sample_weight_gradient(bare_loss, self._scale(upstream)), 0)

    def _scale(self, upstream: Tensor | None) -> Tensor:
        """Returns the upstream gradient of each row's loss."""
        state = self._saved.state
        assert state is not None
        if upstream is None:
            return state.new_zeros(())
        return kernels.row_scale(upstream, state, self._options)

    def _extras_of(self, tile: Tile, extras: Extras, records: Tensor | None) -> Extras:
        """Forward walks over the slices in reverse, so the later classes' records are there."""
        classes, shard = tile.layer.classes, self._settings.shard
        if records is not None:
            extras = extras._replace(
                slice_records=records,
                other_slice_records=records if classes.stop < self._sizes.classes else None,
                first_class=classes.start + (shard.first_class if shard else 0),
                all_classes=self._sizes.all_classes,
            )
        return extras if self._tiling.rows >= self._tiling.kept else extras.of_rows(tile.rows)

    def _of_kept(self, values: Tensor) -> Tensor:
        kept, shape = self._saved.kept, (self._sizes.tokens, *self._row_shape[1:])
        values = values if values.shape == shape else values.reshape(shape)
        return values.contiguous() if kept is None else values.index_select(0, kept)

    def _of_all(self, values: Tensor, blank: int, shape: tuple[int, ...] | None = None) -> Tensor:
        """Returns an array of rows in `shape`, by default that of the unreduced loss. It is never a
        view, since autograd forbids editing one that a Function returns."""
        shape = shape or (
            *self._operands.input.shape[:-1],
            *self._operands.linear_weight.shape[1:-1],
        )
        if (kept := self._saved.kept) is None:
            return values if values.shape == shape else values.view(shape).clone()
        whole = values.new_full(shape, blank)
        whole.view(self._sizes.tokens, *values.shape[1:]).index_copy_(0, kept, values)
        return whole
