"""Inputs on which fused losses are known to go wrong, against values worked out beforehand."""

import math

import pytest
import torch
from oracle import (
    FLOATS,
    G,
    X,
    Y,
    assert_matches,
    assert_near,
    check,
    exact,
    labels_for,
    peaked,
    through_autograd,
)

import softmax_xent

INF = math.inf
pytestmark = pytest.mark.usefixtures("either_way")


def test_worked_example(device):
    loss, grad = through_autograd(torch.tensor(X), torch.tensor(Y))
    assert_near(loss, 0.907606)
    assert_near(2 * grad, G)


def test_nearly_all_classes_masked(device):
    input = torch.full((1, 70_000), -INF)
    input[0, -2:] = 0
    loss, grad = through_autograd(input, torch.tensor([69_999]))
    assert_near(loss, 0.693147)
    assert_near(grad[0, -2:], [0.5, -0.5])
    assert not grad[0, :-2].any()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(40, 5), (4, 1027), (2, 9, 40)], ids=str)
def test_masked_classes_without_mass_contribute_nothing(device, shape, dtype):
    input = peaked(shape, dtype)
    input[:, 0] = -INF
    input[:, 1] = torch.finfo(dtype).min
    weight = torch.ones(shape[1])
    weight[:2] = 0
    labels = labels_for(input, ignored=0).clamp(min=2)
    check(input, labels)
    check(input, labels, weight=weight, label_smoothing=0.2)
    check(input, torch.rand(shape, dtype=dtype), weight=weight)


def test_masked_class_with_a_probability_target(device):
    loss, _ = through_autograd(torch.tensor([[0, -INF, 0]]), torch.tensor([[1.0, 0, 0]]))
    assert_near(loss, 0.693147)


def test_masked_label(device):
    loss, grad = through_autograd(torch.tensor([[0, -INF, 0]]), torch.tensor([1]))
    assert loss == INF
    assert_near(grad, [[0.5, -1, 0.5]])


@pytest.mark.parametrize("shape", [(8, 3), (8, 1027)], ids=str)
def test_a_kept_row_that_is_not_finite_gives_nan(device, shape):
    input = peaked(shape)
    input[0, 0] = input[1, -1] = math.nan
    input[2, 0] = input[3, -1] = INF
    input[4] = -INF
    labels = torch.zeros(8, dtype=torch.long)
    one_hot = torch.nn.functional.one_hot(labels, shape[1]).float()
    for target, smoothing in [(labels, 0.0), (labels, 0.1), (one_hot, 0.0)]:
        loss, grad = through_autograd(input, target, reduction="none", label_smoothing=smoothing)
        assert loss.isnan().tolist() == [True] * 5 + [False] * 3
        assert grad[:5].isnan().all()
        assert grad[5:].isfinite().all()


def test_an_ignored_row_may_hold_anything(device):
    input = torch.tensor([X[0], [math.nan, INF, -INF], [0, 0, math.nan], [INF] * 3])
    loss, grad = through_autograd(input, torch.tensor([2, -100, -100, -100]))
    assert_near(loss, 0.407606)
    assert_near(grad, [G[0]] + [[0, 0, 0]] * 3)


def test_large_offset(device):
    input = torch.full((1, 3), 1e8)
    loss, grad = through_autograd(input, torch.tensor([0]))
    assert_near(loss, 1.098612)
    assert_near(grad, [[-2 / 3, 1 / 3, 1 / 3]])
    assert_near(through_autograd(input, torch.tensor([0]), label_smoothing=0.3)[0], 1.098612)
    assert_near(through_autograd(input, torch.tensor([[0.2, 0.3, 0.5]]))[0], 1.098612)


@pytest.mark.parametrize("rows", [1, 20])
def test_confident_rows_keep_their_precision(device, rows):
    input = torch.tensor([[20.0, 0, 0]] * rows)
    for target in (torch.tensor([0] * rows), torch.tensor([[1.0, 0, 0]] * rows)):
        loss, grad = through_autograd(input, target)
        assert loss.item() == pytest.approx(4.1223e-9, rel=1e-4, abs=0)
        assert rows * grad[0, 0].item() == pytest.approx(-4.1223e-9, rel=1e-4, abs=0)


@pytest.mark.parametrize(
    ("shape", "label"),
    [((2, 3), -100), ((0, 3), 0), ((2, 3, 0), 0), ((2, 0), -100), ((0, 200_000), 0)],
)
def test_no_row_counts(device, shape, label):
    input = torch.randn(shape)
    labels = torch.full(shape[:1] + shape[2:], label)
    for reduction, expected in [("mean", math.nan), ("sum", 0), ("none", labels * 0)]:
        loss, grad = through_autograd(input, labels, reduction=reduction)
        assert_near(loss, expected)
        assert_near(grad, torch.zeros(shape))


def test_a_normalizer_of_zero_is_an_empty_mean(device):
    for zero in (0, torch.tensor(0)):
        loss, grad = through_autograd(torch.tensor(X), torch.tensor(Y), normalizer=zero)
        assert loss.isnan()
        assert not grad.any()


def test_half_precision_mean(device):
    input = torch.zeros(1, 10, 30_000, dtype=torch.float16)
    loss, _ = through_autograd(input, torch.zeros(1, 30_000, dtype=torch.long))
    assert loss == torch.tensor(math.log(10), dtype=torch.float16)


def test_loss_scaling_comes_before_rounding(planned_device):
    input = torch.zeros(2048, 32768, dtype=torch.float16, requires_grad=True)
    (softmax_xent.cross_entropy(input, torch.zeros(2048, dtype=torch.long)) * 1024).backward()
    assert (input.grad[:, 1:] == 2**-16).all()


