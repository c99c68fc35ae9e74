"""linear_cross_entropy on float16 rows of very different sizes, and on operands of two dtypes."""

import itertools

import pytest
import torch
from linear_oracle import check_linear, cut_into, error, in_float64, layer
from oracle import FLOATS
from torch.nn import functional

from softmax_xent import cross_entropy, linear_cross_entropy

pytestmark = pytest.mark.usefixtures("cut", "planned_device")


def worst_row(actual, expected):
    """The largest norm-wise error of a row. A bias counts as one row."""
    actual, expected = (torch.atleast_2d(t).double() for t in (actual, expected))
    sizes = expected.norm(dim=1)
    assert not actual[sizes == 0].any()
    return float(((actual - expected).norm(dim=1) / sizes)[sizes > 0].max())


def assert_rows_are_right(input, weight, target, /, total=torch.sum, by_class=True, **options):
    """Under float16 autocast, where the gradients are float32 and so hide no error of a small row.

    The oracle starts from the rounded logits. What is left is the rounding of their gradient, 2^-11
    for each element, which a row's sum over them may enlarge a few times.
    """
    bias = torch.zeros(len(weight))
    leaves = [t.detach().half().float().requires_grad_() for t in (input, weight, bias)]
    with torch.autocast(input.device.type, torch.float16):
        results = linear_cross_entropy(*leaves[:2], target, linear_bias=leaves[2], **options)
        rounded = functional.linear(*leaves).detach().double()
    wide = [in_float64(leaf) for leaf in leaves]
    logits = functional.linear(*wide)
    wide_options = {name: in_float64(value) for name, value in options.items()}
    exact = cross_entropy(logits + (rounded - logits).detach(), in_float64(target), **wide_options)
    torch.testing.assert_close(total(results).double(), total(exact), rtol=1e-4, atol=0)
    ours = torch.autograd.grad(total(results), leaves)
    expected = torch.autograd.grad(total(exact), wide)
    assert worst_row(ours[0], expected[0]) < 2e-3
    assert (worst_row if by_class else error)(ours[1], expected[1]) < 2e-3
    assert worst_row(ours[2], expected[2]) < 2e-3


