"""linear_distillation_loss in every tiling, against float64."""

import math

import pytest
import torch
from divergence_oracle import BETAS, in_torch
from linear_oracle import check_linear, cut_into, gemms, layer, least_limit, step, workspace
from meter import Meter
from oracle import FLOATS
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from softmax_xent import linear_distillation_loss
from softmax_xent._linear import tiling

pytestmark = pytest.mark.filterwarnings("ignore:memory_limit is")


@pytest.fixture(params=[None, 5], ids=["whole", "rows"])
def rows_cut(request, monkeypatch):
    monkeypatch.setattr(tiling, "fewest_classes", lambda dtype: 16_384 * (dtype == torch.float16))
    with cut_into(request.param, None):
        yield


def unfused(
    input, weight, teacher_input, teacher_weight, *, linear_bias=None, teacher_bias=None,
    return_stats=False, **options,
):  # fmt: skip
    teacher = functional.linear(teacher_input, teacher_weight, teacher_bias)
    results = in_torch(functional.linear(input, weight, linear_bias), teacher, **options)
    return results if return_stats else results[:1]


def check(*arguments, **options):
    check_linear(*arguments, function=linear_distillation_loss, oracle=unfused, **options)


def models(batch, classes, dtype, teacher_dtype=None, hidden=(24, 33)):
    """Returns the four operands, and the keywords for both biases and a mask."""
    input, weight, bias, labels = layer(batch, hidden[0], classes, dtype)
    *teacher, teacher_bias, _ = (
        t.detach() for t in layer(batch, hidden[1], classes, teacher_dtype or dtype)
    )
    return (input, weight, *teacher), {
        "linear_bias": bias,
        "teacher_bias": teacher_bias,
        "mask": labels >= 0,
    }


@pytest.mark.usefixtures("rows_cut")
@pytest.mark.parametrize("beta", BETAS[:3])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_option(planned_device, beta, dtype):
    operands, options = models((3, 30), 203, dtype)
    frozen = operands[0], operands[1].detach(), *operands[2:]
    check(*operands, beta=beta)
    check(*operands, beta=beta, **options, temperature=2.0, normalizer=7)
    check(*operands, beta=beta, **options, reduction="none", logit_scale=0.5, skip_ignored=False)
    check(*frozen, beta=beta, mask=options["mask"], reduction="none", softcap=9.0)
    caps = {"softcap": 9.0, "teacher_softcap": 9.0, "teacher_logit_scale": 1.5, "temperature": 0.8}
    check(*operands, beta=beta, **options, **caps, reduction="sum", return_stats=True)
    check(*operands, beta=beta, teacher_softcap=20.0, return_stats=True, through_stats=False)


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
def test_caps_and_unequal_scales_in_every_kernel(divergence_device, dtype):
    operands, options = models((64,), 2064, dtype)
    options |= {"return_stats": True, "through_stats": False}
    for beta in BETAS[:3]:
        check(*operands, beta=beta, teacher_logit_scale=1.5, **options)
        check(*operands, beta=beta, softcap=9.0, **options)
        check(*operands, beta=beta, softcap=30.0, teacher_softcap=9.0, **options)


@pytest.mark.parametrize("beta", BETAS[:3])
def test_a_float16_gradient_in_forward(beta):
    operands, options = models((90,), 16_384, torch.float16)
    with cut_into(32, None):
        assert gemms(*operands, function=linear_distillation_loss) == 3 + 33 / 24
        check(*operands, beta=beta, mask=options["mask"], upstream=1000)


@pytest.mark.parametrize("classes", [1024, 2049, 5000])
def test_rows_of_the_tuned_kernels(planned_device, classes):
    operands, options = models((70,), classes, torch.bfloat16)
    for beta in BETAS[:3]:
        with cut_into(32, None):
            check(*operands, beta=beta, **options)


@pytest.mark.usefixtures("rows_cut")
def test_a_teacher_of_another_dtype_and_autocast(planned_device):
    for dtypes in (torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16):
        operands, options = models((90,), 203, *dtypes)
        results = [
            function(*operands, **options) for function in (linear_distillation_loss, unfused)
        ]
        torch.testing.assert_close(results[0], results[1][0], rtol=1e-3, atol=0)
    operands, options = models((90,), 203, torch.float32)
    check(*operands, **options, autocast=torch.bfloat16)


@pytest.mark.usefixtures("rows_cut")
@pytest.mark.parametrize("beta", BETAS[:3])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_float16_gradients_row_by_row(planned_device, beta, reduction):
    """The logits are exact, and each row is nearer to the teacher than the one before."""
    teacher = (torch.randn(12, 64) * 4).round().div(2).half()
    steps = torch.randint_like(teacher, -2, 3) * 2.0 ** -torch.arange(12).div(2).floor()[:, None]
    input, weight = (teacher + steps).half().requires_grad_(), torch.eye(64).half()
    options = {"beta": beta, "reduction": reduction}
    for head in weight, weight.clone().requires_grad_():
        loss = linear_distillation_loss(input, head, teacher, weight, **options)
        wide = input.detach().double().requires_grad_()
        (grad,) = torch.autograd.grad(loss.sum() * 4096, input)
        (expected,) = torch.autograd.grad(in_torch(wide, teacher, **options)[0].sum() * 4096, wide)
        assert ((grad - expected).norm(dim=1) < 1e-3 * expected.norm(dim=1)).all()


