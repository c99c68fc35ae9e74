"""linear_cross_entropy under torch.compile and torch.export."""

import inspect
import io
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from compiling import USES_OF_STATS, assert_same_when_compiled, compiled, compiled_once
from linear_oracle import fused, layer, on_own_gemm
from oracle import (
    CONSTANTS,
)
from torch._dynamo.utils import counters

from softmax_xent import (
    _C,
    LinearCrossEntropyLoss,
    linear_cross_entropy,
)
from softmax_xent._cross_entropy.linear_checks import check_arguments
from softmax_xent._cross_entropy.linear_op import linear_op
from softmax_xent._linear import engine

pytestmark = pytest.mark.usefixtures("cut")


@pytest.mark.parametrize("use", USES_OF_STATS)
def test_every_option(on, use):
    *leaves, labels = (on(t.detach()) for t in layer((2, 7), 4, 15))

    def step(input, weight, bias, sample_weight):
        options = {"linear_bias": bias, "sample_weight": sample_weight, "normalizer": 5}
        options |= {"return_stats": True, **CONSTANTS}
        results = linear_cross_entropy(input[:, :-1], weight, labels[:, 1:], **options)
        return USES_OF_STATS[use](*results)

    leaves = [t.requires_grad_() for t in (*leaves, on(torch.rand(6)))]
    assert_same_when_compiled(step, leaves, "aot_eager")


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_our_own_gemm_gives_eager_bits(on, reduction):
    *leaves, labels = (on(t.detach()) for t in layer((12,), 8, 15, torch.bfloat16))
    leaves = [leaf.requires_grad_() for leaf in leaves]
    if labels.is_cuda and not _C.runs_gemm(0):
        pytest.skip("needs an sm_90 GPU, and a build for it")

    def step(input, weight, bias):
        options = {"linear_bias": bias, "reduction": reduction, "skip_ignored": False}
        return linear_cross_entropy(input, weight, labels, **options)

    with on_own_gemm():
        losses = step(*leaves), compiled(step, "aot_eager")(*leaves)
        grads = [torch.autograd.grad(loss.sum(), leaves) for loss in losses]
    torch.testing.assert_close(*zip(losses, grads, strict=True), rtol=0, atol=0)


def test_one_graph_serves_every_shape_with_eager_bits(on):
    function = compiled_once(linear_cross_entropy)
    for tokens, hidden, classes in [(12, 4, 15), (9, 6, 21)]:
        input, weight, _, labels = (on(t.detach()) for t in layer((tokens,), hidden, classes))
        leaves = input.requires_grad_(), weight.requires_grad_()
        with torch.autocast(input.device.type, torch.bfloat16):
            losses = (
                function(*leaves, labels),
                linear_cross_entropy(*leaves, labels, skip_ignored=False),
            )
        grads = [torch.autograd.grad(loss, leaves) for loss in losses]
        torch.testing.assert_close(*zip(losses, grads, strict=True), rtol=0, atol=0)


def test_it_walks_the_tiles_no_more_often_than_eager(on):
    input, weight, _, labels = (on(t.detach()) for t in layer((12,), 4, 15))

    def step(input, weight):
        return linear_cross_entropy(input.sin(), weight, labels, memory_limit=2**24) / 3

    leaves, walks = (input.requires_grad_(), weight.requires_grad_()), []
    for run in step, compiled(step, "inductor"):
        with mock.patch.object(engine, "Tiles", wraps=engine.Tiles) as spy:
            torch.autograd.grad(run(*leaves), leaves)
        walks.append(spy.call_count)
    assert walks[0] == walks[1] > 0


@pytest.mark.parametrize("own_gemm_wanted", [None, False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_backward_reads_only_the_operands_that_it_is_given(on, reduction, own_gemm_wanted):
    """A compiler may reuse an operand's memory after forward, and compute it again."""
    *leaves, labels = (on(t.detach()) for t in layer((12,), 8, 16, torch.bfloat16))
    leaves = [leaf.requires_grad_() for leaf in leaves]
    if own_gemm_wanted and labels.is_cuda and not _C.runs_gemm(0):
        pytest.skip("needs an sm_90 GPU, and a build for it")
    arguments = inspect.signature(linear_cross_entropy).bind(*leaves[:2], labels)
    arguments.apply_defaults()
    arguments.arguments |= {"linear_bias": leaves[2], "reduction": reduction, "skip_ignored": False}
    del arguments.arguments["options"]
    operands, settings = check_arguments(**arguments.arguments)
    needs = [True] * 3 + [False] * 4

    with nullcontext() if own_gemm_wanted is None else on_own_gemm(own_gemm_wanted):
        (loss,) = linear_op(settings, *operands)
        expected = torch.autograd.grad(loss.sum(), leaves)
        with torch.no_grad():
            copies = [t if t is None else t.clone() for t in operands]
            _, state, saved = linear_op.forward(settings, copies, needs, True)
            for copy in copies[:4]:
                copy.fill_(3)
            call = operands, state, saved, needs, [torch.ones_like(loss)]
            grads = linear_op.backward(settings, *call)[:3]
    torch.testing.assert_close(grads, [*expected], rtol=0, atol=0)


def test_a_second_backward_and_a_second_derivative_after_export(on):
    input, _, _, labels = (on(t.detach()) for t in layer((6,), 2, 8, torch.float64))
    module = LinearCrossEntropyLoss(2, 8, dtype=input.dtype, device=input.device, return_stats=True)
    file = io.BytesIO()
    torch.export.save(torch.export.export(module, (input, labels)), file)
    exported = torch.export.load(file).module()

    def function(input):
        return fused(
            input, labels, function=lambda *tensors, **_: exported(*tensors), return_stats=True
        )

    assert torch.autograd.gradcheck(function, input.requires_grad_())
    assert torch.autograd.gradgradcheck(function, input)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_reduce_overhead(dtype):
    torch.compiler.reset()
    counters.clear()
    function = compiled(linear_cross_entropy, "inductor", mode="reduce-overhead")
    for _ in range(4):
        with torch.device("cuda"):
            *leaves, _, labels = layer((12,), 8, 15, dtype)
        losses = (
            function(*leaves, labels),
            linear_cross_entropy(*leaves, labels, skip_ignored=False),
        )
        grads = [torch.autograd.grad(loss, leaves) for loss in losses]
        torch.testing.assert_close(*zip(losses, grads, strict=True))
    assert not counters["inductor"]["cudagraph_skips"]
