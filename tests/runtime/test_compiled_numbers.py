"""Under torch.compile, numbers that change with each step and sizes that depend on the data."""

from functools import partial

import pytest
import torch
from compiling import compiled
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_leaves

import softmax_xent as sx
from softmax_xent import compat

CLASSES = 8
# They pass through 0 and 1, where a shortcut for a default would need one more graph.
FRACTIONS = [0.5, 0.25, 0.0, 1.0, *(n / 11 for n in range(1, 9))]
POSITIVE = [0.5, 0.25, 1.0, *(n / 3 for n in range(4, 13))]
COUNTS = [*range(5, 17)]
OPTIONS = {
    "normalizer": POSITIVE,
    "logit_scale": POSITIVE,
    "softcap": POSITIVE,
    "z_loss": FRACTIONS,
    "label_smoothing": FRACTIONS,
}


def linear(x, y, **options):
    return sx.linear_cross_entropy(x, torch.eye(CLASSES, device=x.device) + 1, y, **options)


def loss_and_grad(x, y, **options):
    return sx.loss_and_grad(x, y, **options)[1] * x


def hinge(x, y, **options):
    return sx.hinge_loss(x, x.detach().cos().sign(), **options)


def distillation(x, y, **options):
    return sx.distillation_loss(x, x.detach().cos(), **options)


SCHEDULES = {
    "cross_entropy": (sx.cross_entropy, OPTIONS),
    "counts": (sx.cross_entropy, {"normalizer": COUNTS, "softcap": COUNTS}),
    "linear": (linear, OPTIONS | {"memory_limit": [2**30 + n for n in COUNTS]}),
    "loss_and_grad": (loss_and_grad, OPTIONS | {"grad_scale": POSITIVE}),
    "log_probs": (sx.log_probs, dict.fromkeys(["temperature", "logit_scale", "softcap"], POSITIVE)),
    "distillation": (distillation, {"beta": FRACTIONS, "temperature": POSITIVE}),
    "hinge": (hinge, {"margin": FRACTIONS}),
    "mxnet": (compat.softmax_output, {"grad_scale": POSITIVE, "smooth_alpha": FRACTIONS}),
}


def value_and_gradient(function, x, *arguments, **options):
    total = sum(result.sum() for result in tree_leaves(function(x, *arguments, **options)))
    return total.detach().clone(), torch.autograd.grad(total, x)[0].clone()


def graphs_for(function, schedule, on, backend="aot_eager", **settings):
    """Also compares each step with the eager one."""
    x, y = on(3 * torch.randn(4, CLASSES)).requires_grad_(), on([0, 7, 2, 3])
    counter = CompileCounterWithBackend(backend)
    step = compiled(lambda x, y, options: function(x, y, **options), counter, **settings)
    for values in zip(*schedule.values(), strict=True):
        options = dict(zip(schedule, values, strict=True))
        expected = value_and_gradient(function, x, y, **options)
        torch.testing.assert_close(value_and_gradient(step, x, y, options), expected)
    return counter.frame_count


@pytest.mark.parametrize("name", SCHEDULES)
def test_all_numbers_at_once_compile_twice_as_torchs_do(on, name):
    if "temperature" in SCHEDULES[name][1] and torch.__version__ < "2.13":
        pytest.skip("older releases compile again for each value of a quotient of numbers")
    backend = "inductor" if name in ("cross_entropy", "linear") else "aot_eager"
    assert graphs_for(*SCHEDULES[name], on, backend) == 2


@pytest.mark.parametrize("option", OPTIONS)
def test_each_number_alone(on, option):
    assert graphs_for(sx.cross_entropy, {option: OPTIONS[option]}, on) == 2


def test_a_temperature_in_a_tensor_and_beta_need_no_new_torch(on):
    temperatures = [on(torch.tensor(number)) for number in POSITIVE]
    assert graphs_for(sx.log_probs, {"temperature": temperatures}, on) == 1
    assert graphs_for(distillation, {"beta": FRACTIONS}, on) == 2


def test_dynamic_compiles_once(on):
    assert graphs_for(sx.cross_entropy, OPTIONS, on, dynamic=True) == 1


