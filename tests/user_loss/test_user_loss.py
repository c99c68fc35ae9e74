"""Values and gradients of the losses that users write: in torch on the CPU, compiled on a GPU."""

import copy
import math
import pickle
from functools import partial

import pytest
import torch
from compiling import assert_same_when_compiled, compiled, compiled_once, exported
from oracle import FLOATS, Subclass, assert_matches, peaked, plain, waiting_guesses, without_a_guess
from samples import LAYOUTS
from torch.nn import functional
from torch.testing import assert_close
from user_losses import (
    ACTIVATIONS,
    BRANCHES,
    assert_like_autograd,
    asymmetric,
    by_autograd,
    each_operation,
    exact,
    huber,
    of_four,
    pairs_at_corners_and_between,
    random_function,
)

from softmax_xent import _C, pointwise_loss

HUBER = pointwise_loss(huber)


@pointwise_loss
def product(x, y):
    return x * y


@pytest.fixture(
    params=[
        pytest.param(("cpu", {}), id="cpu"),
        pytest.param(("cuda", {}), id="cuda", marks=pytest.mark.cuda),
        pytest.param(
            ("cuda", {"as_if_large": True, "max_clusters": 3}),
            id="cuda_guessing",
            marks=pytest.mark.cuda,
        ),
    ]
)
def each_plan(request):
    device, plan = request.param
    _C.force_plan(**plan)
    with torch.device(device):
        yield device


def step(loss, tensors, upstream=None, wanted=1, **options):
    """Returns the loss, and the gradients of the first `wanted` tensors."""
    leaves = [t.detach().requires_grad_(place < wanted) for place, t in enumerate(tensors)]
    result = loss(*leaves, **options)
    upstream = torch.ones_like(result) if upstream is None else upstream
    return [result.detach(), *torch.autograd.grad(result, leaves[:wanted], upstream)]


def check(function, *tensors, wanted=1, oracle=None, reductions=("none", "mean", "sum"), **options):
    """The loss alone, two passes, a wrong guess and a right one, which all give the same bits."""
    loss = pointwise_loss(function)
    for reduction in reductions:
        upstream = torch.rand_like(loss(*tensors, reduction=reduction, **options)) + 0.5
        run = partial(step, loss, tensors, upstream, wanted, reduction=reduction, **options)
        with without_a_guess():
            results = run()
        expected = exact(oracle or function, tensors, upstream, reduction=reduction, **options)
        for result, right in zip(results, expected, strict=False):
            assert_matches(result, right, tensors[0].dtype)
        for _ in range(3 if reduction != "none" else 0):
            assert_close(run(), results, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_shapes(each_plan, dtype):
    for shape in (), (1,), (7,), (64, 64), (3, 12_347):
        check(huber, peaked(shape, dtype), peaked(shape, dtype), delta=1.5)


def test_layouts(each_plan):
    for make in LAYOUTS.values():
        input = make(partial(peaked, dtype=torch.bfloat16))
        check(huber, input, make(partial(peaked, dtype=torch.bfloat16)), delta=1.5)
        check(huber, input, peaked(input.shape, torch.bfloat16), wanted=2, delta=1.5)


def test_many_axes_that_do_not_merge(each_plan):
    input, target = peaked((2, 3) * 4), peaked((2, 3) * 4).permute(6, 1, 4, 7, 2, 5, 0, 3)
    check(huber, input, target, wanted=2, delta=1.5, weight=torch.rand((2, 1) * 4))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_a_product_has_both_gradients(each_plan, dtype):
    x, y, upstream = (peaked((5, 1027), dtype) for _ in range(3))
    results = step(product, (x, y), upstream, 2, reduction="none")
    assert_close(results, [x * y, upstream * y, upstream * x], rtol=0, atol=0)
    (grad,) = torch.autograd.grad(product(x, y.requires_grad_(), reduction="sum"), y)
    assert_close(grad, x, rtol=0, atol=0)


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_activations(planned_device, name, dtype):
    function, torchs = ACTIVATIONS[name]
    input = torch.cat([peaked((3001,)), torch.tensor([0.0, -1, 2, 30, -30])]).to(dtype)
    check(function, input, oracle=torchs)


def test_smooth_l1_squared_hinge_and_asymmetric_losses(planned_device):
    def smooth_l1(x, t, *, beta):
        error = abs(x - t)
        return torch.where(error < beta, 0.5 * error * error / beta, error - 0.5 * beta)

    x, t = peaked((9, 1000)), peaked((9, 1000))
    for beta in 0.3, 0.0:  # with 0, the branch not taken divides by it
        torchs = partial(functional.smooth_l1_loss, reduction="none")
        check(smooth_l1, x, t, wanted=2, oracle=torchs, beta=beta)
    check(lambda x, y: (1 - x * y).relu().square(), x, t.sign())
    check(asymmetric, x, (t > 0).float(), gamma=1.5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_four_tensors_that_broadcast(each_plan, dtype):
    for shapes in [
        [(6, 40)] * 4,
        [(6, 40), (40,), (), (6, 1)],
        [(6, 1), (1, 40), (3, 1, 1), (40,)],
        [(), (6, 40), (40,), ()],
    ]:
        *floats, mask = (peaked(shape, dtype) for shape in shapes)
        check(of_four, *floats, mask > 0, wanted=3, weight=torch.rand(40))
    check(of_four, *(peaked((6, 40), dtype).T for _ in range(4)), wanted=4)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.bool, torch.uint8, torch.int64], ids=str)
