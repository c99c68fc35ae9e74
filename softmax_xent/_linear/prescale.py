"""The gradient prescale: a factor on the 16-bit gradient of the logits, which is divided out of the
float32 sums after the GEMMs.

A power of two keeps float16 out of the subnormal range, and leaves all other roundings as they are
in torch. It is chosen from a bound on each row's gradient. A token whose bound is far below the
largest gets a greater factor than the rest.

A gradient that is computed in forward cannot have torch's roundings, since its upstream value is
unknown. Its largest entries are the labels', which are nearly equal while their probabilities are
small, so their rounding errors would add up. There the factor also makes that common entry a power
of two, which rounds exactly.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from softmax_xent._cross_entropy.kernels import Extras
from softmax_xent._linear.options import Operands, Settings

_FLOAT16_MAX = torch.finfo(torch.float16).max
_FLOAT16_CEILING = 2.0**15
# Tokens whose bound is within this many powers of two of the largest share its factor. For the
# weight's gradient, a token's own factor is divided out of its hidden state. So this number splits
# float16's range between the two operands of that GEMM.
_SHARED_BINADES = 10
# These keep the kernels' float32 products of a factor and an upstream gradient finite.
_LARGEST_FACTOR = 2.0**100
_LEAST_SHARE_OF_MASS = 2.0**-60


class Rows(NamedTuple):
    """What is known of each row, in the shape (kept tokens, positions)."""

    labels: Tensor | None
    losses: Tensor | None = None  # these two are known only after forward
    entropy: Tensor | None = None


class Prescale(NamedTuple):
    """A sum over tokens needs one factor on all. So the tokens' own factors are divided out of its
    other operand, which is first scaled up to make room for that."""

    shared: Tensor  # 0-d
    # shared / each token's factor, in the shape (kept tokens, 1). None if all are 1.
    ratios: Tensor | None
    input_factor: Tensor | None = None  # what the input is scaled up by, if there are ratios

    def applied_to(self, scale: Tensor, extras: Extras) -> tuple[Tensor, Extras]:
        """Multiplies the upstream gradients of the rows' losses and of their stats."""
        factors = self.shared if self.ratios is None else self.shared / self.ratios
        of_stats = extras.logsumexp_upstream, extras.entropy_upstream
        scaled = [each if each is None else (each * factors).float() for each in of_stats]
        return scale.double() * factors, extras.with_upstreams(scaled)

    def weighted_input(self, input: Tensor, rows: slice) -> Tensor:
        if self.ratios is None or self.input_factor is None:
            return input
        factors = (self.ratios[rows] * self.input_factor).float()
        return torch.mul(input, factors, out=torch.empty_like(input))

    def weighted_ones(self, rows: slice) -> Tensor | None:
        return None if self.ratios is None else (self.ratios[rows, 0] * _FLOAT16_CEILING).half()

    def inverses(self) -> tuple[Tensor, Tensor, Tensor]:
        """Returns what undoes the prescale in the sums for the input, the weight and the bias."""
        inverse = 1 / self.shared
        if self.ratios is None:
            return inverse, inverse, inverse
        of_weight = inverse if self.input_factor is None else inverse / self.input_factor
        return inverse * self.ratios, of_weight, inverse / _FLOAT16_CEILING


def fewest_classes(dtype: torch.dtype) -> float:
    """The fewest classes for a gradient in forward. With fewer, a probability of 1/C moves the
    label's entry too far from its power of two."""
    return 16 / torch.finfo(dtype).eps


def _finite_sizes(values: Tensor) -> Tensor:
    """Takes inf and NaN as 0, since they lie in an ignored row or spoil the result anyway."""
    return values.abs().nan_to_num_(0, 0, 0)


def _largest(values: Tensor) -> Tensor:
    if values.numel() == 0:
        return values.new_zeros((), dtype=torch.float64)
    return _finite_sizes(values).max().double()


