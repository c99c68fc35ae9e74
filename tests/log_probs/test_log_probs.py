"""log_probs against the float64 oracle, on usual and on hard inputs."""

import math

import pytest
import torch
from log_probs_oracle import check, ids_for
from oracle import FLOATS, Subclass, X, assert_near, peaked

import softmax_xent
from softmax_xent import log_probs

COUNTS = pytest.mark.parametrize("count", [None, 5], ids=["one_id", "five_ids"])


def on_reference_path(input, *arguments, **options):
    return log_probs(input.as_subclass(Subclass), *arguments, **options)


EITHER_PATH = pytest.mark.parametrize("function", [log_probs, on_reference_path])


def value_and_gradient(function, logits, target, **options):
    leaf = torch.tensor(logits, requires_grad=True)
    result = function(leaf, torch.tensor(target), **options)
    return result.detach(), torch.autograd.grad(result.sum(), leaf)[0]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_shape(device, dtype):
    # One class; less than the loose ends of a pack walk; odd rows; and several rounds of packs.
    for shape in (3, 1), (37, 19), (5, 1027), (3, 9001):
        input = peaked(shape, dtype)
        check(input, ids_for(input))
        check(input, ids_for(input, 5), through_stats=True, temperature=torch.rand(shape[0]) + 0.7)


@COUNTS
@EITHER_PATH
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("through_stats", [False, True])
def test_every_option(planned_device, count, function, dtype, through_stats):
    input = peaked((2, 3, 2051), dtype)
    for temperature in 0.7, torch.rand(2, 3) + 0.7:
        for transform in (
            {"logit_scale": 0.5},
            {"softcap": 12.0},
            {"softcap": 80, "logit_scale": 1.1},
        ):
            target = ids_for(input, count)
            check(input, target, through_stats, function, temperature=temperature, **transform)


@COUNTS
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_any_axis_and_any_strides(device, count, dim):
    whole = peaked((7, 41, 22), torch.bfloat16)
    for input in whole, whole[1:, :-1, 1:], whole.transpose(0, 2), whole[:1].expand(3, -1, -1):
        temperature = torch.rand(input.sum(dim).shape) + 0.7
        check(input, ids_for(input, count, dim).int(), True, dim=dim, temperature=temperature)


@COUNTS
def test_a_lone_row_and_many_axes(planned_device, count):
    for input in peaked((9,)), peaked((2,) * 8 + (3,)).permute(*range(7, -1, -1), 8):
        check(input, ids_for(input, count), True)


@pytest.mark.parametrize("count", [1, 256, 257, 1500])
def test_counts_of_ids_on_both_sides_of_a_sort(planned_device, count):
    input = peaked((4, 300))
    input[2, 7] = 40
    check(input, ids_for(input, count), True)


@EITHER_PATH
def test_the_temperature_comes_after_the_cap(planned_device, function):
    for temperature in 0.5, torch.tensor(0.5):
        result = function(torch.tensor(X), torch.tensor([2, 1]), softcap=2, temperature=temperature)
        assert_near(result, [-0.549922, -2.015911])


@EITHER_PATH
def test_repeated_and_ignored_ids(device, function):
    result, grad = value_and_gradient(function, X[0], [2, 2, -100])
    assert_near(result, [-0.407606, -0.407606, 0])
    assert_near(grad, [-0.180061, -0.489457, 0.669518])


@EITHER_PATH
@pytest.mark.parametrize("target", [1, [1, 1]])
def test_a_masked_class(device, function, target):
    temperature = torch.tensor(2.0, requires_grad=True)
    leaf = torch.tensor([0, -math.inf, 0], requires_grad=True)
    result = function(leaf, torch.tensor(target), temperature=temperature)
    grad, of_temperature = torch.autograd.grad(result.mean(), (leaf, temperature))
    assert (result == -math.inf).all()
    assert_near(grad, [-0.25, 0.5, -0.25])
    assert_near(of_temperature, 0)


@COUNTS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_hard_rows(device, count, dtype):
    input = peaked((9, 2500), dtype)
    target = ids_for(input, count)
    input[0, input[0].argmax()] = 50  # a confident row, which has that class among its ids
    input[1] = math.nan  # which is ignored
    input[2, 3:] = -math.inf
    input[3, :-2] = torch.finfo(dtype).min
    input[4] += 8192
    input[5] = 1
    input[6] = torch.linspace(-20, 20, 2500)
    input[7, 1234] = 45  # a confident row that has other ids
    check(input, target, True)
    check(input, target, temperature=0.75)


@COUNTS
@pytest.mark.parametrize("softcap", [None, 50.0])
def test_a_confident_class_may_be_anywhere(planned_device, count, softcap):
    places = torch.arange(0, 1100, 13)
    input = peaked((len(places), 1100), torch.bfloat16).scatter_(1, places[:, None], 60)
    target = places if count is None else torch.randint(1100, (len(places), count))
    target.view(len(places), -1)[:, -1] = places
    result = log_probs(input, target, softcap=softcap).view(len(places), -1)[:, -1]
    z = input.double() if softcap is None else softcap * (input.double() / softcap).tanh()
    others = (z - z.amax(1, keepdim=True)).exp().scatter(1, places[:, None], 0).sum(1)
    torch.testing.assert_close(result.double(), -others.log1p(), rtol=1e-4, atol=0)


@COUNTS
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_row_that_is_not_finite_spoils_only_itself(device, count, bad):
    input = peaked((3, 1500))
    input[0, 700] = bad
    target = ids_for(input, count).clamp(min=0)
    result = log_probs(input.requires_grad_(), target)
    (grad,) = torch.autograd.grad(result.sum(), input)
    for each in result, grad:
        assert each[0].isnan().all()
        assert each[1:].isfinite().all()


