"""Functions for `pointwise_loss`, not yet decorated, so that each is also its own oracle."""

import itertools
import math
import operator
import random

import torch
from oracle import Exact
from torch.nn import functional


def huber(x, t, *, delta):
    error = (x - t).abs()
    return torch.where(error < delta, 0.5 * error**2, delta * (error - 0.5 * delta))


def asymmetric(x, t, *, gamma=4.0, margin=0.05):
    shifted = (x.sigmoid() - margin).clamp(min=0)
    return -t * functional.logsigmoid(x) - (1 - t) * shifted**gamma * torch.log1p(-shifted)


def of_four(x, t, scale, mask):
    return torch.where(mask != 0, (x * scale - t) ** 2, x.tanh() * t)


ACTIVATIONS = {
    "sigmoid": (lambda x: x.sigmoid(), torch.sigmoid),
    "tanh": (lambda x: x.tanh(), torch.tanh),
    "relu": (lambda x: functional.relu(x), torch.relu),
    "leaky_relu": (lambda x: torch.where(x > 0, x, 0.01 * x), functional.leaky_relu),
    "elu": (lambda x: torch.where(x > 0, x, x.expm1()), functional.elu),
    "softplus": (lambda x: functional.softplus(x), functional.softplus),
    "clip": (lambda x: x.clip(-1, 2), lambda x: x.clamp(-1, 2)),
    "gelu": (lambda x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2))), functional.gelu),
}

# A function whose unused branch is NaN or infinite, then its inputs, values and gradients.
BRANCHES = {
    "log": (lambda x: torch.where(x > 0, torch.log(x), x), [-1, 0], [-1, 0], [1, 1]),
    "sqrt": (lambda x: torch.where(x > 0, x.sqrt(), x), [-1, 0], [-1, 0], [1, 1]),
    "exp": (lambda x: torch.where(x > 0, x, x.exp() - 1), [1e4], [1e4], [1]),
    "nan": (lambda x: torch.where(x == x, x * x, 0), [math.nan, 2], [0, 4], [0, 4]),
    "nan_twice": (lambda x: torch.where((c := x.clamp(max=1)) < 1, c, 1), [math.nan], [1], [0]),
    "inner": (lambda x: x.clamp(min=0) ** 0.25 + x.relu().sqrt(), [-1], [0], [0]),
    "outer": (lambda x: (x.sqrt() - 1).relu() + x.log().clamp(min=-3), [0], [-3], [0]),
    "own_value": (lambda x: torch.where(x.log() > 0, x.log(), x), [-1], [-1], [1]),
    "sign": (lambda x: x.sqrt().sign(), [0], [0], [0]),
}

# Every operation that a loss may use, in its several spellings.
UNARY = [
    operator.neg, operator.pos, abs, torch.abs, torch.sign, torch.exp, torch.expm1, torch.log,
    torch.log1p, torch.sqrt, torch.rsqrt, torch.tanh, torch.erf, torch.special.erf, torch.sigmoid,
    torch.special.expit, functional.sigmoid, functional.logsigmoid, functional.softplus,
    functional.relu, torch.relu, torch.square, torch.reciprocal, torch.detach,
    lambda x: functional.softplus(x, beta=2, threshold=1),
    lambda x: x.clamp(-1, 0.5), lambda x: x.clamp(min=0), lambda x: torch.clamp(x, max=1),
    lambda x: x.clamp_min(0.5), lambda x: x.clamp(1, -1), lambda x: 2**x, lambda x: 0**x,
    lambda x: 1 - x, lambda x: 2 / x, lambda x: x.detach() * x, lambda x: (x > 0) * x,
    *(lambda x, n=n: x**n for n in (0, 1, 2, 3, 4, 5, -1, -2, 0.5, -0.5, 1.5, 0.25)),
]  # fmt: skip
BINARY = [
    operator.add, operator.sub, operator.mul, operator.truediv, operator.pow, torch.add, torch.sub,
    torch.mul, torch.div, torch.pow, torch.minimum, torch.maximum,
    lambda a, b: a.clamp(min=b), lambda a, b: a.clamp(max=b), lambda a, b: a.clamp(b, b * b),
    lambda a, b: a.where(a > b, b), lambda a, b: torch.where((a < 1) & (b >= 0), a, b),
    lambda a, b: torch.where((a == b) | ~(b <= 0), a * b, 0.5),
    lambda a, b: torch.where(torch.logical_xor(a != 0, b.gt(a)), -1.0, b),
]  # fmt: skip
CORNERS = [-2.0, -1.0, -0.5, 0.0, 0.5, 1.0, 2.0]


