"""Padded vocabularies. Every call is compared with the same one on unpadded tensors, whose results
each family's own tests judge. The padding holds NaN."""

import math
from functools import partial

import pytest
import torch
from compiling import compiled
from linear_oracle import layer, least_limit, noting_fp8, workspace
from log_probs_oracle import ids_for
from meter import Meter
from oracle import CONSTANTS, FLOATS, KINDS, Subclass, peaked, plain, target_of
from torch.utils._pytree import tree_leaves

import softmax_xent as sx

BF16 = torch.bfloat16
pytestmark = pytest.mark.filterwarnings("ignore:memory_limit is")


def pad(tensor, dim, count):
    shape = [*tensor.shape]
    shape[dim] = count
    padding = tensor.new_full(shape, math.nan)
    return torch.cat([tensor.detach(), padding], dim).requires_grad_(tensor.requires_grad)


def step(function, tensors, **options):
    results = [plain(each) for each in tree_leaves(function(*tensors, **options))]
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    flat = torch.cat([result.flatten() for result in results if result.requires_grad])
    total = (flat * torch.arange(len(flat), device=flat.device).cos()).sum()
    return results, torch.autograd.grad(total, leaves)


def check(function, tensors, padded, classes, exactly=False, **options):
    """`padded` gives the axis of each tensor that is padded, by its place."""
    wide = [pad(t, padded[i], 3) if i in padded else t for i, t in enumerate(tensors)]
    expected, expected_grads = step(function, tensors, **options)
    results, grads = step(function, wide, num_classes=classes, **options)
    tolerances = {"rtol": 0, "atol": 0} if exactly else {}
    torch.testing.assert_close(results, expected, **tolerances)
    for grad, wanted in zip(grads, expected_grads, strict=True):
        whole = torch.zeros_like(grad)
        whole[tuple(map(slice, wanted.shape))] = wanted
        assert torch.equal(grad == 0, whole == 0)
        error = (grad - whole).double().norm() / whole.double().norm()
        assert error <= (0 if exactly else 16 * torch.finfo(grad.dtype).eps)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("shape", "dim"), [((9, 1001), 1), ((3, 19, 40), 1), ((70, 5), -1)])
def test_cross_entropy(device, kind, shape, dim):
    input = peaked(shape).requires_grad_()
    target, options = target_of(kind, input, dim % len(shape))
    for more in {}, {"reduction": "none", "return_stats": True, **CONSTANTS}:
        check(sx.cross_entropy, [input, target], {0: dim}, shape[dim], dim=dim, **options, **more)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.usefixtures("either_way")
def test_every_dtype_and_a_right_guess(planned_device, dtype):
    input, labels = peaked((6, 50_257), dtype).requires_grad_(), torch.arange(6) * 10_051
    wide = pad(input, 1, 47)
    for _ in range(3):
        (grad,) = torch.autograd.grad(sx.cross_entropy(wide, labels, num_classes=50_257), wide)
        (expected,) = torch.autograd.grad(sx.cross_entropy(input, labels), input)
        torch.testing.assert_close(grad[:, :50_257], expected)
        assert not grad[:, 50_257:].any()


@pytest.mark.parametrize("padded", [{0: 1}, {0: 1, 1: 1, 2: 0}], ids=["logits", "all"])
def test_probabilities_and_class_weights_may_be_padded_or_not(planned_device, padded):
    tensors = [peaked((7, 19)), torch.rand(7, 19), torch.rand(19)]
    check(sx.cross_entropy, [t.requires_grad_() for t in tensors], padded, 19)


@pytest.mark.parametrize("subset", [None, "rest", "support"])
@pytest.mark.parametrize("ids", [None, 3])
@pytest.mark.parametrize("dim", [-1, 0])
def test_log_probs(planned_device, subset, ids, dim):
    input = peaked((401, 9) if dim == 0 else (9, 401)).requires_grad_()
    options = {"dim": dim, "return_stats": True, "append_rest": subset == "rest"}
    options["support"] = ids_for(input, 5, dim) if subset == "support" else None

    def function(input, target, temperature, **options):
        return sx.log_probs(input, target, temperature=temperature, **options)

    tensors = [input, ids_for(input, ids, dim), (torch.rand(9) + 0.5).requires_grad_()]
    check(function, tensors, {0: dim}, 401, **options)


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("paddings", [(3, 0), (0, 5), (3, 11)])
def test_two_models_may_be_padded_differently(divergence_device, beta, paddings):
    input, teacher = peaked((9, 401)).requires_grad_(), peaked((9, 401))
    wide = [pad(each, 1, count) for each, count in zip((input, teacher), paddings, strict=True)]
    results, (grad,) = step(sx.DistillationLoss(beta=beta, num_classes=401), wide)
    expected, (expected_grad,) = step(sx.distillation_loss, [input, teacher], beta=beta)
    torch.testing.assert_close((results, grad[:, :401]), (expected, expected_grad))
    assert not grad[:, 401:].any()


