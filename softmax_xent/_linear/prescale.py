"""The gradient prescale: a factor on the 16-bit gradient of the logits, which is divided out of the
float32 sums after the GEMMs.

A power of two keeps float16 out of the subnormal range, and leaves all other roundings as they are
in torch. It is chosen from a bound on each row's gradient. A token whose bound is far below the
largest gets a greater factor than the rest.

A gradient that is computed in forward cannot have torch's roundings, since its upstream value is
unknown. Its largest entries are the labels', which are nearly equal while their probabilities are
small, so their rounding errors would add up. There the factor also makes that common entry a power
of two, which rounds exactly.

A kernel chooses the factors (see csrc/core/prescale.h). This file gives it the bounds that options
add, so a call without options needs no other launch.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, float32, float64

from softmax_xent._C import Pass, Sharing
from softmax_xent._cross_entropy import kernels
from softmax_xent._cross_entropy.kernels import Extras
from softmax_xent._linear.options import Operands, Settings
from softmax_xent._runtime.rows import MEAN

_FLOAT16_MAX = torch.finfo(torch.float16).max
_FLOAT16_CEILING = 2.0**15
_LEAST_DIVERGENCE = 2.0**-40  # leaves room for the gradient's own rounding errors
_LEAST_SMOOTHED_LOSS = 2.0**-16  # the same, over a row's Σq
_LEAST_ENTROPY = 2.0**-60  # keeps the product of a factor and an upstream gradient finite


class Rows(NamedTuple):
    """What is known of each row, in the shape (kept tokens, positions)."""

    shape: tuple[int, ...]
    upstream: Tensor  # of the loss; 0-d if that is reduced
    state: Tensor  # holds the mean's factor
    extras: Extras
    labels: Tensor | None
    losses: Tensor | None = None  # these two are known only after forward
    entropy: Tensor | None = None


class Prescale(NamedTuple):
    """A sum over tokens needs one factor on all. So the tokens' own factors are divided out of its
    other operand, which is first scaled up to make room for that."""

    upstreams: Tensor  # of the rows' losses, with the factors in them
    # These two are columns, with a value for each token and then the shared one.
    factors: Tensor
    inverses: Tensor  # the last also undoes what the input is scaled up by
    input_factors: Tensor
    is_shared: bool  # whether all tokens have the same factor

    def applied_to(self, extras: Extras) -> Extras:
        """Multiplies the upstream gradients of the stats, and the gradients of several ids."""
        arrays = extras.logsumexp_upstream, extras.entropy_upstream, extras.entry_values
        *of_stats, entries = (a if a is None else (a * self.factors[:-1]).float() for a in arrays)
        return extras.with_upstreams(of_stats)._replace(entry_values=entries)

    def ratios(self, rows: slice = slice(0, -1)) -> Tensor:
        """Returns the shared factor over each token's own, which is a power of two."""
        return self.factors[-1] / self.factors[rows]

    def weighted_input(self, input: Tensor, rows: slice) -> Tensor:
        if self.is_shared:
            return input
        return torch.mul(input, self.input_factors[rows], out=torch.empty_like(input))

    def weighted_ones(self, rows: slice) -> Tensor | None:
        return None if self.is_shared else (self.ratios(rows)[:, 0] * _FLOAT16_CEILING).half()

    def input_scale(self) -> Tensor:
        return self.weight_scale() if self.is_shared else self.inverses[:-1]

    def weight_scale(self) -> Tensor:
        return self.inverses[-1, 0]

    def bias_scale(self) -> Tensor:
        return (1 if self.is_shared else 1 / _FLOAT16_CEILING) / self.factors[-1, 0]


def fewest_classes(dtype: torch.dtype) -> float:
    """The fewest classes for a gradient in forward. With fewer, a probability of 1/C moves the
    label's entry too far from its power of two."""
    return 16 / torch.finfo(dtype).eps


def choose(rows: Rows, operands: Operands, settings: Settings, input: Tensor | None) -> Prescale:
    """`input` is the hidden states, if the weight needs a gradient."""
    options, in_forward = settings.options, rows.losses is None
    masses, losses, other_bounds = _bounds(rows, operands, settings)
    is_shared = settings.dtype != torch.float16 or (in_forward and masses is None)
    return _run(
        rows,
        settings,
        Sharing.ALL if is_shared else Sharing.NEAR,
        masses=masses,
        loss=losses,
        other_bounds=other_bounds,
        label_share=options.logit_scale * (1 - options.smoothing or 1) * in_forward,
        input_sizes=None if is_shared or input is None else _sizes_of(input),
    )


def of_each_row(rows: Rows, operands: Operands, settings: Settings) -> Prescale:
    """Gives each row whose loss is known a factor of its own, where no sum over tokens follows. It
    takes the label's entry to a power of two, which rounds exactly."""
    masses, losses, other_bounds = _bounds(rows, operands, settings)
    return _run(rows, settings, Sharing.NONE, masses=masses, loss=losses, other_bounds=other_bounds)


