"""linear_log_probs on both GEMMs and in every tiling, against float64."""

import math
import sys
from pathlib import Path

import pytest
import torch
from linear_oracle import (
    check_linear,
    cut_into,
    error,
    gemms,
    layer,
    least_limit,
    on_own_gemm,
    workspace,
)
from log_probs_oracle import ids_for, in_torch
from torch.nn import functional

import softmax_xent
from softmax_xent import _C, linear_log_probs

BF16 = torch.bfloat16
COUNTS = pytest.mark.parametrize("count", [None, 4], ids=["one_id", "four_ids"])

pytestmark = pytest.mark.filterwarnings("ignore:memory_limit is")


def unfused(input, weight, target, *, linear_bias=None, return_stats=False, **options):
    results = in_torch(functional.linear(input, weight, linear_bias), target, **options)
    return results if return_stats else results[:1]


def check(*arguments, **options):
    check_linear(*arguments, function=linear_log_probs, oracle=unfused, **options)


def problem(batch, hidden, classes, dtype, count):
    input, weight, bias, _ = layer(batch, hidden, classes, dtype)
    return input, weight, bias, ids_for(input.detach() @ weight.detach().T, count)


@COUNTS
@pytest.mark.usefixtures("cut", "either_gemm")
@pytest.mark.parametrize("dtype", [torch.float16, BF16, torch.float32, torch.float64], ids=str)
def test_every_option(planned_device, count, dtype):
    input, weight, bias, target = problem((3, 14), 24, 45, dtype, count)
    temperature = (torch.rand(3, 14, dtype=torch.float64) + 0.7).to(
        torch.promote_types(dtype, torch.float32)
    )
    check(input, weight, target)
    check(input, weight.detach(), target, temperature=0.7, softcap=8.0)
    check(input, weight.detach(), target, temperature=temperature, logit_scale=0.5)
    options = {
        "linear_bias": bias,
        "temperature": temperature.requires_grad_(),
        "return_stats": True,
    }
    check(input, weight, target, **options)
    check(input, weight, target, **options, softcap=8.0, through_stats=False)
    check(input, weight, target, **options, softcap=8.0)


@COUNTS
def test_tile_edges(own_gemm, count):
    for rows, hidden, classes in (127, 63, 191), (128, 64, 192), (129, 65, 193), (257, 8, 385):
        input, weight, _, target = problem((rows,), hidden, classes, BF16, count)
        target[2], target[-1] = 0, classes - 1
        check(input, weight, target)


@COUNTS
@pytest.mark.usefixtures("either_gemm")
def test_under_autocast(planned_device, count):
    input, weight, bias, target = problem((40,), 24, 300, torch.float32, count)
    check(input, weight, target, linear_bias=bias, autocast=BF16)


@COUNTS
@pytest.mark.usefixtures("cut", "either_gemm")
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
@pytest.mark.parametrize("has_bias", [False, True])
def test_no_logit_is_rounded(planned_device, count, dtype, has_bias):
    """A trained model's logits lie far from 0, where bfloat16 would round them by 0.25."""
    input, weight, bias, target = problem((40,), 24, 301, dtype, count)
    input.detach()[:, 0], weight.detach()[:, 0] = 10, -10
    outcomes = []
    for function, leaves in [
        (linear_log_probs, (input, weight, bias)),
        (unfused, [t.detach().double().requires_grad_() for t in (input, weight, bias)]),
    ]:
        result = function(*leaves[:2], target, linear_bias=leaves[2] if has_bias else None)
        result = result[0] if function is unfused else result
        outcomes.append((result.double(), torch.autograd.grad(result.sum(), leaves[1])[0]))
    (results, exact), grads = zip(*outcomes, strict=True)
    torch.testing.assert_close(results, exact, rtol=0, atol=1e-4)
    assert error(*grads) < torch.finfo(dtype).eps / 2