def test_a_second_tensor_of_any_dtype(planned_device, dtype):
    input, target = peaked((9, 100), torch.bfloat16), (3 * torch.rand(9, 100)).to(dtype)
    check(huber, input, target, wanted=1 + dtype.is_floating_point, delta=1.5)
    expected = dtype if dtype.is_floating_point else input.dtype
    assert HUBER(input, target, delta=1).dtype == expected
    assert HUBER(input, target, delta=1, loss_dtype=torch.float64).dtype == torch.float64
    with torch.autocast(planned_device):
        assert HUBER(input, target, delta=1).dtype == torch.promote_types(expected, torch.float32)


def test_a_float64_tensor_raises_the_precision(planned_device):
    small = torch.tensor([1e-12], dtype=torch.float64)
    total = pointwise_loss(lambda x, y: (x + y) - x)(torch.ones(1), small)
    assert total.item() == pytest.approx(1e-12, rel=1e-3, abs=0)


def test_a_normalizer(each_plan):
    input, target = peaked((9, 100)), peaked((9, 100))
    for normalizer in 7, torch.tensor(7), torch.tensor(7.0, device="cpu"):
        check(huber, input, target, reductions=["mean"], delta=1.5, normalizer=normalizer)
    loss, grad = step(HUBER, (input, target), delta=1, normalizer=0)
    assert loss.isnan()
    assert not grad.any()


def test_nothing_to_sum(each_plan):
    empty = torch.empty(0, 3), torch.empty(3)
    assert HUBER(*empty, delta=1).isnan()
    assert_close(
        step(HUBER, empty, wanted=2, delta=1, reduction="sum"),
        [torch.tensor(0.0), empty[0], torch.zeros(3)],
    )


def test_a_float16_gradient_is_summed_before_it_is_rounded(planned_device):
    x, scale = torch.full((4096, 256), 0.01).half(), torch.ones((), dtype=torch.float16)
    assert step(product, (x, scale), wanted=2)[2].item() == pytest.approx(0.01, rel=1e-3)


def test_arithmetic_on_numbers_alone_is_pythons(planned_device):
    loss = pointwise_loss(lambda x, *, beta: x / (1 - beta**2))
    assert loss(torch.ones(3), beta=1 - 1e-9).item() == pytest.approx(5e8, rel=1e-6)


@pytest.mark.parametrize("subclass", [torch.Tensor, Subclass])
@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_not_taken_leaves_the_gradient_alone(planned_device, name, subclass):
    function, input, *expected = BRANCHES[name]
    input = torch.tensor(input, dtype=torch.float32).as_subclass(subclass)
    results = step(pointwise_loss(function), [input], reduction="none")
    assert [plain(result).tolist() for result in results] == expected


def test_an_infinite_number_in_a_branch_not_taken(planned_device):
    results = step(HUBER, (torch.tensor(3.0), torch.tensor(1.0)), delta=math.inf)
    assert [result.item() for result in results] == [2, 2]


def test_a_tensor_that_no_gradient_reaches_gets_zeros(planned_device):
    loss = pointwise_loss(lambda x, y: x.detach())
    x, y = torch.rand(3), torch.rand(2, 1)
    results = step(loss, (x, y), wanted=2, reduction="none")
    assert_close(results, [x.expand(2, 3), torch.zeros(3), torch.zeros(2, 1)])


def test_the_result_is_never_an_argument(planned_device):
    input = torch.ones(3)
    pointwise_loss(lambda x: x)(input, reduction="none").zero_()
    assert input.all()


def test_tails_keep_their_relative_accuracy(planned_device):
    loss = pointwise_loss(lambda x: -functional.logsigmoid(x))
    results = torch.cat(step(loss, [torch.tensor([20.0])], reduction="none")) * 1e9
    assert_close(results, torch.tensor([2.061154, -2.061154]), rtol=1e-5, atol=0)