def with_bias(function):
    return lambda input, head, bias, *others, **options: function(
        input, head, *others, linear_bias=bias, **options
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.usefixtures("cut", "either_gemm")
def test_the_linear_forms_give_the_same_bits(planned_device, dtype):
    *operands, labels = layer((11,), 24, 37, dtype)
    ids, padded = ids_for(peaked((11, 37)), 4), {1: 0, 2: 0}
    soft = torch.rand(11, 37).to(dtype)
    for function, target, options in [
        (sx.linear_cross_entropy, labels, {"label_smoothing": 0.1, "weight": torch.rand(37)}),
        (sx.linear_cross_entropy, labels, {"reduction": "none", "return_stats": True}),
        (sx.linear_cross_entropy, soft, {"reduction": "sum"}),
        (sx.linear_log_probs, labels, {"softcap": 9.0}),
        (sx.linear_log_probs, ids, {"append_rest": True}),
        (sx.linear_log_probs, labels, {"support": ids}),
    ]:
        check(with_bias(function), [*operands, target], padded, 37, True, **options)


@pytest.mark.usefixtures("cut")
def test_with_fp8(own_gemm):
    with noting_fp8() as spy:
        function = with_bias(sx.linear_cross_entropy)
        check(function, layer((11,), 24, 37, BF16), {1: 0, 2: 0}, 37, True, fp8_backward=True)
    assert spy.called


def test_a_k_dimensional_weight_and_padded_probabilities(planned_device):
    *operands, labels = layer((5,), 8, 7, positions=(3,))
    function = with_bias(sx.linear_cross_entropy)
    check(function, [*operands, labels], {1: 0, 2: 0}, 7)
    check(function, [*operands, torch.rand(5, 7, 3).requires_grad_()], {1: 0, 2: 0, 3: 1}, 7)


@pytest.mark.parametrize("padded", [{1: 0, 2: 0}, {4: 0}, {1: 0, 2: 0, 4: 0}])
def test_linear_distillation(planned_device, padded):
    tensors = [*layer((11,), 24, 37)[:3], *(t.detach() for t in layer((11,), 8, 37)[:2])]
    check(with_bias(sx.linear_distillation_loss), tensors, padded, 37, beta=0.5)


def test_the_reference_path(planned_device):
    def on_a_subclass(function):
        return lambda first, *rest, **options: function(
            first.as_subclass(Subclass), *rest, **options
        )

    input, weight, _, labels = layer((11,), 8, 37, torch.float64)
    logits = (input @ weight.T).detach().requires_grad_()
    for function in sx.cross_entropy, sx.log_probs:
        check(on_a_subclass(function), [logits, labels], {0: 1}, 37)
    for function in sx.linear_cross_entropy, sx.linear_log_probs:
        check(on_a_subclass(function), [input, weight, labels], {1: 0}, 37)


def test_loss_and_grad(planned_device):
    input, labels = peaked((9, 401)), torch.arange(9)
    loss, grad = sx.loss_and_grad(input, labels)
    wide = pad(input, 1, 7)
    for options, padding in ({}, 0), ({"out": torch.ones_like(wide), "accumulate": True}, 1):
        results = sx.loss_and_grad(wide, labels, num_classes=401, **options)
        expected = torch.nn.functional.pad(grad, (0, 7)) + padding
        torch.testing.assert_close(results, (loss, expected))
    assert sx.loss_and_grad(wide, labels, num_classes=401, out=wide)[1] is wide
    torch.testing.assert_close(wide, expected - 1)


def test_the_modules():
    input, weight, _, labels = layer((9,), 8, 37)
    expected = sx.linear_cross_entropy(input, weight, labels)
    criterion = sx.LinearCrossEntropyLoss(8, 37)
    criterion.linear.weight = torch.nn.Parameter(pad(weight, 0, 3))
    torch.testing.assert_close(criterion(input, labels), expected)
    logits = criterion.linear(input)
    torch.testing.assert_close(sx.CrossEntropyLoss(num_classes=37)(logits, labels), expected)


@pytest.mark.parametrize("function", [sx.cross_entropy, sx.log_probs, sx.distillation_loss])
def test_inplace_backward_stays_in_force(planned_device, function):
    leaf = peaked((9, 404)).requires_grad_()
    logits, seen = leaf * 1, []
    logits.register_hook(seen.append)
    target = peaked((9, 401)) if function is sx.distillation_loss else torch.arange(9)
    function(logits, target, num_classes=401, inplace_backward=True).sum().backward()
    assert seen[0].data_ptr() == logits.data_ptr()
    assert leaf.grad[:, :401].all()
    assert not leaf.grad[:, 401:].any()


@pytest.mark.usefixtures("either_gemm")
@pytest.mark.parametrize("function", [sx.linear_cross_entropy, sx.linear_log_probs])
def test_padding_costs_the_linear_forms_no_memory(planned_device, function):
    input, weight, _, labels = layer((64,), 256, 7001, BF16)
    wide, options = pad(weight, 0, 39), {"function": function}
    padded = options | {"num_classes": 7001}
    slack = 2 << 20 if planned_device == "cuda" else 0  # for the allocator's rounding
    unpadded = workspace(input, weight, labels, memory_limit=1 << 30, **options)
    assert workspace(input, wide, labels, memory_limit=1 << 30, **padded) <= unpadded + slack
    least = least_limit(input, wide, labels, **padded)
    assert least == least_limit(input, weight, labels, **options)


def test_nor_the_loss_on_logits():
    logits, labels = peaked((64, 7040)).requires_grad_(), torch.arange(64)
    with Meter() as meter:
        torch.autograd.grad(sx.cross_entropy(logits, labels, num_classes=7001), logits)
    assert meter.peak < 1.1 * logits.nbytes


def test_a_label_in_the_padding_is_out_of_range(planned_device):
    input, weight, _, _ = layer((2,), 8, 7)
    logits, labels = input @ weight.T, torch.tensor([0, 5])
    for function in (
        partial(sx.cross_entropy, logits),
        partial(sx.log_probs, logits),
        partial(sx.log_probs, logits, append_rest=True),
        partial(sx.log_probs, logits.as_subclass(Subclass)),
        partial(sx.linear_cross_entropy, input, weight),
        partial(sx.linear_cross_entropy, input.as_subclass(Subclass), weight),
        partial(sx.linear_log_probs, input, weight),
        partial(sx.linear_log_probs, input, weight, support=torch.zeros(2, 1, dtype=torch.int64)),
    ):
        with pytest.raises(IndexError, match="5"):  # noqa: PT012, since a GPU reports it later
            function(labels, num_classes=5)
            sx.check_labels()


@pytest.mark.parametrize(
    ("classes", "kind", "message"),
    [
        (8, ValueError, "num_classes is 8, but (input|linear_weight) has 7 classes"),
        (-1, ValueError, "num_classes is -1"),
        (5.0, TypeError, "num_classes must be an int"),
    ],
)
def test_bad_values(classes, kind, message):
    input, weight, _, labels = layer((2,), 8, 7)
    logits = input @ weight.T
    for function, *tensors in [
        (sx.cross_entropy, logits, labels),
        (sx.loss_and_grad, logits, labels),
        (sx.log_probs, logits, labels),
        (sx.distillation_loss, logits, logits),
        (sx.linear_cross_entropy, input, weight, labels),
        (sx.linear_log_probs, input, weight, labels),
        (sx.linear_distillation_loss, input, weight, input, weight),
    ]:
        with pytest.raises(kind, match=message):
            function(*tensors, num_classes=classes)


def test_a_teacher_with_too_few_classes():
    input, weight, _, _ = layer((2,), 8, 7)
    with pytest.raises(ValueError, match="num_classes is 6, but teacher has 5"):
        sx.distillation_loss(input @ weight.T, input @ weight[:5].T, num_classes=6)
    with pytest.raises(ValueError, match="num_classes is 6, but teacher_weight has 5"):
        sx.linear_distillation_loss(input, weight, input, weight[:5], num_classes=6)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_call_whose_count_changes(on, backend):
    def losses(input, weight, labels, classes):
        on_logits = sx.cross_entropy(input @ weight.T, labels, num_classes=classes)
        return on_logits + sx.linear_cross_entropy(input, weight, labels, num_classes=classes)

    input, weight = (on(t.detach()).requires_grad_() for t in layer((9,), 8, 20)[:2])
    function, tensors = compiled(losses, backend), [input, weight, on(torch.arange(9))]
    for classes in 17, 12, 20:
        expected = step(losses, tensors, classes=classes)
        torch.testing.assert_close(step(function, tensors, classes=classes), expected)
