"""binary_cross_entropy_with_logits and hinge_loss."""

import copy
import math
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
from compiling import assert_same_when_compiled, compiled, compiled_once, exported
from meter import Meter
from oracle import (
    FLOATS,
    Exact,
    Subclass,
    assert_matches,
    assert_near,
    peaked,
    plain,
    waiting_guesses,
    without_a_guess,
)
from samples import LAYOUTS, op_infos, samples_of
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from softmax_xent import _C, BCEWithLogitsLoss, HingeLoss, hinge_loss
from softmax_xent import binary_cross_entropy_with_logits as binary

REDUCTIONS = ["none", "mean", "sum"]


def exact(
    function, input, target, upstream, *, reduction="mean",
    weight=None, pos_weight=None, ignore_index=None, margin=1.0,
):  # fmt: skip
    x, t = input.detach().double(), target.double()
    if function is hinge_loss:
        loss, size = (margin - x * t).relu(), (margin - x * t).relu()
        slope = slope_size = torch.where(loss > 0, -t, 0)
    else:
        a, b = t * (1 if pos_weight is None else pos_weight.double()), 1 - t
        pairs = (a, b), (a.abs(), b.abs())  # torch's samples have targets outside [0, 1]
        loss, size = (
            -p * functional.logsigmoid(x) - q * functional.logsigmoid(-x) for p, q in pairs
        )
        slope = b * x.sigmoid() - a * (-x).sigmoid()
        slope_size = b.abs() * x.sigmoid() + a.abs() * (-x).sigmoid()
    kept = t != (math.nan if ignore_index is None else ignore_index)
    factor = (1 if weight is None else weight.double()) / (
        kept.sum().double() if reduction == "mean" else 1
    )
    loss, size = ((values * factor).where(kept, 0) for values in (loss, size))
    slopes = (
        (values * factor * upstream.double()).where(kept, 0) for values in (slope, slope_size)
    )
    if reduction != "none":
        loss, size = loss.sum(), size.abs().sum()
    return Exact(loss, size.abs()), Exact(next(slopes), next(slopes).abs())


def step(function, input, target, upstream=None, **options):
    leaf = input.detach().requires_grad_()
    loss = function(leaf, target, **options)
    upstream = torch.ones_like(loss) if upstream is None else upstream
    return loss.detach(), torch.autograd.grad(loss, leaf, upstream)[0]


def check(function, input, target, **options):
    """The loss alone, two passes, a wrong guess and a right one, which all give the same bits."""
    for reduction in REDUCTIONS:
        with torch.no_grad():
            alone = function(input, target, reduction=reduction, **options)
        upstream = torch.rand_like(alone) + 0.5
        run = partial(step, function, input, target, upstream, reduction=reduction, **options)
        with without_a_guess():
            loss, grad = run()
        expected = exact(function, input, target, upstream, reduction=reduction, **options)
        assert_matches(loss, expected[0], input.dtype)
        assert_matches(grad, expected[1], input.dtype)
        assert grad.dtype == input.dtype
        for _ in range(3 if reduction != "none" else 0):
            torch.testing.assert_close(run(), (alone, grad), rtol=0, atol=0, equal_nan=True)


def signs(shape, dtype=torch.float32):
    return (2 * torch.randint(2, shape) - 1).to(dtype)


@pytest.mark.parametrize("shape", [(), (1,), (7,), (64, 64), (3, 12_347)], ids=str)
def test_shapes(pointwise_device, shape):
    for dtype in FLOATS:
        input = peaked(shape, dtype)
        check(binary, input, torch.rand(shape).to(dtype))
        check(hinge_loss, input, signs(shape, dtype), margin=0.75)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(pointwise_device, layout):
    for dtype in (torch.bfloat16, torch.float32):
        input = LAYOUTS[layout](partial(peaked, dtype=dtype))
        check(binary, input, LAYOUTS[layout](partial(torch.rand, dtype=dtype)))
        check(hinge_loss, input, signs(input.shape, dtype))


@pytest.mark.parametrize("shape", [(700, 3), (9, 1027), (2, 5, 40, 8)], ids=str)
def test_weights_broadcast(pointwise_device, shape):
    by_axis = [(size, *[1] * (len(shape) - 1 - axis)) for axis, size in enumerate(shape)]
    forms = [(), shape, *by_axis]
    for dtype, own, other in zip(FLOATS * 2, forms, forms[1:] + forms[:1], strict=False):
        weights = {"weight": torch.randn(own), "pos_weight": (3 * torch.rand(other)).to(dtype)}
        check(binary, peaked(shape, dtype), torch.rand(shape).to(dtype), **weights)


