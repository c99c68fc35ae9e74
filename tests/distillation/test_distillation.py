"""distillation_loss against the float64 oracle, on usual and on hard inputs."""

import itertools
import math
import pickle

import pytest
import torch
from divergence_oracle import BETAS, check, exact
from oracle import FLOATS, Subclass, X, assert_matches, assert_near, peaked, plain, waiting_guesses

from softmax_xent import DistillationLoss, distillation_loss

EVERY_BETA = pytest.mark.parametrize("beta", BETAS)


def on_reference_path(input, *arguments, **options):
    return distillation_loss(input.as_subclass(Subclass), *arguments, **options)


EITHER_PATH = pytest.mark.parametrize("function", [distillation_loss, on_reference_path])


def pair(shape, dtype=torch.float32, teacher_dtype=None):
    """Their log ratios lie on both sides of where the kernels change to a series."""
    teacher = peaked(shape, torch.float64)
    input = teacher + torch.randn(shape) * torch.rand(shape) ** 2 * 4
    return input.to(dtype), teacher.to(teacher_dtype or dtype)


def mask_for(input, dim=-1):
    mask = torch.rand(input.sum(dim).shape) < 0.7
    mask.view(-1)[:1] = True
    return mask


def value_and_gradient(function, student, teacher, **options):
    leaf = torch.as_tensor(student).clone().requires_grad_()
    loss = function(leaf, torch.as_tensor(teacher), **options)
    return plain(loss.detach()), plain(torch.autograd.grad(loss.sum(), leaf)[0])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_shape(divergence_device, dtype):
    # One class; less than a pack for each lane; odd rows; and several packs for each thread.
    for shape, beta in itertools.product([(3, 1), (37, 19), (5, 1027), (3, 9001)], BETAS[:3]):
        input, teacher = pair(shape, dtype)
        check(input, teacher, beta=beta, mask=mask_for(input))


@EVERY_BETA
@EITHER_PATH
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_every_option(planned_device, beta, function, reduction):
    input, teacher = pair((2, 3, 2051))
    options = {"function": function, "beta": beta, "reduction": reduction}
    check(input, teacher, temperature=2.0, **options)
    check(input, teacher, stats=True, mask=mask_for(input), temperature=0.8, **options)
    if reduction == "mean":
        check(input, teacher, mask=mask_for(input), normalizer=11, **options)


def test_the_stats_in_every_kernel(divergence_device):
    input, teacher = pair((5, 1027), torch.bfloat16)
    mask = mask_for(input)
    check(input, teacher, stats=True, beta=0.5, mask=mask, reduction="none")
    _, stats = distillation_loss(input, teacher, mask=mask, return_stats=True)
    assert torch.equal(stats.argmax, input.argmax(1).where(mask, -1))


@pytest.mark.parametrize("dtypes", list(itertools.permutations(FLOATS[:3], 2)), ids=str)
def test_a_teacher_of_another_dtype(planned_device, dtypes):
    for classes in 19, 4099:
        check(*pair((5, classes), *dtypes), beta=1.0)


@pytest.mark.parametrize("dtypes", list(itertools.product(FLOATS[:3], repeat=2)), ids=str)
def test_logged_stats_with_every_pair_of_dtypes(divergence_device, dtypes):
    """The rows are whole packs, and then aligned differently. They end in their largest logits."""

    def with_logged_stats(input, teacher, return_stats, **options):
        loss, stats = distillation_loss(input, teacher, return_stats=True, **options)
        _, logsumexp, entropy, _ = exact(input, teacher, [torch.ones(())], **options)
        assert_matches(stats.logsumexp, logsumexp, input.dtype)
        assert_matches(stats.entropy, entropy, input.dtype)
        assert torch.equal(stats.argmax, input.argmax(1).where(options["mask"], -1))
        return loss

    whole, teacher = pair((4, 2064), *dtypes)
    whole[0, -1] = whole[3, -7] = teacher[2, -2] = 20
    for beta in BETAS[:3]:
        for views in (whole, teacher), (whole[:, 1:-6], teacher[:, 2:-5]):
            check(*views, function=with_logged_stats, beta=beta, mask=torch.arange(4) != 1)


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_any_axis_and_any_strides(divergence_device, dim):
    whole, teacher = pair((7, 41, 22), torch.bfloat16)
    check(whole, teacher, dim=dim, mask=mask_for(whole, dim), reduction="none")
    check(whole[1:, :-1, 1:], teacher[1:, 1:, 1:].contiguous(), dim=dim, beta=0.5)
    check(whole.transpose(0, 2), teacher[:1].expand(7, -1, -1).transpose(0, 2), dim=dim, beta=1.0)


