"""Our own GEMM: every option, its edges and its guard. The CPU runs its steps in plain loops."""

import itertools
import math
from unittest import mock

import pytest
import torch
from linear_oracle import (
    check_linear,
    cut_into,
    error,
    fused,
    in_float64,
    layer,
    leaves_of,
    noting_own_gemm,
    unfused,
)
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from softmax_xent import _C, LinearCrossEntropyLoss, check_labels, linear_cross_entropy
from softmax_xent._linear import engine

pytestmark = pytest.mark.usefixtures("own_gemm")

BF16 = torch.bfloat16
ROWS, CLASSES = 72, 400  # three of the kernel's tiles of classes, of which the last is not full
SIDES = {"whole": (None, None), "rows": (32, None), "classes": (None, 200), "both": (32, 200)}


@pytest.fixture(params=SIDES)
def tiles(request):
    with cut_into(*SIDES[request.param]):
        yield


def gradients(*arguments, **options):
    results = fused(*arguments, loss_dtype=torch.float32, **options)
    total = sum(result.sum() for result in results)
    return *results, *torch.autograd.grad(total, leaves_of(arguments, options))


def assert_elements_are_right(input, weight, labels, linear_bias=None, frozen=False, **options):
    """Judges each row's loss and each element of the gradients, which a norm would hide.

    Each term that an element adds up is rounded four times at most: as an exponential, through
    the label's entry in the row's scale, in the scaled input, and in the result.
    """
    bias = torch.zeros_like(weight[:, 0]) if linear_bias is None else linear_bias
    leaves = [input, *(tensor.detach().requires_grad_(not frozen) for tensor in (weight, bias))]
    options |= {"reduction": "none"}
    losses, *grads = gradients(*leaves[:2], labels, linear_bias=leaves[2], **options)
    input, weight, bias = (leaf.detach().double() for leaf in leaves)
    logits = functional.linear(input, weight, bias).requires_grad_()
    (exact,) = unfused(logits, torch.eye(len(weight)).double(), labels, **options)
    # On the CPU, scalar and vector code may round a cap's tanh differently.
    least = 1e-7 if "softcap" in options and losses.is_cpu else 1e-15
    torch.testing.assert_close(losses.double(), exact, rtol=1e-3, atol=least)

    (terms,) = torch.autograd.grad(exact.sum(), logits)
    sizes = terms.abs() + options.get("label_smoothing", 0) / len(weight)
    expected = terms @ weight, terms.T @ input, terms.sum(0)
    bounds = sizes @ weight.abs(), sizes.T @ input.abs(), sizes.sum(0)
    roundings = 3, 4, 3  # only the weight's gradient has a scaled input
    for grad, wanted, bound, count in zip(grads, expected, bounds, roundings, strict=not frozen):
        assert ((grad - wanted).abs() <= count * 2**-8 * bound + 1e-15).all()


def test_which_calls_take_it(own_gemm):
    input, weight, _, labels = layer((6,), 8, 10, BF16)
    *deep, _, deep_labels = layer((6,), 8, 10, BF16, (2,))
    with noting_own_gemm() as answers:
        linear_cross_entropy(input, weight, labels)
        LinearCrossEntropyLoss(8, 10, dtype=BF16)(input, labels)
        with torch.autocast(own_gemm, BF16):
            linear_cross_entropy(input.float(), weight.float(), labels)
    assert answers == [True] * 3
    with noting_own_gemm() as answers:
        linear_cross_entropy(input.half(), weight.half(), labels)
        linear_cross_entropy(input, weight.float(), labels)
        linear_cross_entropy(input, weight, torch.rand(6, 10))
        linear_cross_entropy(input, weight, labels, label_smoothing=0.1, softcap=30.0)
        linear_cross_entropy(*deep, deep_labels)
    assert answers == [False] * 5


OPTIONS = {
    "plain": {},
    "unskipped": {"skip_ignored": False},
    "scaled": {"logit_scale": 0.7, "z_loss": 0.01},
    "capped": {"softcap": 5.0, "logit_scale": 1.5, "z_loss": 0.01},
    "large_cap": {"softcap": 100.0},
    "smoothed": {"label_smoothing": 0.1, "logit_scale": 0.7},
    "stats": {"return_stats": True, "logit_scale": 0.7},
    "capped_stats": {"return_stats": True, "softcap": 5.0},
    "smoothed_stats": {"return_stats": True, "label_smoothing": 0.1, "z_loss": 0.01},
}


