"""The forward loop and the backward loop of every linear form."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from softmax_xent._linear import main_grad, plan, tokens
from softmax_xent._linear.gemm_fp8 import Fp8Gemm, warn_unserved, why_unserved
from softmax_xent._linear.gemm_hopper import HopperGemm, HopperLogitsGemm
from softmax_xent._linear.gemm_torch import TorchGemm
from softmax_xent._linear.protocols import Gemm, Loss
from softmax_xent._linear.sizes import Sizes
from softmax_xent._linear.sums import Sums
from softmax_xent._linear.tiles import Buffers, Tiles
from softmax_xent._linear.tiling import Tiling
from softmax_xent._linear.tokens import Tokens
from softmax_xent._runtime.op import Forward, Gradients, Op, Options, Tensors

# A call uses the first backend that serves it.
GEMMS: tuple[type[Gemm], ...] = HopperGemm, TorchGemm

# The settings that the operators' schemas leave out. A traced call skips no rows, because that
# waits for the GPU. The other settings exist only in eager calls.
UNRECORDED = "skip_ignored", "shard", "grad_dtype", "main_grad_of", "reduce_input_grad", "budget"


@dataclass
class Saved:
    """What forward saves for backward. It must not refer to an operand, because a compiler may
    reuse an operand's memory after forward, and compute it again for backward."""

    tiling: Tiling
    tokens: Tokens
    gemm: Gemm
    of_loss: Any = None
    # Backward consumes these two. If they are missing, it repeats forward and gets the same bits.
    first_tile: Buffers | None = None
    sums: Sums | None = None


def forward(loss: Loss, saved: Saved, may_keep: bool) -> list[Tensor]:
    """Computes the results. With `may_keep`, it saves the gradients' sums or the first tile."""
    tiling, gemm = saved.tiling, saved.gemm
    sums = Sums(tiling) if may_keep and tiling.sums_in_forward else None
    keeps = may_keep and tiling.keeps_first_tile and tiling.sizes.budget is None
    loss.begin_forward(saved)
    tiles = Tiles(loss.layer, tiling, saved.tokens, None, stores=keeps or sums is not None)
    # In reverse, the last tile is the one that backward needs first.
    step = 1 if sums is not None else -1
    for classes, rows in itertools.product(tiling.class_ranges[::step], tiling.row_ranges[::step]):
        tile = tiles.cut(rows, classes)
        if sums is not None:
            gemm.forward_and_gradient(tile, loss).add_to(sums, tile)
        else:
            gemm.forward(tile, loss, keeps and rows.start == classes.start == 0)
        del tile  # its copies are freed before the next are made
    # Stored last: if a tile runs out of memory, a later backward must not find half a sum.
    saved.sums, saved.first_tile = sums, tiles.buffers if keeps else None
    return loss.end_forward()


def backward(loss: Loss, saved: Saved, upstreams: Sequence[Tensor | None]) -> Gradients:
    tiling, gemm = saved.tiling, saved.gemm
    takes_sums = tiling.sums_in_forward and all(each is None for each in upstreams[1:])
    if takes_sums and saved.sums is None:
        forward(loss, saved, may_keep=True)
    sums, saved.sums = saved.sums if takes_sums else None, None
    loss.begin_backward(saved, upstreams)
    factor = None if sums is None else loss.factor_on_sums()
    entries = None if sums is None else loss.entries_beside_sums()
    needs_tiles, weight = sums is None and tiling.needs_gradient, loss.settings.main_grad_of
    sums = Sums(tiling) if needs_tiles else sums
    if sums is None:
        return None, None, None, *loss.end_backward()
    if weight is not None and sums.weight is not None:
        sums.weight.add_to(destination := main_grad.destination(weight))
    if needs_tiles:
        is_kept = saved.first_tile is not None
        tiles, saved.first_tile = Tiles(loss.layer, tiling, saved.tokens, saved.first_tile), None
        for classes, rows in itertools.product(tiling.class_ranges, tiling.row_ranges):
            tile = tiles.cut(rows, classes)
            gemm.gradient(tile, loss, is_kept).add_to(sums, tile)
            is_kept = False
            del tile
        del tiles  # the weight's gradient may take its memory
    of_loss = loss.end_backward()
    grads = sums.finish(loss.layer, saved.tokens, factor, entries, loss.settings)
    if weight is not None and sums.weight is not None:
        grads[1] = main_grad.gradient_for_autograd(weight, destination)
    return *grads, *of_loss


