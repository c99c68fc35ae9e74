"""A row's log-probabilities have the same bits in any batch, with a gradient or without."""

import pytest
import torch
from linear_oracle import cut_into, layer
from log_probs_oracle import ids_for
from oracle import FLOATS, peaked

from softmax_xent import _C, linear_log_probs, log_probs

# Every size of team from one thread to the widest, with aligned rows and others.
CLASSES = [2, 19, 64, 129, 300, 1000, 2049, 4096, 20_001, 50_257, 128_256, 262_145]
OPTIONS = [{}, {"temperature": 0.7, "softcap": 30.0}]


def assert_same(actual, expected):
    torch.testing.assert_close(actual.detach(), expected, rtol=0, atol=0)


def assert_rows_stand_alone(input, target, **options):
    with torch.no_grad():
        expected, stats = log_probs(input, target, return_stats=True, **options)
    assert_same(log_probs(input, target, **options), expected)
    assert_same(log_probs(input.detach().requires_grad_(), target, **options), expected)
    assert_same(log_probs(input.flip(0), target.flip(0), **options).flip(0), expected)
    assert_same(log_probs(input.T.contiguous().T, target, **options), expected)
    for row in range(min(len(input), 9)):  # an odd row length takes these through every alignment
        alone, own = log_probs(input[row].clone(), target[row], return_stats=True, **options)
        assert_same(alone, expected[row])
        assert_same(own.entropy, stats.entropy[row])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("classes", CLASSES)
def test_on_logits(planned_device, classes, dtype):
    input = peaked((9, classes), dtype)
    for options, count in zip(OPTIONS * 2, [None, None, 3, 3], strict=True):
        assert_rows_stand_alone(input, ids_for(input, count), **options)


def test_in_every_kernel(device):
    for classes in 19, 4099:
        input = peaked((9, classes), torch.bfloat16)
        assert_rows_stand_alone(input, ids_for(input))


@pytest.mark.parametrize("classes", [3, 33, 1001, pytest.param(20_001, marks=pytest.mark.cuda)])
def test_from_one_row_to_a_hundred_thousand(planned_device, classes):
    if planned_device == "cpu" and classes > 1001:
        pytest.skip("too large for the CPU")
    few = peaked((125, classes), torch.bfloat16)
    input, target = few.repeat(800, 1), ids_for(few).repeat(800)
    expected = log_probs(input, target)
    assert_same(expected, expected[:125].repeat(800))
    for rows in 1, 2, 31, 132, 513, 4097, 20_000:
        assert_same(log_probs(input[-rows:], target[-rows:]), expected[-rows:])


def test_a_learnt_temperature(planned_device):
    input, temperature = peaked((9, 5001), torch.bfloat16), torch.rand(9) + 0.5
    target = ids_for(input)
    expected = log_probs(input, target, temperature=temperature)
    assert_same(log_probs(input, target, temperature=temperature.requires_grad_()), expected)
    assert_same(log_probs(input[3], target[3], temperature=temperature[3]), expected[3])


@pytest.mark.parametrize("count", [None, 3])
@pytest.mark.parametrize("options", OPTIONS, ids=["plain", "capped"])
def test_on_our_own_gemm(own_gemm, count, options):
    rows, hidden = (300, 200) if own_gemm == "cuda" else (6, 8)
    input, weight, bias, _ = layer((rows,), hidden, 2 * _C.GEMM_GROUP_CLASSES + 777, torch.bfloat16)
    target = ids_for(input @ weight.T, count)

    def run(rows=slice(None), head=weight, **more):
        return linear_log_probs(
            input[rows], head, target[rows], linear_bias=bias, **options, **more
        )

    with torch.no_grad():
        expected = run()
        for part in 0, slice(2, 3), slice(3, None), torch.randperm(rows):
            assert_same(run(part), expected[part])
    assert_same(run(), expected)
    assert_same(run(head=weight.detach()), expected)
    assert_same(run(return_stats=True)[0], expected)
    for sides in (4, None), (None, _C.GEMM_GROUP_CLASSES), (5, 2 * _C.GEMM_GROUP_CLASSES):
        with cut_into(*sides):
            assert_same(run(), expected)


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:memory_limit is")
@pytest.mark.parametrize("classes", [1001, 50_257])
def test_on_our_own_gemm_from_one_row_to_a_hundred_thousand(classes):
    if not _C.runs_gemm(torch.cuda.current_device()):
        pytest.skip("needs an sm_90 GPU, and a build for it")
    with torch.device("cuda"):
        input, weight, _, target = layer((100_000,), 256, classes, torch.bfloat16)
    with torch.no_grad():
        expected = linear_log_probs(input, weight, target)
    for rows in 1, 7, 129, 4097, 100_000:
        for limit in None, 64 << 20:
            result = linear_log_probs(input[-rows:], weight, target[-rows:], memory_limit=limit)
            assert_same(result, expected[-rows:])
