"""softmax, log_softmax and logsumexp."""

import math
from functools import partial

import pytest
import torch
from compiling import assert_same_when_compiled, compiled_once, exported, needs_jit_trace
from oracle import FLOATS, Exact, Subclass, assert_matches, assert_near, peaked, softmax_of
from samples import LAYOUTS, SHAPES, op_infos, samples_of

import softmax_xent
from softmax_xent import _C, log_softmax, logsumexp, softmax
from softmax_xent._softmax.op import softmax_op

NAMES = ["softmax", "log_softmax", "logsumexp"]
INF, NAN = math.inf, math.nan


def with_gradient(function, input, *arguments, upstream=None, **options):
    leaf = input.detach().requires_grad_()
    result = function(leaf, *arguments, **options)
    upstream = torch.randn_like(result) if upstream is None else upstream
    return result.detach(), upstream, torch.autograd.grad(result, leaf, upstream)[0]


def check_all(input, dim=1):
    """The first two gradients follow from the rounded result, as torch's do."""
    log_p, _, total, _ = softmax_of(input.double().movedim(dim, -1), 1.0, None)
    log_p = log_p.movedim(-1, dim)

    def expect(actual, value, terms):
        assert actual.dtype == input.dtype
        assert_matches(actual, Exact(value, terms), input.dtype)

    result, upstream, grad = with_gradient(softmax, input, dim)
    expect(result, log_p.exp(), log_p.exp())
    y, g = result.double(), upstream.double()
    mean, size = (y * g).sum(dim, keepdim=True), (y * g.abs()).sum(dim, keepdim=True)
    expect(grad, y * (g - mean), y * (g.abs() + size))
    assert result.is_contiguous()

    result, upstream, grad = with_gradient(log_softmax, input, dim)
    expect(result, log_p, log_p.abs())
    p, g = result.double().exp(), upstream.double()
    expect(grad, g - p * g.sum(dim, keepdim=True), g.abs() + p * g.abs().sum(dim, keepdim=True))

    result, upstream, grad = with_gradient(logsumexp, input, dim)
    expect(result, total.value[..., 0], total.terms[..., 0])
    pull = log_p.exp() * upstream.double().unsqueeze(dim)
    expect(grad, pull, pull.abs())


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shapes(softmax_device, shape):
    for dtype in FLOATS:
        check_all(peaked(shape, dtype))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("lanes", [1, 4, 32, 64, 512])
