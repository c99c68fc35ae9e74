"""`fp8_backward`: what it rounds, and what stays exact. The CPU runs its steps in plain loops."""

import itertools
import math
import warnings

import log_probs_oracle
import oracle
import pytest
import torch
from compiling import compiled, exported
from linear_oracle import (
    assert_rows_match,
    cut_into,
    error,
    fused,
    gemms,
    layer,
    least_limit,
    noting_fp8,
    on_own_gemm,
    tail_of,
    workspace,
)
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from softmax_xent import (
    _C,
    LinearCrossEntropyLoss,
    check_labels,
    linear_cross_entropy,
    linear_log_probs,
)

# A call that passed FP8 by would pass most of these tests.
pytestmark = [pytest.mark.usefixtures("own_gemm"), pytest.mark.filterwarnings("error:fp8_backward")]

BF16 = torch.bfloat16
ROWS, HIDDEN, CLASSES = 72, 40, 600  # four class tiles, of which the last is not full
SIDES = {"whole": (None, None), "rows": (32, None), "classes": (None, 200), "both": (32, 200)}
INPUT_BAR, WEIGHT_BAR = 6e-3, 4e-3  # norm-wise, as docs/fp8.md has them


@pytest.fixture(params=SIDES)
def tiles(request):
    with cut_into(*SIDES[request.param]):
        yield


def run(input, weight, target, upstream=None, /, function=linear_cross_entropy, **options):
    """Returns the results, and the gradients by name."""
    if function is linear_cross_entropy:
        options["loss_dtype"] = torch.float32
    options = {"fp8_backward": True} | options
    results = fused(input, weight, target, function=function, **options)
    layer = {"input": input, "linear_weight": weight, "linear_bias": options.get("linear_bias")}
    leaves = {name: t for name, t in layer.items() if t is not None and t.requires_grad}
    upstream = torch.ones_like(results[0]) if upstream is None else upstream
    grads = torch.autograd.grad(results[0], [*leaves.values()], upstream)
    return results, dict(zip(leaves, grads, strict=True))


def logits_of(input, weight, bias=None):
    return functional.linear(
        *(t if t is None else t.detach().double() for t in (input, weight, bias))
    )


def check(input, weight, labels, upstream=None, /, linear_bias=None, **options):
    """Returns the gradients, and the logits' exact one."""
    if upstream is None:
        upstream = torch.randn(labels.shape if options.get("reduction") == "none" else ())
    call = input, weight, labels, upstream
    results, grads = run(*call, linear_bias=linear_bias, **options)
    with torch.no_grad():
        usual = fused(*call[:3], linear_bias=linear_bias, loss_dtype=torch.float32, **options)
    torch.testing.assert_close(results, usual, rtol=1e-6, atol=1e-6)
    for name in "return_stats", "skip_ignored", "memory_limit":
        options.pop(name, None)
    logits = logits_of(input, weight, linear_bias)
    _, exact = oracle.exact(logits, labels, upstream=upstream, dim=-1, **options)
    tail = tail_of(exact, labels, "softcap" in options)
    # Smoothing's share is rounded with the tail, before the exact entries cancel some of it.
    cancelled = exact.terms if "label_smoothing" in options else 0
    assert_rows_match(grads, exact, input, weight, BF16, cancelled, tail)
    return grads, exact.value


def assert_within_the_bars(grads, exact, input, weight):
    assert error(grads["input"], exact @ weight.double()) <= INPUT_BAR
    assert error(grads["linear_weight"], exact.T @ input.double()) <= WEIGHT_BAR


OPTIONS = {
    "plain": {},
    "unskipped": {"skip_ignored": False},
    "scaled": {"logit_scale": 0.7, "z_loss": 0.01},
    "capped": {"softcap": 5.0, "logit_scale": 1.5, "z_loss": 0.01},
    "large_cap": {"softcap": 100.0},
    "smoothed": {"label_smoothing": 0.1, "logit_scale": 0.7, "skip_ignored": False},
    "stats": {"return_stats": True, "logit_scale": 0.7},
    "capped_stats": {"return_stats": True, "softcap": 5.0},
    "smoothed_stats": {"return_stats": True, "label_smoothing": 0.1, "z_loss": 0.01},
}


