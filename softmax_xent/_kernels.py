"""Allocates what the compiled operators fill, and calls them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, float64

from softmax_xent import _C, _storage
from softmax_xent._options import MEAN, NONE, SUM, Options, accumulator, row_shape

# Function, Pass and Derivative in csrc/core/problem.h.
LOGSUMEXP, SOFTMAX, LOG_SOFTMAX, SOFTMAX_BACKWARD, LOG_SOFTMAX_BACKWARD = range(1, 6)
BINARY, HINGE, COUNT = range(6, 9)
LOSS, LOSS_AND_GRADIENT, LOSS_AND_GUESS, GRADIENT, GRADIENT_UNLESS_GUESSED = range(5)
OF_LOGITS, OF_TARGET, OF_WEIGHT = range(3)

# Without the Python frames around them.
_forward = torch.ops.softmax_xent.forward.default._op
_backward = torch.ops.softmax_xent.backward.default._op
_walk = torch.ops.softmax_xent.walk.default._op
walk_softmax = torch.ops.softmax_xent.walk_softmax.default._op
walk_points = torch.ops.softmax_xent.walk_points.default._op

# Autograd is the callers' business, and its fallback would cost each call a microsecond.
_library = torch.library.Library("softmax_xent", "FRAGMENT")
for _name in ("forward", "backward", "walk", "walk_softmax", "walk_points"):
    _library.impl(_name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"softmax_xent::{_name}", lambda *_: None, lib=_library)


def require_cuda_build() -> None:
    if _C.CUDA_BUILD is None:
        raise RuntimeError(
            "input is a CUDA tensor, but softmax_xent was built without its CUDA kernels. Put the "
            "CUDA toolkit's nvcc on PATH (or set CUDA_HOME), leave SOFTMAX_XENT_CPU_ONLY unset, "
            "and rebuild from its source folder: pip install --force-reinstall --no-deps ."
        )


def before_cuda_call() -> None:
    """Of a loss that takes labels."""
    require_cuda_build()
    # Raising waits for the GPU, which a capture forbids; the report keeps.
    if _C.has_bad_label() and not torch.cuda.is_current_stream_capturing():
        _C.raise_bad_label(False)


def state_doubles(rows: int) -> int:
    return _C.STATE_DOUBLES + 2 * min(rows, _C.ROWS_OF_LARGEST_STATE)


_KEEPS_STATS = 1 << 20


class Recipe(NamedTuple):
    """What the operators need that follows from the input's shape and the options."""

    options: Options
    choices: int  # the digits of csrc/binding/ops.cpp that every pass shares
    loss_shape: tuple[int, ...]  # or empty, for a reduced loss
    state_shape: tuple[int]
    has_extras: bool

    @classmethod
    def of(cls, shape: torch.Size, options: Options) -> "Recipe":
        rows = row_shape(shape, options.dim)
        choices = options.from_logits << 12 | options.reduction << 16 | options.dim << 24
        return cls(
            options,
            choices | options.return_stats * _KEEPS_STATS,
            rows if options.reduction == NONE else (),
            (state_doubles(math.prod(rows)),),
            options.has_extras,
        )


class RowResults(NamedTuple):
    """What a forward pass writes for each row, beside the loss."""

    bare_loss: Tensor | None = None  # before the sample weight
    stats: Sequence[Tensor] = ()

    @classmethod
    def empty(cls, like: Tensor, rows: Sequence[int], bare_loss: bool, stats: bool) -> "RowResults":
        wide = accumulator(like.dtype)
        return cls(
            like.new_empty(rows, dtype=wide) if bare_loss else None,
            [like.new_empty(rows, dtype=dtype) for dtype in (wide, wide, torch.int64) if stats],
        )


class Part(NamedTuple):
    """Where the logits lie, if they are a slice of the classes. See csrc/core/slice.h."""

    carries: Tensor | None = None
    other_carries: Tensor | None = None
    first_class: int = 0
    all_classes: int = 0


class Extras(NamedTuple):
    """The tensors of a pass that a plain call has none of. Those with rows are contiguous."""

    sample_weight: Tensor | None = None
    results: RowResults = RowResults()
    logsumexp_upstream: Tensor | None = None
    entropy_upstream: Tensor | None = None
    part: Part = Part()

    @classmethod
    def of_forward(
        cls, input: Tensor, sample_weight: Tensor | None, options: Options, bare_loss: bool
    ) -> "Extras":
        rows = row_shape(input.shape, options.dim)
        return cls(sample_weight, RowResults.empty(input, rows, bare_loss, options.return_stats))

    @classmethod
    def of_backward(cls, sample_weight: Tensor | None, *upstreams: Tensor | None) -> "Extras":
        """`upstreams` are those of the stats, if there are any."""
        _storage.check_upstreams(upstreams)
        logsumexp, entropy, *_ = (
            u if u is None else u.contiguous() for u in (*upstreams, None, None)
        )
        return cls(sample_weight, RowResults(), logsumexp, entropy)

    def of_tile(self, rows: slice, part: Part) -> "Extras":
        """For some of the rows; `part` has carries for all."""

        def cut(values: Tensor | None) -> Tensor | None:
            return None if values is None else values[rows]

        return Extras(
            cut(self.sample_weight),
            RowResults(cut(self.results.bare_loss), [stat[rows] for stat in self.results.stats]),
            cut(self.logsumexp_upstream),
            cut(self.entropy_upstream),
            part._replace(carries=cut(part.carries), other_carries=cut(part.other_carries)),
        )

    @property
    def has_upstreams(self) -> bool:
        return self.logsumexp_upstream is not None or self.entropy_upstream is not None