def sizes_of(loss: Loss, needs: Sequence[bool]) -> Sizes:
    wants_fp8 = loss.settings.fp8_backward and any(needs[:3])
    gemms: tuple[type[Gemm], ...] = (Fp8Gemm, *GEMMS) if wants_fp8 else GEMMS
    gemms = (HopperLogitsGemm, TorchGemm) if loss.demands.reads_logits else gemms
    for gemm in gemms:
        if gemm.serves(loss.layer, loss.settings, loss.demands):
            break
    if wants_fp8 and gemm is not Fp8Gemm and loss.layer.input.numel() * loss.layer.weight.numel():
        warn_unserved(why_unserved(loss.layer, loss.settings))
    return Sizes.of(loss.layer, loss.settings, needs, gemm, loss.demands)


class LinearOp(Op[Options]):
    """An Op whose first three tensors are a `Layer`. A subclass sets `loss` to its `Loss` class."""

    loss: Callable[[Options, Tensors, Sequence[bool]], Loss]
    gradient_format = torch.contiguous_format

    def forward(
        self, options: Options, tensors: Tensors, needs: Sequence[bool], may_keep: bool
    ) -> Forward:
        loss = self.loss(options, tensors, needs)
        sizes, limit = sizes_of(loss, needs), loss.settings.memory_limit
        if limit is not None:
            plan.check_limit(sizes, limit)
            plan.warn_if_slow(sizes, limit)

        def run(kept: Tensor | None) -> Forward:
            tiling = plan.choose(sizes, sizes.tokens if kept is None else kept.shape[0], limit)
            saved = Saved(tiling, Tokens(sizes.tokens, kept), sizes.gemm(tiling, tensors[0]))
            return forward(loss, saved, may_keep), None, saved

        if not sizes.may_skip:
            return run(None)
        return tokens.run_on_kept(run, loss.target, loss.ignore_index, sizes)

    def backward(
        self,
        options: Options,
        tensors: Tensors,
        state: Any,
        saved: Any,
        needs: Sequence[bool],
        upstreams: Tensors,
    ) -> Gradients:
        loss = self.loss(options, tensors, needs)
        if loss.settings.fp8_backward and loss.needs_logits(upstreams):
            warn_unserved("the entropy gets a gradient. That takes forward a second time")
            usual: Any = loss.settings._replace(fp8_backward=False)
            # Forward's FP8 tile is of no use now, so forward runs again. In a sharded call all
            # ranks repeat it, even those without FP8, to keep their collectives in step.
            if saved is not None and (type(saved.gemm) is Fp8Gemm or usual.shard):
                saved.first_tile = saved.sums = None
                saved = None
            return LinearOp.backward(self, usual, tensors, state, saved, needs, upstreams)
        saved = saved or LinearOp.forward(self, options, tensors, needs, True)[2]
        return backward(loss, saved, upstreams)

    def reference_backward(self, options: Options, tensors: Tensors, *rest: Any) -> Gradients:
        self._refuse_main_grad(options)
        return super().reference_backward(options, tensors, *rest)

    def run_backward_operator(self, options: Options, tensors: Tensors, *rest: Any) -> Gradients:
        self._refuse_main_grad(options)
        return super().run_backward_operator(options, tensors, *rest)

    def _refuse_main_grad(self, options: Any) -> None:
        if options.main_grad_of is not None:  # Megatron's DDP might drop an ordinary gradient
            raise NotImplementedError(main_grad.EAGER_ONLY)

    def check_limit(self, options: Options, tensors: Tensors) -> None:
        """Raises what forward would raise for its `memory_limit`."""
        needs = self.needs_of(tensors)
        loss = self.loss(options, tensors, needs)
        if loss.settings.memory_limit is not None:
            plan.check_limit(sizes_of(loss, needs), loss.settings.memory_limit)

    @staticmethod
    def needs_of(tensors: Tensors) -> Sequence[bool]:
        return [torch.is_grad_enabled() and t is not None and t.requires_grad for t in tensors]