@pytest.mark.parametrize("rank", [7, 9])
def test_many_axes_that_do_or_do_not_merge(pointwise_device, rank):
    shape = (2, 3) * 5
    input, target = peaked(shape[:rank]), torch.rand(shape[:rank])
    alternating = torch.rand(((2, 1) * 5)[:rank])
    check(binary, input, target, pos_weight=torch.rand(2))
    check(binary, input, target, weight=alternating, ignore_index=0)
    for _ in range(4):
        order = torch.randperm(rank).tolist()
        check(binary, input.permute(order), target.permute(order))
        check(hinge_loss, input.permute(order), signs(input.permute(order).shape))


def test_many_axes_take_no_more_memory_than_few(planned_device):
    input, target = peaked((6,) * 7).transpose(0, 3), torch.rand((6,) * 7).transpose(0, 3)
    with Meter() as meter:
        step(binary, input, target, pos_weight=torch.rand(6))
    assert meter.peak < 1.3 * input.nbytes


TARGET_DTYPES = [
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    *FLOATS,
]


@pytest.mark.parametrize("dtype", TARGET_DTYPES, ids=str)
def test_targets_of_any_dtype(pointwise_device, dtype):
    for input in (peaked((5, 333), torch.float16), peaked((5, 333), torch.float64)):
        target = torch.randint(2, input.shape).to(dtype)
        check(binary, input, target, weight=torch.rand(333) < 0.5)
        assert binary(input, target).dtype == (dtype if dtype in FLOATS else input.dtype)
        if dtype.is_signed:
            check(hinge_loss, input, 2 * target - 1)


@pytest.mark.parametrize(
    ("dtype", "ignored"), [(torch.int64, -100), (torch.uint8, 255), (torch.float32, -1)], ids=str
)
def test_ignored_elements_count_for_nothing(pointwise_device, dtype, ignored):
    input, skipped = peaked((40, 1001)), torch.rand(40, 1001) < 0.3
    target = torch.randint(2, input.shape).masked_fill(skipped, ignored).to(dtype)
    check(binary, input.masked_fill(skipped, math.nan), target, ignore_index=ignored)
    loss, grad = step(binary, input, torch.full_like(target, ignored), ignore_index=ignored)
    assert loss.isnan()
    assert not grad.any()


def test_nothing_to_sum(pointwise_device):
    empty = torch.zeros(0, 3)
    for function in (binary, hinge_loss):
        assert step(function, empty, empty)[0].isnan()
        assert step(function, empty, empty, reduction="sum")[0] == 0
        assert step(function, empty, empty, reduction="none")[1].shape == (0, 3)


@pytest.mark.parametrize("subclass", [torch.Tensor, Subclass])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_extreme_logits(pointwise_device, dtype, subclass):
    def run(logits, targets, function=binary):
        tensors = (torch.tensor(values, dtype=dtype) for values in (logits, targets))
        results = step(function, *(t.as_subclass(subclass) for t in tensors), reduction="none")
        return [plain(result).tolist() for result in results]

    large = torch.tensor(1e4, dtype=dtype).item()
    for size in (large, math.inf):
        assert run([size, size, -size, -size], [1, 0, 1, 0]) == [[0, size, size, 0], [0, 1, -1, 0]]
    assert run([0], [1])[1] == [-0.5]
    assert math.isnan(run([math.nan], [1])[0][0])
    assert math.isnan(run([math.nan], [1], hinge_loss)[0][0])
    assert run([1, -1, 0.5, large], [1, -1, -1, -1], hinge_loss)[1] == [0, 0, 1, 1]


@pytest.mark.parametrize("subclass", [torch.Tensor, Subclass])
def test_a_confident_logit_keeps_its_tiny_loss(pointwise_device, subclass):
    input = torch.tensor([20.0, -20]).as_subclass(subclass)
    results = plain(torch.stack(step(binary, input, torch.tensor([1, 0]), reduction="none")))
    assert_near(results * 1e9, [[2.061154] * 2, [-2.061154, 2.061154]], 1e-5)


def test_the_second_derivative_at_a_logit_of_zero(planned_device):
    second = torch.autograd.functional.hessian(
        partial(binary, target=torch.ones(())), torch.zeros(())
    )
    assert second == 0.25


def test_16_bit_floats_are_summed_and_scaled_in_float32(pointwise_device):
    input = torch.zeros(300, 1024, dtype=torch.float16)
    loss, grad = step(binary, input, input, torch.tensor(1024.0).half())
    assert_near(loss, 0.693147, 1e-3)
    assert (grad == torch.tensor(512 / input.numel()).half()).all()