def assert_agrees_with_autograd(function):
    tensors = pairs_at_corners_and_between()
    results = by_autograd(partial(pointwise_loss(function), reduction="none"), tensors, k=0.5)
    assert_like_autograd(results, function, tensors, k=0.5)


@pytest.mark.parametrize("number", range(len(each_operation())))
def test_each_operation_at_its_corners(planned_device, number):
    assert_agrees_with_autograd(each_operation()[number])


@pytest.mark.parametrize("seed", range(100))
def test_random_expressions(planned_device, seed):
    assert_agrees_with_autograd(random_function(seed))


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_gradcheck(planned_device, reduction):
    shapes = (3, 4), (4,), ()
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    options = {"mask": torch.rand(3, 4) < 0.5, "weight": torch.rand(3, 1), "reduction": reduction}
    loss = partial(pointwise_loss(of_four), **options)
    assert torch.autograd.gradcheck(loss, leaves, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(loss, leaves)


def test_inductor_takes_gradients_in_the_layouts_that_it_expects(on):
    leaves = [on(peaked((6, 40))), on(peaked((40, 6))).T, on(peaked((40,)))]
    mask, loss = on(torch.rand(6, 1) < 0.5), pointwise_loss(of_four)
    leaves = [leaf.requires_grad_() for leaf in leaves]
    assert_same_when_compiled(lambda x, t, scale: loss(2 * x, t + 1, scale, mask), leaves)


def test_compiled_once_for_all_shapes_and_numbers(on):
    function = compiled_once(lambda x, t, delta: HUBER(x, t, delta=delta))
    for rows, delta in (4, 0.5), (7, 1.5), (9, 2.5):
        x, t = on(peaked((rows, 5))), on(peaked((rows, 5)))
        assert_close(function(x, t, delta), functional.huber_loss(x, t, delta=delta))


def test_the_compiler_tells_two_losses_of_one_code_apart(on):
    def times(factor):
        return pointwise_loss(lambda x: x * factor)

    function = compiled(lambda loss, x: loss(x))
    assert [function(times(factor), on([1.0])).item() for factor in (2, 3)] == [2, 3]


def test_an_exported_program_needs_nothing_of_the_function(on):
    x, t = on(peaked((4, 5))), on(peaked((4, 5)))
    program = exported(partial(pointwise_loss(huber), delta=1.5), x, t)
    torchs = partial(functional.huber_loss, delta=1.5)
    assert_close(step(program, (x, t), wanted=2), step(torchs, (x, t), wanted=2))


def test_pickles_and_copies():
    assert pickle.loads(pickle.dumps(product)) is copy.deepcopy(product) is product
    again = pickle.loads(pickle.dumps(HUBER))  # whose function has kept its name
    assert again(torch.tensor(3.0), torch.tensor(0.0), delta=1) == 2.5
    assert (product.__name__, product.__module__) == ("product", __name__)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_problems_beyond_the_cache_take_one_pass(dtype):
    with torch.device("cuda"):
        input, target = peaked((4099, 2051), dtype), peaked((4099, 2051), dtype)
        check(huber, input, target, delta=1.5)
        assert "kernel=plain_points" in _C.last_plan()
        loss = HUBER(input.requires_grad_(), target, delta=1.5)
        (address,) = [guess.grad.data_ptr() for guess in waiting_guesses()]
        assert torch.autograd.grad(loss, input)[0].data_ptr() == address


@pytest.mark.cuda
@pytest.mark.parametrize("plan", [{}, {"as_if_large": True}], ids=str)
def test_a_graph_replays_even_if_its_capture_compiled_the_kernel(plan):
    def function(x, t):
        return (x - t).abs() * (2 + len(plan))

    _C.force_plan(**plan)
    with torch.device("cuda"):
        tensors, upstream = (peaked((9, 1000)), peaked((9, 1000))), torch.tensor(1.0)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = step(pointwise_loss(function), tensors, upstream)
        for value in 1.0, 1.0, 2.0, 2.0:
            tensors[1].normal_(), upstream.fill_(value), graph.replay()
            for result, right in zip(results, exact(function, tensors, upstream), strict=False):
                assert_matches(result, right, torch.float32)


@pytest.mark.cuda
def test_a_number_on_the_cpu_gets_its_gradient():
    x, scale = torch.rand(5, device="cuda"), torch.tensor(2.0)
    assert_close(step(product, (x, scale), wanted=2)[2], x.mean().cpu())
