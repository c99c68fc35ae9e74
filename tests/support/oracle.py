"""The formula in float64 on the same rounded inputs, and a check of every way to compute it."""

from typing import NamedTuple
from unittest import mock

import torch

import softmax_xent
from softmax_xent._runtime import guess

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]

CONSTANTS = {"logit_scale": 0.7, "softcap": 30.0, "z_loss": 0.01}

X = [[1.0, 2.0, 3.0], [1.0, 0.0, -1.0]]
Y = [2, 1]
G = [[0.090031, 0.244728, -0.334759], [0.665241, -0.755271, 0.090031]]


class Subclass(torch.Tensor):
    """A call with one of these takes the reference path."""


def plain(tensor):
    return tensor.as_subclass(torch.Tensor)


class Exact(NamedTuple):
    value: torch.Tensor
    terms: torch.Tensor  # the size of what was added up, which bounds the error where it cancels


def peaked(shape, dtype=torch.float32):
    """Logits whose probabilities span many orders of magnitude."""
    values = 3 * torch.randn(shape, dtype=torch.float64)
    return (values + 12 * (torch.rand(shape) < 0.002)).to(dtype)


KINDS = ["labels", "weighted", "smoothed", "smoothed_weighted", "soft", "soft_with_options"]


def target_of(kind, input, dim=1):
    options = {}
    if "weighted" in kind or "options" in kind:
        options["weight"] = torch.rand(input.shape[dim], dtype=input.dtype) + 0.25
    if "smoothed" in kind or "options" in kind:
        options["label_smoothing"] = 0.1
    return (probabilities_for if "soft" in kind else labels_for)(input, dim), options


def labels_for(input, dim=1, ignored=0.2):
    shape = input.shape[:dim] + input.shape[dim + 1 :]
    labels = torch.randint(input.shape[dim], shape).masked_fill(torch.rand(shape) < ignored, -100)
    labels.view(-1)[:1] = input.shape[dim] - 1
    return labels


def probabilities_for(input, dim=1, dtype=None):
    """Unnormalised, with exact zeros."""
    target = peaked(input.shape).softmax(dim) * 1.5 * (torch.rand(input.shape) < 0.8)
    return target.to(dtype or input.dtype)


class Softmax(NamedTuple):
    """With the classes last."""

    log_p: torch.Tensor
    slope: torch.Tensor  # dz/dx
    logsumexp: Exact
    entropy: torch.Tensor


def softmax_of(x, logit_scale, softcap):
    z, slope = x, torch.full_like(x, logit_scale)
    if softcap is not None:
        # CUDA divides by a Python number through its reciprocal, which a tiny cap overflows.
        u = x * logit_scale / x.new_tensor(softcap)
        z, slope, logit_scale = softcap * u.tanh(), slope / u.cosh() ** 2, 1
    top = z.amax(-1, keepdim=True)
    shifted = (z - top) * logit_scale
    others = shifted.exp().scatter(-1, z.argmax(-1, keepdim=True), 0).sum(-1, keepdim=True)
    log_p = shifted - others.log1p() + 0 * top  # NaN beside a +inf
    top = top * logit_scale
    entropy = -torch.where(log_p == -torch.inf, 0, log_p.exp() * log_p).sum(-1, keepdim=True)
    return Softmax(log_p, slope, Exact(top + others.log1p(), top.abs() + others.log1p()), entropy)


def _classes_last(input, target, dim, ignore_index):
    """Returns the class axis, the input, the target as probabilities, and the kept rows."""
    dim = min(1, input.dim() - 1) if dim is None else dim
    x = input.detach().double().movedim(dim, -1)
    if target.is_floating_point():
        t = target.detach().double().movedim(dim, -1)
        return dim, x, t, torch.ones_like(t[..., :1], dtype=torch.bool)
    labels = target.long()[..., None]
    t = (labels == torch.arange(x.shape[-1], device=x.device)).double()
    return dim, x, t, labels != ignore_index


