"""Calls that do not take the eager path: the compiler, transforms, subclasses and meta tensors."""

import math

import pytest
import torch
from oracle import (
    G,
    X,
    Y,
    assert_matches,
    assert_near,
    exact,
    labels_for,
    peaked,
    probabilities_for,
    through_autograd,
)

from softmax_xent import CrossEntropyLoss, cross_entropy, loss_and_grad


class Subclass(torch.Tensor):
    pass


def plain(tensor):
    return tensor.as_subclass(torch.Tensor)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("from_logits", [True, False])
def test_the_reference_matches_the_oracle(planned_device, reduction, from_logits):
    input = peaked((5, 7, 3), torch.float64)
    input = input if from_logits else input.softmax(1)
    options = {"reduction": reduction, "from_logits": from_logits}
    for extras in ({}, {"weight": torch.rand(7), "label_smoothing": 0.1}):
        for target in (labels_for(input), probabilities_for(input)):
            expected = exact(input, target, **options, **extras)
            for run in (through_autograd, loss_and_grad):
                results = run(input.as_subclass(Subclass), target, **options, **extras)
                for result, wanted in zip(results, expected, strict=True):
                    assert_matches(plain(result), wanted, torch.float32)


def test_the_reference_treats_hard_rows_as_the_kernels_do(planned_device):
    input = torch.tensor([[0, -math.inf, 0], [math.nan] * 3])
    for options in ({}, {"normalizer": 0}, {"normalizer": 4}):
        ours = through_autograd(input.as_subclass(Subclass), torch.tensor([0, -100]), **options)
        expected = through_autograd(input, torch.tensor([0, -100]), **options)
        torch.testing.assert_close([plain(t) for t in ours], list(expected), equal_nan=True)


def test_per_sample_gradients(planned_device):
    grads = torch.func.vmap(torch.func.grad(cross_entropy))(torch.tensor(X), torch.tensor(Y))
    assert_near(grads, G)


def test_meta_tensors():
    with torch.device("meta"):
        loss = cross_entropy(
            torch.empty(2, 3, 4).half(), torch.empty(2, 4).long(), reduction="none"
        )
    assert (loss.device.type, loss.shape, loss.dtype) == ("meta", (2, 4), torch.float16)


def test_inference_mode(planned_device):
    with torch.inference_mode():
        input = torch.tensor(X)
        assert_near(cross_entropy(input, torch.tensor(Y)), 0.907606)
        assert_near(loss_and_grad(input, torch.tensor(Y), out=input, reduction="sum")[1], G)


@pytest.mark.parametrize("planned_device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
class TestTraced:
    def test_compiled_with_an_ignored_row(self, planned_device):
        input = torch.tensor(X, device=planned_device, requires_grad=True)
        compiled = torch.compile(CrossEntropyLoss(), fullgraph=True, backend="aot_eager")
        loss = compiled(input, torch.tensor([2, -100], device=planned_device))
        loss.backward()
        assert_near(loss, 0.407606)
        assert_near(input.grad, [G[0], [0, 0, 0]])

    @pytest.mark.parametrize("reduction", ["none", "mean"])
    def test_compiled_gradients_of_every_argument(self, planned_device, reduction):
        shapes = [(4, 5), (4, 5), (5,)]
        arguments = [torch.rand(s, device=planned_device, requires_grad=True) for s in shapes]
        results = []
        for function in (
            cross_entropy,
            torch.compile(cross_entropy, fullgraph=True, backend="aot_eager"),
        ):
            loss = function(*arguments, reduction=reduction)
            results.append((loss, *torch.autograd.grad(loss.sum(), arguments)))
        torch.testing.assert_close(*results, rtol=0, atol=0)

    def test_exported_with_its_gradient(self, planned_device):
        input, labels = (torch.tensor(values, device=planned_device) for values in (X, Y))
        exported = torch.export.export(CrossEntropyLoss(), (input, labels)).module()
        exported(input.requires_grad_(), labels).backward()
        assert_near(2 * input.grad, G)
