"""cuBLAS drops the last terms of some summed axes, so it must be given only safe ones."""

from unittest import mock

import pytest
import torch
from linear_oracle import cut_into, layer

from softmax_xent import linear_cross_entropy, linear_distillation_loss, linear_log_probs
from softmax_xent._linear import cublas

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
# Tokens, hidden size and classes. cuBLAS has lost terms at each of the large sizes.
SHAPES = [
    (2561, 64, 512), (4097, 128, 1023), (4097, 248, 384), (8963, 64, 130), (13_185, 256, 2048),
    (83_264, 8, 8), (256, 256, 55_304), (40, 24, 11_528), (8, 16, 83_264), (40, 11_528, 64),
    (90_112, 8, 8), (8, 8, 106_240), (24, 95_488, 8),
]  # fmt: skip


def with_only_the_last_terms(tokens, hidden, classes, dtype):
    """The last token has the last class, and only the last hidden unit gives a logit."""
    input, weight = torch.zeros(tokens, hidden), torch.zeros(classes, hidden)
    input[-1, -1], weight[-1, -1], weight[0, -1] = 1, 1, 3
    labels = torch.zeros(tokens, dtype=torch.int64).index_fill(
        0, torch.tensor(tokens - 1), classes - 1
    )
    bias = torch.zeros(classes)
    return [t.to(dtype).requires_grad_() for t in (input, weight, bias)], labels


FUNCTIONS = {
    "sum": lambda x, w, b, y: linear_cross_entropy(
        x,
        w,
        y,
        linear_bias=b,
        reduction="sum",
        loss_dtype=torch.promote_types(x.dtype, torch.float32),
    ),
    "log_probs": lambda x, w, b, y: linear_log_probs(x, w, y, linear_bias=b)[-1],
    "distillation": lambda x, w, b, y: linear_distillation_loss(
        x, w, x, 3 * w, linear_bias=b, reduction="sum"
    ),
}


@HALVES
@pytest.mark.parametrize(
    "planned_device", [pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_last_token_class_and_hidden_unit_count(name, shape, dtype, either_gemm):
    leaves, labels = with_only_the_last_terms(*shape, dtype)
    outcomes = []
    for tensors in leaves, [leaf.detach().double().requires_grad_() for leaf in leaves]:
        result = FUNCTIONS[name](*tensors, labels)
        of_input, of_weight, of_bias = torch.autograd.grad(result * 2**-2, tensors)
        outcomes.append([result, of_input[-1, -1], of_weight[-1, -1], of_bias[-1]])
    torch.testing.assert_close(*outcomes, rtol=0.02, atol=0, check_dtype=False)


@pytest.mark.cuda
@HALVES
@pytest.mark.parametrize("sides", [(8, 8), (8, 64), (40, 24), (384, 248)], ids=str)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_sweep_of_lengths(sides, is_transposed, dtype):
    """A float32 result counts the terms, and so does a padded axis."""
    lengths = [
        *range(1, 2700, 32),
        *range(2561, 14_000, 128),
        *range(11_528, 66_000, 1152),
        *range(83_264, 360_000, 4160),
        *(90_112, 95_488, 106_240, 222_976, 280_832),
    ]
    longest = cublas.safe_length(max(lengths))
    left = torch.ones(
        (longest, sides[0])[:: 1 if is_transposed else -1], dtype=dtype, device="cuda"
    )
    left, right = left.T if is_transposed else left, left.new_ones(longest, sides[1])
    lengths += map(cublas.safe_length, lengths.copy())
    results = left.new_empty(len(lengths), *sides, dtype=torch.float32)
    for result, length in zip(results, lengths, strict=True):
        cublas.multiply(result, left[:, :length], right[:length])
    assert results.flatten(1).amin(1).tolist() == lengths


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("added", ["nothing", "out", "bias"])
@pytest.mark.cuda
def test_a_long_axis_with_a_small_result_is_rounded_once(out_dtype, added):
    left = torch.zeros(8, 222_976, dtype=torch.bfloat16, device="cuda")
    left[:, 0], left[:, 1], left[:, 70_000], left[:, -1] = 1024, 1, -1024, 2
    out = torch.full((8, 8), 4 if added == "out" else torch.nan, dtype=out_dtype, device="cuda")
    bias = left.new_full((8,), 4) if added == "bias" else None
    cublas.multiply(out, left, left.new_ones(222_976, 8), added == "out", bias)
    assert out.unique().tolist() == [3 if added == "nothing" else 7]


@pytest.mark.parametrize("rows", [None, 2100])
def test_every_gemm_sums_over_a_safe_length(own_gemm, rows):
    for tokens, classes in (4301, 9), (9, 4301):
        input, weight, bias, labels = layer((tokens,), 8, classes, torch.bfloat16)
        with (
            mock.patch.object(torch, "addmm", wraps=torch.addmm) as spy,
            cut_into(rows, None),
        ):
            loss = linear_cross_entropy(input, weight, labels, linear_bias=bias)
            torch.autograd.grad(loss, (input, weight, bias))
        lengths = [len(call.args[2]) for call in spy.call_args_list]
        assert max(lengths) > 2048
        assert lengths == [cublas.safe_length(length) for length in lengths]