def _run(rows: Rows, settings: Settings, sharing: int, **fields: Tensor | float | None) -> Prescale:
    options, tokens, like = settings.options, rows.shape[0], rows.state
    chosen = Prescale(
        like.new_empty(rows.shape, dtype=float64),
        like.new_empty(tokens + 1, 1, dtype=float64),
        like.new_empty(tokens + 1, 1, dtype=float32),
        like.new_empty(tokens, 1, dtype=float32),
        sharing == Sharing.ALL,
    )
    kernels.prepare((0, 0), options._replace(dim=1)).run(
        Pass.GRADIENT,
        sharing=sharing,
        ceiling=(_FLOAT16_CEILING if settings.dtype == torch.float16 else 1) / options.logit_scale,
        upstream=rows.upstream.contiguous(),
        state=rows.state if options.reduction == MEAN else None,
        target=rows.labels,
        temperature=rows.extras.temperature,
        output=chosen.upstreams,
        factors=chosen.factors,
        row_scales=chosen.inverses,
        input_factors=chosen.input_factors,
        **fields,
    )
    return chosen


def _sizes_of(input: Tensor) -> Tensor | None:
    """Returns the largest magnitude in each token's hidden state."""
    return torch.linalg.vector_norm(input, math.inf, -1).contiguous() if input.numel() else None


def _bounds(
    rows: Rows, operands: Operands, settings: Settings
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Returns a PrescaleProblem's `masses`, `losses` and `other_bounds`."""
    options, extras, losses = settings.options, rows.extras, rows.losses
    masses: Tensor | None
    if options.divergence is not None and losses is not None:
        masses, losses, is_positive = (
            _bound_on_divergence(losses, options.divergence.beta),
            None,
            None,
        )
    else:
        masses, is_positive = _mass(rows.labels, operands, settings)
    if losses is not None and is_positive is not None:
        losses = losses.where(is_positive, math.inf)
    weights = 1 if extras.sample_weight is None else extras.sample_weight.abs().double()
    if isinstance(weights, Tensor):
        masses = weights if masses is None else masses * weights
    if losses is not None and options.smoothing:
        least = _LEAST_SMOOTHED_LOSS if masses is None else _LEAST_SMOOTHED_LOSS * masses.float()
        losses = losses.abs().clamp(min=least)

    others = []
    if options.z_loss:
        classes = settings.shard.all_classes if settings.shard else len(operands.linear_weight)
        logsumexp = (options.softcap or options.logit_scale * _FLOAT16_MAX) + math.log1p(classes)
        scale = kernels.row_scale(rows.upstream.to(rows.state), rows.state, options).abs()
        slope = scale.new_full((), 2 * options.z_loss * logsumexp) * weights
        if losses is not None:  # z_loss·logsumexp² is at most the loss
            slope = torch.fmin(slope, 2 * (options.z_loss * weights * losses.abs().double()).sqrt())
        others.append(scale * slope)
    if extras.logsumexp_upstream is not None:
        others.append(extras.logsumexp_upstream.abs().double())
    if extras.entry_values is not None:  # these are gradients of the logits, and not of z
        size = extras.entry_values.abs().sum(1, keepdim=True).double() / options.logit_scale
        others.append(size if extras.temperature is None else size * extras.temperature)
    if extras.entropy_upstream is not None and rows.entropy is not None:
        # |p·(log p + H)| is at most H.
        others.append(extras.entropy_upstream.abs() * rows.entropy.double().clamp(_LEAST_ENTROPY))
    other_bounds = sum(others[1:], others[0]).expand(rows.shape).contiguous() if others else None
    return None if masses is None else masses.contiguous(), losses, other_bounds


def _bound_on_divergence(losses: Tensor, beta: float) -> Tensor:
    """By Pinsker's inequality. A KL(T‖S) may be infinite, but its gradient is at most 1."""
    losses = losses.double().clamp(min=_LEAST_DIVERGENCE)
    bounds = 2 * losses + (2 * losses).sqrt()
    return bounds.clamp_(max=1) if beta == 0 else bounds


def _mass(
    labels: Tensor | None, operands: Operands, settings: Settings
) -> tuple[Tensor | None, Tensor | None]:
    """A bound on each row's Σ|q|, or None for 1; and whether its q ≥ 0, or None if that is sure."""
    options, target, weight = settings.options, operands.target, operands.weight
    keep, spread = 1 - options.smoothing, options.smoothing
    if weight is not None and len(weight) == 0:
        weight = None
    is_positive = None if weight is None else weight.min() >= 0
    if labels is not None:
        if weight is None:
            return None, None
        sizes = weight.abs().double()
        own = sizes[labels.clamp(0, len(sizes) - 1)].where(labels != options.ignore_index, 0)
        return own * keep + sizes.mean() * spread if spread else own, is_positive

    total = torch.linalg.vector_norm(target, 1, options.dim)
    negative = target.amin(options.dim).clamp(max=0) if target.shape[options.dim] else total
    shape = 2, math.prod(target.shape[: options.dim]), math.prod(target.shape[options.dim + 1 :])
    sums = torch.stack([total, negative]).view(shape).double()
    total, negative = settings.shard.all_reduce(sums) if settings.shard else sums
    mass = total * keep + spread
    if weight is None:
        return mass, negative == 0
    return mass * weight.abs().nan_to_num(0, 0, 0).max(), (negative == 0) & is_positive
