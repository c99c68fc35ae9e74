"""On the CPU, torch 2.10 ignores the stride of a bfloat16 GEMM's lone row or column."""

import itertools

import pytest
import torch
from linear_oracle import error, layer
from torch.nn import functional

from softmax_xent import linear_cross_entropy
from softmax_xent._linear import cublas

BF16 = torch.bfloat16


def in_each_layout(rows, columns):
    """Yields small integers, whose products add up exactly."""
    for is_transposed, padding in itertools.product((False, True), (0, 3)):
        shape = (rows + padding, columns + padding)[:: -1 if is_transposed else 1]
        whole = torch.randint(-1, 2, shape).to(BF16)
        yield (whole.T if is_transposed else whole)[:rows, :columns]


@pytest.mark.parametrize("sizes", [(300, 64, 1), (1, 64, 300), (1, 5000, 1)], ids=str)
@pytest.mark.parametrize("added", ["nothing", "out", "bias"])
def test_a_product_with_a_vector(sizes, added):
    rows, length, columns = sizes
    bias = torch.randint(-1, 2, (columns,)).to(BF16) if added == "bias" else None
    layouts = (
        in_each_layout(*shape) for shape in ((rows, columns), (rows, length), (length, columns))
    )
    for out, left, right in itertools.product(*layouts):
        out.random_(2)
        addend = {"nothing": 0, "out": out, "bias": bias}[added]
        expected = left.double() @ right.double() + addend
        cublas.multiply(out, left, right, added == "out", bias)
        assert torch.equal(out.double(), expected)


@pytest.mark.parametrize("is_strided", [False, True])
@pytest.mark.parametrize(
    ("tokens", "hidden", "classes"),
    [(300, 64, 4001), (300, 64, 1), (1, 64, 300), (300, 1, 300)],
    ids=["a last class with its own GEMM", "one class", "one token", "one hidden unit"],
)
def test_a_layer_with_a_side_of_one(tokens, hidden, classes, is_strided):
    input, weight, _, labels = layer((tokens,), hidden, classes, BF16)
    if is_strided:
        input = input.detach().repeat(2, 1).T.contiguous().T[:tokens].requires_grad_()
        weight = weight.detach().repeat(1, 2)[:, :hidden].requires_grad_()
    labels.fill_(classes - 1)
    # Unfused torch shares the fault, so its error cannot be the bar.
    wide = [t.detach().double().requires_grad_() for t in (input, weight)]
    exact = functional.cross_entropy(functional.linear(*wide), labels)
    loss = linear_cross_entropy(input, weight, labels)
    results = loss, *torch.autograd.grad(loss, (input, weight))
    for actual, expected in zip(results, (exact, *torch.autograd.grad(exact, wide)), strict=True):
        assert error(actual, expected) < 0.02