@pytest.mark.usefixtures("tiles")
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("name", OPTIONS)
def test_every_option(name, reduction):
    input, weight, bias, labels = layer((2, ROWS // 2), HIDDEN, CLASSES, BF16)
    options = OPTIONS[name] | {"reduction": reduction}
    check(input, weight.detach(), labels, **options)
    check(input.detach(), weight, labels, **options)
    options |= {"weight": torch.rand(CLASSES) + 0.5, "sample_weight": torch.randn(labels.shape)}
    check(input, weight, labels, linear_bias=bias, **options)


@pytest.mark.usefixtures("tiles")
@pytest.mark.parametrize("count", [None, 5, 40])
@pytest.mark.parametrize("softcap", [None, 5.0])
@pytest.mark.parametrize("return_stats", [False, True])
def test_log_probs_keep_their_bits(count, softcap, return_stats):
    input, weight, bias, _ = layer((ROWS,), HIDDEN, CLASSES, BF16)
    logits = logits_of(input, weight, bias)
    ids, temperature = log_probs_oracle.ids_for(logits, count), torch.rand(ROWS) + 0.5
    call = input, weight, ids, torch.randn(ids.shape), linear_log_probs
    options = {"temperature": temperature, "softcap": softcap, "return_stats": return_stats}
    results, grads = run(*call, linear_bias=bias, **options)
    usual, _ = run(*call, linear_bias=bias, fp8_backward=False, **options)
    torch.testing.assert_close(results, usual, rtol=0, atol=0)
    upstreams = [call[3], *[torch.zeros(ROWS)] * 2 * return_stats]
    exact = log_probs_oracle.exact(logits, ids, upstreams, **options)[-2]
    assert_rows_match(grads, exact, input, weight, BF16, tail=tail_of(exact, ids, bool(softcap)))


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1), (1, 8, 2), (3, 5, 191), (17, 16, 192), (127, 24, 193), (129, 8, 385),
        (257, 64, 65), (1025, 8, 40), (9, 184, 70), (9, 264, 70), (5, 520, 400), (3, 2056, 70),
        pytest.param((2300, 392, 9001), marks=pytest.mark.cuda),
        pytest.param((20000, 72, 700), marks=pytest.mark.cuda),
        pytest.param((300, 200, 70000), marks=pytest.mark.cuda),
    ],
    ids=str,
)  # fmt: skip
def test_sizes_at_the_kernels_edges(sizes, own_gemm):
    if own_gemm == "cpu" and math.prod(sizes) > 1 << 24:
        pytest.skip("too slow in plain loops")
    rows, hidden, classes = sizes
    input, weight, bias, labels = layer((rows,), hidden, classes, BF16)
    labels[-1] = classes - 1
    check(input, weight, labels, linear_bias=bias, reduction="none", skip_ignored=False)
    with cut_into(-(-rows // 2), None):  # which sums the weight's gradient in float32
        check(input, weight, labels, label_smoothing=0.1)


@pytest.mark.usefixtures("tiles")
def test_strides_and_float32_weights_under_autocast(own_gemm):
    input, weight, bias, labels = layer((2, 30), 37, CLASSES, BF16)
    input, labels = input.detach()[:, :-1].requires_grad_(), labels[:, 1:]
    weight, bias = (
        t.detach().float().t().contiguous().t().requires_grad_() for t in (weight, bias)
    )
    with torch.autocast(own_gemm, BF16):
        grads, _ = check(input, weight, labels, linear_bias=bias)
    assert [grad.dtype for grad in grads.values()] == [BF16, torch.float32, torch.float32]


def test_the_same_call_gives_the_same_bits(own_gemm):
    """However many clusters take the tiles, and though a small problem's sums are split."""
    sizes = ((4100,), 200, 9000) if own_gemm == "cuda" else ((ROWS,), HIDDEN, CLASSES)
    input, weight, bias, labels = layer(*sizes, BF16)
    labels[::2] = 3
    outcomes = []
    for clusters in None, None, 1, 5:
        _C.force_plan(max_clusters=clusters)
        with cut_into(len(input) // 2, None):
            outcomes.append(run(input, weight, labels, linear_bias=bias))
    for outcome in outcomes[1:]:
        torch.testing.assert_close(outcome, outcomes[0], rtol=0, atol=0)


@pytest.mark.usefixtures("tiles")
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_a_second_backward_a_checkpoint_and_a_compiler_give_the_same_bits(own_gemm, reduction):
    input, weight, _, labels = layer((ROWS,), 8, 300, BF16)

    def loss(input, weight):
        options = {"reduction": reduction, "skip_ignored": False, "fp8_backward": True}
        return linear_cross_entropy(input, weight, labels, **options)

    def grads(result):
        return torch.autograd.grad(result.sum(), (input, weight), retain_graph=True)

    first = grads(result := loss(input, weight))
    others = [result, checkpoint(loss, input, weight, use_reentrant=False)]
    torch.compiler.reset()
    others += [compiled(loss)(input, weight), exported(loss, input, weight)(input, weight)]
    for other in others:
        torch.testing.assert_close(grads(other), first, rtol=0, atol=0)


def test_a_cuda_graph(own_gemm):
    if own_gemm == "cpu":
        pytest.skip("needs a GPU")
    input, weight, bias, labels = layer((600,), 72, 9000, BF16)
    options = {"linear_bias": bias, "label_smoothing": 0.1, "skip_ignored": False}
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run(input, weight, labels, **options)
        with torch.cuda.graph(graph, stream=stream):
            captured = run(input, weight, labels, **options)
        for _ in range(2):
            input.detach().normal_()
            graph.replay()
            torch.testing.assert_close(
                captured, run(input, weight, labels, **options), rtol=0, atol=0
            )


def test_one_class_for_every_token(own_gemm):
    rows = 65536 if own_gemm == "cuda" else 1500
    input, weight, bias, labels = layer((rows,), 16, 200, BF16)
    check(input, weight, labels.fill_(7), linear_bias=bias)


@pytest.mark.parametrize("lead", [12, 12.1, 12.2, 12.3, 12.4, 12.5, 12.6])
@pytest.mark.parametrize("stride", [1, 19], ids=["side_by_side", "apart"])
def test_a_full_exact_list(lead, stride):
    """31 wrong classes have equal, large probabilities, however their bytes round."""
    input, weight, _, labels = layer((ROWS,), HIDDEN, CLASSES, BF16)
    large = 1 + stride * torch.arange(31)
    input.detach()[:, 1:] *= 1e-3
    input.detach()[:, 0], weight.detach()[:, 0] = 1, 0
    weight.detach()[large, 0] = lead
    grads, exact = check(input, weight, labels.zero_(), reduction="none")
    assert error(grads["input"], exact @ weight.double()) <= 2e-3, "no more than its own rounding"
    assert_within_the_bars(grads, exact, input, weight)


def test_more_large_entries_than_slots_leave_the_largest_exact():
    input, weight, bias, labels = layer((ROWS,), HIDDEN, CLASSES, BF16)
    input.detach().mul_(1e-3)
    bias.detach().fill_(-20)[:32], bias.detach()[-1] = 0, 1.375  # 2.8% each, and 11%
    grads, exact = check(input, weight, labels.fill_(100), linear_bias=bias)
    assert error(grads["linear_weight"][-1], exact[:, -1] @ input.double()) <= 3e-3


@pytest.mark.usefixtures("tiles")
def test_unlike_rows():
    input, weight, _, labels = layer((ROWS,), 256, CLASSES, BF16)
    weight.detach().div_(3)
    upstream = torch.logspace(-12, 12, ROWS) * torch.tensor([1, -1, 0]).repeat(ROWS // 3)
    grads, exact = check(input, weight, labels, upstream, reduction="none")
    wanted = exact @ weight.double()
    assert ((grads["input"] - wanted).norm(dim=1) <= INPUT_BAR * wanted.norm(dim=1)).all()


@pytest.mark.usefixtures("tiles")
def test_unlike_hidden_states_and_weights():
    """Each token, and each block of the weight, has a scale of its own."""
    input, weight, _, labels = layer((ROWS,), 200, 384, BF16)
    input.detach().mul_(torch.logspace(-8, 0, ROWS)[:, None])
    weight.detach()[:, 192:] *= 1e-8
    upstream = torch.logspace(8, 0, ROWS)
    grads, exact = check(input, weight, labels, upstream, reduction="none")
    assert error(grads["input"][:, 192:], (exact @ weight.double())[:, 192:]) <= INPUT_BAR


@pytest.mark.usefixtures("tiles")
@pytest.mark.parametrize("offset", [-100, 96])
def test_a_common_offset_and_a_shared_direction(offset):
    input, weight, _, labels = layer((ROWS,), HIDDEN, CLASSES, BF16)
    input.detach()[:, 0], weight.detach()[:, 0] = 32, offset / 32
    check(input, weight, labels, reduction="none")


@pytest.mark.parametrize("size", [1e3, 1e6, 1e12])
def test_huge_logits(size):
    """One wrong class has all the probability, though a dot product rounds its logit otherwise."""
    input, weight, _, labels = layer((ROWS,), 400, CLASSES, BF16)
    input.detach().mul_(size)
    _, grads = run(input, weight, labels)
    exact = oracle.exact(logits_of(input, weight), labels, dim=-1)[1].value
    assert_within_the_bars(grads, exact, input, weight)


@pytest.mark.usefixtures("tiles")
@pytest.mark.parametrize("margin", [20, 55])
def test_confident_rows_keep_their_precision(margin):
    input, weight, bias, labels = layer((ROWS,), HIDDEN, CLASSES, BF16)
    bias.detach()[5] = margin
    check(input, weight, labels.fill_(5), linear_bias=bias, reduction="none")


@pytest.mark.usefixtures("tiles")
def test_rare_classes_keep_their_gradient():
    """Adam magnifies their rows. Some share a class tile with likely classes, and some do not."""
    input, weight, bias, labels = layer((4 * ROWS,), HIDDEN, CLASSES, BF16)
    weight.detach().div_(3)
    bias.detach()[100:192], bias.detach()[192:] = -14, -50
    grads, exact = check(input, weight, labels.clamp(max=99), linear_bias=bias)
    wanted = exact.T @ input.double()
    errors = (grads["linear_weight"] - wanted).norm(dim=1) / wanted.norm(dim=1)
    assert errors.max() <= 0.2, "the most that one product can be off"
    assert errors.median() <= 0.04


@pytest.mark.usefixtures("tiles")
def test_masked_classes():
    input, weight, bias, labels = layer((ROWS,), HIDDEN, CLASSES, BF16)
    bias.detach()[190:410] = -math.inf
    grads, _ = check(input, weight, labels.clamp(max=189), linear_bias=bias)
    assert not grads["linear_weight"][190:410].any()
    assert not grads["linear_bias"][190:410].any()


@pytest.mark.usefixtures("tiles")
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_nans_spread_as_on_the_usual_path(poison, smoothing):
    input, weight, bias, labels = layer((ROWS,), HIDDEN, CLASSES, BF16)
    options = {"linear_bias": bias, "label_smoothing": smoothing, "skip_ignored": False}
    clean = run(input, weight, labels, **options)
    input.detach()[labels < 0, 3] = poison
    torch.testing.assert_close(run(input, weight, labels, **options), clean, rtol=0, atol=0)
    input.detach()[2, 3] = poison
    grads, usual = (
        run(input, weight, labels, fp8_backward=on, **options)[1] for on in (True, False)
    )
    assert not grads["linear_weight"].isfinite().any()
    for name, grad in grads.items():
        assert torch.equal(grad.isfinite(), usual[name].isfinite()), name


@pytest.mark.parametrize("skips", [False, True])
def test_no_row_counts(skips):
    input, weight, bias, labels = layer((ROWS,), HIDDEN, CLASSES, BF16)
    with cut_into(None, None):
        options = {"linear_bias": bias, "reduction": "sum", "skip_ignored": skips}
        _, grads = run(input, weight, labels.fill_(-100), **options)
    assert not any(grad.any() for grad in grads.values())


def test_a_label_out_of_range(own_gemm):
    input, weight, _, labels = layer((ROWS,), HIDDEN, CLASSES, BF16)
    labels[6] = CLASSES

    def step():
        (loss,), _ = run(input, weight, labels)
        assert loss.isnan()
        check_labels()

    with pytest.raises(IndexError, match=str(CLASSES)):
        step()


def test_trained_states(own_gemm):
    """A model of each word's successor, on words with Zipf's law. Its rows share a direction."""
    rows, classes = (16384, 8000) if own_gemm == "cuda" else (2048, 1000)
    shares = 1 / torch.arange(1, classes + 1)
    successors = torch.multinomial(shares, 3 * classes, True).view(classes, 3)
    embedding, head = (torch.randn(classes, 64).mul(0.1).requires_grad_() for _ in range(2))
    optimizer = torch.optim.Adam([embedding, head], 0.03)

    def batch():
        words, others = torch.multinomial(shares, 2 * rows, True).view(2, rows)
        labels = successors[words, torch.randint(3, (rows,))].where(torch.rand(rows) < 0.5, others)
        return functional.rms_norm(embedding[words], (64,)), labels

    for step in range(100):
        optimizer.param_groups[0]["lr"] = 0.03 * (1 - step / 100)
        hidden, labels = batch()
        optimizer.zero_grad()
        functional.cross_entropy(hidden @ head.T, labels).backward()
        optimizer.step()
    hidden, labels = batch()
    input, weight = (t.detach().bfloat16().requires_grad_() for t in (hidden, head))
    grads, exact = check(input, weight, labels, torch.ones(()))
    wanted = exact.T @ input.double()
    errors = (grads["linear_weight"] - wanted).norm(dim=1) / wanted.norm(dim=1)
    # At the optimum most of the weight's gradient cancels, and bfloat16 can miss its bar too.
    usual = error(run(input, weight, labels, fp8_backward=False)[1]["linear_weight"], wanted)
    assert error(grads["linear_weight"], wanted) <= max(WEIGHT_BAR, usual)
    assert error(grads["input"], exact @ weight.double()) <= INPUT_BAR
    assert errors.median() <= 0.02
    assert errors.quantile(0.99) <= 0.05


def test_the_module(own_gemm):
    input, *_, labels = layer((ROWS,), HIDDEN, CLASSES, BF16)
    module = LinearCrossEntropyLoss(HIDDEN, CLASSES, dtype=BF16, fp8_backward=True)
    with noting_fp8() as tails:
        module(input, labels).backward()
    assert tails.call_count == 1


@pytest.mark.parametrize("value", [1, None, "yes"])
def test_the_keyword_must_be_a_bool(value):
    input, weight, _, labels = layer((4,), 8, 10, BF16)
    for function in linear_cross_entropy, linear_log_probs:
        with pytest.raises(TypeError, match="fp8_backward"):
            function(input, weight, labels, fp8_backward=value)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("float16", "needs bfloat16"), ("float32", "needs bfloat16"), ("gpu", "needs an H100"),
        ("soft", "class labels"), ("smoothed_cap", "both smoothing and a cap"),
    ],
)  # fmt: skip
def test_a_call_that_it_cannot_serve_says_why(change, cause):
    input, weight, _, labels = layer((12,), 8, 50, getattr(torch, change, BF16))
    target = torch.rand(12, 50) if change == "soft" else labels
    options = {"label_smoothing": 0.1, "softcap": 30.0} if change == "smoothed_cap" else {}
    with on_own_gemm(change != "gpu"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        usual = run(input, weight, target, fp8_backward=False, **options)
        for _ in range(3):
            torch.testing.assert_close(run(input, weight, target, **options), usual, rtol=0, atol=0)
    assert len(caught) == 1
    assert cause in str(caught[0].message)


@pytest.mark.usefixtures("tiles")
@pytest.mark.parametrize("function", [linear_cross_entropy, linear_log_probs])
def test_a_gradient_through_the_entropy_takes_the_usual_path(function):
    input, weight, _, labels = layer((ROWS,), HIDDEN, CLASSES, BF16)

    def grads(fp8_backward):
        call = input, weight, labels
        result, stats = function(*call, return_stats=True, fp8_backward=fp8_backward)
        return torch.autograd.grad(result.sum() + stats.entropy.sum(), call[:2])

    with pytest.warns(UserWarning, match="the entropy gets a gradient"):
        torch.testing.assert_close(grads(True), grads(False), rtol=0, atol=0)


def test_torch_func_says_that_it_passes_it_by():
    input, weight, _, labels = layer((12,), 8, 50, BF16)
    with pytest.warns(UserWarning, match="makes all the logits"):
        torch.func.grad(lambda x: linear_cross_entropy(x, weight, labels, fp8_backward=True))(input)


def test_a_call_without_a_gradient_has_nothing_to_say():
    input, weight, _, labels = layer((12,), 8, 50)
    with torch.no_grad():
        loss = linear_cross_entropy(input, weight, labels, fp8_backward=True)
    torch.testing.assert_close(loss, functional.cross_entropy(input @ weight.T, labels))


def test_it_takes_no_more_gemms():
    input, weight, _, labels = layer((ROWS,), HIDDEN, CLASSES, BF16)
    options = {"fp8_backward": True, "skip_ignored": False}
    for sides in SIDES["whole"], SIDES["rows"]:
        with cut_into(*sides):
            assert gemms(input, weight, labels, **options) == 3
            assert gemms(input, weight.detach(), labels, **options) == 2


@pytest.mark.filterwarnings("ignore:memory_limit is")
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("frozen", [False, True])
def test_the_memory_limit_holds(own_gemm, reduction, frozen):
    sizes = ((3000,), 520, 20000) if own_gemm == "cuda" else ((300,), 24, 1500)
    input, weight, bias, labels = layer(*sizes, BF16)
    call = input, weight.detach() if frozen else weight, labels
    smoothed = {"linear_bias": bias, "label_smoothing": 0.1, "weight": torch.rand(len(weight))}
    for options, share in itertools.product([{}, smoothed], [0.3, 1, 4]):
        options = options | {"reduction": reduction, "fp8_backward": True}
        limit = least_limit(*call, **options) + int(share * len(input) * len(weight))
        assert workspace(*call, memory_limit=limit, **options) <= limit


@pytest.mark.filterwarnings("ignore:memory_limit is|fp8_backward is")
def test_a_limit_that_forward_takes_serves_the_entropys_backward_too(own_gemm):
    input, weight, _, _ = layer((3000,), 2, 1, BF16)
    call = input.detach(), weight, torch.zeros(3000, dtype=torch.int64)
    options = {"function": linear_log_probs, "return_stats": True, "fp8_backward": True}
    usual = least_limit(*call, **options | {"fp8_backward": False})
    assert least_limit(*call, **options) >= usual


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("sizes", [(16384, 768, 50257), (8192, 2304, 128256)], ids=str)
def test_by_default_the_peak_is_no_higher_than_the_usual_paths(own_gemm, sizes, reduction):
    if own_gemm == "cpu":
        pytest.skip("too slow in plain loops")
    input, weight, _, labels = layer(sizes[:1], *sizes[1:], BF16)
    call = input, weight, labels.clamp(min=0)
    usual = workspace(*call, reduction=reduction)
    assert workspace(*call, reduction=reduction, fp8_backward=True) <= usual


def test_nearly_flat_rows():
    """In some rows the entries lie around a rounding's step, so their errors follow the logits."""
    input, weight, _, labels = layer((16384,), 2, 200, BF16)
    weight.detach().div_(128)
    check(input, weight, labels, reduction="none")