def choose(
    scale: Tensor, extras: Extras, rows: Rows, operands: Operands, settings: Settings
) -> Prescale:
    """Chooses the prescale for rows whose losses have the float64 upstream gradient `scale`."""
    options, in_forward = settings.options, rows.losses is None
    bounds, masses = _bounds(scale, extras, rows, operands, settings)
    largest = _largest(bounds)
    unit: Tensor | float = 1.0
    if in_forward:
        unit = _largest(masses) * (options.logit_scale * (1 - options.smoothing or 1))
    shared = (unit * _ceiling(settings) / largest).log2().floor().exp2() / unit
    shared = shared.nan_to_num(1, 1).clamp(max=_LARGEST_FACTOR)
    if settings.dtype != torch.float16 or bounds.dim() == 0 or bounds.numel() == 0:
        return Prescale(shared, None)
    gaps = (largest / _finite_sizes(bounds).amax(1, keepdim=True)).log2_().floor_()
    ratios = (_SHARED_BINADES - gaps.nan_to_num_(0, 0, 0)).clamp_(max=0).exp2_()
    return Prescale(shared, ratios.clamp_(min=shared / _LARGEST_FACTOR))


def of_each_row(
    scale: Tensor, extras: Extras, rows: Rows, operands: Operands, settings: Settings
) -> Tensor:
    """Returns a factor for each row whose loss is known, where no sum over tokens follows. It
    takes the label's entry to a power of two, which rounds exactly."""
    bounds, _ = _bounds(scale, extras, rows, operands, settings)
    factors = _ceiling(settings) / _finite_sizes(bounds)
    return factors.nan_to_num_(1, 1).clamp_(max=_LARGEST_FACTOR)


def _ceiling(settings: Settings) -> float:
    """The most that a row's prescaled gradient of z may be."""
    ceiling = _FLOAT16_CEILING if settings.dtype == torch.float16 else 1
    return ceiling / settings.options.logit_scale


def input_factor(input: Tensor) -> Tensor:
    """The power of two that takes the input to the top of float16's range."""
    sizes = torch.linalg.vector_norm(input, math.inf, -1) if input.numel() else input
    return (_FLOAT16_CEILING / _largest(sizes)).log2().floor().exp2().clamp(1, _FLOAT16_CEILING)


def _bounds(
    scale: Tensor, extras: Extras, rows: Rows, operands: Operands, settings: Settings
) -> tuple[Tensor, Tensor]:
    """Returns a bound on each row's gradient of z, and the bound Σ|q| on its part |p·Σq − q|.

    Each is 0-d if it is the same for all rows.
    """
    options, shard = settings.options, settings.shard
    log_classes = math.log1p(shard.all_classes if shard else len(operands.linear_weight))
    upstream = scale.abs()
    if extras.sample_weight is not None:
        upstream = upstream * extras.sample_weight.abs()
    mass, is_positive = _mass(rows.labels, operands, settings)
    bounds = masses = upstream if mass is None else upstream * mass
    of_z_loss = None
    if options.z_loss:
        logsumexp = (options.softcap or options.logit_scale * _FLOAT16_MAX) + log_classes
        of_z_loss = upstream * (2 * options.z_loss * logsumexp)

    # Where q ≥ 0, |p·Σq − q| is at most Σq·(1 − exp(−loss / Σq)), which a label's entry reaches,
    # and z_loss·logsumexp² is at most the loss. Both are small in a confident row, whose upstream
    # gradient may be as much greater.
    if rows.losses is not None:
        losses = scale.abs() * rows.losses.abs().double()
        losses = losses if is_positive is None else losses.where(is_positive, math.inf)
        shares = (losses / masses).neg_().expm1_().neg_().nan_to_num_(1)
        bounds = masses * shares.clamp_(min=_LEAST_SHARE_OF_MASS)
        if of_z_loss is not None:
            of_z_loss = torch.fmin(of_z_loss, 2 * (options.z_loss * upstream * losses).sqrt())
    if of_z_loss is not None:
        bounds = bounds + of_z_loss
    if extras.logsumexp_upstream is not None:
        bounds = bounds + extras.logsumexp_upstream.abs()
    if extras.entropy_upstream is not None and rows.entropy is not None:
        # |p·(log p + H)| is at most H.
        entropy = rows.entropy.double().clamp(min=_LEAST_SHARE_OF_MASS)
        bounds = bounds + extras.entropy_upstream.abs() * entropy
    if rows.labels is not None and bounds.dim():
        bounds = bounds.where(rows.labels != options.ignore_index, 0)
    return bounds, masses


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
    return mass * _largest(weight), (negative == 0) & is_positive
