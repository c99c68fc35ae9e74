"""What autograd asks of a loss: gradcheck, repeated and higher derivatives, and the guess."""

import math

import pytest
import torch
from oracle import (
    FLOATS,
    G,
    X,
    Y,
    assert_near,
    labels_for,
    peaked,
    probabilities_for,
    through_autograd,
    waiting_guesses,
)
from torch.utils.checkpoint import checkpoint

from softmax_xent import cross_entropy
from softmax_xent._runtime import guess


def gradcheck_case(kind, dim, reduction):
    input = peaked((2, 3, 4), torch.float64) / 3
    weight = torch.rand(input.shape[dim], dtype=torch.float64) + 0.5
    options = {"dim": dim, "reduction": reduction, "from_logits": "given" not in kind}
    options["label_smoothing"] = 0.0 if kind == "labels" else 0.1
    if not options["from_logits"]:
        input = input.softmax(dim)
    if "soft" in kind:
        arguments = input, probabilities_for(input, dim), weight
        return lambda *a: cross_entropy(*a, **options), [a.requires_grad_() for a in arguments]
    labels = labels_for(input, dim)
    return lambda x: cross_entropy(x, labels, weight, **options), [input.requires_grad_()]


KINDS = ["labels", "smoothed", "soft", "given_probabilities", "soft_given_probabilities"]


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_gradcheck(device, kind, dim, reduction):
    assert torch.autograd.gradcheck(*gradcheck_case(kind, dim, reduction))


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("kind", KINDS)
def test_higher_batched_and_forward_derivatives(planned_device, kind, reduction):
    function, arguments = gradcheck_case(kind, 1, reduction)
    assert torch.autograd.gradcheck(
        function, arguments, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(function, arguments)


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
def test_target_and_weight_gradients_in_lower_precision(device, dtype):
    input = peaked((6, 130), dtype)
    target = probabilities_for(input, dtype=torch.float32).requires_grad_()
    weight = torch.rand(130, requires_grad=True)
    grads = torch.autograd.grad(cross_entropy(input, target, weight), (target, weight))
    wide = torch.nn.functional.cross_entropy(input.double(), target.double(), weight.double())
    torch.testing.assert_close(
        grads, torch.autograd.grad(wide, (target, weight)), rtol=1e-5, atol=0
    )


def test_a_target_computed_from_the_input(planned_device):
    input = peaked((3, 4), torch.float64).requires_grad_()
    for create_graph in (False, True):
        ours, theirs = (
            torch.autograd.grad(loss(input, input.sigmoid()), input, create_graph=create_graph)
            for loss in (cross_entropy, torch.nn.functional.cross_entropy)
        )
        torch.testing.assert_close(ours, theirs)


@pytest.mark.usefixtures("either_way")
class TestEitherWay:
    def test_second_backward(self, device):
        input = torch.tensor(X, requires_grad=True)
        loss = cross_entropy(input, torch.tensor(Y))
        loss.backward(retain_graph=True)
        loss.backward()
        assert_near(input.grad, G)

    def test_second_backward_leaves_the_first_gradient_alone(self, device):
        input = torch.tensor(X, requires_grad=True)
        loss = cross_entropy(input, torch.tensor(Y), reduction="sum")
        (first,) = torch.autograd.grad(loss, input, retain_graph=True)
        (second,) = torch.autograd.grad(loss, input, torch.tensor(-1.0))
        assert_near(first, G)
        assert_near(-second, G)

    def test_loss_edited_in_place(self, device):
        input = torch.tensor(X, requires_grad=True)
        loss = cross_entropy(input, torch.tensor(Y))
        loss /= 4
        loss.backward()
        assert_near(8 * input.grad, G)

    def test_broadcast_upstream(self, device):
        input = torch.tensor(X, requires_grad=True)
        cross_entropy(input, torch.tensor(Y), reduction="none").sum().backward()
        assert_near(input.grad, G)

    @pytest.mark.parametrize("edited", range(4), ids=["input", "target", "weight", "normalizer"])
    def test_arguments_edited_before_backward(self, planned_device, edited):
        input = torch.tensor(X, requires_grad=True) * 1
        arguments = input, torch.tensor(Y), torch.ones(3), torch.tensor(2.0)
        loss = cross_entropy(*arguments[:3], normalizer=arguments[3])
        arguments[edited].zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_checkpointing(self, device, reentrant):
        input = torch.tensor(X, requires_grad=True)
        loss = checkpoint(cross_entropy, input, torch.tensor(Y), use_reentrant=reentrant)
        assert not waiting_guesses()
        loss.backward()
        assert_near(2 * input.grad, G)

    def test_offloading_that_changes_the_strides(self, device):
        input = torch.tensor(X).T.contiguous().T.requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.contiguous(), lambda t: t):
            loss = cross_entropy(input, torch.tensor(Y))
        loss.backward()
        assert_near(2 * input.grad, G)


