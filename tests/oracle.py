"""The formula in float64 on the same rounded inputs, and a check of every way to compute it."""

from typing import NamedTuple
from unittest import mock

import torch

import softmax_xent
from softmax_xent import _guess

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]

X = [[1.0, 2.0, 3.0], [1.0, 0.0, -1.0]]
Y = [2, 1]
G = [[0.090031, 0.244728, -0.334759], [0.665241, -0.755271, 0.090031]]


class Exact(NamedTuple):
    value: torch.Tensor
    terms: torch.Tensor  # the size of what was added up, which bounds the error where it cancels


def peaked(shape, dtype=torch.float32):
    """Logits whose probabilities span many orders of magnitude."""
    values = 3 * torch.randn(shape, dtype=torch.float64)
    return (values + 12 * (torch.rand(shape) < 0.002)).to(dtype)


def labels_for(input, dim=1, ignored=0.2):
    shape = input.shape[:dim] + input.shape[dim + 1 :]
    labels = torch.randint(input.shape[dim], shape).masked_fill(torch.rand(shape) < ignored, -100)
    labels.view(-1)[:1] = input.shape[dim] - 1
    return labels


def probabilities_for(input, dim=1, dtype=None):
    """Unnormalised, with exact zeros."""
    target = peaked(input.shape).softmax(dim) * 1.5 * (torch.rand(input.shape) < 0.8)
    return target.to(dtype or input.dtype)


def exact(
    input, target, *, weight=None, ignore_index=-100, reduction="mean", label_smoothing=0.0,
    dim=None, normalizer=None, from_logits=True, upstream=1.0,
):  # fmt: skip
    """Returns the loss and the input's gradient."""
    dim = min(1, input.dim() - 1) if dim is None else dim
    z = input.detach().double().movedim(dim, -1)
    classes = z.shape[-1]
    w = z.new_ones(classes) if weight is None else weight.detach().double()
    if target.is_floating_point():
        t = target.detach().double().movedim(dim, -1)
        kept = torch.ones_like(t[..., :1], dtype=torch.bool)
        count = kept.sum().double()
    else:
        t = (target.long()[..., None] == torch.arange(classes, device=z.device)).double()
        kept = target.long()[..., None] != ignore_index
        count = (t * w * kept).sum()
    q = w * ((1 - label_smoothing) * t + label_smoothing / classes)

    if from_logits:
        shifted = z - z.amax(-1, keepdim=True)
        others = shifted.exp().scatter(-1, z.argmax(-1, keepdim=True), 0).sum(-1, keepdim=True)
        log_p = shifted - others.log1p() + 0 * z.amax(-1, keepdim=True)  # NaN beside a +inf
        pull, push = q, log_p.exp() * q.sum(-1, keepdim=True)
    else:
        log_p = z.log()
        pull, push = torch.where(q == 0, 0, q / z), torch.zeros_like(z)
    terms = torch.where(kept & (q != 0), -q * log_p, 0)

    divisor = 1 if reduction != "mean" else count if normalizer is None else normalizer
    scale = torch.as_tensor(upstream, dtype=torch.float64, device=z.device)[..., None] / divisor

    def reduced(values):
        return values.sum(-1) if reduction == "none" else values.sum() / divisor

    def scaled(values):
        return torch.where(kept, values * scale, 0).movedim(-1, dim)

    return (
        Exact(reduced(terms), reduced(terms.abs()).abs()),
        Exact(scaled(push - pull), scaled(push.abs() + pull.abs()).abs()),
    )


def assert_matches(actual, expected, computed_in):
    """Each element is within 1 ulp of its dtype, plus the accumulator's error on its own terms."""
    assert actual.shape == expected.value.shape
    info = torch.finfo(actual.dtype)
    # Rounding z − max, which reaches 40 here, moves a float32 exponential by 40 × 2⁻²³.
    accumulated = 1e-13 if computed_in == torch.float64 else 1e-5
    ulp = torch.exp2(expected.value.abs().clamp(min=info.tiny).log2().floor()) * info.eps
    rounded = expected.value.to(actual.dtype).double()
    actual = actual.detach().double()
    good = (actual - expected.value).abs() <= ulp + accumulated * expected.terms
    same = (actual == rounded) | (actual.isnan() & rounded.isnan())
    good = torch.where(rounded.isfinite(), good, same)
    if not good.all():
        at = tuple((~good).nonzero()[0].tolist())
        raise AssertionError(
            f"{int((~good).sum())} of {good.numel()} wrong; at {at}, "
            f"{actual[at].item()!r} is not {expected.value[at].item()!r}"
        )


def through_autograd(input, target, upstream=None, **options):
    leaf = input.detach().requires_grad_()
    loss = softmax_xent.cross_entropy(leaf, target, **options)
    (grad,) = torch.autograd.grad(
        loss, leaf, torch.ones_like(loss) if upstream is None else upstream
    )
    return loss.detach(), grad


def without_a_guess():
    return mock.patch.object(_guess, "reserve", return_value=None)


def a_guess_waits():
    return any(latest() is not None for latest in _guess._latest.values())


def check(input, target, **options):
    """Checks the loss alone, two passes, a guess, and loss_and_grad against the oracle."""
    before = input.clone()
    with torch.no_grad():
        alone = softmax_xent.cross_entropy(input, target, **options)
    upstream = torch.rand_like(alone) + 0.5 if alone.dim() else torch.full_like(alone, 0.75)
    loss, grad = exact(input, target, upstream=upstream, **options)
    assert_matches(alone, loss, input.dtype)

    with without_a_guess():
        results = [through_autograd(input, target, upstream, **options)]
    if options.get("reduction") != "none":
        # The second guess is right, whatever the first was.
        results += [through_autograd(input, target, upstream, **options) for _ in range(2)]
        results.append(softmax_xent.loss_and_grad(input, target, grad_scale=0.75, **options))
    for actual_loss, actual_grad in results:
        assert actual_grad.dtype == input.dtype
        assert_matches(actual_loss, loss, input.dtype)
        assert_matches(actual_grad, grad, input.dtype)
    torch.testing.assert_close(input, before, rtol=0, atol=0, equal_nan=True)


def assert_near(actual, expected, tolerance=1e-6):
    """Against figures worked out to six decimals."""
    expected = torch.as_tensor(expected, dtype=torch.float64, device=actual.device)
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance, equal_nan=True)