def test_each_share_of_a_row_in_registers(lanes, dtype):
    """Whole packs and single elements: as many as the threads hold, and just over half that."""
    _C.force_plan(kernel="register_softmax", lanes=lanes)
    for unit, spare in [(16 // dtype.itemsize, 16 // dtype.itemsize), (4, 1)]:
        for units in (1, 2, 4):
            for classes in (
                lanes * unit * units,
                lanes * unit * units // 2 // spare * spare + spare,
            ):
                with torch.device("cuda"):
                    input = peaked((67, classes + (spare == 1)), dtype)[:, :classes]
                    check_all(input)
                    softmax(input, 1)
                assert _C.last_plan().startswith("kernel=register_softmax")


def test_every_loose_end(softmax_device):
    """A CPU row's last vector overlaps the one before, and the max may lie in either."""
    for classes in (*range(3, 35), 63, 65, 4095, 4096):
        input = peaked((4, classes))
        input[0, -1], input[1, -3], input[2, :-1] = 30, 30, -INF
        for dtype in FLOATS:
            check_all(input.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("classes", [64, 8192])
def test_16_bit_floats_are_converted_as_torch_converts_them(softmax_device, classes, dtype):
    """Backward gives y·(g − Σ g·y). With Σ g·y at 0, that rounds each y·g, ties among them."""
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(-1, classes)
    for factor in (1, 0.75):
        result, upstream = -values.abs(), torch.full_like(values, factor)  # the sum skips y < 0
        (grad,) = softmax_op.backward((1, False), [result], None, None, [True], [upstream])
        expected = (result.float() * factor).to(dtype)
        torch.testing.assert_close(grad, expected, rtol=0, atol=0, equal_nan=True)


def test_axes(softmax_device):
    for dim in (0, 1, 2, 3, -1, -4):
        check_all(peaked((5, 18, 3, 70)), dim)
    check_all(peaked((1000,)), 0)


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "rank_9"])
def test_layouts(softmax_device, layout):
    for dtype in (torch.bfloat16, torch.float32):
        check_all(LAYOUTS[layout](partial(peaked, dtype=dtype)))


@pytest.mark.parametrize("shape", [(4, 3, 1), (4, 3000, 1), (4, 9001, 1), (4, 50, 40)], ids=str)
def test_masks_offsets_and_confident_rows(softmax_device, shape):
    input = peaked(shape)
    input[0, :-2] = -INF
    input[1] = 1e8
    input[2] = torch.finfo(input.dtype).min
    input[3], input[3, 1] = -30, 0
    check_all(input.squeeze(2))


@pytest.mark.parametrize("classes", [3, 300, 5000])
@pytest.mark.parametrize("name", NAMES)
def test_infinities_and_nans_give_what_torch_gives(softmax_device, name, classes):
    rows = [[INF, 0, 1], [-INF] * 3, [INF, NAN, 0], [INF, -INF, INF], [NAN] * 3, [0, 1, NAN]]
    input = torch.full((len(rows), classes), -INF)
    input[:, [0, classes // 2, -1]] = torch.tensor(rows)
    for dtype in FLOATS:
        ours = with_gradient(getattr(softmax_xent, name), input.to(dtype), 1)
        theirs = with_gradient(getattr(torch, name), input.to(dtype), 1, upstream=ours[1])
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("dtype", "gap"), [(torch.float32, 87), (torch.float64, 708)], ids=str)
def test_a_probability_is_accurate_down_to_the_normal_range_and_then_zero(dtype, gap):
    input = torch.tensor([0, -gap, -gap - 8], dtype=dtype)
    _, last_kept, flushed = softmax(input, 0).tolist()
    assert last_kept == pytest.approx(math.exp(-gap), rel=1e-5, abs=0)
    assert flushed == 0
    assert log_softmax(input, 0)[2] == -gap - 8


def test_the_largest_float_is_not_taken_for_infinity(softmax_device):
    largest = torch.finfo(torch.float32).max
    input = torch.tensor([largest, 0, largest])
    assert softmax(input, 0).tolist() == [0.5, 0, 0.5]
    assert logsumexp(input, 0) == largest


@pytest.mark.parametrize("name", NAMES)
def test_an_upstream_gradient_in_any_layout(softmax_device, name):
    function, input = getattr(softmax_xent, name), peaked((6, 40, 9))
    upstream = torch.randn_like(function(input, 1))
    turned = upstream.transpose(0, -1).contiguous().transpose(0, -1)
    for view in (turned, upstream[:1].expand_as(upstream), upstream.sum().expand_as(upstream)):
        grads = [
            with_gradient(function, input, 1, upstream=u)[2] for u in (view, view.contiguous())
        ]
        torch.testing.assert_close(*grads)


@pytest.mark.parametrize("function", [softmax, log_softmax])
def test_backward_needs_the_result_and_not_the_input(planned_device, function):
    leaf = peaked((3, 5)).requires_grad_()
    input = leaf * 1
    result = function(input, 1)
    input.zero_()
    (grad,) = torch.autograd.grad(result[:, 0].sum(), leaf, retain_graph=True)
    expected = torch.autograd.grad(getattr(torch, function.__name__)(leaf, 1)[:, 0].sum(), leaf)
    torch.testing.assert_close(grad, expected[0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.mul_(2).sum().backward()


def test_a_summed_log_softmax_is_cross_entropy(planned_device):
    input = torch.tensor([[1.0, 2, 3]], requires_grad=True)
    loss = -log_softmax(input, -1)[0, 2]
    assert_near(loss, 0.407606)
    assert_near(torch.autograd.grad(loss, input)[0], [[0.090031, 0.244728, -0.334759]])


@pytest.mark.parametrize("name", NAMES)
def test_gradcheck(planned_device, name):
    function = partial(getattr(softmax_xent, name), dim=1)
    input = peaked((2, 5, 3), torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(function, input, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, input)


def outcome(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except (TypeError, IndexError, RuntimeError) as error:
        return type(error)


@pytest.mark.parametrize("name", NAMES)
def test_odd_arguments_fare_as_in_torch(planned_device, name):
    matrix = peaked((2, 3))
    inputs = matrix, matrix.half(), matrix.long(), matrix[0, 0], matrix[:0], matrix[:, :0], [1.0]
    inputs += peaked((2,) * 9), matrix.as_subclass(Subclass)
    lasts = [(False,), (True,)] if name == "logsumexp" else [(torch.float64,), (torch.int64,)]
    for input in inputs:
        for dim in (0, 1, -1, 2, -3, 1.0, True, (1,), [0, 1]):
            for last in [(), ("no",), *lasts]:
                ours, theirs = (
                    outcome(getattr(module, name), input, dim, *last)
                    for module in (softmax_xent, torch)
                )
                if isinstance(theirs, type):
                    assert ours is theirs
                else:
                    torch.testing.assert_close(ours, theirs, rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_pytorchs_own_samples(on, name):
    samples = samples_of(op_infos(name), on(0).device.type)
    assert len(samples) > 5
    for sample in samples + [sample.noncontiguous() for sample in samples]:
        arguments = sample.input, *sample.args
        ours = with_gradient(getattr(softmax_xent, name), *arguments, **sample.kwargs)
        theirs = with_gradient(getattr(torch, name), *arguments, upstream=ours[1], **sample.kwargs)
        torch.testing.assert_close(ours, theirs, equal_nan=True)
        if sample.input.dtype == torch.float64 and sample.input.dim() and sample.input.numel():
            check_all(sample.input.float(), 0)


@pytest.mark.parametrize("name", NAMES)
def test_autocast_gives_torchs_dtype(planned_device, name):
    input = peaked((4, 9), torch.bfloat16)
    with torch.autocast(planned_device, torch.bfloat16):
        ours = with_gradient(getattr(softmax_xent, name), input, 1)
        theirs = with_gradient(getattr(torch, name), input, 1, upstream=ours[1])
    torch.testing.assert_close(ours, theirs, rtol=0.02, atol=0.02)


def all_three(input):
    return (softmax(input, 1) * input).sum() + log_softmax(input, -1)[0].sum() * (
        logsumexp(input.mT, 0, keepdim=True).cos().sum()
    )


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled(on, backend):
    assert_same_when_compiled(
        all_three, [on(peaked((4, 9, 5), torch.float64)).requires_grad_()], backend
    )


def test_compiled_once_for_all_shapes(on):
    function = compiled_once(all_three)
    for shape in [(4, 9), (7, 300)]:
        input = on(peaked(shape, torch.float64))
        ours = with_gradient(function, input)
        torch.testing.assert_close(ours, with_gradient(all_three, input, upstream=ours[1]))


@needs_jit_trace
def test_a_jit_trace_holds_only_torchs_operators(on):
    traced, input = torch.jit.trace(all_three, on(peaked((2, 4)))), on(peaked((3, 5)))
    torch.testing.assert_close(traced(input), all_three(input))
    assert not any("softmax_xent" in node.kind() for node in traced.graph.nodes())


def test_an_exported_program_keeps_its_derivatives(on):
    input = on(peaked((2, 4), torch.float64))
    program = exported(all_three, input)
    assert torch.autograd.gradcheck(program, input.requires_grad_(), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(program, input)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("inner", [(), (96,), (3,)], ids=["rows", "columns", "few_columns"])
@pytest.mark.parametrize("classes", [2, 129, 512, 4096, 40_001, 262_144])
def test_plans_for_problems_beyond_the_cache(classes, inner, dtype):
    batch = _C.CACHED_BYTES // (dtype.itemsize * classes * math.prod(inner)) + 1
    with torch.device("cuda"):
        check_all(peaked((batch, classes, *inner), dtype))
    assert "profile=softmax" in _C.last_plan()


@pytest.mark.cuda
@pytest.mark.parametrize("row", [(256,), (77,), (50_257,), (19, 4096)], ids=str)
def test_offsets_beyond_32_bits(row):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 28 * 2**30:
        pytest.skip("needs 28 GiB of GPU memory")
    shape = 2**32 // math.prod(row) + 5, *row
    input = torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(std=3)
    result, _, grad = with_gradient(log_softmax, input, 1, upstream=input)
    log_p, p, g = (
        input[-3:].double().log_softmax(1),
        result[-3:].double().exp(),
        input[-3:].double(),
    )
    assert_matches(result[-3:], Exact(log_p, log_p.abs()), input.dtype)
    terms = g.abs() + p * g.abs().sum(1, keepdim=True)
    assert_matches(grad[-3:], Exact(g - p * g.sum(1, keepdim=True), terms), input.dtype)
    del input, result, grad, _
    torch.cuda.empty_cache()
