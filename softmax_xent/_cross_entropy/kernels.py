"""Allocates what the cross-entropy kernels fill, and calls them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, float64

from softmax_xent import _C
from softmax_xent._C import Derivative, Pass
from softmax_xent._cross_entropy.options import Options
from softmax_xent._runtime.kernels import for_shape
from softmax_xent._runtime.padding import unpadded, zero_padding
from softmax_xent._runtime.rows import MEAN, NONE, SUM, accumulator, row_shape
from softmax_xent._runtime.shard import Shard


class Extras(NamedTuple):
    """The optional tensors of `_C.loss_on_logits`. Each is contiguous, and starts with the axes of
    the rows."""

    sample_weight: Tensor | None = None
    temperature: Tensor | None = None  # for log-probabilities
    mask: Tensor | None = None  # for a divergence

    # What forward writes for each row, beside the loss.
    bare_loss: Tensor | None = None  # the loss before the sample weight
    logsumexp: Tensor | None = None
    entropy: Tensor | None = None
    argmax: Tensor | None = None

    logsumexp_upstream: Tensor | None = None
    entropy_upstream: Tensor | None = None

    # For a tile's gradient in float16 (see `RowArrays` in csrc/core/problem.h).
    row_scales: Tensor | None = None
    signed_masses: Tensor | None = None

    # The gradients of several ids in each row (see `IdEntries` in csrc/core/problem.h).
    entry_classes: Tensor | None = None
    entry_values: Tensor | None = None
    largest_entry: Tensor | None = None

    # For logits that are a slice of the classes (see csrc/core/slice.h).
    slice_records: Tensor | None = None
    other_slice_records: Tensor | None = None
    first_class: int = 0
    all_classes: int = 0

    def with_results(
        self, like: Tensor, rows: Sequence[int], bare_loss: bool, stats: bool
    ) -> "Extras":
        """Allocates the results that are asked for, for logits of the dtype of `like`."""
        wide = accumulator(like.dtype)
        return self._replace(
            bare_loss=like.new_empty(rows, dtype=wide) if bare_loss else None,
            logsumexp=like.new_empty(rows, dtype=wide) if stats else None,
            entropy=like.new_empty(rows, dtype=wide) if stats else None,
            argmax=like.new_empty(rows, dtype=torch.int64) if stats else None,
        )

    def with_upstreams(self, of_stats: Sequence[Tensor | None]) -> "Extras":
        """Adds the upstream gradients of the stats. `of_stats` is empty if there are no stats."""
        logsumexp, entropy, *_ = *map(contiguous, of_stats), None, None
        return self._replace(logsumexp_upstream=logsumexp, entropy_upstream=entropy)

    def of_rows(self, rows: slice) -> "Extras":
        fields: list[Any] = [value[rows] if isinstance(value, Tensor) else value for value in self]
        return Extras(*fields)

    @property
    def stats(self) -> list[Tensor]:
        return [stat for stat in (self.logsumexp, self.entropy, self.argmax) if stat is not None]

    @property
    def has_upstreams(self) -> bool:
        return self.logsumexp_upstream is not None or self.entropy_upstream is not None


NO_EXTRAS = Extras()


class PreparedCall(NamedTuple):
    """The parts of a kernel call that depend only on the input's shape and the options."""

    run: Callable[..., None]  # `_C.loss_on_logits`, or a wrapper that copies or slices tensors
    settings: _C.Settings
    loss_shape: tuple[int, ...]
    state_shape: tuple[int]


@functools.lru_cache(maxsize=1024)
def prepare(shape: tuple[int, ...], options: Options) -> PreparedCall:
    settings = _C.Settings(
        function=_C.Function.DIVERGENCE if options.divergence else _C.Function.CROSS_ENTROPY,
        reduction=options.reduction,
        dim=options.dim,
        ignore_index=options.ignore_index,
        smoothing=options.smoothing,
        logit_scale=options.logit_scale,
        softcap=options.softcap,
        z_loss=options.z_loss,
        from_logits=options.from_logits,
        keeps_stats=options.return_stats,
        gives_log_probs=options.gives_log_probs,
        **options.divergence._asdict() if options.divergence else {},
    )
    rows = row_shape(shape, options.dim)
    run = for_shape(_C.loss_on_logits, shape)
    if options.num_classes is not None:
        run = functools.partial(_run_without_padding, run, options.dim, options.num_classes)
    return PreparedCall(
        run,
        settings,
        rows if options.reduction == NONE else (),
        (_C.state_doubles(math.prod(rows)),),
    )