def test_the_sum_does_not_depend_on_the_threads():
    input, target, threads = peaked((300, 1001)), torch.rand(300, 1001), torch.get_num_threads()
    losses = []
    for count in (1, 3, threads):
        torch.set_num_threads(count)
        losses.append(binary(input.double(), target.double()).item())
    assert len(set(losses)) == 1


def test_forward_writes_the_gradient_and_backward_allocates_none(planned_device):
    input, target = peaked((64, 4096)).requires_grad_(), torch.rand(64, 4096)
    loss = binary(input, target)
    assert waiting_guesses()
    with Meter() as meter:
        loss.backward()
    assert meter.peak < 100
    assert not waiting_guesses()


def test_a_second_backward_and_an_edited_loss(planned_device):
    input, target = peaked((4, 9)).requires_grad_(), torch.rand(4, 9)
    loss = binary(input, target)
    loss /= 4
    for _ in range(2):
        loss.backward(retain_graph=True)
    expected = step(functional.binary_cross_entropy_with_logits, input, target)[1]
    torch.testing.assert_close(input.grad, expected / 2)
    input.grad = None
    checkpoint(binary, input, target, use_reentrant=False).backward()
    torch.testing.assert_close(input.grad, expected)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_gradcheck(planned_device, reduction):
    input, weights = peaked((3, 4), torch.float64).requires_grad_(), torch.rand(2, 4).double()
    soft = partial(binary, weight=weights[0], pos_weight=weights[1], reduction=reduction)
    for function, target in [
        (soft, torch.rand(3, 4).double()),
        (soft, torch.rand(3, 4).double().requires_grad_()),
        (partial(soft, ignore_index=2), torch.arange(12).view(3, 4) % 3),
        (partial(hinge_loss, reduction=reduction, margin=2), signs((3, 4))),
    ]:
        tensors = input, target
        assert torch.autograd.gradcheck(
            function, tensors, check_forward_ad=True, check_batched_grad=True
        )
        assert torch.autograd.gradgradcheck(function, tensors)


def test_the_reference_matches_the_oracle(planned_device):
    input, target = peaked((5, 30)), torch.randint(-1, 2, (5, 30))
    options = {"weight": torch.rand(30), "pos_weight": torch.rand(5, 1), "ignore_index": -1}
    for function, own, extras in (binary, target, options), (hinge_loss, signs((5, 30)), {}):
        results = step(function, input.as_subclass(Subclass), own, **extras)
        expected = exact(function, input, own, torch.ones(()), **extras)
        for result, wanted in zip(results, expected, strict=True):
            assert_matches(plain(result), wanted, input.dtype)


def test_pytorchs_own_samples(on):
    (info,) = op_infos("nn.functional.binary_cross_entropy_with_logits")
    samples = samples_of([info], on(0).device.type)
    assert len(samples) > 10
    for sample in samples + [sample.noncontiguous() for sample in samples]:
        results = (step(f, sample.input, *sample.args, **sample.kwargs) for f in (binary, info.op))
        torch.testing.assert_close(*results)
        weights = {k: v.float() for k, v in sample.kwargs.items() if torch.is_tensor(v)}
        check(binary, sample.input.float(), sample.args[0].float(), **weights)


def test_autocast_gives_a_float32_loss(planned_device):
    input, target = peaked((4, 9), torch.bfloat16), torch.rand(4, 9).bfloat16()
    with torch.autocast(planned_device, torch.bfloat16):
        assert hinge_loss(input, target).dtype == torch.float32
        torch.testing.assert_close(
            *(step(f, input, target) for f in (binary, functional.binary_cross_entropy_with_logits))
        )


ONES = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("function", "change", "error", "message"),
    [
        (binary, {"input": [1.0]}, TypeError, "input must be a Tensor"),
        (binary, {"input": ONES.long()}, NotImplementedError, "input must be float16"),
        (binary, {"target": ONES[0]}, ValueError, r"target has shape \[3\]"),
        (binary, {"target": ONES.cfloat()}, RuntimeError, "target must hold floats"),
        (binary, {"target": ONES.to("meta")}, RuntimeError, "target is on meta"),
        (binary, {"weight": ONES.T}, RuntimeError, "weight has shape .* does not broadcast"),
        (binary, {"pos_weight": ONES[None]}, RuntimeError, "pos_weight has shape"),
        (binary, {"weight": ONES.clone().requires_grad_()}, RuntimeError, "weight gets no grad"),
        (binary, {"reduction": "all"}, ValueError, "all is not a valid value for reduction"),
        (binary, {"ignore_index": 0.5}, TypeError, "ignore_index must be an int"),
        (hinge_loss, {"target": ONES.bool()}, TypeError, "target must hold −1 and 1"),
        (hinge_loss, {"margin": math.nan}, ValueError, "margin must be finite"),
        (hinge_loss, {"margin": ONES[0, 0]}, TypeError, "margin must be a Python number"),
    ],
)
def test_bad_arguments_are_named(function, change, error, message):
    with pytest.raises(error, match=message):
        function(**{"input": ONES, "target": ONES} | change)


