"""A divergence as a loss of the linear engine. A tile's target is the teacher's tile."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from softmax_xent._C import Pass
from softmax_xent._cross_entropy import kernels
from softmax_xent._cross_entropy.kernels import Extras
from softmax_xent._cross_entropy.linear_loss import CrossEntropy
from softmax_xent._distillation.checks import MASKED
from softmax_xent._linear.engine import Saved
from softmax_xent._linear.gemm_torch import TorchGemm
from softmax_xent._linear.layer import Layer, Settings
from softmax_xent._linear.protocols import Demands, Tile
from softmax_xent._linear.sizes import Sizes
from softmax_xent._linear.tiles import Tiles
from softmax_xent._linear.tiling import Tiling

_LEAST_DIVERGENCE = 2.0**-40  # leaves room for the gradient's own rounding errors
_LEAST_ENTROPY = 2.0**-60  # keeps an upstream gradient finite once it is divided by the scale


@functools.lru_cache(maxsize=256)
def _demands(of_labels: Demands, teacher: Sizes) -> Demands:
    def workspace(tiling: Tiling) -> int:
        own = Tiling(teacher, tiling.kept, tiling.rows, tiling.classes)
        return of_labels.workspace(tiling) + Tiles.workspace(own) + 16 * teacher.tokens

    return of_labels._replace(
        workspace=workspace, partial_values=0, has_second_tile=True, needs_whole_rows=True
    )


class Divergence(CrossEntropy):
    """A divergence for the engine. Its labels only mark which rows are masked."""

    def __init__(
        self, settings: Settings, teacher_dtype: torch.dtype, tensors: Any, needs: Sequence[bool]
    ) -> None:
        (input, weight, bias), (mask, normalizer) = tensors[:3], tensors[6:]
        label = 0 if len(weight) > settings.padding else MASKED
        labels = input.new_full(input.shape[:-1], label, dtype=torch.int64)
        labels = labels if mask is None else labels.masked_fill_(~mask, MASKED)
        student = input, weight, bias, labels, None, None, normalizer
        super().__init__(settings, student, (*needs[:3], *[False] * 4))
        self._teacher, of_teacher = Layer(*tensors[3:6]), settings._replace(dtype=teacher_dtype)
        self._sizes = Sizes.of(self._teacher, of_teacher, [False] * 3, TorchGemm, self.demands)
        self.demands = _demands(self.demands, self._sizes)

    def forward(self, tile: Tile) -> None:
        self._fill_teacher(tile)
        super().forward(tile)

    def forward_and_gradient(self, tile: Tile, out: Tensor) -> Tensor | None:
        self._fill_teacher(tile)
        if out.dtype is not torch.float16:
            return super().forward_and_gradient(tile, out)
        super().forward(tile)
        return self.gradient(tile, out)

    def gradient(self, tile: Tile, out: Tensor) -> Tensor | None:
        self._fill_teacher(tile)
        if out.dtype is torch.float16:
            return self._scaled_gradient(tile)
        return super().gradient(tile, out)

    def end_forward(self) -> list[Tensor]:
        self._own.more = self._tiles.buffers if self._saved.first_tile else None
        del self._tiles, self._held
        return super().end_forward()

    def end_backward(self) -> list[Tensor | None]:
        del self._tiles, self._held  # freed before the weight's gradient is allocated
        return [None] * 5

    def _begin(self, saved: Saved, upstream: Tensor | None) -> None:
        super()._begin(saved, upstream)
        self._saved, self._extras = saved, Extras(mask=self._kept_labels != MASKED)
        kept, self._own.more, tiling = self._own.more, None, saved.tiling
        tiling = Tiling(self._sizes, tiling.kept, tiling.rows, tiling.classes)
        self._gemm = TorchGemm(tiling, self._teacher.input)
        self._tiles = Tiles(self._teacher, tiling, saved.tokens, kept)
        # The rows whose logits the teacher's tile holds, and those logits.
        self._held: tuple[Any, Any] = tiling.row_ranges[0] if kept else None, None

    def _fill_teacher(self, tile: Tile) -> None:
        own = self._tiles.cut(tile.rows, tile.classes)
        if self._held[0] != tile.rows:
            self._gemm.fill(own)
        self._held = tile.rows, own.matrix[:, : tile.width]

    def _on_logits(self, tile: Tile, for_gradient: bool = False) -> tuple[Tensor, Tensor, Extras]:
        return tile.matrix[:, : tile.width], self._held[1], self._extras_of(tile, for_gradient)

    def _scaled_gradient(self, tile: Tile) -> Tensor:
        """Writes the float16 gradient, and returns its row scales. A scale needs a bound on the
        row's gradient, which comes from the row's loss, so a pass for the losses runs first."""
        (logits, teacher, extras), options = self._on_logits(tile), self._unreduced
        stats = extras.with_results(logits, logits.shape[:1], False, options.return_stats)
        losses = kernels.forward(Pass.LOSS, logits, teacher, None, None, options, stats)[0]
        upstream = self._upstream_of(tile).to(losses.device, torch.float64)
        upstream = kernels.row_scale(upstream, self._own.state, self._options)
        # The bound is from Pinsker's inequality. KL(T‖S) may be infinite, but its gradient is at
        # most 1.
        losses = losses.double().clamp(min=_LEAST_DIVERGENCE)
        bounds = 2 * losses + (2 * losses).sqrt()
        is_forward_kl = self.settings.options.divergence.beta == 0
        bounds = upstream.abs() * (bounds.clamp(max=1) if is_forward_kl else bounds)
        of_stats = extras.logsumexp_upstream, extras.entropy_upstream
        if of_stats[0] is not None:
            bounds += of_stats[0].abs()
        if of_stats[1] is not None and stats.entropy is not None:  # |p·(log p + H)| is at most H
            bounds += of_stats[1].abs() * stats.entropy.double().clamp(min=_LEAST_ENTROPY)
        bounds = (bounds * options.logit_scale).nan_to_num(1).clamp(2.0**-110, 2.0**126)
        scales = bounds.log2().floor().sub(14).exp2().float()
        extras = extras.with_upstreams([up if up is None else up / scales for up in of_stats])
        call = logits, teacher, None, upstream / scales, self._own.state, options, extras
        kernels.backward(Pass.GRADIENT, *call, logits)
        return scales.where(self._kept_labels[tile.rows] != MASKED, 0)
