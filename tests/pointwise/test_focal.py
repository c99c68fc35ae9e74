"""sigmoid_focal_loss."""

import inspect
import math
from functools import partial

import pytest
import torch
from compiling import assert_same_when_compiled
from oracle import FLOATS, Exact, Subclass, assert_matches, peaked, plain, without_a_guess
from samples import LAYOUTS
from torch.nn import functional
from torch.testing import assert_close

from softmax_xent import binary_cross_entropy_with_logits, sigmoid_focal_loss


def exact(input, target, upstream, alpha=0.25, gamma=2, reduction="none"):
    x, t = input.detach().double(), target.double()
    p, q = x.sigmoid(), (-x).sigmoid()
    entropy = -t * functional.logsigmoid(x) - (1 - t) * functional.logsigmoid(-x)
    miss = t * q + (1 - t) * p
    focus = miss**gamma * (1 if alpha < 0 else alpha * t + (1 - alpha) * (1 - t))
    focus = focus / (x.numel() if reduction == "mean" else 1)
    terms = (1 - t) * p, -t * q, entropy * gamma * (1 - 2 * t) * p * q / miss
    loss = focus * entropy if reduction == "none" else (focus * entropy).sum()
    pull = focus * upstream.double()
    # A miss's error is raised to the power γ too. Below the last term, float32 flushes to 0.
    flushed = 0 if input.dtype == torch.float64 else 1e-32
    slope_terms = max(gamma, 1) * pull * sum(term.abs() for term in terms) + flushed
    return Exact(loss, max(gamma, 1) * loss + flushed), Exact(pull * sum(terms), slope_terms)


def step(input, target, upstream=None, function=sigmoid_focal_loss, **options):
    leaf = input.detach().requires_grad_()
    loss = function(leaf, target, **options)
    upstream = torch.ones_like(loss) if upstream is None else upstream
    return loss.detach(), torch.autograd.grad(loss, leaf, upstream)[0]


def check(input, target, **numbers):
    for reduction in "none", "mean", "sum":
        options = numbers | {"reduction": reduction}
        upstream = torch.rand_like(sigmoid_focal_loss(input, target, **options)) + 0.5
        with without_a_guess():
            results = step(input, target, upstream, **options)
        for result, right in zip(results, exact(input, target, upstream, **options), strict=True):
            assert_matches(result, right, input.dtype)
        for _ in range(3):  # a wrong guess, and then a right one
            assert_close(step(input, target, upstream, **options), results, rtol=0, atol=0)


@pytest.mark.parametrize(("alpha", "gamma"), [(0.25, 2), (-1, 0), (0.9, 0.5), (1, 1), (0, 3.5)])
def test_values(pointwise_device, alpha, gamma):
    for dtype in FLOATS:
        input = peaked((7, 1027), dtype)
        for target in torch.rand_like(input), torch.rand_like(input).round():
            check(input, target, alpha=alpha, gamma=gamma)


def test_layouts_and_targets_of_other_dtypes(pointwise_device):
    for make, dtype in zip(LAYOUTS.values(), [torch.bool, torch.float32] * 99, strict=False):
        input = make(partial(peaked, dtype=torch.bfloat16))
        target = (torch.rand(input.shape) < 0.3).to(dtype)
        check(input, target)
        assert sigmoid_focal_loss(input, target).dtype == (input * target).dtype


def test_the_reference_matches_the_oracle(planned_device):
    input, target = peaked((7, 100), torch.float64), torch.rand(7, 100, dtype=torch.float64)
    results = step(input.as_subclass(Subclass), target, gamma=1.5)
    expected = exact(input, target, torch.tensor(1), gamma=1.5)
    assert_close([plain(result) for result in results], [right.value for right in expected])


def test_without_weights_or_focus_it_is_the_binary_loss(planned_device):
    input, target = peaked((7, 100)), torch.rand(7, 100)
    binary = step(input, target, function=binary_cross_entropy_with_logits, reduction="none")
    assert_close(step(input, target, alpha=-1, gamma=0), binary)


def test_it_has_torchvisions_signature_and_values(planned_device):
    theirs = pytest.importorskip("torchvision.ops").sigmoid_focal_loss
    ours, signature = sigmoid_focal_loss, inspect.signature(theirs)
    described = [(each.name, each.default) for each in inspect.signature(ours).parameters.values()]
    assert described == [(each.name, each.default) for each in signature.parameters.values()]
    input, target = peaked((7, 100), torch.float64), torch.rand(7, 100, dtype=torch.float64)
    for options in {}, {"alpha": -1, "gamma": 0.5, "reduction": "mean"}:
        assert_close(step(input, target, **options), step(input, target, None, theirs, **options))


@pytest.mark.parametrize("subclass", [torch.Tensor, Subclass])
@pytest.mark.parametrize("gamma", [0, 0.5, 2])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_extreme_logits(pointwise_device, dtype, gamma, subclass):
    for size in 8192, math.inf:
        input = torch.tensor([size, size, -size, -size, math.nan], dtype=dtype)
        target = torch.tensor([1, 0, 1, 0, 1], dtype=dtype)
        results = step(input.as_subclass(subclass), target, alpha=-1, gamma=gamma)
        expected = [[0, size, size, 0, math.nan], [0, 1, -1, 0, math.nan]]
        actual = plain(torch.stack(results))
        assert_close(actual, torch.tensor(expected, dtype=dtype), equal_nan=True)


def test_gradcheck(planned_device):
    leaves = [torch.rand(3, 4, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    loss = partial(sigmoid_focal_loss, gamma=1.5)
    assert torch.autograd.gradcheck(partial(loss, targets=leaves[1].detach()), leaves[:1])
    assert torch.autograd.gradcheck(loss, leaves)
    assert torch.autograd.gradgradcheck(loss, leaves)


def test_compiled(on):
    input, target = on(peaked((6, 40))).requires_grad_(), on(torch.rand(6, 40))
    assert_same_when_compiled(lambda x: sigmoid_focal_loss(x, target, reduction="mean"), [input])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"alpha": 1.5}, ValueError, "alpha must be in"),
        ({"alpha": math.nan}, ValueError, "alpha must be in"),
        ({"gamma": -1}, ValueError, "gamma must be"),
        ({"gamma": torch.tensor(2.0)}, TypeError, "gamma must be a Python number"),
        ({"targets": torch.ones(2)}, ValueError, "targets has shape .* that of inputs"),
        ({"inputs": torch.arange(3)}, NotImplementedError, "inputs must be float16"),
        ({"reduction": "max"}, ValueError, "reduction"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        sigmoid_focal_loss(**{"inputs": torch.ones(3), "targets": torch.ones(3)} | change)