@pytest.mark.parametrize("soft", [False, True], ids=["labels", "probabilities"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_huge_weight_on_a_class_that_no_target_names(reduction, soft):
    input, weight, _, labels = layer((8,), 16, 50, torch.float16)
    labels = labels.clamp(max=48)
    target = functional.one_hot(labels.clamp(min=0), 50).float() if soft else labels
    options = {"weight": torch.ones(50).index_fill(0, torch.tensor(49), 1e12)}
    check_linear(input, weight, target, reduction=reduction, **options)
    assert_rows_are_right(input, weight, target, reduction=reduction, **options)


def confident_layer():
    """At a scale of 64, the labels' margins run from 2 to about 35."""
    weight, labels = functional.normalize(torch.randn(50, 64)), torch.arange(8)
    return weight[labels] * torch.linspace(0.1, 0.8, 8)[:, None], weight, labels


@pytest.mark.parametrize("z_loss", [0.0, 1e-12])
def test_confident_rows_with_upstream_gradients_to_match(z_loss):
    options = {"reduction": "none", "logit_scale": 64.0, "z_loss": z_loss}
    assert_rows_are_right(*confident_layer(), lambda losses: losses.log().mean(), **options)


def test_the_log_of_the_mean_of_confident_rows():
    input, weight, labels = confident_layer()
    # With two tokens, some classes' rows lie below the 30 binades that float16 spans, as in torch.
    options = {"by_class": False, "logit_scale": 64.0}
    with cut_into(None, None):  # a gradient that forward sums over tiles cannot know the losses
        assert_rows_are_right(input[6:], weight, labels[6:], torch.log, **options)


def test_the_log_of_a_confident_rows_entropy():
    options = {"logit_scale": 64.0, "return_stats": True}
    assert_rows_are_right(*confident_layer(), lambda pair: pair[1].entropy.log().sum(), **options)


def test_a_huge_upstream_gradient_on_an_ignored_row():
    input, weight, _, labels = layer((8,), 16, 50)
    upstream = torch.where(labels < 0, 1e30, 1)
    assert_rows_are_right(input, weight, labels, lambda x: (x * upstream).sum(), reduction="none")


@pytest.mark.parametrize("source", ["upstream", "sample_weight", "weight", "target"])
@pytest.mark.parametrize("smallest", [1e-8, 1e-20])
def test_rows_whose_sizes_differ(source, smallest):
    """Each class meets one token only, so it has a row of the weight's gradient of that size.

    The GEMM for that gradient spans 30 binades, as float16 does in torch.
    """
    sizes, labels = torch.logspace(0, -1, 8) ** -torch.tensor(smallest).log10(), torch.arange(8)
    input = torch.cat([8 * torch.eye(8), torch.randn(8, 8) / 100], 1)
    weight = torch.cat([torch.eye(8).repeat(2, 1) * 8 - 8, 30 * torch.randn(16, 8)], 1)
    target, options = {
        "upstream": (labels, {"total": lambda x: (x * sizes).sum(), "reduction": "none"}),
        "sample_weight": (labels, {"sample_weight": sizes}),
        "weight": (labels, {"weight": sizes.repeat(2)}),
        "target": (functional.one_hot(labels, 16) * sizes[:, None], {}),
    }[source]
    assert_rows_are_right(input, weight, target, by_class=smallest > 2**-30, **options)


def test_weights_of_both_signs():
    """A row's loss may then be near 0 beside a large gradient."""
    input, weight = torch.zeros(2, 4), torch.randn(2, 4)
    input[:, 0] = 1e-4
    options = {"weight": torch.tensor([1.0, -3.0]), "label_smoothing": 0.5, "reduction": "none"}
    check_linear(input.half().requires_grad_(), weight.half(), torch.tensor([0, 1]), **options)


@pytest.mark.parametrize("pair", itertools.permutations(FLOATS, 2), ids=str)
def test_operands_of_two_dtypes_are_multiplied_in_the_wider(pair):
    *tensors, labels = layer((3, 4), 6, 15)
    for dtypes in (*pair, pair[1]), (pair[0], *pair):
        leaves = [t.detach().to(d).requires_grad_() for t, d in zip(tensors, dtypes, strict=True)]
        input, weight, bias = (leaf.to(torch.promote_types(*pair)) for leaf in leaves)
        logits = functional.linear(input, weight, bias)
        losses = [
            linear_cross_entropy(*leaves[:2], labels, linear_bias=leaves[2]),
            functional.cross_entropy(logits.mT, labels),
        ]
        grads = [torch.autograd.grad(loss, leaves) for loss in losses]
        torch.testing.assert_close(*zip(losses, grads, strict=True))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_float16_is_summed_in_float32_whatever_torch_allows(reduction):
    input, weight, bias, labels = layer((30,), 64, 200, torch.float16)

    def results():
        loss = linear_cross_entropy(input, weight, labels, linear_bias=bias, reduction=reduction)
        return loss, *torch.autograd.grad(loss.sum(), (input, weight, bias))

    expected = results()
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        torch.testing.assert_close(results(), expected, rtol=0, atol=0)
        assert torch.backends.cuda.matmul.allow_fp16_accumulation
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False


@pytest.mark.parametrize("order", [1, -1], ids=["rising", "falling"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_tiles_whose_sizes_differ(reduction, order):
    """The sums over tokens must follow the largest tile, wherever it comes."""
    input, weight, _, labels = layer((20,), 16, 50)
    sizes = torch.logspace(-6 * order, 6 * order, 20)
    options = {"sample_weight": sizes, "reduction": reduction, "by_class": False}
    assert_rows_are_right(input, weight, labels, **options)


def test_positions_whose_sizes_differ():
    input, weight, bias, labels = layer((100,), 8, 15, torch.float16, (3,))
    sizes = torch.tensor([1e-3, 1, 1e-6]).expand(100, 3)
    check_linear(input, weight, labels, linear_bias=bias, sample_weight=sizes, upstream=1000)
