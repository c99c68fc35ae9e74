"""top_log_probs, and its linear form on both GEMMs, against a stable sort in float64."""

import math

import pytest
import torch
from linear_oracle import cut_into, gemms, layer, least_limit, workspace
from log_probs_oracle import exact_top
from oracle import FLOATS, Subclass, X, assert_matches, peaked, plain

from softmax_xent import linear_log_probs, linear_top_log_probs, log_probs, top_log_probs

BF16 = torch.bfloat16
pytestmark = pytest.mark.filterwarnings("ignore:memory_limit is")


def check(logits, k, function=top_log_probs, **options):
    exact, indices = exact_top(logits, k, **options)
    top = function(logits, k, **options)
    assert torch.equal(plain(top.indices), indices)
    assert top.values.dtype == torch.promote_types(logits.dtype, torch.float32)
    assert not top.values.requires_grad
    assert_matches(plain(top.values), exact, logits.dtype)


def through_a_layer(logits, k, **options):
    """Each row of the input selects one row of the logits."""
    return linear_top_log_probs(torch.eye(len(logits), dtype=logits.dtype), logits.T, k, **options)


def in_torch_operations(logits, k, **options):
    return top_log_probs(logits.as_subclass(Subclass), k, **options)


@pytest.fixture(params=[top_log_probs, through_a_layer, in_torch_operations])
def form(request, either_gemm):
    if either_gemm and request.param is not through_a_layer:
        pytest.skip("it takes no GEMM")
    return request.param


def test_a_known_row(planned_device):
    values, indices = top_log_probs(torch.tensor(X[0]), 2, append_rest=True)
    assert values.tolist() == pytest.approx([-0.407606, -1.407606, -2.407606], abs=1e-6)
    assert indices.tolist() == [2, 1]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("classes", [1, 19, 191, 192, 193, 1000, 4099, 50_257])
def test_every_size(device, classes, dtype):
    logits = peaked((5, classes), dtype).requires_grad_()
    for k in {min(k, classes) for k in (1, 3, 64, 1024)}:
        check(logits, k, append_rest=True)
    check(logits, 1, temperature=torch.rand(5) + 0.5, softcap=20.0, logit_scale=0.7)


def test_more_segments_than_are_sorted_at_once(planned_device):
    logits = peaked((2, 400_001), BF16)
    for k in 8, 1024:
        check(logits, k, append_rest=True)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_any_axis_and_strides(planned_device, dim):
    logits = peaked((14, 9, 402))
    for view in (
        logits,
        logits[::2, 1:, 1::2],
        logits.permute(2, 0, 1),
        logits[:1].expand(8, -1, -1),
    ):
        check(view, 4, dim=dim, append_rest=True, temperature=0.7)


def test_equal_logits_give_the_first_ids(form):
    for rows in 1, 7:
        with cut_into(3, None):
            top = form(torch.full((rows, 1000), 2.5, dtype=BF16), 3)
        assert top.indices.tolist() == [[0, 1, 2]] * rows
    check(torch.randint(3, (4, 5000)).to(BF16), 700, form, append_rest=True)


@pytest.mark.parametrize("first", [0, 192, 960], ids=["first_tile", "second", "last_and_partial"])
def test_winners_side_by_side(form, first):
    logits = torch.randn(3, 1000)
    logits[:, first : first + 40] += 9
    check(logits.to(BF16), 40, form, append_rest=True)


@pytest.mark.parametrize("k", [5, 1024])
def test_rows_that_rise_or_fall(planned_device, k):
    rising = torch.linspace(-9, 9, 30_000)
    check(torch.stack([rising, rising.flip(0)]), k, append_rest=True)


def test_a_tiny_rest_and_a_confident_row(form):
    logits = torch.zeros(3, 400, dtype=BF16)
    logits[:, 200] = torch.tensor([30, 200, 9984])
    check(logits, 1, form, append_rest=True)


def test_no_rest(form):
    assert form(torch.tensor(X, dtype=BF16), 3, append_rest=True).values[:, 3].isneginf().all()


@pytest.mark.usefixtures("either_gemm")
@pytest.mark.parametrize("softcap", [None, 5.0])
def test_fewer_finite_logits_than_k(planned_device, softcap):
    logits = torch.full((2, 700), -math.inf, dtype=BF16)
    logits[:, [650, 3]] = torch.tensor([1, 2], dtype=BF16)

    def with_bias(logits, k, **options):
        input, weight = logits.new_zeros(2, 8), logits.new_zeros(700, 8)
        return linear_top_log_probs(input, weight, k, linear_bias=logits[0], **options)

    for function in top_log_probs, in_torch_operations, with_bias:
        for k in 3, 5:
            check(logits, k, function, append_rest=True, softcap=softcap)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("k", [2, 300])
def test_a_nan_spoils_only_its_own_rows_values(planned_device, bad, k):
    logits = peaked((4, 300))
    logits[1, 250], logits[2] = bad, bad
    top = top_log_probs(logits, k, append_rest=True)
    assert top.values.isnan().all(1).tolist() == [False, True, True, False]
    assert all(
        len(set(row)) == k and 0 <= min(row) <= max(row) < 300 for row in top.indices.tolist()
    )


