"""sample_weight, logit_scale, softcap, z_loss and return_stats."""

import itertools
import math

import pytest
import torch
from oracle import (
    CONSTANTS,
    FLOATS,
    KINDS,
    G,
    X,
    Y,
    assert_matches,
    assert_near,
    assert_stats_match,
    check,
    check_with_stats,
    exact,
    labels_for,
    peaked,
    probabilities_for,
    softmax_of,
    target_of,
    through_autograd,
    waiting_guesses,
    without_a_guess,
)
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional

from softmax_xent import _C, check_labels, cross_entropy, loss_and_grad

SHAPES = [(300, 3), (131, 19), (9, 2000), (5, 4099), (2, 50257), (3, 19, 7, 23), (40, 6, 3)]


def weights_for(input, dim=1):
    return torch.randn(input.shape[:dim] + input.shape[dim + 1 :])


def results_of(*arguments, **options):
    loss, stats = cross_entropy(*arguments, return_stats=True, **options)
    return loss, stats.logsumexp, stats.entropy


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_each_profile_on_each_shape(device, shape, dtype):
    input = peaked(shape, dtype)
    scaled = {"logit_scale": 0.7, "z_loss": 0.01, "sample_weight": weights_for(input)}
    for kind in ("weighted", "smoothed", "smoothed_weighted", "soft"):
        target, options = target_of(kind, input)
        check(input, target, **options, **scaled)
    labels = labels_for(input)
    check(input, labels, softcap=30.0, **scaled)
    check_with_stats(input, labels, **scaled)
    for kind in ("smoothed", "soft_with_options"):
        target, options = target_of(kind, input)
        check_with_stats(input, target, softcap=30.0, **options, **scaled)
    check_with_stats(input, probabilities_for(input, dtype=torch.float32), reduction="none")


@pytest.mark.parametrize("shape", [(37, 19), (3, 9001)], ids=str)
def test_every_combination(planned_device, shape):
    variants = zip(*map(itertools.cycle, (KINDS, FLOATS + FLOATS[1:2])), strict=False)
    for chosen in itertools.product([False, True], repeat=4):
        for reduction, run in itertools.product(["mean", "sum", "none"], [check, check_with_stats]):
            kind, dtype = next(variants)
            input = peaked(shape, dtype)
            target, options = target_of(kind, input)
            extras = (*CONSTANTS.items(), ("sample_weight", weights_for(input)))
            run(
                input,
                target,
                reduction=reduction,
                **options,
                **dict(itertools.compress(extras, chosen)),
            )
        next(variants)


@pytest.mark.cuda
@pytest.mark.parametrize("kernel", ["staged", "streamed", "tiled", "strided", "register_loss"])
def test_every_kernel_takes_all_the_options_itself(kernel):
    _C.force_plan(kernel=kernel)
    with torch.device("cuda"):
        input = peaked((40, 50), torch.bfloat16)
        options = {"sample_weight": weights_for(input), "label_smoothing": 0.1, **CONSTANTS}
        check_with_stats(input, labels_for(input), **options)
    assert _C.last_plan().startswith(f"kernel={kernel} ")


def test_against_torchs_own_operations(planned_device):
    input = peaked((6, 11), torch.float64).requires_grad_()
    labels, weights = labels_for(input), weights_for(input).double().requires_grad_()
    kept = labels >= 0
    z = 30 * torch.tanh(0.7 * input / 30)
    rows = functional.cross_entropy(z, labels, reduction="none") + 0.01 * z.logsumexp(1) ** 2 * kept
    entropy = torch.distributions.Categorical(logits=z).entropy()
    theirs = (rows * weights).sum() / kept.sum(), z.logsumexp(1) * kept, entropy * kept
    ours = results_of(input, labels, sample_weight=weights, **CONSTANTS)
    upstreams = [torch.randn_like(result) for result in ours]
    torch.testing.assert_close(ours, theirs)
    grads = (
        torch.autograd.grad(results, (input, weights), upstreams) for results in (ours, theirs)
    )
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("soft", [False, True], ids=["labels", "probabilities"])
def test_gradcheck(planned_device, soft, reduction):
    input = peaked((2, 4, 3), torch.float64)
    target, weight = probabilities_for(input) + 0.1, torch.rand(4, dtype=torch.float64)
    labels, weights = labels_for(input), torch.randn(3, dtype=torch.float64)

    def function(input, sample_weight, target=labels, weight=weight):
        options = CONSTANTS | {"softcap": 4.0, "label_smoothing": 0.1, "reduction": reduction}
        return results_of(input, target, weight, sample_weight=sample_weight, **options)

    leaves = [t.clone().requires_grad_() for t in (input, weights, target, weight)][: 2 + 2 * soft]
    assert gradcheck(function, leaves, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, leaves)


