"""linear_cross_entropy: values and gradients, however the logits are cut, and bad input."""

import math

import pytest
import torch
from linear_oracle import check_linear, cut_into, error, fused, layer, least_limit
from oracle import CONSTANTS, FLOATS, G, X, Y, assert_near
from samples import op_infos
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional

from softmax_xent import check_labels, cross_entropy, linear_cross_entropy


def identity_layer(dtype=torch.float32):
    tensors = torch.tensor(X, dtype=dtype), torch.eye(3), torch.zeros(3)
    return [tensor.requires_grad_() for tensor in tensors]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("sides", [(None, None), (40, None), (40, 1032), (None, 1100)], ids=str)
def test_every_kernel_on_tiles(device, sides, dtype):
    """No tile divides the class count, and the last slice has one class or an odd width."""
    input, weight, bias, labels = layer((70,), 32, 2065, dtype)
    soft = (3 * torch.randn(70, 2065)).softmax(1).to(dtype)
    with cut_into(*sides):
        check_linear(input, weight, labels, linear_bias=bias)
        check_linear(input, weight, labels, softcap=30.0, weight=torch.rand(2065) + 0.5)
        check_linear(input, weight, labels, label_smoothing=0.1, return_stats=True, **CONSTANTS)
        check_linear(input, weight, soft, reduction="none", weight=torch.rand(2065) + 0.5)


@pytest.mark.usefixtures("cut")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("positions", [(), (2, 3)], ids=["plain", "k_dimensional"])
@pytest.mark.parametrize("batch", [(13,), (3, 4)], ids=str)
def test_options_and_shapes(planned_device, batch, positions, reduction):
    input, linear_weight, bias, labels = layer(batch, 6, 15, torch.float64, positions)
    soft = torch.rand(*batch, 15, *positions, dtype=torch.float64)
    weight = torch.rand(15, dtype=torch.float64) + 0.5
    extras = {"sample_weight": torch.randn(labels.shape).double().requires_grad_(), **CONSTANTS}
    extras |= {"label_smoothing": 0.1, "linear_bias": bias, "return_stats": True}
    extras |= {"normalizer": 7} if reduction == "mean" else {}
    for target, options in [
        (labels, {}),
        (labels, {"skip_ignored": False, "weight": weight}),
        (labels.abs() % 15, {"ignore_index": 10, "weight": weight}),
        (soft, {"weight": weight}),
        (soft.clone().requires_grad_(), {"weight": weight.clone().requires_grad_()}),
    ]:
        options["reduction"] = reduction
        check_linear(input, linear_weight, target, **options)
        for through_stats in (False, True):
            check_linear(
                input, linear_weight, target, through_stats=through_stats, **options, **extras
            )


@pytest.mark.usefixtures("cut")
def test_it_equals_the_loss_of_the_logits(planned_device):
    input, weight, bias, labels = layer((3, 5), 6, 15)
    options = {"reduction": "none", "return_stats": True, **CONSTANTS}
    for part, part_labels in (input, labels.short()), (input[0, 0], labels[0, 0]):
        logits = functional.linear(part, weight, bias)
        loss, stats = linear_cross_entropy(part, weight, part_labels, linear_bias=bias, **options)
        expected_loss, expected = cross_entropy(logits, part_labels, dim=-1, **options)
        torch.testing.assert_close((loss, vars(stats)), (expected_loss, vars(expected)))


