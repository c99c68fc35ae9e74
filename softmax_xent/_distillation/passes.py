"""The linear form's passes for a divergence. Each tile of the student's logits has the teacher's
tile of the same rows as its target."""

from dataclasses import replace

from torch import Tensor

from softmax_xent._cross_entropy.kernels import Extras
from softmax_xent._distillation.checks import MASKED
from softmax_xent._linear.logit_passes import LogitPasses
from softmax_xent._linear.options import Operands, Settings
from softmax_xent._linear.passes import Walked
from softmax_xent._linear.saved import Saved
from softmax_xent._linear.tiles import KeptTile, Tile, Tiles, part


class DistillationPasses(LogitPasses):
    """The target of `operands` holds labels that only tell the masked rows from the others."""

    def __init__(
        self, operands: Operands, settings: Settings, saved: Saved, teacher: Operands
    ) -> None:
        super().__init__(operands, settings, saved)
        assert self._labels is not None
        assert self._sizes.teacher is not None
        self._extras = Extras(mask=self._labels != MASKED)
        self._teacher = Tiles(teacher, replace(self._tiling, sizes=self._sizes.teacher), saved.kept)
        # The teacher's latest tile, and the rows whose logits it holds.
        self._held: KeptTile | None = None
        self._held_rows: slice | None = None

    def _walk_forward(self, extras: Extras, may_keep: bool) -> Tensor:
        loss = super()._walk_forward(extras, may_keep)
        if self._held is not None and self._saved.first_tile:
            self._saved.first_teacher_tile = [self._held]
        self._held = self._held_rows = None
        return loss

    def _walk_backward(self, upstream: Tensor | None, extras: Extras) -> Walked:
        if kept := self._saved.first_teacher_tile:
            self._held, self._held_rows = kept.pop(), self._tiling.row_ranges[0]
        walked = super()._walk_backward(upstream, extras)
        self._held = self._held_rows = None  # freed before the weight's gradient is allocated
        return walked

    def _arguments(
        self, tile: Tile, matrix: Tensor, extras: Extras
    ) -> tuple[Tensor, Tensor, Extras]:
        logits, _, extras = super()._arguments(tile, matrix, extras)
        own = self._teacher.of_whole_rows(tile.rows, self._held)
        if self._held_rows != tile.rows:
            self._teacher.fill(own)
        self._held, self._held_rows = own.kept(), tile.rows
        teacher = part(self._teacher.matrix(own), slice(0, tile.layer.width), 1)
        return logits, teacher.view(logits.shape), extras