def test_sample_weight_gets_each_rows_loss(device):
    for shape, dtype in zip([(131, 19), (5, 4099), (3, 19, 7, 23), (9, 2000)], FLOATS, strict=True):
        input = peaked(shape, dtype)
        labels, weights = labels_for(input), weights_for(input).double().requires_grad_()
        rows, _ = exact(input, labels, reduction="none", z_loss=0.01)
        for leaf in (input, input.clone().requires_grad_()):
            loss = cross_entropy(leaf, labels, sample_weight=weights, z_loss=0.01, normalizer=4)
            (grad,) = torch.autograd.grad(loss * 4, weights)
            assert_matches(grad.to(torch.promote_types(dtype, torch.float32)), rows, dtype)


@pytest.mark.parametrize("shape", [(), (5,), (3, 1), (1, 1), (3, 5)], ids=str)
def test_sample_weight_broadcasts_from_any_real_dtype(planned_device, shape):
    input = peaked((3, 4, 5))
    for dtype in (torch.bool, torch.int64, torch.bfloat16, torch.float64):
        weights = (3 * torch.rand(shape) - 1).to(dtype)
        check(input, labels_for(input), sample_weight=weights)
        assert cross_entropy(input, labels_for(input), sample_weight=weights).dtype == input.dtype
    probabilities = input.softmax(1)
    check(probabilities, labels_for(input), sample_weight=weights, from_logits=False)


def test_an_ignored_row_reads_nothing(device):
    input = torch.tensor([X[0], [math.nan] * 3], requires_grad=True)
    weights = torch.tensor([2, math.nan], requires_grad=True)
    for labels, expected in ([2, -100], 0.407606), ([-100, -100], 0):
        loss, stats = cross_entropy(
            input, torch.tensor(labels), sample_weight=weights, return_stats=True
        )
        assert (stats.logsumexp[1], stats.entropy[1], stats.argmax[1]) == (0, 0, -1)
        upstreams = torch.tensor(1.0), torch.tensor([0, math.nan])
        grads = torch.autograd.grad((loss, stats.entropy), (input, weights), upstreams)
        assert_near(grads[0] / 2, [G[0] if expected else [0, 0, 0], [0, 0, 0]])
        assert_near(grads[1], [expected, 0])


def test_stats_alone_survive_a_mean_over_nothing(device):
    input = torch.tensor(X, requires_grad=True)
    loss, logsumexp, _ = results_of(input, torch.tensor(Y), torch.zeros(3))
    assert loss.isnan()
    assert_near(torch.autograd.grad(logsumexp.sum(), input)[0], input.softmax(1))


@pytest.mark.cuda
def test_a_bad_label_gives_the_stats_of_an_ignored_row():
    input, labels = torch.tensor(X, device="cuda"), torch.tensor([2, 3], device="cuda")
    loss, stats = cross_entropy(input, labels, return_stats=True)
    assert loss.isnan()
    assert stats.argmax.tolist() == [2, -1]
    with pytest.raises(IndexError, match="Target 3"):
        check_labels()