NO_EXTRAS = Extras()


def forward(
    which_pass: int,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    normalizer: Tensor | None,
    recipe: Recipe,
    extras: Extras = NO_EXTRAS,
    grad: Tensor | None = None,
    grad_scale: Tensor | None = None,
    accumulate: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns the loss, and the state that `backward` needs."""
    options, choices, loss_shape, state_shape, has_extras = recipe
    choices |= which_pass | accumulate << 8
    # Of torch's ways to allocate, new_empty_strided is parsed the fastest.
    state = input.new_empty_strided(state_shape, (1,), dtype=float64)
    if loss_shape:
        loss = input.new_empty(loss_shape, dtype=options.loss_dtype)
    else:
        loss = input.new_empty_strided((), (), dtype=options.loss_dtype)
    ignore_index, smoothing = options.ignore_index, options.smoothing
    if has_extras or extras is not NO_EXTRAS:
        others = grad_scale, grad, loss, normalizer
        _walk_with(extras, input, target, weight, state, choices, options, *others)
    elif weight is None and normalizer is None and grad_scale is None:  # None takes time to parse
        _forward(input, target, state, loss, grad, choices, ignore_index, smoothing)
    else:
        last = _as_kernel_weight(weight, input), normalizer, grad_scale
        _forward(input, target, state, loss, grad, choices, ignore_index, smoothing, *last)
    return loss, state


def backward(
    which_pass: int,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    upstream: Tensor,
    state: Tensor,
    recipe: Recipe,
    extras: Extras,
    output: Tensor,
    derivative: int = OF_LOGITS,
) -> Tensor:
    """Fills `output`, which has the input's shape, and returns it."""
    options, choices, loss_shape, _, has_extras = recipe
    choices |= which_pass | derivative << 4
    if len(loss_shape) >= _C.MAX_STRIDED_RANK:
        _storage.check(upstream=upstream)
        upstream = upstream.contiguous()
    if has_extras or extras is not NO_EXTRAS:
        # A reduced loss keeps to the kernel that made its guess, and so to the same bits.
        if options.reduction == NONE and not extras.has_upstreams:
            choices &= ~_KEEPS_STATS
        _walk_with(
            extras, input, target, weight, state, choices, options, upstream, output, None, None
        )
        return output
    ignore_index, smoothing = options.ignore_index, options.smoothing
    last = () if weight is None else (_as_kernel_weight(weight, input),)
    _backward(input, target, state, upstream, output, choices, ignore_index, smoothing, *last)
    return output


def gradient(
    derivative: int,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    upstream: Tensor,
    state: Tensor,
    recipe: Recipe,
    extras: Extras,
) -> Tensor:
    """A new gradient, with respect to the input, the target or the weight."""
    call = GRADIENT, input, target, weight, upstream, state, recipe, extras
    if derivative != OF_WEIGHT:
        like = input if derivative == OF_LOGITS else target
        return backward(*call, torch.empty_like(like), derivative)
    assert weight is not None
    terms = backward(*call, torch.empty_like(input, dtype=accumulator(input.dtype)), derivative)
    row_axes = [axis for axis in range(input.dim()) if axis != recipe.options.dim]
    return (terms.sum(row_axes) if row_axes else terms).to(weight.dtype)


def row_scale(upstream: Tensor, state: Tensor, options: Options) -> Tensor:
    """The gradient that arrives for each row's loss."""
    _storage.check(upstream=upstream)
    return upstream * state[0] if options.reduction == MEAN else upstream


def sample_weight_gradient(bare_loss: Tensor, scale: Tensor) -> Tensor:
    # An ignored row's loss is 0, and the scale of a mean over nothing is infinite.
    return (bare_loss * scale.to(bare_loss.dtype)).masked_fill(bare_loss == 0, 0)


def count_labels(
    like: Tensor, target: Tensor, weight: Tensor | None, normalizer: Tensor | None, options: Options
) -> Tensor:
    """Reports a label out of range, and returns as much state as holds the reduction's factor.

    `like` gives the logits' shape and dtype. A slice of one class stands in for them.
    """
    classes, shape = like.shape[options.dim], list(like.shape)
    shape[options.dim] = min(classes, 1)
    logits = like.new_zeros(()).expand(shape)
    reduction = MEAN if options.reduction == MEAN else SUM
    plain = Options(options.dim, options.ignore_index, options.smoothing, reduction, True, float64)
    call = logits, logits if target.is_floating_point() else target, weight, normalizer
    extras = Extras(part=Part(all_classes=classes))
    return forward(LOSS, *call, Recipe.of(logits.shape, plain), extras)[1][:1].clone()


def _walk_with(
    extras: Extras,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    state: Tensor,
    choices: int,
    options: Options,
    *upstream_output_loss_normalizer: Tensor | None,
) -> None:
    sample_weight, (bare_loss, stats), *upstreams, part = extras
    _walk(
        input, target, state, choices,
        options.ignore_index, options.smoothing,
        options.logit_scale, options.softcap, options.z_loss,
        _as_kernel_weight(weight, input), sample_weight, *upstream_output_loss_normalizer,
        bare_loss, *(stats or (None, None, None)), *upstreams, *part,
    )  # fmt: skip


def _as_kernel_weight(weight: Tensor | None, input: Tensor) -> Tensor | None:
    if weight is None:
        return None
    dtype = accumulator(input.dtype)
    if weight.dtype is dtype and weight.is_contiguous():
        return weight
    _storage.check(weight=weight)
    return weight.to(dtype).contiguous()