def test_long_rows_that_are_aligned_differently(divergence_device):
    whole, teacher = pair((4, 5008), torch.bfloat16)
    check(whole[:, 1:-6], teacher[:, 2:-5], beta=0.5)


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
def test_rows_of_whole_packs(divergence_device, dtype):
    # A thread may hold all of its share in registers, or the last of several packs.
    for classes, beta in itertools.product([264, 5008], BETAS[:3]):
        input, teacher = pair((4, classes), dtype)
        input[0, -1], teacher[2, -2] = 20, 20
        check(input, teacher, beta=beta, mask=torch.arange(4) != 1)


@pytest.mark.cuda
@pytest.mark.parametrize("classes", [50_257, 151_936, 262_144])
def test_the_plans_of_whole_vocabularies(classes):
    with torch.device("cuda"):
        input, teacher = pair((150, classes), torch.bfloat16)
        for beta in BETAS[:3]:
            check(input, teacher, beta=beta, mask=mask_for(input))


def test_a_lone_row_and_many_axes(planned_device):
    check(*pair((9,)))
    check(*(t.permute(*range(7, -1, -1), 8) for t in pair((2,) * 8 + (3,))), reduction="none")


def assert_close_row_by_row(function, input, teacher, beta, tolerance=1e-4):
    """Unlike `check`, this allows nothing for terms that cancel."""
    options = {"beta": beta, "reduction": "none"}
    loss, grad = value_and_gradient(function, input, teacher, **options)
    wanted_loss, *_, wanted = exact(input, teacher, [torch.ones(len(input))], **options)
    torch.testing.assert_close(loss.double(), wanted_loss.value, rtol=tolerance, atol=0)
    tolerance = max(tolerance, torch.finfo(grad.dtype).eps)
    assert ((grad - wanted.value).norm(dim=1) <= tolerance * wanted.value.norm(dim=1)).all()
    return grad, wanted.value


@EITHER_PATH
@pytest.mark.parametrize("share", [1e-9, 1e-6, 1e-3, 0.04, 0.05])
def test_a_mixture_that_is_nearly_one_model(divergence_device, function, share):
    for beta, dtype in itertools.product([share, 1 - share], [torch.float32, torch.bfloat16]):
        input, teacher = pair((6, 2000), dtype)
        input[0], input[1, 5], teacher[2, 7] = peaked(2000), 35, 30
        input[1, 6] = 35
        if share >= 1e-6:
            assert_close_row_by_row(function, input, teacher, beta)
        else:  # even the oracle's terms would cancel, but the limit is known
            kl = function(input, teacher, beta=round(beta), reduction="none")[3:]
            mixture = function(input, teacher, beta=beta, reduction="none")[3:]
            torch.testing.assert_close(plain(mixture) / share, plain(kl), rtol=1e-4, atol=0)


@EITHER_PATH
@pytest.mark.parametrize("beta", [1.0, 0.5, 0.1, 0.01, 0.99])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_student_that_is_sure_of_a_wrong_class(divergence_device, function, beta, dtype):
    input, teacher = torch.randn(2, 5, 2000).to(dtype)
    rows, tops = torch.arange(5), torch.tensor([0, 7, 999, 1500, 1999])
    input[rows, tops] = input.amax(1) + 22
    grad, wanted = assert_close_row_by_row(function, input, teacher, beta)
    tolerance = max(1e-4, torch.finfo(dtype).eps)
    torch.testing.assert_close(
        grad[rows, tops].double(), wanted[rows, tops], rtol=tolerance, atol=0
    )


@pytest.mark.parametrize("beta", [0.5, 0.01, 0.99])
def test_models_that_each_rule_out_the_others_class(divergence_device, beta):
    input, teacher = torch.tensor([[20.0, 0, -38]]), torch.tensor([[-20.0, 0, 30]])
    grad = value_and_gradient(distillation_loss, input, teacher, beta=beta)[1]
    wanted = exact(input, teacher, [torch.ones(())], beta=beta)[-1].value
    wanted[0, 0] = -wanted[0, 1:].sum()  # which cancels even in float64
    torch.testing.assert_close(grad.double(), wanted, rtol=1e-4, atol=0)