@pytest.mark.parametrize("classes", [3, 70, 9001])
class TestHardRows:
    def test_large_offset(self, device, classes):
        input, labels = torch.full((5, classes), 1e8), torch.zeros(5, dtype=torch.long)
        input[1:, 1] += 8
        check_with_stats(input, labels, logit_scale=0.7)
        assert_near(results_of(input, labels, logit_scale=0.7)[2][0], math.log(classes))

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
    def test_confident_whether_right_or_wrong(self, device, classes, dtype):
        input, labels = torch.zeros(40, classes, dtype=dtype), torch.tensor([1, 2] * 20)
        input[:, 1] = torch.linspace(36, 46, 40)
        for options in ({}, {"logit_scale": 0.7}, {"softcap": 30.0}, {"softcap": 100.0}):
            expected, _ = exact(input, labels, reduction="none", **options)
            options |= {"reduction": "none", "loss_dtype": torch.float32}
            loss, stats = cross_entropy(input, labels, return_stats=True, **options)
            alone, grad = through_autograd(input, labels, **options)
            assert_matches(loss, expected, dtype)
            assert_matches(alone, expected, dtype)
            assert_stats_match(stats, input, labels, **options)
            # The label's tiny gradient is the others' with the sign turned, but for the slopes.
            slopes = softmax_of(
                input.double(), options.get("logit_scale", 1), options.get("softcap")
            ).slope
            of_z = grad / slopes
            torch.testing.assert_close(
                -of_z[::2, 1], of_z[::2, 0] * (classes - 1), rtol=1e-2, atol=0
            )

    @pytest.mark.parametrize("mask", [-math.inf, torch.finfo(torch.float32).min])
    def test_masked_logits(self, device, classes, mask):
        input, labels = peaked((5, classes)), torch.full((5,), classes - 1)
        input[:, :-2] = mask
        check_with_stats(input, labels, logit_scale=1.5, z_loss=0.01)
        check_with_stats(input, labels, softcap=2.0, label_smoothing=0.1)
        check(input.bfloat16(), labels * 0, softcap=2.0)

    def test_a_cap_counts_no_padding(self, device, classes):
        for dtype in (torch.bfloat16, torch.float32):
            input = torch.full((5, classes), -math.inf, dtype=dtype)
            for target in (torch.zeros(5, dtype=torch.long), torch.full(input.shape, 1 / classes)):
                loss = cross_entropy(input, target, softcap=3.0, loss_dtype=torch.float32)
                assert_matches(loss, exact(torch.zeros_like(input), target)[0], dtype)

    def test_nan_stays_nan(self, device, classes):
        input, labels = peaked((5, classes), torch.bfloat16), torch.zeros(5, dtype=torch.long)
        input[0, 0] = input[1, -1] = math.nan
        for options in ({"softcap": 30.0}, {"softcap": 100.0}, {"logit_scale": 2.0}):
            loss = cross_entropy(input, labels, reduction="none", **options)
            for result in (loss, *results_of(input, labels, reduction="none", **options)):
                assert result.isnan().tolist() == [True, True, False, False, False]

    def test_argmax_takes_the_first_of_a_tie(self, device, classes):
        for dtype, offset in itertools.product([torch.bfloat16, torch.float64], [0, 3]):
            input = torch.randint(3, (33 * classes + offset,)).to(dtype)[offset:].view(33, classes)
            input[0], input[1, :-1] = 1, -math.inf
            labels = labels_for(input, ignored=0)
            for options in ({}, {"softcap": 0.01}):
                _, stats = cross_entropy(input, labels, return_stats=True, **options)
                assert torch.equal(stats.argmax, input.argmax(1))


@pytest.mark.parametrize("softcap", [0.5, 5.0, 50.0, 65.0, 1e4, 1e9])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_cap_is_accurate_from_saturated_to_absent(device, dtype, softcap):
    input = (2 * torch.randn(3, 9001)).to(dtype)
    loss, _ = exact(input, labels := labels_for(input), softcap=softcap, reduction="none")
    wide = torch.promote_types(dtype, torch.float32)
    rows = cross_entropy(input, labels, softcap=softcap, reduction="none", loss_dtype=wide)
    assert_matches(rows, loss, dtype)
    check(input, labels, softcap=softcap)


class TestGuess:
    @pytest.fixture
    def gradient(self, device):
        input = peaked((9, 4099), torch.bfloat16).requires_grad_()
        labels, weights = labels_for(input), weights_for(input)

        def run(upstream, **options):
            loss = cross_entropy(input, labels, sample_weight=weights, **options)
            loss = loss[0] if options.get("return_stats") else loss
            return torch.autograd.grad(loss * upstream, input)[0]

        return run

    @pytest.mark.parametrize("options", [{"z_loss": 0.01}, CONSTANTS, {"return_stats": True}])
    def test_it_changes_no_bit(self, gradient, options):
        with without_a_guess():
            expected = gradient(0.3, **options)
        for upstream in (1, 1, 0.3, 0.3):
            grad = gradient(upstream, **options)
            assert upstream == 1 or torch.equal(grad, expected)

    def test_stats_that_are_only_read_leave_it_standing(self, planned_device):
        _C.force_plan(as_if_large=True)
        input, labels = torch.tensor(X, requires_grad=True), torch.tensor(Y)
        for _ in range(2):
            torch.autograd.grad(results_of(input, labels)[0], input)
        loss, *_ = results_of(input, labels)
        waiting_guesses()[-1].grad.fill_(7)
        assert (torch.autograd.grad(loss, input)[0] == 7).all()