def test_a_modules_attribute(on):
    criterion = sx.CrossEntropyLoss()
    counter = CompileCounterWithBackend("aot_eager")
    step, x, y = compiled(criterion, counter), on(torch.randn(4, CLASSES)), on([0, 7, 2, 3])
    for criterion.z_loss in FRACTIONS:
        assert step(x, y) == criterion(x, y)
    assert counter.frame_count == 2


def test_a_scheduled_number_is_still_checked(on):
    step = torch.compile(sx.cross_entropy, backend="aot_eager")
    x, y = on(torch.randn(4, CLASSES)), on([0, 7, 2, 3])
    for scale in POSITIVE[:3]:
        step(x, y, logit_scale=scale)
    with pytest.raises(ValueError, match="logit_scale must be positive"):
        step(x, y, logit_scale=-1.0)


@pytest.mark.cuda
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_cuda_graph_never_replays_an_old_number(name):
    torch.compiler.reset()
    function, schedule = SCHEDULES[name]
    if "temperature" in schedule and torch.__version__ < "2.13":  # each value takes a graph
        schedule = {option: values[:4] for option, values in schedule.items()}
    step = compiled(
        lambda x, y, options: function(x.sin(), y, **options) * 2,
        "inductor",
        mode="reduce-overhead",
    )
    x = torch.randn(4, CLASSES, device="cuda", requires_grad=True)
    y = torch.tensor([0, 7, 2, 3], device="cuda")
    for values in zip(*schedule.values(), strict=True):
        options = dict(zip(schedule, values, strict=True))
        expected = value_and_gradient(lambda x, **o: function(x.sin(), y, **o) * 2, x, **options)
        torch.testing.assert_close(value_and_gradient(step, x, y, options), expected)


def test_a_size_as_the_normalizer_of_an_exported_program(on):
    class Loss(torch.nn.Module):
        def forward(self, x, y):
            return sx.cross_entropy(x, y, normalizer=2 * x.shape[0])

    x, y, rows = on(torch.randn(4, CLASSES)), on([0, 7, 2, 3]), {0: torch.export.Dim("rows")}
    exported = torch.export.export(Loss(), (x, y), dynamic_shapes=(rows, rows)).module()
    assert exported(x[:3], y[:3]) == Loss()(x[:3], y[:3])


MASKED = {
    "softmax": lambda x, y: sx.softmax(x, -1).square(),
    "log_softmax": lambda x, y: sx.log_softmax(x, -1),
    "log_softmax_over_the_rows": lambda x, y: sx.log_softmax(x, 0),
    "logsumexp": lambda x, y: sx.logsumexp(x, -1),
    "logsumexp_over_the_rows": lambda x, y: sx.logsumexp(x, 0),
    "cross_entropy": partial(sx.cross_entropy, reduction="none", return_stats=True),
    "sample_weight": lambda x, y: sx.cross_entropy(x, y, sample_weight=y + 1, reduction="sum"),
    "probabilities": lambda x, y: sx.cross_entropy(x, x.detach().cos().abs(), reduction="sum"),
    "loss_and_grad": loss_and_grad,
    "linear": partial(linear, reduction="none"),
    "binary": lambda x, y: sx.binary_cross_entropy_with_logits(
        x, x.detach().cos().abs(), y[:, None], reduction="sum"
    ),
    "hinge": partial(hinge, reduction="none"),
    "paddle": partial(compat.softmax_with_cross_entropy, return_softmax=True),
    "mxnet": compat.softmax_output,
}


@pytest.mark.parametrize("name", MASKED)
def test_rows_that_a_mask_selects(on, name):
    def function(x, y, mask):
        # From a second mask, whose count the compiler cannot tell to be the same.
        return MASKED[name](x[mask], y[mask & (y >= 0)])

    x, y = on(torch.randn(9, CLASSES)).requires_grad_(), on(torch.randint(CLASSES, (9,)))
    step = compiled(function, "inductor" if name == "log_softmax" else "aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for count in 5, CLASSES, 1, 0:
            mask = on(torch.randperm(9) < count)
            outcomes = (value_and_gradient(run, x, y, mask) for run in (step, function))
            torch.testing.assert_close(*outcomes)