def exact(
    input, target, *, weight=None, ignore_index=-100, reduction="mean", label_smoothing=0.0,
    dim=None, sample_weight=1.0, normalizer=None, logit_scale=1.0, softcap=None, z_loss=0.0,
    from_logits=True, upstream=1.0, stat_upstreams=None,
):  # fmt: skip
    """Returns the loss and the input's gradient."""
    dim, x, t, kept = _classes_last(input, target, dim, ignore_index)
    classes = x.shape[-1]
    w = x.new_ones(classes) if weight is None else weight.detach().double()
    count = kept.sum().double() if target.is_floating_point() else (t * w * kept).sum()
    q = w * ((1 - label_smoothing) * t + label_smoothing / classes)

    def per_row(values):
        return torch.as_tensor(values, dtype=torch.float64, device=x.device).detach()[..., None]

    divisor = 1 if reduction != "mean" else count if normalizer is None else normalizer
    scale = per_row(upstream) * per_row(sample_weight) / divisor
    if from_logits:
        log_p, slope, logsumexp, entropy = softmax_of(x, logit_scale, softcap)
        p = log_p.exp()
        parts = [(p * q.sum(-1, keepdim=True) - q, (p * q.sum(-1, keepdim=True)).abs() + q.abs())]
    else:
        log_p, slope, pull = x.log(), 1, torch.where(q == 0, 0, q / x)
        parts = [(-pull, pull.abs())]
    terms = torch.where(q != 0, -q * log_p, 0)
    rows = Exact(terms.sum(-1, keepdim=True), terms.abs().sum(-1, keepdim=True))
    if z_loss:
        rows = Exact(*(row + z_loss * size**2 for row, size in zip(rows, logsumexp, strict=True)))
        parts.append([2 * z_loss * size * p for size in logsumexp])
    parts = [(value * scale, size * scale) for value, size in parts]
    if stat_upstreams is not None:
        of_logsumexp, of_entropy = (per_row(values) * p for values in stat_upstreams)
        surprisal = torch.where(p == 0, 0, -log_p)
        parts.append((of_logsumexp, of_logsumexp))
        parts.append((of_entropy * (surprisal - entropy), of_entropy * (surprisal + entropy)))

    def reduced(values, factor):
        values = torch.where(kept, values * factor, 0)[..., 0]
        return values if reduction == "none" else values.sum() / divisor

    def summed(values):
        return torch.where(kept, sum(values) * slope, 0).movedim(-1, dim)

    factor = per_row(sample_weight)
    return (
        Exact(reduced(rows.value, factor), reduced(rows.terms, factor.abs()).abs()),
        Exact(summed(value for value, _ in parts), summed(size.abs() for _, size in parts)),
    )


def assert_stats_match(
    stats, input, target, *, dim=None, ignore_index=-100, logit_scale=1.0, softcap=None, **_
):
    _, x, _, kept = _classes_last(input, target, dim, ignore_index)
    _, _, logsumexp, entropy = softmax_of(x, logit_scale, softcap)
    wide = torch.promote_types(input.dtype, torch.float32)
    for actual, expected in (stats.logsumexp, logsumexp), (stats.entropy, (entropy, entropy)):
        assert actual.dtype == wide
        assert_matches(actual, Exact(*(part.where(kept, 0)[..., 0] for part in expected)), wide)
    expected = x.argmax(-1).where(kept[..., 0], -1)
    torch.testing.assert_close(stats.argmax, expected, rtol=0, atol=0)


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
    return mock.patch.object(guess, "reserve", return_value=guess.Guess(None))


guesses_made = []  # weak references to this test's, which conftest.py notes


def waiting_guesses():
    """Returns the guesses that hold a buffer, oldest first."""
    alive = (reference() for reference in guesses_made)
    return [each for each in alive if each is not None and each.grad is not None]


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


def check_with_stats(input, target, **options):
    """As `check`, with stats that are only read, and with gradients through them."""
    leaf = input.detach().requires_grad_()
    with torch.no_grad():
        alone, stats = softmax_xent.cross_entropy(leaf, target, return_stats=True, **options)
    assert_stats_match(stats, input, target, **options)
    upstream = torch.rand_like(alone) + 0.5 if alone.dim() else torch.full_like(alone, 0.75)
    both = torch.randn_like(stats.entropy), torch.randn_like(stats.entropy)
    expected_loss, grad_of_loss = exact(input, target, upstream=upstream, **options)
    assert_matches(alone, expected_loss, input.dtype)

    # The second guess is right, and the third is of no use.
    for stat_upstreams in (None, None, both):
        loss, stats = softmax_xent.cross_entropy(leaf, target, return_stats=True, **options)
        outputs, upstreams, expected = [loss], [upstream], grad_of_loss
        if stat_upstreams:
            outputs, upstreams = [loss, stats.logsumexp, stats.entropy], [upstream, *both]
            _, expected = exact(input, target, upstream=upstream, stat_upstreams=both, **options)
        assert_matches(torch.autograd.grad(outputs, leaf, upstreams)[0], expected, input.dtype)
    assert_matches(loss, expected_loss, input.dtype)
    assert_stats_match(stats, input, target, **options)


def assert_near(actual, expected, tolerance=1e-6):
    """Against figures worked out to six decimals."""
    expected = torch.as_tensor(expected, dtype=torch.float64, device=actual.device)
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance, equal_nan=True)