def _run_without_padding(
    run: Callable[..., None], dim: int, num_classes: int, *, input: Tensor, **fields: Any
) -> None:
    if (output := fields.get("output")) is not None:
        # After a guess, backward runs this again, and zeroes the padding then.
        if not fields.get("accumulate") and fields["which_pass"] != Pass.LOSS_AND_GUESS:
            zero_padding(output, dim, num_classes)
        fields["output"] = unpadded(output, dim, num_classes)
    run(input=unpadded(input, dim, num_classes), **fields)


def forward(
    which_pass: int,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    normalizer: Tensor | None,
    options: Options,
    extras: Extras = NO_EXTRAS,
    grad: Tensor | None = None,
    grad_scale: Tensor | None = None,
    accumulate: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns the loss, and the state that `backward` needs. Some passes also write `grad`."""
    run, settings, loss_shape, state_shape = prepare(input.shape, options)
    # Of torch's ways to allocate, new_empty_strided parses its arguments the fastest.
    state = input.new_empty_strided(state_shape, (1,), dtype=float64)
    if loss_shape:
        loss = input.new_empty(loss_shape, dtype=options.loss_dtype)
    else:
        loss = input.new_empty_strided((), (), dtype=options.loss_dtype)
    if extras is not NO_EXTRAS:
        run = functools.partial(run, **extras._asdict())
    run(
        settings=settings,
        which_pass=which_pass,
        input=input,
        target=target,
        weight=None if weight is None else as_kernel_weight(weight, input.dtype),
        normalizer=normalizer,
        state=state,
        loss=loss,
        output=grad,
        upstream=grad_scale,
        accumulate=accumulate,
    )
    return loss, state


def backward(
    which_pass: int,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    upstream: Tensor,
    state: Tensor,
    options: Options,
    extras: Extras,
    output: Tensor,
    derivative: int = Derivative.LOGITS,
) -> Tensor:
    """Fills `output`, which has the input's shape, and returns it."""
    # Stats without a gradient need no work in backward. But a reduced loss must use the same kernel
    # as its guess did, to give the same bits.
    if options.return_stats and options.reduction == NONE and not extras.has_upstreams:
        options = options._replace(return_stats=False)
    run, settings, _, _ = prepare(input.shape, options)
    if extras is not NO_EXTRAS:
        run = functools.partial(run, **extras._asdict())
    run(
        settings=settings,
        which_pass=which_pass,
        input=input,
        target=target,
        weight=None if weight is None else as_kernel_weight(weight, input.dtype),
        state=state,
        upstream=upstream,
        output=output,
        derivative=derivative,
    )
    return output


def row_scale(upstream: Tensor, state: Tensor, options: Options) -> Tensor:
    """Returns the upstream gradient of each row's loss, given that of the reduced loss."""
    return upstream * state[0] if options.reduction == MEAN else upstream


def sample_weight_gradient(bare_loss: Tensor, scale: Tensor) -> Tensor:
    # An ignored row's loss is 0, and the scale of a mean over nothing is infinite.
    return (bare_loss * scale.to(bare_loss.dtype)).masked_fill(bare_loss == 0, 0)


def count_labels(
    like: Tensor, target: Tensor, weight: Tensor | None, normalizer: Tensor | None, options: Options
) -> Tensor:
    """Counts the labels for the mean, and reports any that is out of range. Returns a state that
    holds only the reduction's factor.

    `like` gives the logits' shape and dtype. Its values are not read.
    """
    classes, shape = like.shape[options.dim], list(like.shape)
    shape[options.dim] = min(classes, 1)
    logits = like.new_zeros(()).expand(shape)
    reduction = MEAN if options.reduction == MEAN else SUM
    plain = Options(options.dim, options.ignore_index, options.smoothing, reduction, True, float64)
    call = logits, logits if target.is_floating_point() else target, weight, normalizer
    return forward(Pass.LOSS, *call, plain, Extras(all_classes=classes))[1][:1].clone()


def join_slices(
    records: Tensor,
    shard: Shard | None,
    all_classes: int,
    dtype: torch.dtype,
    labels: Tensor | None,
    weight: Tensor | None,
    normalizer: Tensor | None,
    options: Options,
    extras: Extras,
) -> tuple[Tensor, Tensor]:
    """Returns the loss and its state, once all ranks' records have been merged into `records`.
    `dtype` is that of the logits."""
    slices = shard.all_gather(records) if shard else records
    # A kernel on a slice of no classes does nothing but merge the records.
    rows = records.shape[:-1]
    nothing = records.new_empty(*rows[: options.dim], 0, *rows[options.dim :], dtype=dtype)
    extras = extras._replace(
        slice_records=records, other_slice_records=slices, all_classes=all_classes
    )
    target = nothing if labels is None else labels
    return forward(Pass.LOSS, nothing, target, weight, normalizer, options, extras)


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def as_kernel_weight(weight: Tensor, logits_dtype: torch.dtype) -> Tensor:
    return weight.to(accumulator(logits_dtype)).contiguous()