def both(input, target):
    weights = {
        "weight": input.new_ones(input.shape[1]).cumsum(0),
        "pos_weight": input.new_full((), 2),
    }
    return (
        binary(input, target, ignore_index=-1, **weights)
        + binary(input.T, target.T.abs(), reduction="none")[0].sum()
        + hinge_loss(input, target, "sum", margin=0.5)
    )


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled(on, backend):
    target = on(torch.randint(-1, 2, (4, 9)))
    assert_same_when_compiled(
        partial(both, target=target), [on(peaked((4, 9))).requires_grad_()], backend
    )


def test_compiled_once_for_all_shapes(on):
    function = compiled_once(both)
    for shape in [(4, 9), (7, 300)]:
        tensors = on(peaked(shape)), on(torch.randint(-1, 2, shape))
        torch.testing.assert_close(step(function, *tensors), step(both, *tensors))


def test_a_compiled_call_guesses_too(on):
    loss = compiled(binary, "inductor")(on(peaked((4, 9))).requires_grad_(), on(torch.rand(4, 9)))
    assert waiting_guesses()
    loss.backward()
    assert not waiting_guesses()


def test_an_exported_program_keeps_its_derivatives(on):
    tensors = on(peaked((2, 3), torch.float64)), on(torch.rand(2, 3).double())
    program = exported(both, *tensors)
    for tensor in tensors:
        tensor.requires_grad_()
        assert torch.autograd.gradcheck(program, tensors)
    assert torch.autograd.gradgradcheck(program, tensors)


def test_modules_pass_every_option_on_through_copies_and_stored_pickles():
    options = {"weight": ONES[0] * 2, "pos_weight": ONES[0] * 3, "ignore_index": -1}
    modules = BCEWithLogitsLoss(reduction="sum", **options), HingeLoss("none", margin=2)
    stored = (Path(__file__).parents[1] / "data/0.3.0/pointwise_modules.pickle").read_bytes()
    input, target = peaked((2, 3)), torch.tensor([[1, -1, 1], [1, 1, -1]])
    expected = (
        binary(input, target, reduction="sum", **options),
        hinge_loss(input, target, "none", margin=2),
    )
    for others in (
        modules,
        copy.deepcopy(modules),
        *map(pickle.loads, (pickle.dumps(modules), stored)),
    ):
        torch.testing.assert_close(
            [other(input, target) for other in others], expected, rtol=0, atol=0
        )
    torch.nn.BCEWithLogitsLoss(ONES[0].clone(), pos_weight=ONES[0].clone()).load_state_dict(
        modules[0].state_dict()
    )


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_problems_beyond_the_cache(dtype):
    with torch.device("cuda"):
        input = peaked((4099, 2051), dtype)
        check(binary, input, torch.rand_like(input))
        assert "kernel=plain_points" in _C.last_plan()
        check(binary, input, torch.rand_like(input) < 0.5, pos_weight=torch.rand(2051))


@pytest.mark.cuda
@pytest.mark.parametrize("plan", [{}, {"as_if_large": True}], ids=str)
def test_a_graph_replays_on_new_targets_and_upstream_values(plan):
    _C.force_plan(**plan)
    with torch.device("cuda"):
        input, target, upstream = peaked((9, 1000)), torch.zeros(9, 1000), torch.tensor(1.0)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = step(binary, input, target, upstream, ignore_index=-1)
        for value in (1.0, 1.0, 2.0, 2.0):
            target.random_(-1, 2), upstream.fill_(value), graph.replay()
            expected = exact(binary, input, target, upstream, ignore_index=-1)
            for result, wanted in zip(results, expected, strict=True):
                assert_matches(result, wanted, input.dtype)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool], ids=str)
def test_offsets_beyond_32_bits(dtype):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 28 * 2**30:
        pytest.skip("needs 28 GiB of GPU memory")
    input = torch.empty(17_000, 128_256, dtype=torch.bfloat16, device="cuda").normal_(std=3)
    target = torch.empty_like(input, dtype=dtype).random_(2)
    loss, grad = step(binary, input, target, reduction="sum")
    expected = exact(binary, input[-1], target[-1], torch.ones_like(loss), reduction="sum")
    assert_matches(grad[-1], expected[1], input.dtype)