def test_padding_classes_are_not_read(form):
    logits = peaked((3, 256), BF16)
    logits[:, 200:] = math.nan
    check(logits, 200, form, num_classes=200, append_rest=True)


@pytest.mark.usefixtures("either_gemm")
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_the_classes_are_those_of_the_unrounded_logits(planned_device, dtype):
    """These logits lie near −100, where 16 bits would make most of them tie."""
    input, weight = (torch.randint(-16, 17, (rows, 24)).to(dtype) / 32 for rows in (9, 2000))
    input[:, 0], weight[:, 0] = 10, -10
    exact, indices = exact_top(input.double() @ weight.double().T, 64, append_rest=True)
    for operands in (input, weight), (input.as_subclass(Subclass), weight):
        top = linear_top_log_probs(*operands, 64, append_rest=True)
        assert torch.equal(plain(top.indices), indices)
        assert_matches(plain(top.values), exact, dtype)
    with torch.autocast(planned_device, dtype):
        assert torch.equal(linear_top_log_probs(input.float(), weight.float(), 64).indices, indices)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("classes", [19, 1001, 50_257])
def test_a_rows_bits_depend_on_that_row_alone(planned_device, classes, dtype):
    logits = peaked((9, classes), dtype)
    whole = top_log_probs(logits, 8, append_rest=True)
    for row in range(9):  # an odd row length takes these through every alignment
        alone = top_log_probs(logits[row].clone(), 8)
        assert torch.equal(alone.values, whole.values[row, :8])
        assert torch.equal(alone.indices, whole.indices[row])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("softcap", [None, 20.0])
def test_so_they_do_among_enough_rows_to_fill_a_gpu(planned_device, dtype, softcap):
    """From 1024 rows on, the block that selects from a row also sums it."""
    logits = peaked((1030, 25_001 if planned_device == "cuda" else 401), dtype)
    options = {"append_rest": True, "softcap": softcap}
    check(logits, 8, **options)
    whole, some = (top_log_probs(each, 8, **options) for each in (logits, logits[1021:]))
    assert torch.equal(some.values, whole.values[1021:])


def test_so_they_do_on_our_own_gemm(own_gemm):
    input, weight, bias, _ = layer((21,), 40, 1001, BF16)
    options = {"linear_bias": bias, "append_rest": True}
    whole = linear_top_log_probs(input, weight, 8, **options)
    with cut_into(5, None):
        assert torch.equal(linear_top_log_probs(input, weight, 8, **options)[0], whole.values)
    assert torch.equal(linear_top_log_probs(input[17], weight, 8, **options)[0], whole.values[17])


@pytest.mark.usefixtures("either_gemm")
def test_log_probs_at_its_ids_give_the_same_distribution(planned_device):
    input, weight, _, _ = layer((6,), 16, 500, BF16)
    top = linear_top_log_probs(input, weight, 7, append_rest=True)
    torch.testing.assert_close(top.values.exp().sum(1), torch.ones(6))
    again = linear_log_probs(input, weight, top.indices, append_rest=True)
    torch.testing.assert_close(again, top.values)
    logits = input.float() @ weight.float().T
    torch.testing.assert_close(log_probs(logits, top.indices, append_rest=True), top.values)


@pytest.mark.usefixtures("either_gemm")
def test_it_takes_one_gemm_and_holds_one_tile(planned_device):
    rows = 2048 if planned_device == "cuda" else 48
    input, weight = (each.detach() for each in layer((rows,), 16, 13_000, BF16)[:2])

    def values(*arguments, **options):
        return linear_top_log_probs(*arguments, **options).values

    assert gemms(input, weight, 64, function=values) == 1
    least = least_limit(input, weight, 64, function=values)
    for limit in least + rows * 2000, least + rows * 15_000:
        assert workspace(input, weight, 64, function=values, memory_limit=limit) <= limit


@pytest.mark.usefixtures("either_gemm")
@pytest.mark.parametrize("batch", [(0,), (2, 0), ()])
def test_no_rows_and_a_lone_row(planned_device, batch):
    input, weight, _, _ = layer(batch, 8, 5, BF16)
    for top in (
        linear_top_log_probs(input, weight, 2, append_rest=True),
        top_log_probs(input @ weight.T, 2, append_rest=True),
    ):
        assert (top.values.shape, top.indices.shape) == ((*batch, 3), (*batch, 2))


@pytest.mark.parametrize(
    ("k", "options", "kind", "message"),
    [
        (4, {}, ValueError, "k is 4, but there are only 3 classes"),
        (3, {"num_classes": 2}, ValueError, "k is 3, but there are only 2 classes"),
        (0, {}, ValueError, "k must be from 1 to 1024"),
        (1025, {}, ValueError, "k must be from 1 to 1024"),
        (1.0, {}, TypeError, "k must be an int"),
        (1, {"num_classes": 4}, ValueError, "num_classes is 4"),
        (1, {"append_rest": 1}, TypeError, "append_rest must be a bool"),
        (1, {"temperature": 0}, ValueError, "temperature must be positive"),
        (1, {"temperature": torch.zeros(2)}, ValueError, "temperature must be positive"),
    ],
)
def test_bad_arguments(k, options, kind, message):
    for function in top_log_probs, through_a_layer:
        with pytest.raises(kind, match=message):
            function(torch.tensor(X), k, **options)