@pytest.mark.parametrize("beta", [1.0, 0.5, 0.05])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("return_stats", [False, True])
def test_every_degree_of_confidence(divergence_device, beta, dtype, return_stats):
    """Somewhere along these rows, the kernels change to their careful passes."""
    input, teacher = torch.randn(2, 64, 2000)
    input[:, 3], teacher[::2, 3] = torch.linspace(8, 24, 64), 9

    def function(*logits, **options):
        result = distillation_loss(*logits, return_stats=return_stats, **options)
        return result[0] if return_stats else result

    assert_close_row_by_row(function, input.to(dtype), teacher.to(dtype), beta)


@EITHER_PATH
def test_which_way_the_kl_goes(divergence_device, function):
    for beta, expected in (0, 0.061554), (1, 0.076667), (0.5, 0.016874):
        assert_near(function(torch.tensor(X[0]), torch.tensor([0.0, 0, 2]), beta=beta), expected)


@EITHER_PATH
def test_a_class_that_only_the_student_masks(divergence_device, function):
    for beta, loss, grad in (
        (0, math.inf, [0.5, -0.5]),
        (1, 0.693147, [0, 0]),
        (0.5, 0.215762, [0, 0]),
    ):
        results = value_and_gradient(function, [0, -math.inf], [0.0, 0], beta=beta)
        assert_near(results[0], loss)
        assert_near(results[1], grad)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("beta", BETAS[:3])
def test_hard_rows(divergence_device, dtype, beta):
    input, teacher = pair((9, 2500), dtype)
    mask = torch.arange(9) != 1
    input[0, 77] = teacher[0, 77] = 45
    input[1] = teacher[1] = math.nan
    input[2, 3:] = teacher[2, 3:] = -math.inf
    input[3, :-2], teacher[3, :-2] = torch.finfo(dtype).min, torch.finfo(dtype).min
    input[4] += 8192
    input[5] = 1
    input[6, 100:], teacher[6, 100:] = -1e9, -math.inf
    teacher[7, 1234] = 150
    # The model that may lack a class which the other has.
    (teacher if beta == 0 else input)[8, 5:2000] = -math.inf
    for function in distillation_loss, on_reference_path:
        loss, grad = value_and_gradient(
            function, input, teacher, beta=beta, mask=mask, reduction="none"
        )
        assert loss.isfinite().all()
        assert grad.isfinite().all()
    mask[6] = beta != 1  # the oracle takes exp(−1e9)·inf to be NaN
    check(input, teacher, beta=beta, mask=mask, reduction="none")


@EVERY_BETA
@EITHER_PATH
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_student_is_the_teacher(planned_device, beta, function, dtype):
    logits = peaked((4, 9001), dtype)
    loss, grad = value_and_gradient(function, logits, logits, beta=beta, reduction="none")
    assert loss.abs().max() <= 1e-12
    assert grad.abs().max() <= 1e-7


@EVERY_BETA
@pytest.mark.parametrize("confidence", [0, 25])
def test_relative_accuracy_as_the_student_nears_the_teacher(divergence_device, beta, confidence):
    """A plain float32 formula is off by 1e-7, which is all of the last rows' loss."""
    gaps = torch.tensor([1, 0.3, 0.1, 1e-2, 1e-3, 1e-4])
    teacher = torch.randn(len(gaps), 3001) * 2
    teacher[:, 1500] += confidence
    input = teacher + torch.randn_like(teacher) * gaps[:, None]
    loss, grad = value_and_gradient(distillation_loss, input, teacher, beta=beta, reduction="none")
    (expected, _), *_, (expected_grad, _) = exact(
        input, teacher, [torch.ones(6)], beta=beta, reduction="none"
    )
    probabilities = teacher.double().softmax(1)
    if confidence:  # float64 would cancel too, so the last rows take the loss's leading term
        differences = input.double() - teacher.double()
        centred = differences - (probabilities * differences).sum(1, keepdim=True)
        expected[-2:] = ((beta * (1 - beta) or 1) / 2 * probabilities * centred**2).sum(1)[-2:]
    assert ((loss / expected - 1).abs() < (2e-3 if confidence else 2e-5)).all()
    # Each exponential is off by its exponent times 2⁻²⁴, and the gradient is their difference.
    sizes = torch.minimum(probabilities, 1 - probabilities).norm(dim=1)
    allowed = (confidence + 10) * 2**-23 * sizes + 1e-5 * expected_grad.norm(dim=1)
    assert ((grad - expected_grad).norm(dim=1) < allowed).all()


@EVERY_BETA
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("model", [0, 1], ids=["student", "teacher"])
def test_a_row_that_is_not_finite_spoils_only_itself(planned_device, beta, bad, model):
    logits = pair((3, 4500))
    logits[model][0, 700] = bad
    for each in value_and_gradient(distillation_loss, *logits, beta=beta, reduction="none"):
        assert each[0].isnan().all()
        assert each[1:].isfinite().all()