def test_ignore_index_beyond_the_classes(device):
    target = torch.tensor([2, 255])
    loss, _ = through_autograd(torch.tensor(X), target, ignore_index=255, reduction="none")
    assert_near(loss, [0.407606, 0])


def test_weights_smoothing_and_ignoring_together(device):
    options = {"weight": torch.tensor([1.0, 2, 3]), "label_smoothing": 0.1}
    assert_near(through_autograd(torch.tensor(X), torch.tensor([2, -100]), **options)[0], 0.438464)


def test_target_that_does_not_sum_to_one(device):
    loss, grad = through_autograd(torch.tensor(X[:1]), torch.tensor([[1.0, 1, 0]]))
    assert_near(loss, 3.815212)
    assert_near(grad, [[-0.819939, -0.510543, 1.330482]])


def test_micro_batches(device):
    first, _ = through_autograd(torch.tensor(X[:1]), torch.tensor(Y[:1]), normalizer=4)
    rest, _ = through_autograd(torch.tensor(X[1:] * 3), torch.tensor(Y[1:] * 3), normalizer=4)
    assert_near(first + rest, 1.157606)


def test_zero_probabilities_as_input(device):
    input = torch.tensor([[0.0, 0.25, 0.75], [1e-40, 0.5, 0.5]])
    loss, grad = through_autograd(input, torch.tensor([1, 0]), from_logits=False, reduction="none")
    assert_near(loss, [1.386294, 92.1034], 1e-4)
    assert_near(grad[0], [0, -4, 0])


def test_rows_at_an_odd_offset(device):
    input = torch.zeros(2 * 1027 + 1)[1:].view(2, 1027)
    assert_near(through_autograd(input, torch.tensor([0, 1026]))[0], 6.934397)


def hard_rows(classes, dtype):
    """Each kind of row above, with its special class first, in the middle and last. Returns the
    rows and their labels."""
    rows, labels = [], []
    huge = min(1e8, torch.finfo(dtype).max / 2)
    for special in (0, classes // 2, classes - 1):
        other = (special + 1) % classes
        for rest, value, label in [
            (-INF, 0, special),  # all others masked
            (-INF, 0, other),  # and the label with them
            (0, -INF, special),
            (0, -INF, other),
            (0, INF, special),
            (0, INF, other),
            (0, math.nan, special),
            (0, math.nan, other),
            (-INF, -INF, special),
            (huge, huge, special),
            (-huge, -huge, special),
            (0, 20, other),  # confidently wrong
            (math.nan, INF, -100),
        ]:
            rows.append(
                torch.full((classes,), rest, dtype=dtype).index_fill(
                    0, torch.tensor(special), value
                )
            )
            labels.append(label)
    return torch.stack(rows), torch.tensor(labels)


def by_the_reference(input, target, **options):
    loss, pull_back = torch.func.vjp(
        lambda x: softmax_xent.cross_entropy(x, target, **options), input
    )
    return loss, *pull_back(torch.ones_like(loss))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("classes", [3, 200, 2056, 9001])
def test_hard_rows_of_every_kind(device, classes, dtype):
    rows, labels = hard_rows(classes, dtype)
    kept = labels >= 0
    one_hot = torch.nn.functional.one_hot(labels[kept], classes).to(dtype)
    for input in (rows, rows.T.contiguous().T):
        # A sum takes other kernels than "none", and still leaves each row's gradient apart.
        for reduction in ("none", "sum"):
            check(input, labels, reduction=reduction)
            check(input, labels, reduction=reduction, label_smoothing=0.25)
        check(input[kept], one_hot, reduction="none")


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_hard_rows_under_a_transform(planned_device, dtype):
    rows, labels = hard_rows(5, dtype)
    for options in ({"reduction": "none"}, {"reduction": "none", "label_smoothing": 0.25}):
        for actual, expected in zip(
            by_the_reference(rows, labels, **options), exact(rows, labels, **options), strict=True
        ):
            assert_matches(actual, expected, dtype)


@pytest.mark.parametrize("classes", [3, 200, 2056, 9001])
@pytest.mark.parametrize("run", [through_autograd, by_the_reference])
def test_a_confident_class_may_be_anywhere(device, classes, run):
    labels = torch.tensor([0, classes // 2, classes - 1] * 6)
    one_hot = torch.nn.functional.one_hot(labels, classes).float()
    rest = torch.full((18,), (classes - 1) * math.exp(-30))
    for input in (30 * one_hot - 7, (30 * one_hot).T.contiguous().T):
        for target in (labels, one_hot):
            loss, grad = run(input, target, reduction="sum")
            torch.testing.assert_close(loss, rest.sum(), rtol=1e-4, atol=0)
            torch.testing.assert_close(grad[one_hot > 0], -rest, rtol=1e-4, atol=0)


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
@pytest.mark.parametrize("shape", [(70_000, 10), (4096, 10), (1, 10, 70_000), (2, 70_000)], ids=str)
def test_half_precision_sums_neither_overflow_nor_stall(planned_device, shape, dtype):
    input = torch.zeros(shape, dtype=dtype)
    labels, weight = labels_for(input, ignored=0), torch.full((shape[1],), 30.0, dtype=dtype)
    for options in ({}, {"weight": weight}, {"label_smoothing": 0.5}):
        assert through_autograd(input, labels, **options)[0] == torch.tensor(
            math.log(shape[1]), dtype=dtype
        )