def test_in_place(device):
    input = peaked((9, 4099), torch.bfloat16)
    labels, options = labels_for(input), {"sample_weight": weights_for(input), **CONSTANTS}
    _, expected = exact(input, labels, **options)
    logits = input.clone().requires_grad_().clone()
    loss = cross_entropy(logits, labels, inplace_backward=True, **options)
    assert torch.autograd.grad(loss, logits)[0].data_ptr() == logits.data_ptr()
    assert_matches(logits, expected, input.dtype)
    assert_matches(loss_and_grad(input, labels, out=input, **options)[1], expected, input.dtype)


def test_sample_weights_within_the_logits_are_never_overwritten(planned_device):
    input, labels = peaked((3, 3)).requires_grad_().clone(), torch.tensor([0, 1, 2])
    weights = input.detach()[0]
    _, expected = exact(input, labels, sample_weight=weights)
    loss = cross_entropy(input, labels, sample_weight=weights, inplace_backward=True)
    assert_matches(torch.autograd.grad(loss, input)[0], expected, input.dtype)
    with pytest.raises(RuntimeError, match="out overlaps sample_weight"):
        loss_and_grad(input, labels, out=input, sample_weight=weights)


@pytest.mark.parametrize("shape", [(0, 5), (5,), (2, 0)], ids=str)
def test_stats_without_rows_a_batch_axis_or_classes(planned_device, shape):
    input = torch.zeros(shape, requires_grad=True)
    loss, stats = cross_entropy(
        input, torch.zeros(shape), reduction="sum", return_stats=True, **CONSTANTS
    )
    assert stats.argmax.shape == stats.entropy.shape == shape[:-1]
    assert (stats.argmax == (0 if shape[-1] else -1)).all()
    assert torch.autograd.grad(loss + stats.entropy.sum(), input)[0].shape == shape


def test_stats_are_an_object_that_transforms_can_return(planned_device):
    input = peaked((4, 6, 9))
    labels, options = labels_for(input, 2), {"dim": -1, **CONSTANTS}
    _, stats = torch.vmap(cross_entropy)(input, labels, return_stats=True, **options)
    assert not isinstance(stats, tuple)
    assert_stats_match(stats, input, labels, **options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"logit_scale": torch.tensor(2.0)}, TypeError, "logit_scale must be a Python number"),
        ({"softcap": torch.tensor(2.0)}, TypeError, "softcap must be a Python number"),
        ({"z_loss": torch.tensor(2.0)}, TypeError, "z_loss must be a Python number"),
        ({"logit_scale": None}, TypeError, "logit_scale must be a number"),
        ({"logit_scale": 0}, ValueError, "logit_scale must be positive"),
        ({"logit_scale": math.nan}, ValueError, "logit_scale must be positive"),
        ({"softcap": 0.0}, ValueError, "softcap must be positive"),
        ({"softcap": math.inf}, ValueError, "softcap must be positive and finite"),
        ({"z_loss": -1e-4}, ValueError, "z_loss must be finite and not negative"),
        ({"return_stats": 1}, TypeError, "return_stats must be a bool"),
        ({"sample_weight": 2.0}, TypeError, "sample_weight must be a Tensor"),
        ({"sample_weight": torch.ones(3)}, RuntimeError, r"sample_weight .*broadcast to \[2\]"),
        ({"sample_weight": torch.ones(2, 1)}, RuntimeError, "sample_weight has shape"),
        ({"sample_weight": torch.ones(2, device="meta")}, RuntimeError, "sample_weight is on meta"),
        ({"sample_weight": torch.ones(2) * 1j}, TypeError, "sample_weight must be real"),
        *(
            ({name: value, "from_logits": False}, ValueError, f"{name} needs logits")
            for name, value in (CONSTANTS | {"return_stats": True}).items()
        ),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        cross_entropy(torch.tensor(X), torch.tensor(Y), **options)
