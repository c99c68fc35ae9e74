"""torch.compile, torch.export, and the operators that they see."""

import io

import pytest
import torch
from compiling import USES_OF_STATS, assert_same_when_compiled, compiled, compiled_once, exported
from oracle import (
    CONSTANTS,
    G,
    X,
    Y,
    assert_matches,
    assert_near,
    exact,
    labels_for,
    peaked,
    probabilities_for,
    waiting_guesses,
)
from torch._dynamo.utils import counters
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from softmax_xent import (
    _C,
    CrossEntropyLoss,
    check_labels,
    cross_entropy,
    loss_and_grad,
)
from softmax_xent._runtime.rows import MEAN, NONE, SUM


def test_a_constant_may_change_between_calls(on):
    function = compiled(cross_entropy, "inductor")
    for value in (0.5, 2.0, 3.0):
        options = dict.fromkeys(CONSTANTS, value)
        assert function(on(X), on(Y), **options) == cross_entropy(on(X), on(Y), **options)


def test_an_ignored_row(on):
    input = on(X).requires_grad_()
    loss = compiled(CrossEntropyLoss(), "inductor")(input, on([2, -100]))
    loss.backward()
    assert_near(loss, 0.407606)
    assert_near(input.grad, [G[0], [0, 0, 0]])


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_gradients_of_every_argument(on, reduction):
    arguments = [on(torch.rand(shape)).requires_grad_() for shape in [(4, 5), (4, 5), (5,)]]
    results = []
    for function in (cross_entropy, compiled(cross_entropy)):
        loss = function(*arguments, reduction=reduction)
        results.append((loss, *torch.autograd.grad(loss.sum(), arguments)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("use", USES_OF_STATS)
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_every_option(on, reduction, use):
    labels = on([2, -100, 0, 4])

    def step(input, sample_weight):
        options = {"sample_weight": sample_weight, "reduction": reduction, **CONSTANTS}
        return USES_OF_STATS[use](*cross_entropy(input, labels, return_stats=True, **options))

    leaves = [on(torch.randn(shape)).requires_grad_() for shape in [(4, 5), (1,)]]
    assert_same_when_compiled(step, leaves, "inductor" if use == "differentiated" else "aot_eager")


@pytest.mark.parametrize("make_target", [labels_for, probabilities_for])
def test_one_graph_serves_every_shape(on, make_target):
    def step(input, target, weight, count):
        options = {"weight": weight, "label_smoothing": 0.1, "dim": -1, "normalizer": count}
        return cross_entropy(input[:, :-1], target, inplace_backward=True, **options)

    function = compiled_once(step)
    for shape, count in [((2, 6, 7), 9), ((3, 9, 130), 11), ((5, 4, 1001), 12)]:
        input = peaked(shape)
        arguments = (
            on(input).requires_grad_(),
            on(make_target(input[:, :-1], 2)),
            on(torch.rand(shape[2])),
        )
        losses = [run(*arguments, count) for run in (function, step)]
        grads = [torch.autograd.grad(loss, arguments[0]) for loss in losses]
        torch.testing.assert_close(*zip(losses, grads, strict=True), rtol=0, atol=0)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
class TestGuess:
    @pytest.fixture
    def forward(self, on, reduction):
        _C.force_plan(as_if_large=True)
        function = compiled(CrossEntropyLoss(reduction=reduction), "inductor")
        return lambda input: function(input, on(Y)) * (2 if reduction == "mean" else 1)

    def test_a_right_one_is_handed_over_untouched(self, on, forward):
        input = on(X).requires_grad_()
        for _ in range(2):
            torch.autograd.grad(forward(input), input)
        loss = forward(input)
        address = waiting_guesses()[-1].grad.fill_(7).data_ptr()
        (grad,) = torch.autograd.grad(loss, input)
        assert grad.data_ptr() == address
        assert (grad == 7).all()

    def test_right_wrong_or_absent_it_changes_no_bit(self, on, forward):
        input = on(X).requires_grad_()
        grads = []
        for upstream in (1.0, 1.0, 0.3, 0.3, 5.0, 6.0, 0.3):
            first, second = forward(input), forward(input)
            grads += [torch.autograd.grad(loss, input, on(upstream))[0] for loss in (second, first)]
            assert_near(grads[-1] / upstream, G)
        torch.testing.assert_close(grads[5:8] + grads[12:], [grads[4]] * 5, rtol=0, atol=0)

    def test_a_dropped_graph_frees_it(self, on, forward):
        loss = forward(on(X).requires_grad_())
        assert waiting_guesses()
        del loss
        assert not waiting_guesses()


def test_second_backward(on):
    input = on(X).requires_grad_()
    loss = compiled(cross_entropy)(input, on(Y), reduction="sum")
    (first,) = torch.autograd.grad(loss, input, retain_graph=True)
    (second,) = torch.autograd.grad(loss, input, on(-1.0))
    assert_near(first, G)
    assert_near(-second, G)


def test_checkpointing_within_the_graph(on):
    function = compiled(
        lambda x, y: checkpoint(cross_entropy, x, y, use_reentrant=False), "inductor"
    )
    input = on(X).requires_grad_()
    for _ in range(2):
        loss = function(input, on(Y))
        assert not waiting_guesses()
        assert_near(2 * torch.autograd.grad(loss, input)[0], G)


def test_autocast(on):
    input, labels = on(X).bfloat16().requires_grad_(), on(Y)
    with torch.autocast(input.device.type, torch.bfloat16):
        loss = compiled(cross_entropy)(input, labels)
    assert loss.dtype == torch.float32
    assert_near(loss, 0.907606)


def test_transforms_within_the_graph(on):
    def tangent(input, labels):
        with forward_ad.dual_level():
            loss = cross_entropy(forward_ad.make_dual(input, input), labels, reduction="sum")
            return forward_ad.unpack_dual(loss).tangent

    assert_near(compiled(tangent)(on(X), on(Y)), (torch.tensor(G) * torch.tensor(X)).sum(), 1e-5)
    assert_near(compiled(torch.func.vmap(torch.func.grad(cross_entropy)))(on(X), on(Y)), G)


def test_a_bad_label_is_reported(on):
    with pytest.raises(IndexError, match="Target 3"):
        compiled(cross_entropy, "inductor")(on(X), on([2, 3])), check_labels()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_loss_and_grad(on, backend):
    def step(input, labels, total):
        twice = torch.full_like(labels, 2)
        loss, grad = loss_and_grad(
            input / 2, labels, logit_scale=2, sample_weight=twice, grad_scale=0.5
        )
        loss_and_grad(input, labels, out=total, accumulate=True, reduction="sum")
        loss_and_grad(input, labels, out=input, normalizer=1)
        return loss, grad

    input, total = on(X), on(G)
    loss, grad = compiled(step, backend)(input, on(Y), total)
    assert_near(loss / 2, 0.907606)
    for result in (grad, total / 2, input):
        assert_near(result, G)


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(50, 10), (300, 32000)], ids=["small", "large"])
def test_reduce_overhead(shape):
    torch.compiler.reset()
    counters.clear()
    function = compiled(
        lambda x, y: cross_entropy(x, y, normalizer=7), "inductor", mode="reduce-overhead"
    )
    for upstream in (1.0, 1.0, 1.0, 0.5, 0.5):
        input = peaked(shape)
        input, labels = input.cuda().requires_grad_(), labels_for(input).cuda()
        loss = function(input, labels)
        (grad,) = torch.autograd.grad(loss * upstream, input)
        expected = exact(input, labels, normalizer=7, upstream=upstream)
        for actual, wanted in zip((loss, grad), expected, strict=True):
            assert_matches(actual, wanted, input.dtype)
    assert not counters["inductor"]["cudagraph_skips"]
    assert torch._inductor.cudagraph_trees.get_manager(0).new_graph_id().id > 0


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_gradient_through_saving(on, strict):
    rows, classes = torch.export.Dim("rows"), torch.export.Dim("classes", max=2**30)
    example = on(torch.zeros(4, 5)), on([0, 1, 2, 3])
    sizes = {0: rows, 1: classes}, {0: rows}
    file = io.BytesIO()
    torch.export.save(
        torch.export.export(CrossEntropyLoss(), example, dynamic_shapes=sizes, strict=strict), file
    )
    input = on(X).requires_grad_()
    loss = torch.export.load(file).module()(input, on(Y))
    loss.backward()
    assert_near(loss, 0.907606)
    assert_near(2 * input.grad, G)