@pytest.mark.parametrize("is_own", [False, True])
def test_a_step_makes_at_most_a_hundred_python_calls(on, is_own):
    input, weight, _, labels = (on(t.detach()) for t in layer((4, 16), 32, 320, BF16))
    input.requires_grad_(), weight.requires_grad_()
    if is_own and input.is_cuda and not _C.runs_gemm(0):
        pytest.skip("needs an sm_90 GPU, and a build for it")
    package, calls = str(Path(softmax_xent.__file__).parent), []

    def step():
        linear_log_probs(input, weight, labels.clamp(min=0)).sum().backward()

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(package):
            calls.append(frame.f_code.co_name)

    with on_own_gemm(is_own), torch.autograd.set_multithreading_enabled(False):
        step()  # later calls find their checks and their plan in caches
        sys.setprofile(note)
        try:
            step()
        finally:
            sys.setprofile(None)
    assert "backward" in calls
    assert len(calls) <= 100, " ".join(calls)


def with_logits(logits):
    """An input and a weight that give these logits exactly."""
    weight = torch.eye(logits.shape[1], dtype=BF16, requires_grad=True)
    return logits.to(BF16).requires_grad_(), weight


@pytest.mark.parametrize("target", [[1], [[0, 1]], [[1, 1, 2]]])
def test_a_confident_row(own_gemm, target):
    result = linear_log_probs(*with_logits(torch.tensor([[3.0, 23, 3]])), torch.tensor(target))
    confident = result[torch.tensor(target) == 1]
    torch.testing.assert_close(confident, torch.full_like(confident, -4.1223e-9), rtol=1e-3, atol=0)


@pytest.mark.usefixtures("cut")
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_confident_rows_under_a_cap_on_torchs_gemm(planned_device, dtype):
    """The kernel that writes the gradient may round a tanh unlike the one that found the max."""
    logits = torch.randn(64, 9).index_fill(1, torch.tensor(0), 13) + torch.rand(64, 1) * 4
    weight = torch.eye(9, dtype=dtype).float()
    grads = []
    for input in (
        logits.to(dtype).float().requires_grad_(),
        logits.to(dtype).double().requires_grad_(),
    ):
        with on_own_gemm(False), torch.autocast(planned_device, dtype):
            options = {"softcap": 30.0, "temperature": 0.35}
            result = linear_log_probs(input, weight, torch.zeros(64, dtype=torch.long), **options)
        grads.append(torch.autograd.grad(result.sum(), input)[0][:, 0].double())
    torch.testing.assert_close(*grads, rtol=2**-7, atol=0)


def test_a_confident_id_whose_dot_product_rounds_differently(own_gemm):
    input, weight, _, _ = layer((32,), 512, 40, BF16)
    input = (input + 4 * weight[:32]).detach()
    ids = torch.stack([torch.full((32,), 39), torch.arange(32)], 1)
    logits = input.double() @ weight.detach().double().T
    others = (logits - logits.amax(1, keepdim=True)).exp().fill_diagonal_(0).sum(1)
    result = linear_log_probs(input, weight, ids)[:, 1]
    torch.testing.assert_close(result.double(), -others.log1p(), rtol=1e-3, atol=0)


@pytest.mark.parametrize("target", [[0, 0, 0, 1], [[0, 1], [0, 1], [0, 1], [2, 1]]])
@pytest.mark.parametrize("temperature", [1.0, 0.25])
def test_hopeless_ids(own_gemm, target, temperature):
    logits = torch.tensor([[0.0, 100, 98], [0, 200, 199], [-16, 9984, 0], [1, 2, 3]])
    check(*with_logits(logits), torch.tensor(target), temperature=torch.full((4,), temperature))


@pytest.mark.usefixtures("either_gemm")
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_upstream_gradients_that_sum_to_zero(planned_device, dtype):
    """The difference of two log-probabilities is that of their logits."""
    input, weight, _, _ = layer((16,), 8, 50, dtype)
    ids = torch.stack([torch.arange(16), torch.arange(16) + 20], 1)
    result = linear_log_probs(input, weight, ids)
    (grad,) = torch.autograd.grad((result[:, 0] - result[:, 1]).sum(), input)
    torch.testing.assert_close(grad, (weight[:16] - weight[20:36]).detach())


@COUNTS
@pytest.mark.usefixtures("cut", "either_gemm")
def test_an_ignored_row_may_hold_anything(planned_device, count):
    input, weight, _, target = problem((6,), 8, 20, BF16, count)
    temperature = torch.ones(6, requires_grad=True)
    input.detach()[1] = temperature.detach()[1] = math.nan
    result, stats = linear_log_probs(
        input, weight, target, temperature=temperature, return_stats=True, skip_ignored=False
    )
    grads = torch.autograd.grad(result.sum() + stats.entropy.sum(), (input, weight, temperature))
    assert all(each.isfinite().all() for each in (result, *grads))