class TestGuess:
    @pytest.mark.parametrize("dtype", FLOATS, ids=str)
    @pytest.mark.parametrize("shape", [(300, 19), (7, 20_011), (2, 19, 150)], ids=str)
    def test_bits_never_depend_on_it(self, device, shape, dtype):
        input = peaked(shape, dtype)
        weight = torch.rand(shape[1])
        for target in (labels_for(input), probabilities_for(input)):

            def run(upstream, target=target):
                upstream = torch.tensor(upstream, dtype=torch.float32)
                return through_autograd(input, target, upstream, weight=weight)

            # Wrong, right, wrong; then none, once the value has kept changing.
            results = [run(upstream) for upstream in (2.0, 2.0, 0.3, 0.3, 5.0, 6.0, 0.3)]
            with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
                unguessed = run(0.3)
            for result in (results[2], results[3], results[6]):
                torch.testing.assert_close(result, unguessed, rtol=0, atol=0)

    def test_forward_writes_it_only_while_upstream_is_steady(self, device):
        input = torch.tensor(X, requires_grad=True)

        def step(upstream):
            loss = cross_entropy(input, torch.tensor(Y), reduction="sum")
            guessed = waiting_guesses()[-1].grad.clone()
            loss.backward(torch.tensor(upstream))
            return guessed

        step(4.0), step(4.0)
        assert_near(step(5.0) / 4, G)
        assert_near(step(6.0) / 5, G)
        assert step(6.0).isnan().all()
        assert_near(step(6.0) / 6, G)

    def test_a_right_guess_is_handed_over_untouched(self, device):
        input = torch.tensor(X, requires_grad=True)
        for _ in range(2):
            through_autograd(input, torch.tensor(Y))
        loss = cross_entropy(input, torch.tensor(Y))
        address = waiting_guesses()[-1].grad.fill_(7).data_ptr()
        loss.backward()
        assert input.grad.data_ptr() == address
        assert (input.grad == 7).all()

    @pytest.mark.parametrize("upstream", [math.nan, math.inf, 0.0])
    def test_odd_upstream_values(self, device, upstream):
        for _ in range(3):
            _, grad = through_autograd(torch.tensor(X), torch.tensor(Y), torch.tensor(upstream))
            assert_near(grad, torch.tensor(G) * upstream)

    def test_only_one_large_one_waits_for_its_backward(self, device, monkeypatch):
        monkeypatch.setattr(guess, "LARGE_BYTES", 0)
        inputs = [torch.tensor(X, requires_grad=True) for _ in range(3)]
        losses = [cross_entropy(input, torch.tensor(Y), reduction="sum") for input in inputs]
        assert len(waiting_guesses()) == 1
        (losses[0] + 2 * losses[1] + 3 * losses[2]).backward()
        for factor, input in enumerate(inputs, 1):
            assert_near(input.grad / factor, G)
        assert not waiting_guesses()

    def test_a_dropped_graph_frees_it(self, planned_device):
        cross_entropy(torch.tensor(X, requires_grad=True), torch.tensor(Y))
        assert not waiting_guesses()


def test_the_cpu_bits_do_not_depend_on_the_threads():
    input = peaked((3000, 200))
    labels, weight, threads = labels_for(input), torch.rand(200), torch.get_num_threads()
    results = []
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            results.append(through_autograd(input, labels, weight=weight, loss_dtype=torch.float64))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(results[1:], results[:2], rtol=0, atol=0)