@pytest.mark.usefixtures("tiles")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("name", OPTIONS)
def test_every_option(name, reduction):
    input, linear_weight, bias, labels = layer((2, ROWS // 2), 40, CLASSES, BF16)
    options = OPTIONS[name] | {"reduction": reduction}
    check_linear(input, linear_weight, labels, **options)
    check_linear(input, linear_weight.detach(), labels, through_stats=False, **options)
    options |= {"linear_bias": bias, "weight": torch.rand(CLASSES) + 0.5}
    options |= {"sample_weight": torch.randn(labels.shape, requires_grad=True)}
    options |= {"normalizer": 7} if reduction == "mean" else {}
    for through_stats in {False, "return_stats" in options}:
        check_linear(input, linear_weight, labels, through_stats=through_stats, **options)


@pytest.mark.usefixtures("tiles")
@pytest.mark.parametrize("spread", [0.01, 1, 4])
@pytest.mark.parametrize("stat", ["logsumexp", "entropy"])
def test_a_gradient_through_one_stat_alone(stat, spread):
    """On flat logits all rows of a gradient are alike, so it takes many columns to average out."""
    input, weight, _, labels = layer((ROWS,), 400, CLASSES, BF16)
    weight = (weight.detach() * spread).requires_grad_()
    place = 1 + (stat == "entropy")

    def grads(function, *leaves):
        result = function(*leaves, labels, return_stats=True)[place]
        return torch.autograd.grad(result.sum(), leaves)

    exact = grads(unfused, in_float64(input), in_float64(weight))
    for our, their, wanted in zip(
        grads(fused, input, weight), grads(unfused, input, weight), exact, strict=True
    ):
        assert error(our, wanted) <= max(3e-3, 1.1 * error(their, wanted))


@pytest.mark.usefixtures("tiles")
@pytest.mark.parametrize("spread", [0.02, 0.2, 0.8])
@pytest.mark.parametrize("upstream", [0, 1e-3])
@pytest.mark.parametrize("flat_rows", [slice(None), slice(40, 43)], ids=["all", "some"])
def test_the_entropys_gradient_on_flat_rows(flat_rows, upstream, spread):
    """The loss has an upstream gradient, but a tiny one, as where GRPO's advantages are 0."""
    input, weight, _, labels = layer((ROWS,), 400, CLASSES, BF16)
    input.detach()[flat_rows] *= spread / 3

    def grads(function, *leaves):
        loss, _, entropy = function(*leaves, labels, reduction="none", return_stats=True)
        return torch.autograd.grad((upstream * loss + entropy).sum(), leaves)

    ours, exact = grads(fused, input, weight), grads(unfused, in_float64(input), in_float64(weight))
    assert all(error(*pair) <= 3.5e-3 for pair in zip(ours, exact, strict=True))
    assert all(error(*rows) <= 6e-3 for rows in zip(ours[0], exact[0], strict=True))


@pytest.mark.usefixtures("tiles")
def test_upstream_gradients_that_cancel_in_all_but_the_label():
    """The loss less the logsumexp is minus the label's logit."""
    input, weight, _, labels = layer((ROWS,), 40, CLASSES, BF16)
    labels = labels.clamp(min=0)
    loss, logsumexp, _ = fused(input, weight, labels, reduction="none", return_stats=True)
    (grad,) = torch.autograd.grad((loss - logsumexp).sum(), input)
    torch.testing.assert_close(grad, -weight[labels], rtol=2**-7, atol=1e-6)


@pytest.mark.usefixtures("tiles")
@pytest.mark.parametrize("softcap", [None, 30.0])
def test_the_argmax_is_the_first_of_the_largest(softcap):
    input = torch.randint(-2, 3, (ROWS, 8)).to(BF16)
    weight, labels = torch.randint(-1, 2, (CLASSES, 8)).to(BF16), torch.randint(CLASSES, (ROWS,))
    logits = input.float() @ weight.float().T
    first = torch.where(logits == logits.amax(1, True), torch.arange(CLASSES), CLASSES).amin(1)
    labels[::3], labels[1] = first[::3], -100
    _, stats = linear_cross_entropy(input, weight, labels, softcap=softcap, return_stats=True)
    assert torch.equal(stats.argmax, first.where(labels >= 0, -1))


@pytest.mark.usefixtures("tiles")
def test_frozen_operands():
    *tensors, labels = layer((ROWS,), 40, CLASSES, BF16)
    for wanted in list(itertools.product([False, True], repeat=3))[1:]:
        input, weight, bias = (t if w else t.detach() for t, w in zip(tensors, wanted, strict=True))
        for reduction in "mean", "none":
            check_linear(input, weight, labels, linear_bias=bias, reduction=reduction)


def around(*sizes):
    return [size + step for size in sizes for step in (-1, 0, 1)]


# A warp stores 16 rows by 64 classes, a wgmma has 64 rows, a block 128 and a cluster 256. A block
# loads 96 of a tile's 192 classes. A step is 64 deep, and the pipeline holds four.
EDGES = [
    *((rows, 24, 200) for rows in [1, *around(8, 16, 64, 128, 256)]),
    *((40, hidden, 200) for hidden in [1, *around(8, 64, 256), 328]),
    *((40, 24, classes) for classes in [1, 2, *around(8, 64, 96, 192, 384, 1024)]),
]


@pytest.mark.parametrize(("rows", "hidden", "classes"), EDGES)
def test_tile_edges(rows, hidden, classes):
    input, weight, bias, labels = layer((rows,), hidden, classes, BF16)
    labels[::4], labels[2::4] = classes - 1, 0
    for options in {}, {"softcap": 5.0}, {"label_smoothing": 0.1}:
        assert_elements_are_right(input, weight, labels, bias, skip_ignored=False, **options)


@pytest.mark.usefixtures("tiles")
def test_views_of_every_argument():
    input, weight, bias, labels = layer((2, ROWS // 2 + 1), 81, 2 * CLASSES, BF16)
    labels = (labels // 2).where(labels >= 0, -100)[:, 1:].int()
    shifted = weight.flatten()[1 : 1 + 40 * CLASSES].view(CLASSES, 40)  # not on 16 bytes
    for linear_weight in weight[::2, :80:2], weight[:CLASSES, :40].T.contiguous().T, shifted:
        check_linear(input[:, :-1, 1::2], linear_weight, labels, linear_bias=bias[::2])
    unaligned = input.flatten()[3 : 3 + 40 * ROWS].view(2, -1, 40)
    check_linear(unaligned, shifted, labels, skip_ignored=False)


@pytest.mark.usefixtures("tiles")
@pytest.mark.parametrize("spread", [0.01, 1, 5])
@pytest.mark.parametrize("offset", [0, -100])
def test_each_rows_loss_and_gradient(spread, offset):
    """A trained model's logits may all lie far from 0, where bfloat16 would round them by 0.25."""
    input, weight, bias, labels = layer((ROWS,), 40, CLASSES, BF16)
    weight = (weight.detach() * spread).requires_grad_()
    labels[::3] = (input @ weight.T).argmax(1)[::3]
    assert_elements_are_right(input, weight, labels, linear_bias=bias.detach() + offset)


@pytest.mark.parametrize("options", [{}, {"softcap": 50.0}, {"return_stats": True}], ids=str)
def test_a_confident_row(options):
    input = torch.tensor([[20.0, 0, 0]], dtype=BF16, requires_grad=True)
    call = input, torch.eye(3, dtype=BF16), torch.tensor([0])
    loss = fused(*call, loss_dtype=torch.float32, **options)[0]
    capped = 50 * math.tanh(20 / 50)
    expected = 2 * math.exp(-capped) if "softcap" in options else 4.1223e-9
    assert loss.item() == pytest.approx(expected, rel=1e-3)
    assert torch.autograd.grad(loss, input)[0][0, 1].item() == pytest.approx(expected / 2, rel=1e-2)


def hopeless_layer(rows, gaps):
    """Class 300 leads the other logits by `gaps[row]` in the rows that are listed."""
    input, weight, _, labels = layer((rows,), 40, CLASSES, BF16)
    with torch.no_grad():
        input[:, 0], weight[:, 0], weight[300, 0] = 0, 0, 1
        for row, gap in gaps.items():
            input[row, 0], labels[row] = gap, 7 + row % 2 * 250
    return input, weight, labels


@pytest.mark.usefixtures("tiles")
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"softcap": 60.0}], ids=str)
def test_a_hopeless_label(options):
    input, weight, labels = hopeless_layer(ROWS, {0: 100, 3: 200, 40: 1e4, 41: 30, 71: 40})
    assert_elements_are_right(input, weight, labels, **options)
    assert_elements_are_right(input, weight, labels, frozen=True, **options)


@pytest.mark.parametrize(
    "options",
    [{"softcap": 1e39}, {"softcap": 1e-3}, {"logit_scale": 1e-20}, {"logit_scale": 1e4}],
    ids=str,
)
def test_extreme_scales_and_caps(options):
    input = torch.randint(-2, 3, (ROWS, 8)).to(BF16).requires_grad_()  # so the logits are exact
    weight = torch.randint(-1, 2, (CLASSES, 8)).to(BF16).requires_grad_()
    labels = torch.randint(CLASSES, (ROWS,))
    check_linear(input, weight, labels, reduction="none", **options)


@pytest.mark.usefixtures("tiles")
def test_masked_classes():
    input, weight, bias, labels = layer((ROWS,), 40, CLASSES, BF16)
    bias.detach()[:250] = -math.inf  # a whole tile, and the class that guesses a row's max
    labels = labels.where(labels < 0, labels % 150 + 250)
    check_linear(input, weight, labels, linear_bias=bias)
    check_linear(input, weight, labels, linear_bias=bias, softcap=5.0)
    labels[0] = 3
    losses, *grads = gradients(input, weight, labels, linear_bias=bias, reduction="none")
    assert losses[0] == math.inf
    assert all(tensor.isfinite().all() for tensor in (losses[1:], *grads))
    assert grads[2][3] == -1


@pytest.mark.usefixtures("tiles")
@pytest.mark.parametrize("name", ["plain", "smoothed_stats", "capped_stats"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_nan_in_an_ignored_row(name, reduction):
    input, weight, bias, labels = layer((ROWS,), 40, CLASSES, BF16)
    options = OPTIONS[name] | {"linear_bias": bias, "reduction": reduction, "skip_ignored": False}
    expected = gradients(input, weight, labels, **options)
    input.detach()[labels < 0] = math.nan
    torch.testing.assert_close(
        gradients(input, weight, labels, **options), expected, rtol=0, atol=0
    )


@pytest.mark.usefixtures("tiles")
def test_nan_in_a_row_that_counts_is_not_lost():
    input, weight, _, labels = layer((ROWS,), 40, CLASSES, BF16)
    input.detach()[2, 5] = math.nan
    losses, grad_input, grad_weight = gradients(input, weight, labels, reduction="none")
    assert losses.isnan().nonzero().tolist() == [[2]]
    assert grad_input.isnan().any(1).nonzero().tolist() == [[2]]
    assert grad_weight.isnan().all()


@pytest.mark.usefixtures("tiles")
@pytest.mark.parametrize("label", [CLASSES, -1, 2**40])
@pytest.mark.parametrize("skip_ignored", [False, True])
def test_a_label_out_of_range(own_gemm, label, skip_ignored):
    input, weight, _, labels = layer((ROWS,), 40, CLASSES, BF16)
    labels[50], results = label, []

    def run():
        results.extend(gradients(input, weight, labels, skip_ignored=skip_ignored))
        check_labels()

    with pytest.raises(IndexError, match=rf"Target {label} .*position 50\b.* {CLASSES} classes"):
        run()
    if own_gemm == "cuda":
        assert results[0].isnan()
        assert not results[1][50].any()


@pytest.mark.usefixtures("tiles")
@pytest.mark.parametrize("name", ["plain", "smoothed", "stats", "capped_stats"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_bits_do_not_depend_on_what_forward_kept(name, reduction):
    input, weight, labels = hopeless_layer(ROWS, {3: 200})
    options = OPTIONS[name] | {"reduction": reduction}

    def total(*leaves):
        return sum(result.sum() for result in fused(*leaves, labels, **options))

    loss, leaves = total(input, weight), (input, weight)
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    for other in loss, checkpoint(total, *leaves, use_reentrant=False):
        assert torch.equal(other, loss)
        torch.testing.assert_close(torch.autograd.grad(other, leaves), first, rtol=0, atol=0)
    with torch.no_grad():
        assert torch.equal(total(*leaves), loss)


@pytest.mark.usefixtures("tiles")
def test_the_guess_that_no_row_is_skipped_changes_no_bit():
    input, weight, _, many_ignored = layer((ROWS,), 40, CLASSES, BF16)
    one_ignored = many_ignored.clamp(min=0).index_fill(0, torch.tensor(5), -100)
    expected = {labels: gradients(input, weight, labels) for labels in (one_ignored, many_ignored)}
    passes = []
    for labels in ([one_ignored] * 4 + [many_ignored]) * 2:
        with mock.patch.object(engine, "forward", wraps=engine.forward) as spy:
            ours = gradients(input, weight, labels)
        torch.testing.assert_close(ours, expected[labels], rtol=0, atol=0)
        passes.append(spy.call_count)
    assert passes == [1] * 4 + [2] + [1] * 5, "after a wrong guess, a short run is not enough"


@pytest.mark.usefixtures("tiles")
@pytest.mark.parametrize("smoothing", [0.1, 1.0])
def test_smoothing_where_weights_and_states_share_a_direction(smoothing):
    """Its share of each gradient is then large, and nearly cancels the softmax's."""
    input, weight, bias, labels = layer((ROWS,), 40, CLASSES, BF16)
    input.detach()[:, 0], weight.detach()[:, 1] = 8, 4
    assert_elements_are_right(input, weight, labels, bias, label_smoothing=smoothing)


def needs_gpu(device):
    if device != "cuda":
        pytest.skip("tests the kernel itself")


@pytest.mark.parametrize("name", OPTIONS)
def test_any_grid_gives_the_same_bits(own_gemm, name):
    """Nine tiles of rows are more than one group, and five steps do not divide the stages."""
    needs_gpu(own_gemm)
    input, weight, bias, labels = layer((2100,), 320, 3001, BF16)
    options = OPTIONS[name] | {"linear_bias": bias, "skip_ignored": False}
    check_linear(input, weight, labels, **options)
    expected = gradients(input, weight, labels, **options)
    for clusters in None, 1, 7:
        _C.force_plan(max_clusters=clusters)
        ours = gradients(input, weight, labels, **options)
        torch.testing.assert_close(ours, expected, rtol=0, atol=0)
    assert "tile=128x192 stages=4 cluster=2 clusters=7 group=8" in _C.last_gemm_plan()


@pytest.mark.parametrize("hidden", [8, 64, 72, 328])
def test_many_short_tiles_while_another_stream_is_busy(own_gemm, hidden):
    """With one step in a tile, the loads lead the multiplications by the most tiles."""
    needs_gpu(own_gemm)
    input, weight, _, labels = layer((3000,), hidden, 20_001, BF16)
    check_linear(input, weight, labels, skip_ignored=False)
    expected, other = gradients(input, weight, labels, skip_ignored=False), torch.cuda.Stream()
    for clusters in None, None, 1, 3:
        _C.force_plan(max_clusters=clusters)
        with torch.cuda.stream(other):
            torch.cuda._sleep(1_000_000)
        ours = gradients(input, weight, labels, skip_ignored=False)
        torch.testing.assert_close(ours, expected, rtol=0, atol=0)


def test_hopeless_labels_in_tiles_far_apart(own_gemm):
    input, weight, labels = hopeless_layer(2100, {3: 200, 1030: 100, 2099: 1e4})
    assert_elements_are_right(input, weight, labels, skip_ignored=False)


@pytest.mark.parametrize("sides", [(None, None), (512, None), (None, 200)], ids=str)
def test_a_graph_replays_on_hopeless_labels(own_gemm, sides):
    needs_gpu(own_gemm)
    input, weight, labels = hopeless_layer(1100, {})
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with cut_into(*sides):
        with torch.cuda.stream(stream):
            gradients(input, weight, labels)
        with torch.cuda.graph(graph, stream=stream):
            captured = [result.detach() for result in gradients(input, weight, labels)]
        for gaps in {600: 100}, {3: 200, 1099: 1e4}, {}:
            for own, new in zip((input, weight, labels), hopeless_layer(1100, gaps), strict=True):
                own.detach().copy_(new.detach())
            graph.replay()
            eager = gradients(input, weight, labels, skip_ignored=False)
            torch.testing.assert_close(captured, [*eager], rtol=0, atol=0)
            assert_elements_are_right(input, weight, labels, skip_ignored=False)


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("sizes", [(256, 256, 4096), (2048, 2048, 8192)], ids=str)
def test_a_step_with_one_tile_launches_at_most_a_dozen_kernels(own_gemm, sizes, dtype):
    needs_gpu(own_gemm)
    input, weight, _, labels = layer(sizes[:1], *sizes[1:], dtype)
    labels, upstream = labels.clamp(min=0), torch.ones((), dtype=dtype)
    torch.use_deterministic_algorithms(False)  # it fills every new tensor
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.autograd.grad(linear_cross_entropy(input, weight, labels), (input, weight), upstream)
        torch.cuda.synchronize()
    on_gpu = [e.name for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    assert 3 < len([name for name in on_gpu if not name.startswith("Mem")]) <= 12, on_gpu