@pytest.mark.usefixtures("rows_cut")
@pytest.mark.parametrize("skip_ignored", [False, True])
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_masked_row_may_hold_anything(planned_device, skip_ignored, create_graph):
    operands, options = models((9,), 20, torch.float32)
    expected = step(*operands, function=linear_distillation_loss, **options)
    operands[0].detach()[1] = operands[2][1] = math.nan
    loss = linear_distillation_loss(*operands, **options, skip_ignored=skip_ignored)
    grads = torch.autograd.grad(
        loss, [*operands[:2], options["linear_bias"]], create_graph=create_graph
    )
    torch.testing.assert_close(grads, expected)


@pytest.mark.usefixtures("rows_cut")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_second_backward_gives_the_same_bits(planned_device, reduction):
    operands, options = models((12,), 20, torch.bfloat16)
    total = linear_distillation_loss(*operands, **options, reduction=reduction).square().sum()
    first, second = (torch.autograd.grad(total, operands[:2], retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("beta", BETAS[:3])
def test_first_and_second_derivatives(planned_device, beta):
    operands, options = models((4,), 6, torch.float64, hidden=(3, 2))
    bias = options.pop("linear_bias")

    def function(input, weight, bias):
        return linear_distillation_loss(
            input, weight, *operands[2:], linear_bias=bias, beta=beta, softcap=5.0, **options
        )

    assert torch.autograd.gradcheck(function, (*operands[:2], bias))
    assert torch.autograd.gradgradcheck(function, (*operands[:2], bias))


@pytest.mark.parametrize(
    ("rows", "reduction", "is_frozen", "expected"),
    [
        (4, "mean", False, 4),
        (None, "mean", False, 4),
        (None, "none", False, 4),
        (4, "none", True, 3),
    ],
)
def test_the_gemms_that_it_takes(planned_device, rows, reduction, is_frozen, expected):
    operands, _ = models((16,), 2048, torch.bfloat16, hidden=(8, 8))
    operands[1].requires_grad_(not is_frozen)
    with cut_into(rows, None), Meter() as meter:
        step(*operands, function=linear_distillation_loss, reduction=reduction)
    assert meter.multiply_adds == expected * 16 * 8 * 2048


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_memory(planned_device, dtype):
    rows = 40_000 if planned_device == "cuda" else 300
    operands, options = models((rows,), 5001, dtype)
    options["function"] = linear_distillation_loss
    least = least_limit(*operands, **options)
    for limit in least + rows * 500, least + rows * 5000:
        assert workspace(*operands, memory_limit=limit, **options) <= limit


@pytest.mark.cuda
def test_the_workspace_stops_growing_with_the_tokens():
    def of(rows):
        with torch.device("cuda"):
            operands, _ = models((rows,), 100_000, torch.bfloat16)
        return workspace(*operands, function=linear_distillation_loss)

    assert of(80_000) < 1.02 * of(8000) < 8000 * 100_000 * 2


@pytest.mark.parametrize(("batch", "classes"), [((0,), 5), ((), 5), ((2,), 1)])
def test_no_rows_a_lone_row_and_one_class(planned_device, batch, classes):
    operands, _ = models(batch, classes, torch.float64)
    outcomes = []
    for loss in (
        linear_distillation_loss(*operands, reduction="sum"),
        unfused(*operands, reduction="sum")[0],
    ):
        outcomes.append([loss, *torch.autograd.grad(loss, operands[:2])])
    torch.testing.assert_close(*outcomes)


def test_the_teacher_gets_no_gradient():
    operands, _ = models((4,), 6, torch.float32)
    linear_distillation_loss(*(tensor.requires_grad_() for tensor in operands)).backward()
    assert [tensor.grad is None for tensor in operands] == [False, False, True, True]


def test_bad_arguments():
    (input, weight, teacher_input, teacher_weight), _ = models((4,), 6, torch.float32)
    for teacher, options, message in [
        ((teacher_input, teacher_weight[:5]), {}, "teacher has 5 classes, but the student has 6"),
        ((teacher_input[:3], teacher_weight), {}, "teacher's logits have shape"),
        ((input, teacher_weight), {}, "teacher_input must have the shape"),
        ((teacher_input, teacher_weight), {"teacher_bias": torch.ones(5)}, "teacher_bias must"),
        ((teacher_input, teacher_weight), {"teacher_softcap": 0}, "teacher_softcap must be"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=message):
            linear_distillation_loss(input, weight, *teacher, **options)


@pytest.mark.parametrize("classes", [10, 3000])
@pytest.mark.parametrize(
    "options", [{"softcap": 30.0, "teacher_softcap": 30.0}, {"teacher_logit_scale": 0.5}], ids=str
)
def test_a_frozen_heads_gradient_in_forward_leaves_the_stats_alone(
    planned_device, options, classes
):
    (input, weight, *_), teacher = (layer((12,), 24, classes, torch.bfloat16) for _ in range(2))
    call = input, weight.detach(), *teacher[:2]
    options = options | {"reduction": "none", "return_stats": True}
    with cut_into(5, None):
        _, stats = linear_distillation_loss(*call, **options)
        with torch.no_grad():
            _, expected = linear_distillation_loss(*call, **options)
    assert stats.entropy.min() > 0
    torch.testing.assert_close(tree_leaves(stats), tree_leaves(expected), rtol=0, atol=0)
