"""Calls that do not take the eager path: transforms, subclasses, meta and fake tensors."""

import math
from functools import partial

import pytest
import torch
from oracle import (
    G,
    Subclass,
    X,
    Y,
    assert_matches,
    assert_near,
    exact,
    labels_for,
    peaked,
    plain,
    probabilities_for,
    through_autograd,
)
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from softmax_xent import check_labels, cross_entropy, loss_and_grad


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


TRANSFORMS = {
    "grad": lambda f, x: torch.func.grad(f)(x),
    "vmap": lambda f, x: torch.func.vmap(f, in_dims=-1)(torch.stack([x, 2 * x], -1)),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.cos(),)),
    "hessian": lambda f, x: torch.func.hessian(f)(x),
    "jacrev": lambda f, x: torch.func.jacrev(f)(x),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_agree_with_torchs(planned_device, transform):
    input, weight = peaked((3, 4, 2), torch.float64), torch.rand(4, dtype=torch.float64)
    for target in (labels_for(input), probabilities_for(input)):
        ours, theirs = (
            TRANSFORMS[transform](
                partial(loss, target=target, weight=weight, label_smoothing=0.1), input
            )
            for loss in (cross_entropy, functional.cross_entropy)
        )
        torch.testing.assert_close(ours, theirs)


def test_forward_mode_tangent(planned_device):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.tensor(X), torch.tensor([[1.0, 0, 0], [0, 2, 0]]))
        loss, tangent = forward_ad.unpack_dual(cross_entropy(dual, torch.tensor(Y)))
    assert_near(loss, 0.907606)
    assert_near(tangent, (G[0][0] + 2 * G[1][1]) / 2)


@pytest.mark.parametrize("way", ["grad", "vmap", "subclass", "loss_and_grad"])
def test_a_bad_label_is_reported(planned_device, way):
    input, labels = torch.tensor(X), torch.tensor([2, 7])
    call = {
        "grad": lambda: torch.func.grad(cross_entropy)(input, labels),
        "vmap": lambda: torch.func.vmap(cross_entropy)(input, labels),
        "subclass": lambda: cross_entropy(input, labels.as_subclass(Subclass)),
        "loss_and_grad": lambda: loss_and_grad(input.as_subclass(Subclass), labels),
    }[way]
    with pytest.raises(IndexError, match=r"Target 7 .* position 1,.* 3 classes"):
        call(), check_labels()
    check_labels()


@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_tensors_without_values(planned_device, kind):
    with torch.device("meta") if kind == "meta" else FakeTensorMode():
        input = torch.empty(2, 3, 4, dtype=torch.float16)
        for target in (torch.empty(2, 4, dtype=torch.long), torch.empty_like(input)):
            for run in (through_autograd, loss_and_grad):
                loss, grad = run(input, target, reduction="none")
                assert (loss.device, loss.shape, loss.dtype) == (input.device, (2, 4), input.dtype)
                assert (grad.device, grad.shape, grad.dtype) == (
                    input.device,
                    input.shape,
                    input.dtype,
                )


@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_a_graph_from_make_fx_takes_new_values(planned_device, mode):
    graph = make_fx(lambda x, y: through_autograd(x, y), tracing_mode=mode)(
        torch.zeros(2, 3), torch.tensor([0, 0])
    )
    loss, grad = graph(torch.tensor(X), torch.tensor(Y))
    assert_near(loss, 0.907606)
    assert_near(2 * grad, G)


def test_inference_mode(planned_device):
    with torch.inference_mode():
        input = torch.tensor(X)
        assert_near(cross_entropy(input, torch.tensor(Y)), 0.907606)
        assert_near(loss_and_grad(input, torch.tensor(Y), out=input, reduction="sum")[1], G)