@pytest.mark.usefixtures("cut")
def test_views_of_every_argument(planned_device):
    input, weight, bias, labels = layer((3, 6), 12, 30, torch.float64)
    soft = torch.rand(3, 6, 30, dtype=torch.float64, requires_grad=True)
    for linear_weight in (weight[::2, ::2], weight.T[:6, :15].contiguous().T, weight[:15, :6]):
        for target in ((labels // 2).where(labels >= 0, -100)[:, 1:], soft[:, 1:, ::2]):
            check_linear(input[:, :-1, ::2], linear_weight, target, linear_bias=bias[::2])


@pytest.mark.usefixtures("cut")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_gradcheck(planned_device, reduction):
    *leaves, labels = layer((6,), 2, 8, torch.float64)
    leaves.append(torch.randn(6, dtype=torch.float64, requires_grad=True))

    def function(input, weight, bias, sample_weight):
        options = {"linear_bias": bias, "sample_weight": sample_weight, "reduction": reduction}
        return fused(input, weight, labels, return_stats=True, **options, **CONSTANTS)

    assert gradcheck(function, leaves, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, leaves, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("classes", [500, 16400], ids=["in_backward", "in_forward"])
@pytest.mark.parametrize("tiles", [(1, 1), (50, 1), (1, 50), (4, 8)], ids=str)
@pytest.mark.usefixtures("either_gemm")
class Test16BitFloats:
    @pytest.fixture
    def arguments(self, planned_device, tiles, classes):
        with cut_into(200 // tiles[0], classes // tiles[1]):
            yield lambda dtype: layer((200,), 24, classes, dtype)

    def test_error_is_torchs_however_many_tiles(self, arguments, dtype):
        input, weight, bias, labels = arguments(dtype)
        check_linear(input, weight, labels, linear_bias=bias, upstream=1 / 3)
        # Rounding flat logits costs nothing, and leaves the gradient's own rounding to show.
        for upstream in (0.75, 1000):
            options = {"logit_scale": 0.7, "label_smoothing": 0.1, "upstream": upstream}
            check_linear(input, weight * 0.01, labels, **options)

    def test_autocast_with_float32_weights(self, arguments, dtype):
        input, weight, bias, labels = arguments(torch.float32)
        for own in (input, input.detach().to(dtype).requires_grad_()):
            check_linear(own, weight, labels, linear_bias=bias, autocast=dtype, upstream=64.0)


@pytest.mark.parametrize("sides", [(None, None), (16, None), (None, 4096)], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("soft", [False, True], ids=["labels", "probabilities"])
@pytest.mark.parametrize("upstream", [2.0**-12, 2.0**12])
def test_float16_loses_no_small_gradient(planned_device, upstream, soft, reduction, sides):
    input = torch.ones(64, 8, dtype=torch.float16)
    weight, labels = torch.zeros(32768, 8, requires_grad=True), torch.zeros(64, dtype=torch.long)
    target = 100.0 * functional.one_hot(labels, 32768) if soft else labels
    with cut_into(*sides), torch.autocast(planned_device, torch.float16):
        loss = linear_cross_entropy(input, weight, target, reduction=reduction)
    (grad,) = torch.autograd.grad(loss.mean() * upstream, weight)
    expected = torch.full_like(grad, 2.0**-15).index_fill(0, labels[:1], 2.0**-15 - 1)
    torch.testing.assert_close(grad, expected * upstream * (100 if soft else 1), rtol=1e-3, atol=0)


@pytest.mark.usefixtures("cut")
def test_grad_scaler_skips_overflows_and_then_steps_as_torch(planned_device):
    input, weight, _, labels = layer((12,), 6, 15)
    body = torch.eye(6, requires_grad=True)
    loss = functional.cross_entropy(functional.linear(input @ body, weight), labels)
    expected = [
        t - g
        for t, g in zip((body, weight), torch.autograd.grad(loss, (body, weight)), strict=True)
    ]
    optimizer = torch.optim.SGD([body, weight], lr=1)
    scaler = torch.amp.GradScaler(planned_device, init_scale=2.0**30, backoff_factor=2.0**-20)
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast(planned_device, torch.float16):
            loss = linear_cross_entropy(input @ body, weight, labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**10
    assert max(map(error, (body, weight), expected)) < 5e-3


@pytest.mark.usefixtures("cut")
def test_tied_weights(planned_device):
    _, weight, _, labels = layer((12,), 6, 15, torch.float64)
    tokens = torch.randint(15, (12,))
    ours = linear_cross_entropy(functional.embedding(tokens, weight), weight, labels)
    theirs = functional.cross_entropy(functional.embedding(tokens, weight) @ weight.T, labels)
    torch.testing.assert_close(*(torch.autograd.grad(loss, weight) for loss in (ours, theirs)))


@pytest.mark.usefixtures("cut")
@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.usefixtures("either_gemm")
def test_later_backward_passes_give_the_same_bits(planned_device, reduction, dtype):
    *leaves, labels = layer((12,), 6, 15, dtype)
    loss = linear_cross_entropy(*leaves[:2], labels, linear_bias=leaves[2], reduction=reduction)
    loss /= 4
    first = torch.autograd.grad(loss.sum(), leaves, retain_graph=True)
    copies = [grad.clone() for grad in first]
    torch.autograd.grad(-3 * loss.sum(), leaves, retain_graph=True)
    for grads in (first, torch.autograd.grad(loss.sum(), leaves)):
        torch.testing.assert_close(grads, copies, rtol=0, atol=0)


@pytest.mark.usefixtures("cut")
def test_a_weight_edited_before_backward_is_caught(planned_device):
    input, weight, _, labels = layer((12,), 6, 15)
    loss = linear_cross_entropy(input, weight, labels)
    weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("sides", [(None, None), (None, 1100), (None, 1), (1, None)], ids=str)
@pytest.mark.usefixtures("either_gemm")
def test_a_bias_is_added_before_the_logits_round(planned_device, sides, dtype):
    """The product, 4097, is no half-precision number, and the bias takes it back to 1."""
    input, weight = torch.ones(4, 8, dtype=dtype), torch.zeros(1107, 8, dtype=dtype)
    weight[:, 0], weight[:, 1] = 4096, 1
    bias, labels = torch.full_like(weight[:, 0], -4096), torch.zeros(4, dtype=torch.long)
    with cut_into(*sides):
        _, stats = linear_cross_entropy(input, weight, labels, linear_bias=bias, return_stats=True)
    assert_near(stats.logsumexp, functional.linear(input, weight, bias).double().logsumexp(1), 1e-5)


@pytest.mark.filterwarnings("ignore:memory_limit is")
@pytest.mark.usefixtures("either_gemm")
def test_the_weights_gradient_is_not_rounded_at_each_tile(planned_device):
    input = torch.ones(1024, 1, dtype=torch.bfloat16)
    weight = torch.zeros(2, 1, dtype=torch.bfloat16, requires_grad=True)
    arguments = input, weight, torch.zeros(1024, dtype=torch.long)
    limit = least_limit(*arguments, reduction="sum")
    for sides in (1, 2), (3, 1):
        with cut_into(*sides):
            loss = linear_cross_entropy(*arguments, reduction="sum")
        assert torch.autograd.grad(loss, weight)[0].tolist() == [[-512], [512]]
    loss = linear_cross_entropy(*arguments, reduction="sum", memory_limit=limit)
    assert torch.autograd.grad(loss, weight)[0].tolist() == [[-512], [512]]


@pytest.mark.parametrize("sides", [(None, None), (1, None), (None, 2), (1, 2)], ids=str)
class TestKnownAnswers:
    @pytest.fixture(autouse=True)
    def _cut(self, planned_device, sides):
        with cut_into(*sides):
            yield

    def test_each_row_has_its_own_upstream_gradient(self):
        input, weight, bias = identity_layer()
        loss = linear_cross_entropy(
            input, weight, torch.tensor(Y), linear_bias=bias, reduction="none"
        )
        loss.backward(torch.tensor([0.0, 2.0]))
        assert_near(bias.grad, [1.3305, -1.5105, 0.1801], 1e-4)

    @pytest.mark.usefixtures("either_gemm")
    def test_autocast(self):
        input, weight, _ = identity_layer(torch.bfloat16)
        with torch.autocast(input.device.type, torch.bfloat16):
            loss = linear_cross_entropy(input, weight, torch.tensor(Y))
        loss.backward()
        assert loss.dtype == weight.grad.dtype == torch.float32
        assert_near(loss, 0.907606)
        assert_near(weight.grad, torch.tensor(G).T @ torch.tensor(X) / 2, 4e-3)

    @pytest.mark.parametrize("skip_ignored", [False, True])
    def test_nan_in_an_ignored_row(self, skip_ignored):
        input, weight, bias = identity_layer()
        input.detach()[1] = math.nan
        labels = torch.tensor([2, -100])
        loss = linear_cross_entropy(
            input, weight, labels, linear_bias=bias, skip_ignored=skip_ignored
        )
        loss.backward()
        assert_near(loss, 0.407606)
        assert_near(input.grad, [G[0], [0, 0, 0]])
        assert_near(weight.grad, torch.outer(torch.tensor(G[0]), torch.tensor(X[0])), 2e-6)

    @pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
    @pytest.mark.parametrize("create_graph", [False, True])
    @pytest.mark.usefixtures("either_gemm")
    def test_nan_in_an_ignored_row_beside_padded_classes(self, dtype, create_graph):
        input, weight, _, labels = layer((6,), 8, 20, dtype)
        input.detach()[1] = math.nan
        loss = linear_cross_entropy(input, weight, labels, skip_ignored=False)
        grads = torch.autograd.grad(loss, (input, weight), create_graph=create_graph)
        assert all(grad.isfinite().all() for grad in grads)

    @pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
    @pytest.mark.usefixtures("either_gemm")
    def test_a_mean_over_nothing(self, dtype):
        leaves = [t.detach().to(dtype).requires_grad_() for t in identity_layer()]
        input, weight, bias = leaves
        for rows, labels, options in [
            (2, [-100, -100], {}),
            (2, [-100, -100], {"skip_ignored": False}),
            (0, [], {}),
            (2, Y, {"normalizer": 0}),
            (2, Y, {"normalizer": torch.tensor(0)}),
        ]:
            labels = torch.tensor(labels, dtype=torch.long)
            loss = linear_cross_entropy(input[:rows], weight, labels, linear_bias=bias, **options)
            assert loss.isnan()
            assert not any(grad.any() for grad in torch.autograd.grad(loss, leaves))

    def test_no_features(self):
        bias = torch.tensor(X[0], requires_grad=True)
        input, weight = torch.zeros(2, 0, requires_grad=True), torch.zeros(3, 0, requires_grad=True)
        linear_cross_entropy(input, weight, torch.tensor([2, 2]), linear_bias=bias).backward()
        assert_near(bias.grad, G[0])

    def test_a_confident_row_and_a_masked_class(self):
        input, bias = torch.tensor([[20.0, 0, 0, 0]]), torch.tensor([0, 0, 0, -math.inf])
        bias.requires_grad_()
        loss = linear_cross_entropy(input, torch.eye(4), torch.tensor([0]), linear_bias=bias)
        loss.backward()
        assert_near(torch.stack([loss, -bias.grad[0], bias.grad[3]]) / 4.1223e-9, [1, 1, 0], 1e-4)

    def test_a_bad_label_is_reported_once_with_its_own_position(self):
        input, weight, _ = identity_layer()
        with pytest.raises(IndexError, match=r"Target 3 .*position 2\b.* 3 classes"):
            (
                linear_cross_entropy(input[[0, 0, 1]], weight, torch.tensor([-100, 1, 3])),
                check_labels(),
            )
        check_labels()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"input": [1.0]}, TypeError, "input must be a Tensor"),
        ({"linear_weight": None}, TypeError, "linear_weight must be a Tensor"),
        ({"input": torch.zeros(())}, RuntimeError, r"input must have the shape \(\.\.\., H\)"),
        ({"linear_weight": torch.zeros(5, 4)}, RuntimeError, r"\[2, 3\] and \[5, 4\]"),
        ({"linear_weight": torch.zeros(5, 3).int()}, RuntimeError, "linear_weight is torch.int32"),
        (
            {"linear_weight": torch.zeros(5, 3, device="meta")},
            RuntimeError,
            "linear_weight is on meta",
        ),
        ({"linear_bias": torch.zeros(4)}, RuntimeError, r"linear_bias must have the shape \[5\]"),
        ({"linear_bias": torch.zeros(5).long()}, RuntimeError, "linear_bias is torch.int64"),
        ({"target": torch.zeros(3).long()}, ValueError, r"target has shape \[3\]"),
        (
            {"target": torch.zeros(2, 5), "ignore_index": -100},
            RuntimeError,
            "ignore_index must be None",
        ),
        ({"weight": torch.ones(3)}, RuntimeError, "weight must hold one value for each of the 5"),
        ({"memory_limit": 1e9}, TypeError, "memory_limit must be an int"),
        ({"memory_limit": -1}, ValueError, r"memory_limit is -1 bytes, .* at least \d+"),
        ({"skip_ignored": None}, TypeError, "skip_ignored must be a bool"),
        ({"softcap": -1}, ValueError, "softcap must be positive"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {"input": torch.zeros(2, 3), "linear_weight": torch.zeros(5, 3)}
    with pytest.raises(error, match=message):
        linear_cross_entropy(**arguments | {"target": torch.tensor(Y)} | changes)


@pytest.mark.parametrize("batch", [(6,), (2, 3)], ids=str)
@pytest.mark.parametrize("has_bias", [False, True])
def test_swapped_input_and_weight_are_named(batch, has_bias):
    input, weight, bias, labels = layer(batch, 4, 15)
    with pytest.raises(ValueError, match="swapped: the hidden states come first"):
        linear_cross_entropy(weight, input, labels, linear_bias=bias if has_bias else None)


@pytest.mark.skipif(not hasattr(functional, "linear_cross_entropy"), reason="needs torch 2.13")
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.filterwarnings("ignore:linear_cross_entropy")
def test_pytorchs_own_samples(where, dtype):
    infos = op_infos("nn.functional.linear_cross_entropy")
    samples = [s for info in infos for s in info.sample_inputs(where, dtype, requires_grad=True)]
    assert len(samples) > 100
    for sample in samples + [sample.noncontiguous() for sample in samples[::7]]:
        arguments, options = (sample.input, *sample.args), sample.kwargs
        ours, theirs = (f(*arguments, **options) for f in (linear_cross_entropy, infos[0].op))
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        with torch.device(where):
            check_linear(*arguments, **options)
    for bad in infos[0].error_inputs(where):
        sample = bad.sample_input
        with pytest.raises(bad.error_type):
            linear_cross_entropy(sample.input, *sample.args, **sample.kwargs)
