"""What linear_cross_entropy multiplies, allocates and waits for."""

import contextlib
import itertools
import re
import warnings
from unittest import mock

import pytest
import torch
from linear_oracle import (
    check_linear,
    cut_into,
    gemms,
    layer,
    least_limit,
    on_own_gemm,
    step,
    workspace,
)
from meter import Meter
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from softmax_xent import linear_cross_entropy
from softmax_xent._cross_entropy.linear_op import linear_op
from softmax_xent._cross_entropy.options import Options
from softmax_xent._linear import engine
from softmax_xent._linear import plan as planner
from softmax_xent._linear.layer import Settings
from softmax_xent._linear.tiles import Tiles
from softmax_xent._runtime.rows import MEAN, NONE

MIB = 2**20

pytestmark = pytest.mark.filterwarnings("ignore:memory_limit is")


@pytest.mark.parametrize(
    ("sides", "reduction", "again", "again_if_frozen"),
    [
        ((None, None), "mean", 0, 0),
        ((None, None), "none", 0, 0),
        ((4, None), "mean", 0, 0),
        ((4, None), "none", 3 / 4, 0),
        ((None, 1024), "mean", 1 / 2, 1 / 2),
        ((8, 1024), "none", 3 / 4, 3 / 4),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.usefixtures("either_gemm")
def test_only_needed_gemms_are_made(dtype, sides, reduction, again, again_if_frozen):
    """`again` is the share of the logits that backward makes again: all but the first tile."""
    input, weight, _, labels = layer((16,), 8, 2048, dtype)
    options = {"reduction": reduction, "skip_ignored": False}
    with cut_into(*sides):
        assert gemms(input, weight, labels, **options) == 3 + again
        assert gemms(input.detach(), weight, labels, **options) == 2 + again
        assert gemms(input, weight.detach(), labels, **options) == 2 + again_if_frozen
        assert gemms(input.detach(), weight.detach(), labels, **options) == 1
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert gemms(input, weight, labels, **options) == 1
        with torch.no_grad():
            assert gemms(input, weight, labels, reduction=reduction) == 12 / 16
        if not again:
            assert gemms(input, weight, labels, reduction=reduction) == 3 * 12 / 16


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("soft", [False, True], ids=["labels", "probabilities"])
@pytest.mark.usefixtures("either_gemm")
def test_a_frozen_head_takes_two_gemms_for_any_upstream_gradients(dtype, soft):
    input, weight, bias, labels = layer((512,), 16, 64, dtype)
    target = torch.randn(512, 64).softmax(1).to(dtype) if soft else labels
    plain = {"reduction": "none", "skip_ignored": False}
    others = {"linear_bias": bias.detach(), "weight": torch.rand(64).to(dtype) + 0.5, "z_loss": 0.1}
    others |= {"sample_weight": torch.randn(512), "label_smoothing": 0.1, "logit_scale": 0.7}
    with cut_into(200, None):
        assert gemms(input, weight.detach(), target, **plain) == 2
        for options in plain, {"reduction": "none"}, plain | others:
            check_linear(input, weight.detach(), target, **options)


@pytest.mark.usefixtures("cut")
def test_frozen_arguments_leave_the_other_gradients_right(planned_device):
    *tensors, labels = layer((16,), 6, 15)
    for wanted in list(itertools.product([False, True], repeat=3))[1:]:
        input, weight, bias = (t if w else t.detach() for t, w in zip(tensors, wanted, strict=True))
        check_linear(input, weight, labels, linear_bias=bias)


@pytest.mark.usefixtures("cut")
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_holds_no_tile_and_changes_no_bit(planned_device, use_reentrant):
    input, weight, _, labels = layer((16,), 40, 500)
    with Meter() as meter:
        loss = checkpoint(linear_cross_entropy, input, weight, labels, use_reentrant=use_reentrant)
    assert meter.bytes < 16 * 500
    loss.backward()
    expected = step(input, weight, labels)
    torch.testing.assert_close((input.grad, weight.grad), expected, rtol=0, atol=0)


@pytest.mark.usefixtures("cut")
def test_backward_frees_what_forward_held(planned_device):
    input, weight, _, labels = layer((16,), 40, 500)
    with Meter() as meter:
        loss = linear_cross_entropy(input, weight, labels)
        grads = torch.autograd.grad(loss, (input, weight))
    assert meter.bytes - sum(grad.nbytes for grad in grads) < 16 * 500


def variants(tokens, hidden, classes, dtype):
    input, weight, bias, labels = layer((4, tokens // 4), hidden, classes, dtype)
    weights = torch.rand(labels.shape, requires_grad=True)
    soft = torch.rand(4, classes, tokens // 4).transpose(1, 2).requires_grad_()
    everything = {
        "linear_bias": bias,
        "sample_weight": weights,
        "return_stats": True,
        "z_loss": 0.1,
    }
    *deep, _, deep_labels = layer((tokens,), hidden, classes // 3, dtype, (3,))
    return {
        "plain": ((input, weight, labels), {}),
        "unskipped": ((input[:, :-1], weight, labels[:, 1:].int()), {"skip_ignored": False}),
        "everything": ((input, weight, labels), everything | {"reduction": "none"}),
        "frozen_input": ((input.detach(), weight, labels), {"linear_bias": bias}),
        "frozen_weight": ((input, weight.detach(), labels), {}),
        "soft": ((input, weight, soft.detach().contiguous()), {}),
        "soft_leaves": ((input, weight, soft), {"weight": torch.rand(classes, requires_grad=True)}),
        "wider_weight": ((input, weight.detach().double().requires_grad_(), labels), {}),
        "k_dimensional": ((*deep, deep_labels), {}),
    }


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "autocast"])
@pytest.mark.usefixtures("either_gemm")
def test_the_peak_obeys_the_limit(planned_device, dtype):
    sizes = (2048, 256, 20001) if planned_device == "cuda" else (128, 32, 3001)
    autocast = torch.autocast(planned_device, torch.bfloat16, enabled=dtype == "autocast")
    all_logits = 2 * sizes[0] * sizes[2]
    for name, (arguments, options) in variants(
        *sizes, getattr(torch, dtype.replace("autocast", "float32"))
    ).items():
        for share, mode in itertools.product([0.15, 0.8, 4], [torch.enable_grad, torch.no_grad]):
            with autocast, mode():
                limit = least_limit(*arguments, **options) + int(share * all_logits)
                used = workspace(*arguments, **options, memory_limit=limit)
            assert used <= limit, (name, share, mode)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.usefixtures("either_gemm")
def test_the_least_limit_that_is_taken_will_do(planned_device, dtype):
    for arguments, options in variants(8, 3, 9, dtype).values():
        least = least_limit(*arguments, **options)
        with pytest.raises(ValueError, match=f"memory_limit is {least - 1} bytes"):
            linear_cross_entropy(*arguments, **options, memory_limit=least - 1)
        assert workspace(*arguments, **options, memory_limit=least) <= least
        if dtype == torch.float64:
            check_linear(*arguments, **options, memory_limit=least)


@pytest.mark.parametrize("sizes", [(64, 64, 1000), (1, 8, 50), (600, 256, 20000)], ids=str)
def test_the_limit_that_is_offered_is_worth_using(planned_device, sizes):
    input, weight, _, labels = layer(sizes[:1], *sizes[1:])
    with pytest.raises(ValueError, match="memory_limit is 0 bytes") as error:
        linear_cross_entropy(input, weight, labels, memory_limit=0)
    offered = int(re.search(r"at least (\d+)$", str(error.value))[1])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "memory_limit")
        assert workspace(input, weight, labels, memory_limit=offered) <= offered
    with mock.patch.object(Tiles, "cut", autospec=True, side_effect=Tiles.cut) as spy:
        linear_cross_entropy(input, weight, labels, memory_limit=offered)
    assert spy.call_count <= 8 + sizes[0] * sizes[2] // 256**2
    with pytest.warns(UserWarning, match=f"memory_limit is {offered - 1} .* at least {offered}$"):
        check_linear(input, weight, labels, memory_limit=offered - 1)


@pytest.mark.parametrize(
    "sizes", [(8192, 4096, 128256), (8192, 2304, 256000), (16384, 896, 151936), (16384, 768, 50257)]
)
@pytest.mark.filterwarnings("error")
def test_language_models_take_256_mib_without_a_warning(sizes):
    planner.warn_if_slow(plan(*sizes).sizes, 256 * MIB)


def test_the_workspace_stops_growing_with_the_tokens(planned_device):
    tokens = 8192 if planned_device == "cuda" else 1100
    used = []
    for count in (tokens, 10 * tokens):
        input, weight, _, labels = layer((count,), 8, 32768)
        used.append(workspace(input, weight, labels.clamp(min=0)))
    assert used[1] - used[0] < 64 * 9 * tokens
    assert used[1] < 4 * 32768 * tokens


def plan(
    tokens, hidden, classes, limit=None, own=True, reduction=MEAN, needs=(True, True),
    dtype=torch.bfloat16, gpu_mib=81559,
):  # fmt: skip
    """For a GPU, which it does not need. The default is an H100."""
    with torch.device("meta"):
        input, weight = (torch.empty(rows, hidden, dtype=dtype) for rows in (tokens, classes))
        labels = torch.empty(tokens, dtype=torch.long)
    settings = Settings(dtype, limit, True, Options(1, -100, 0, reduction, True, torch.float32))
    needs = [*needs, *[False] * 7]
    loss = linear_op.loss(settings, (input, weight, None, labels, None, None, None), needs)
    with on_own_gemm(own):
        sizes = engine.sizes_of(loss, needs)
    sizes = sizes._replace(gpu_bytes=gpu_mib * MIB, upcasts=False, pads=True)
    return planner.choose(sizes, tokens, limit)


@pytest.mark.parametrize("gpu_mib", [15360, 24564, 81559], ids=["t4", "24_gb", "h100"])
@pytest.mark.parametrize("reduction", [MEAN, NONE])
@pytest.mark.parametrize(
    "sizes",
    [(4096, 128, 2**20), (8192, 4096, 128256), (8192, 2304, 256000), (65536, 896, 151936)],
    ids=str,
)
def test_the_default_workspace_fits_the_gpu(sizes, reduction, gpu_mib):
    for dtype, own in (torch.float16, False), (torch.bfloat16, True), (torch.float32, False):
        chosen = plan(*sizes, own=own, reduction=reduction, dtype=dtype, gpu_mib=gpu_mib)
        assert planner.workspace(chosen) <= gpu_mib * MIB / 16
        assert min(chosen.rows, chosen.classes) >= 256


@pytest.mark.parametrize("own", [False, True])
def test_choices_for_language_models(own):
    whole = plan(8192, 4096, 128256, own=own)
    assert whole.is_one_tile, "the logits are smaller than a float32 gradient"
    assert not whole.sums_weight_apart
    assert plan(81920, 4096, 128256, own=own).sums_in_forward
    assert plan(16384, 896, 151936, own=own).rows == 4096
    assert plan(16384, 768, 50257, 256 * MIB, own).sums_in_forward, "the float32 gradient fits"
    sliced = plan(8192, 4096, 128256, 256 * MIB, own)
    assert sliced.is_sliced
    assert min(sliced.rows, sliced.classes) >= 2048


@pytest.mark.parametrize("reduction", [MEAN, NONE])
def test_a_larger_limit_buys_time(reduction):
    plans = [
        plan(16384, 1536, 151936, mib * MIB, reduction=reduction) for mib in (256, 1024, 4096, 6144)
    ]
    costs = [planner.cost(each) for each in plans]
    assert costs == sorted(set(costs), reverse=True)
    assert plans[-1].is_one_tile


@pytest.mark.parametrize("reduction", [MEAN, NONE])
@pytest.mark.parametrize("needs", [(), (True,), (True, True)], ids=["no_grad", "frozen", "trained"])
def test_the_planned_workspace_stops_growing_with_the_tokens(needs, reduction):
    few, many = (
        plan(tokens, 1536, 151936, reduction=reduction, needs=needs) for tokens in (16384, 163840)
    )
    most = planner.workspace(plan(16384, 1536, 151936, needs=needs))
    assert planner.workspace(few) <= most
    assert planner.workspace(many) <= most + 128 * 163840


@pytest.mark.cuda
def test_only_a_large_eager_call_waits_for_the_gpu():
    def waits(tokens, **options):
        with torch.device("cuda"):
            input, weight, _, labels = layer((tokens,), 256, 32768, torch.float16)
        step(input, weight, labels, **options)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with (
                contextlib.suppress(pytest.fail.Exception),
                pytest.warns(match="synchroniz") as seen,
            ):
                step(input, weight, labels, **options)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return sum("synchroniz" in str(warning.message) for warning in seen)

    assert waits(8192) == waits(8192, memory_limit=64 * MIB, return_stats=True) == 1
    assert waits(16) == waits(8192, skip_ignored=False, normalizer=3) == 0


@pytest.mark.cuda
@pytest.mark.usefixtures("cut")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_cuda_graph_replays_on_new_labels_and_upstream_gradients(dtype):
    with torch.device("cuda"):
        *leaves, labels = layer((3, 6), 8, 15, dtype)
        upstream = torch.ones(())

    def run(**options):
        input, weight, bias = leaves
        loss = linear_cross_entropy(
            input[:, :-1], weight, labels[:, 1:], linear_bias=bias, **options
        )
        return loss.detach(), *torch.autograd.grad(loss * upstream, leaves)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream):
        captured = run()
    for ignored, value in (0, 0.25), (1, 3.0):
        labels.random_(15)[ignored] = -100
        upstream.fill_(value)
        graph.replay()
        torch.testing.assert_close(captured, run(skip_ignored=False), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("rows", [None, 16])
def test_torchs_flop_counter_sees_every_gemm(either_gemm, dtype, rows):
    input, weight, _, labels = layer((64,), 8, 16_384, dtype)
    with cut_into(rows, None), FlopCounterMode(display=False) as counter:
        step(input, weight, labels, skip_ignored=False)
    assert counter.get_total_flops() == 3 * 2 * len(input) * weight.numel()