@COUNTS
@pytest.mark.usefixtures("cut", "either_gemm")
def test_a_second_backward_gives_the_same_bits(planned_device, count):
    input, weight, _, target = problem((12,), 8, 20, BF16, count)
    total = linear_log_probs(input, weight, target).square().sum()
    first, second = (
        torch.autograd.grad(total, (input, weight), retain_graph=True) for _ in range(2)
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@COUNTS
def test_first_and_second_derivatives(planned_device, count):
    input, weight, bias, target = problem((4,), 3, 6, torch.float64, count)
    temperature = torch.tensor(0.8, dtype=torch.float64, requires_grad=True)

    def function(input, weight, bias, temperature):
        options = {"linear_bias": bias, "temperature": temperature, "return_stats": True}
        result, stats = linear_log_probs(input, weight, target, softcap=5.0, **options)
        return result, stats.entropy

    assert torch.autograd.gradcheck(function, (input, weight, bias, temperature))
    assert torch.autograd.gradgradcheck(function, (input, weight, bias, temperature))
    frozen = input.detach(), weight.detach(), bias.detach()
    assert torch.autograd.gradcheck(lambda alone: function(*frozen, alone), temperature)


@pytest.mark.usefixtures("either_gemm")
def test_the_gemms_that_it_takes(planned_device):
    input, weight, _, labels = layer((16,), 8, 64, BF16)
    options = {"function": linear_log_probs, "skip_ignored": False}
    assert gemms(input, weight, labels, **options) == 3
    with cut_into(4, None):
        assert gemms(input, weight.detach(), labels, **options) == 2
        ids = torch.stack([labels, labels.flip(0)], 1)
        assert gemms(input, weight.detach(), ids, **options) == 2
        assert gemms(input, weight.detach(), ids, append_rest=True, **options) == 2
        assert gemms(input, weight, labels, support=ids, **options) == 0
        with torch.no_grad():
            assert gemms(input, weight, labels, **options) == 1


@COUNTS
@pytest.mark.usefixtures("either_gemm")
def test_memory_limit(planned_device, count):
    rows = 2048 if planned_device == "cuda" else 48
    input, weight, _, target = problem((rows,), 16, 13_000, BF16, count)
    options = {"function": linear_log_probs, "temperature": torch.rand(rows) + 0.5}
    least = least_limit(input, weight, target, **options)
    for limit in least + rows * 2000, least + rows * 15_000:
        assert workspace(input, weight, target, memory_limit=limit, **options) <= limit


@COUNTS
@pytest.mark.usefixtures("either_gemm")
def test_an_id_out_of_range(planned_device, count):
    input, weight, _, target = problem((4,), 8, 20, BF16, count)
    target.view(4, -1)[2, -1] = 20
    with pytest.raises(IndexError, match="20"):  # noqa: PT012, since a GPU raises later
        result = linear_log_probs(input, weight, target).view(4, -1)
        assert result[:, -1].isnan().tolist() == [False, False, True, False]
        softmax_xent.check_labels()


@pytest.mark.usefixtures("either_gemm")
@pytest.mark.parametrize(
    ("batch", "ids"), [((0,), (0,)), ((0,), (0, 3)), ((2,), (2, 0)), ((), (3,)), ((), ())]
)
def test_no_rows_no_ids_and_a_lone_row(planned_device, batch, ids):
    input, weight, _, _ = layer(batch, 8, 5, BF16)
    target = torch.ones(ids, dtype=torch.int64)
    outcomes = []
    for result in linear_log_probs(input, weight, target), unfused(input, weight, target)[0]:
        outcomes.append([result, *torch.autograd.grad(result.sum(), (input, weight))])
    torch.testing.assert_close(*outcomes, rtol=0.05, atol=0.05)


def test_bad_arguments():
    input, weight, _, labels = layer((4,), 8, 5)
    with pytest.raises(RuntimeError, match=r"linear_weight must have the shape \(C, H\)"):
        linear_log_probs(input, weight[None], labels)
    with pytest.raises(ValueError, match="target has shape"):
        linear_log_probs(weight, input, labels)
    with pytest.raises(TypeError, match="memory_limit must be an int"):
        linear_log_probs(input, weight, labels, memory_limit=1e9)