def pairs_at_corners_and_between():
    corners = torch.tensor(list(itertools.product(CORNERS, repeat=2)), dtype=torch.float64)
    return torch.cat([corners, 2 * torch.randn(200, 2, dtype=torch.float64)]).T.contiguous()


def each_operation():
    """As functions of two tensors."""

    def of_two(operation, count):
        return lambda x, t, *, k: operation(*(x, t)[:count])

    return [of_two(each, 1) for each in UNARY] + [of_two(each, 2) for each in BINARY]


def random_function(seed):
    """Each step applies an operation to the last result, and perhaps to an earlier one."""

    def function(x, t, *, k):
        choose, values = random.Random(seed).choice, [k * t, t, x + (1 - k), x]
        for _ in range(choose(range(3, 8))):
            if choose([False, True]):
                values.append(choose(UNARY)(values[-1]))
            else:
                values.append(
                    choose(BINARY)(*[values[-1], choose(values[:-1])][:: choose([1, -1])])
                )
        return values[-1]

    return function


def by_autograd(function, tensors, upstream=None, **numbers):
    """Returns the value, and the gradient of each tensor that holds floats."""
    leaves = [t.detach().requires_grad_(t.is_floating_point()) for t in tensors]
    value, floats = function(*leaves, **numbers), [t for t in leaves if t.requires_grad]
    if not value.requires_grad:
        return [value, *map(torch.zeros_like, floats)]
    upstream = torch.ones_like(value) if upstream is None else upstream
    return [value.detach(), *torch.autograd.grad(value, floats, upstream, materialize_grads=True)]


def assert_like_autograd(actual, function, tensors, **numbers):
    """In float64. The gradient counts wherever torch's own is finite, and the value is."""
    value, *grads = by_autograd(function, tensors, **numbers)
    torch.testing.assert_close(actual[0], value, rtol=1e-9, atol=1e-12, equal_nan=True)
    for own, grad in zip(actual[1:], grads, strict=True):
        counts = grad.isfinite() & value.isfinite()
        torch.testing.assert_close(own[counts], grad[counts], rtol=1e-9, atol=1e-12)


def exact(
    function, tensors, upstream, *, weight=None, reduction="mean", normalizer=None, **numbers
):
    """Returns the loss and each gradient. Their terms are as large as the operands, or 1."""
    floats = [t for t in tensors if t.is_floating_point()]
    full = [t.detach().double() for t in torch.broadcast_tensors(*tensors)]
    size = 1 + sum(t.abs() for t in full)
    count = full[0].numel() if normalizer is None else float(normalizer)
    factor = (1 if weight is None else weight.double()) / (count if reduction == "mean" else 1)
    pull = (factor * upstream.double()).expand_as(size)
    value, *grads = by_autograd(function, full, pull, **numbers)
    grads = [grad for grad, t in zip(grads, tensors, strict=True) if t.is_floating_point()]
    loss = Exact(value * factor, ((value.abs() + size) * factor).abs())
    results = [loss if reduction == "none" else Exact(*(part.sum() for part in loss))]
    for grad, t in zip(grads, floats, strict=True):
        parts = grad, grad.abs() + pull.abs() * size
        results.append(Exact(*(part.sum_to_size(t.shape) for part in parts)))
    return results