def test_an_exported_backward_pass_never_drops_a_tangent(on):
    def gradient(input, labels):
        return torch.autograd.grad(cross_entropy(input, labels), input)[0].detach()

    input, labels = on(X).requires_grad_(), on(Y)
    program = exported(gradient, input, labels)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        program(forward_ad.make_dual(input, input), labels)


@pytest.mark.parametrize("soft", [False, True], ids=["labels", "probabilities"])
@pytest.mark.parametrize("reduction", [NONE, MEAN, SUM])
@pytest.mark.parametrize("scheduled", [False, True], ids=["constant", "scheduled"])
def test_opcheck_with_autograd(on, reduction, soft, scheduled):
    input = on(peaked((4, 5, 3)))
    target = on((probabilities_for if soft else labels_for)(input.cpu())).requires_grad_(soft)
    weight, sample_weight = on(torch.rand(5)).requires_grad_(soft), on(torch.rand(4, 3))
    tensors = input.requires_grad_(), target, weight, None, sample_weight.requires_grad_()
    options = 1, -100, 0.1, reduction, True, torch.float32, *CONSTANTS.values(), True
    operator = torch.ops.softmax_xent.cross_entropy_forward
    if scheduled:
        operator = torch.ops.softmax_xent.cross_entropy_forward_scheduled
        options = [torch.tensor(o).double() if isinstance(o, float) else o for o in options]
    torch.library.opcheck(operator.default, ([], *tensors, *options))