@COUNTS
def test_an_ignored_id_may_get_any_upstream_and_temperature(planned_device, count):
    input = peaked((4, 9)).requires_grad_()
    target, temperature = ids_for(input, count), torch.tensor([1.0, 0, 1, 1], requires_grad=True)
    result = log_probs(input, target, temperature=temperature)
    upstream = torch.ones_like(result).masked_fill(target == -100, math.inf)
    assert all(
        g.isfinite().all() for g in torch.autograd.grad(result, (input, temperature), upstream)
    )


@EITHER_PATH
@pytest.mark.parametrize(
    ("shape", "ids"), [((0, 5), (0,)), ((0, 5), (0, 3)), ((2, 5), (2, 0)), ((2, 0), (2, 3))]
)
def test_empty_problems(planned_device, function, shape, ids):
    input = torch.zeros(shape, requires_grad=True)
    result = function(input, torch.full(ids, -100))
    assert result.shape == ids
    assert not result.any()
    assert not torch.autograd.grad(result.sum(), input)[0].any()


@COUNTS
def test_a_sum_of_bfloat16_tokens_keeps_its_precision(planned_device, count):
    input = peaked((512, 1000), torch.bfloat16)
    target = ids_for(input, count).clamp(min=0)
    expected = input.double().log_softmax(1).gather(1, target.view(512, -1)).sum()
    assert abs(log_probs(input, target).double().sum() - expected) < 1e-3


@COUNTS
@pytest.mark.parametrize("shape", [(), (3,), (2, 1)])
def test_first_and_second_derivatives(planned_device, count, shape):
    input = peaked((2, 3, 6), torch.float64).requires_grad_()
    temperature, target = torch.rand(shape, dtype=torch.float64) + 0.5, ids_for(input, count)

    def function(input, temperature):
        options = {"temperature": temperature, "softcap": 5.0, "return_stats": True}
        result, stats = log_probs(input, target, **options)
        return result, stats.logsumexp, stats.entropy

    assert torch.autograd.gradcheck(function, (input, temperature.requires_grad_()))
    assert torch.autograd.gradgradcheck(function, (input, temperature))
    assert torch.autograd.gradcheck(lambda alone: function(input.detach(), alone), temperature)


@COUNTS
def test_inplace_backward_overwrites_the_logits(planned_device, count):
    leaf, temperature = peaked((4, 300)).requires_grad_(), torch.tensor(0.8, requires_grad=True)
    target, outcomes = ids_for(leaf, count), []
    for inplace in False, True:
        logits = leaf * 1
        options = {"temperature": temperature, "inplace_backward": inplace, "return_stats": True}
        result, stats = log_probs(logits, target, **options)
        outcomes.append(
            torch.autograd.grad(result.sum() + stats.entropy.sum(), (logits, temperature))
        )
        assert (outcomes[-1][0].data_ptr() == logits.data_ptr()) == inplace
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def test_the_results_may_be_edited_before_backward(planned_device):
    input, temperature = peaked((4, 9)), torch.tensor(0.8, requires_grad=True)
    results = [log_probs(input, torch.arange(4), temperature=temperature) for _ in range(2)]
    grads = [
        torch.autograd.grad(r.sum(), temperature) for r in (results[0] * 2, results[1].mul_(2))
    ]
    torch.testing.assert_close(*grads, rtol=0, atol=0)


@EITHER_PATH
@pytest.mark.parametrize("target", [[0, 3], [[0, 1], [1, 3]], [[0, 1], [-100, -1]]])
def test_an_id_out_of_range(planned_device, function, target):
    results = []
    with pytest.raises(IndexError, match="out of"):  # noqa: PT012, since a GPU raises later
        results.append(function(torch.tensor(X), torch.tensor(target)))
        softmax_xent.check_labels()
    for result in results:
        assert result[0].isfinite().all()
        assert result[1].flatten()[-1].isnan()


@pytest.mark.parametrize("bad", [0.0, -1.0, math.inf, math.nan])
def test_a_temperature_that_is_not_positive_and_finite(planned_device, bad):
    input, target, temperatures = torch.tensor(X), torch.tensor([2, 1]), torch.tensor([1.0, bad])
    for temperature in [bad, temperatures][: 2 if planned_device == "cpu" else 1]:
        with pytest.raises(ValueError, match="temperature must be positive and finite"):
            log_probs(input, target, temperature=temperature)
    for function in [on_reference_path, log_probs][: 1 if planned_device == "cpu" else 2]:
        assert function(input, target, temperature=temperatures).isnan().tolist() == [False, True]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"target": torch.zeros(3, dtype=torch.int64)}, ValueError, r"need \[2\], or \[2, K\]"),
        ({"target": torch.zeros(1, 3, dtype=torch.int64)}, ValueError, "target has shape"),
        ({"target": torch.zeros(2, 3)}, TypeError, "target holds class ids"),
        ({"target": [0, 1]}, TypeError, "target must be a Tensor"),
        ({"input": torch.zeros(2, 3, dtype=torch.int64)}, NotImplementedError, "input must be"),
        ({"dim": 2}, IndexError, "dim must be"),
        ({"temperature": torch.ones(3)}, RuntimeError, "temperature has shape"),
        ({"temperature": "1"}, TypeError, "temperature must be a number"),
        ({"temperature": 1e-60}, ValueError, "logit_scale / temperature is"),
        ({"softcap": -1}, ValueError, "softcap must be positive"),
        ({"logit_scale": torch.tensor(1.0)}, TypeError, "logit_scale must be a Python number"),
        ({"return_stats": 1}, TypeError, "return_stats must be a bool"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        log_probs(**{"input": torch.tensor(X), "target": torch.tensor([2, 1])} | change)