@EITHER_PATH
def test_a_masked_row_of_nan_is_as_if_absent(planned_device, function):
    input, teacher = pair((3, 50))
    expected = value_and_gradient(function, input[:2], teacher[:2], beta=0.5)
    input[2] = teacher[2] = math.nan
    loss, grad = value_and_gradient(function, input, teacher, beta=0.5, mask=torch.arange(3) < 2)
    torch.testing.assert_close((loss, grad[:2]), expected)
    assert not grad[2].any()


@EITHER_PATH
@pytest.mark.parametrize("shape", [(0, 5), (2, 0), (2, 5)])
def test_no_row_counts(planned_device, function, shape):
    logits, mask = torch.ones(shape), torch.full(shape[:1], shape[1] == 0)
    for reduction, expected in ("mean", math.nan), ("sum", 0):
        masks = {"mask": mask} if shape[1] else {}
        loss, grad = value_and_gradient(function, logits, logits, reduction=reduction, **masks)
        assert_near(loss, expected)
        assert not grad.any()


@EVERY_BETA
def test_first_and_second_derivatives(planned_device, beta):
    input, teacher = pair((2, 3, 6), torch.float64)
    options = {"beta": beta, "temperature": 1.5, "mask": mask_for(input), "return_stats": True}

    def function(input):
        loss, stats = distillation_loss(input, teacher, **options)
        return loss, stats.logsumexp, stats.entropy

    for leaf in input.requires_grad_(), teacher.clone().requires_grad_():
        assert torch.autograd.gradcheck(function, leaf)
        assert torch.autograd.gradgradcheck(function, leaf)


@EITHER_PATH
def test_the_teacher_gets_no_gradient(function):
    input, teacher = (logits.requires_grad_() for logits in pair((3, 5)))
    function(input, teacher).backward()
    assert teacher.grad is None
    assert not function(input.detach(), teacher).requires_grad


def test_forward_writes_the_gradient_for_a_guess(planned_device):
    input, teacher = pair((4, 50))
    loss = distillation_loss(input.requires_grad_(), teacher)
    (guess,) = waiting_guesses()
    address = guess.grad.data_ptr()
    assert torch.autograd.grad(loss, input)[0].data_ptr() == address


@EVERY_BETA
def test_inplace_backward_overwrites_the_logits(divergence_device, beta):
    leaf, teacher = pair((4, 3000))
    expected = value_and_gradient(distillation_loss, leaf, teacher, beta=beta)[1]
    logits = leaf.requires_grad_() * 1
    loss = distillation_loss(logits, teacher, beta=beta, inplace_backward=True)
    (grad,) = torch.autograd.grad(loss, logits)
    assert grad.data_ptr() == logits.data_ptr()
    torch.testing.assert_close(grad, expected, rtol=0, atol=0)


def test_the_module():
    input, teacher = pair((4, 9, 2))
    options = {"beta": 0.3, "temperature": 2.0, "dim": 1}
    module = pickle.loads(pickle.dumps(DistillationLoss(**options)))
    of_batch = {"mask": mask_for(input, 1), "normalizer": 3}
    assert module(input, teacher, **of_batch) == distillation_loss(
        input, teacher, **options, **of_batch
    )
    assert b"_distillation" not in pickle.dumps(module)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"teacher": torch.zeros(2, 4)},
            ValueError,
            "teacher has 4 classes, but the student has 3",
        ),
        ({"teacher": torch.zeros(1, 3)}, ValueError, "teacher's logits have shape"),
        ({"teacher": torch.zeros(2, 3).long()}, NotImplementedError, "teacher must be float"),
        ({"teacher": torch.zeros(2, 3, device="meta")}, RuntimeError, "teacher is on meta"),
        ({"beta": 1.5}, ValueError, "beta must be between 0 and 1"),
        ({"beta": math.nan}, ValueError, "beta must be between 0 and 1"),
        ({"temperature": 0}, ValueError, "temperature must be positive"),
        ({"temperature": torch.tensor(1.0)}, TypeError, "temperature must be a Python number"),
        ({"mask": torch.ones(2)}, TypeError, "mask must be boolean"),
        ({"mask": torch.ones(3).bool()}, ValueError, "mask has shape"),
        ({"reduction": "batchmean"}, ValueError, "batchmean"),
        ({"reduction": "sum", "normalizer": 2}, ValueError, "normalizer replaces"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        distillation_loss(**{"input": torch.tensor(X), "teacher": torch.tensor(X)} | change)
