"""Every public function through every path, from one table. A new function is one more row.

The eager call is the standard here. Each family's own tests compare that with an oracle.
"""

import io
import warnings
from functools import partial

import pytest
import torch
from compiling import as_module, compiled, exported, needs_jit_trace
from oracle import CONSTANTS, Subclass, plain, waiting_guesses
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.autograd.functional import jacobian
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from user_losses import huber

import softmax_xent as sx
from softmax_xent import compat

CLASSES = 5
HUBER = sx.pointwise_loss(huber)


def with_every_option(logits, labels, weight, sample_weight):
    options = {"sample_weight": sample_weight, "normalizer": 3, "return_stats": True, **CONSTANTS}
    return sx.cross_entropy(logits, labels, weight, label_smoothing=0.1, **options)


def linear_with_every_option(hidden, head, labels, bias, sample_weight):
    options = {"sample_weight": sample_weight, "reduction": "none", "return_stats": True}
    return sx.linear_cross_entropy(hidden, head, labels, linear_bias=bias, **options, **CONSTANTS)


def log_probs_with_every_option(logits, ids, temperature):
    return sx.log_probs(logits, ids, temperature=temperature + 0.5, softcap=9.0, return_stats=True)


def linear_log_probs_with_every_option(hidden, head, ids, bias, temperature):
    options = {"linear_bias": bias, "temperature": temperature + 0.5, "return_stats": True}
    return sx.linear_log_probs(hidden, head, ids, logit_scale=0.7, **options)


def log_probs_with_the_rest(logits, ids, temperature):
    options = {"temperature": temperature + 0.5, "softcap": 9.0, "return_stats": True}
    return sx.log_probs(logits, ids, append_rest=True, **options)


def log_probs_with_a_support(logits, labels, ids):
    return sx.log_probs(logits, labels, support=ids, softcap=9.0, return_stats=True)


def linear_log_probs_with_a_support(hidden, head, labels, ids, bias):
    return sx.linear_log_probs(hidden, head, labels, support=ids, linear_bias=bias)


def linear_top_with_every_option(hidden, head, bias, temperature):
    options = {"temperature": temperature + 0.5, "num_classes": 4, "append_rest": True}
    return sx.linear_top_log_probs(hidden, head, 2, linear_bias=bias, softcap=9.0, **options)


def distillation_with_every_option(logits, teacher, mask):
    options = {"beta": 0.3, "temperature": 2.0, "return_stats": True}
    return sx.distillation_loss(logits, teacher, mask=mask, **options)


def linear_distillation_with_every_option(hidden, head, teacher, teacher_head, bias, mask):
    options = {"beta": 1.0, "softcap": 9.0, "reduction": "none", "return_stats": True}
    return sx.linear_distillation_loss(
        hidden, head, teacher, teacher_head, linear_bias=bias, mask=mask, **options
    )


def padded(function, place, **options):
    """The last class is padding, so it cannot be among the ids, which are argument `place`."""
    return lambda *tensors: function(
        *tensors[:place], tensors[place].clamp(max=CLASSES - 2), num_classes=CLASSES - 1, **options
    )


@sx.pointwise_loss
def siglip(x, sign, bias, *, scale):
    return -torch.nn.functional.logsigmoid(sign * (scale * x + bias))


def huber_with_every_option(logits, target, weight):
    return HUBER(logits, target, delta=1.5, weight=weight, normalizer=3)


# Each row has the function, and the names in `make_tensors` of its arguments. A row's name starts
# with that of the public function.
CALLS = {
    "cross_entropy": (sx.cross_entropy, "logits labels"),
    "cross_entropy/probabilities": (partial(sx.cross_entropy, reduction="none"), "logits soft"),
    "cross_entropy/options": (with_every_option, "logits labels weight rows"),
    "loss_and_grad": (partial(sx.loss_and_grad, grad_scale=3.0), "logits labels"),
    "linear_cross_entropy": (sx.linear_cross_entropy, "hidden head labels"),
    "linear_cross_entropy/options": (linear_with_every_option, "hidden head labels bias rows"),
    "log_probs": (partial(sx.log_probs, temperature=0.7), "logits labels"),
    "log_probs/options": (log_probs_with_every_option, "logits ids rows"),
    "linear_log_probs": (sx.linear_log_probs, "hidden head labels"),
    "linear_log_probs/options": (linear_log_probs_with_every_option, "hidden head ids bias rows"),
    "log_probs/rest": (log_probs_with_the_rest, "logits ids rows"),
    "log_probs/support": (log_probs_with_a_support, "logits labels ids"),
    "linear_log_probs/rest": (partial(sx.linear_log_probs, append_rest=True), "hidden head ids"),
    "linear_log_probs/support": (linear_log_probs_with_a_support, "hidden head labels ids bias"),
    "top_log_probs": (partial(sx.top_log_probs, k=3, dim=0), "logits"),
    "linear_top_log_probs": (linear_top_with_every_option, "hidden head bias rows"),
    "distillation_loss": (sx.distillation_loss, "logits teacher"),
    "distillation_loss/options": (distillation_with_every_option, "logits teacher mask"),
    "linear_distillation_loss": (sx.linear_distillation_loss, "hidden head teacher teacher_head"),
    "linear_distillation_loss/options": (
        linear_distillation_with_every_option,
        "hidden head teacher teacher_head bias mask",
    ),
    "cross_entropy/padded": (padded(sx.cross_entropy, 1), "logits labels"),
    "loss_and_grad/padded": (padded(sx.loss_and_grad, 1), "logits labels"),
    "linear_cross_entropy/padded": (padded(sx.linear_cross_entropy, 2), "hidden head labels"),
    "log_probs/padded": (padded(sx.log_probs, 1), "logits ids"),
    "log_probs/padded_rest": (padded(sx.log_probs, 1, append_rest=True), "logits ids"),
    "linear_log_probs/padded": (padded(sx.linear_log_probs, 2), "hidden head labels"),
    "linear_log_probs/padded_rest": (
        padded(sx.linear_log_probs, 2, append_rest=True),
        "hidden head ids",
    ),
    "distillation_loss/padded": (partial(sx.distillation_loss, num_classes=4), "logits teacher"),
    "linear_distillation_loss/padded": (
        partial(sx.linear_distillation_loss, num_classes=4),
        "hidden head teacher teacher_head",
    ),
    "softmax": (partial(sx.softmax, dim=1), "logits"),
    "log_softmax": (partial(sx.log_softmax, dim=0), "logits"),
    "logsumexp": (partial(sx.logsumexp, dim=1), "logits"),
    "binary_cross_entropy_with_logits": (sx.binary_cross_entropy_with_logits, "logits soft weight"),
    "hinge_loss": (partial(sx.hinge_loss, margin=1.5), "logits signs"),
    "sigmoid_focal_loss": (partial(sx.sigmoid_focal_loss, gamma=1.5), "logits soft"),
    "pointwise_loss": (partial(siglip, scale=0.7, reduction="none"), "logits signs bias"),
    "pointwise_loss/options": (huber_with_every_option, "logits soft weight"),
    "softmax_with_cross_entropy": (
        partial(compat.softmax_with_cross_entropy, return_softmax=True),
        "logits labels",
    ),
    "softmax_output": (
        partial(compat.softmax_output, ignore_label=-100, use_ignore=True, out_grad=True),
        "logits labels",
    ),
}
WITHOUT_AUTOGRAD = {
    "loss_and_grad",
    "loss_and_grad/padded",
    "top_log_probs",
    "linear_top_log_probs",
}
# Its gradient is by design not that of its result.
WITHOUT_A_TRUE_DERIVATIVE = {*WITHOUT_AUTOGRAD, "softmax_output"}


def make_tensors(rows, device):
    tensors = {
        "logits": 3 * torch.randn(rows, CLASSES),
        "soft": torch.rand(rows, CLASSES),
        "hidden": torch.randn(rows, 3),
        "head": torch.randn(CLASSES, 3),
        "bias": torch.randn(CLASSES),
        "rows": torch.rand(rows),
    }
    tensors = {name: t.to(device, torch.float64).requires_grad_() for name, t in tensors.items()}
    return tensors | {
        "labels": (torch.arange(rows) % CLASSES).index_fill(0, torch.tensor(1), -100).to(device),
        "ids": torch.tensor([[0, 0], [-100, -100], [-100, 4], [3, 1]])[torch.arange(rows) % 4].to(
            device
        ),
        "mask": (torch.arange(rows) != 1).to(device),
        "teacher": torch.randn(rows, CLASSES).to(device, torch.float64),
        "teacher_head": torch.randn(CLASSES, CLASSES).to(device, torch.float64),
        "weight": torch.rand(CLASSES).to(device, torch.float64),
        "signs": torch.randn(rows, CLASSES).sign().to(device, torch.float64),
    }


class Call:
    """A row of the table on one device. Calling it returns a flat tuple of results."""

    def __init__(self, name, device):
        self.name, self.device = name, device
        function, self.names = CALLS[name]
        self.function = lambda *tensors: tuple(tree_leaves(function(*tensors)))

    @property
    def has_kernels(self):
        """On the CPU, the operator of a user's loss decomposes into torch's own."""
        return self.device.type == "cuda" or not self.name.startswith("pointwise_loss")

    def inputs(self, rows=4):
        tensors = make_tensors(rows, self.device)
        return tuple(tensors[name] for name in self.names.split())

    def assert_same(self, function, rows=4):
        """Compares values and gradients with the eager call's, on new inputs."""
        inputs = self.inputs(rows)
        assert_close(step(function, *inputs), step(self.function, *inputs))


def total(results):
    """A scalar in which each element of each float result has another factor."""
    return sum((r * r.detach().cos()).sum() for r in results if r.is_floating_point())


def step(function, *inputs):
    results = function(*inputs)
    leaves, scalar = [t for t in inputs if t.requires_grad], total(results)
    grads = torch.autograd.grad(scalar, leaves) if scalar.requires_grad else ()
    return [t.detach() for t in (*results, *grads)]


def of_first(function, others):
    """Returns the float results as a function of the first input alone."""
    others = [t.detach() for t in others]
    return lambda first: tuple(r for r in function(first, *others) if r.is_floating_point())


def each_call(without=()):
    @pytest.fixture(params=[name for name in CALLS if name not in without])
    def fixture(request, on):
        return Call(request.param, on(0).device)

    return fixture


call = each_call()
differentiable = each_call(WITHOUT_AUTOGRAD)
with_true_derivative = each_call(WITHOUT_A_TRUE_DERIVATIVE)


def test_the_table_has_every_public_function():
    functions = {name for name in (*sx.__all__, *compat.__all__) if name.islower()}
    without_tensors = {"check_labels", "compat", "fuse", "unfuse", "explain"}
    assert {name.split("/")[0] for name in CALLS} == functions - without_tensors


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_grad(call, mode):
    inputs = call.inputs()
    expected, program = call.function(*inputs), exported(call.function, *inputs)
    with mode():
        assert_close([call.function(*inputs), program(*inputs)], [expected] * 2)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compile(call, backend):
    function = compiled(call.function, backend, dynamic=True)
    call.assert_same(function, 4)
    call.assert_same(function, 7)


@pytest.mark.parametrize("strict", [False, True])
def test_export(call, strict):
    program = torch.export.export(as_module(call.function), call.inputs(), strict=strict)
    for each in program, program.run_decompositions():
        has_operator = each is program or call.has_kernels
        assert not has_operator or "softmax_xent" in each.graph_module.print_readable(
            print_output=False
        )
        call.assert_same(each.module())
    call.assert_same(compiled(program.module()))


class NeedsSeen(TorchDispatchMode):
    """Lists the `needs` that reach our forward operators."""

    def __init__(self):
        super().__init__()
        self.needs = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "softmax_xent" and operator.name().endswith("_forward"):
            self.needs += arguments[0]
        return operator(*arguments, **keywords or {})


@pytest.mark.parametrize("exported_with_grad", [False, True])
def test_a_program_prepares_a_gradient_only_if_one_is_needed(differentiable, exported_with_grad):
    inputs = differentiable.inputs()
    example = tuple(t if exported_with_grad else t.detach() for t in inputs)
    program = torch.export.export(as_module(differentiable.function), example)
    for module in program.module(), program.run_decompositions().module():
        for grad_mode in False, True:
            with torch.set_grad_enabled(grad_mode), NeedsSeen() as seen:
                results = module(*inputs)
            assert results[0].requires_grad == grad_mode
            assert any(seen.needs) == (grad_mode and differentiable.has_kernels)
            assert grad_mode or not waiting_guesses()
            del results


@needs_jit_trace
def test_jit_trace(call):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", torch.jit.TracerWarning)  # pytest resets our own filter
        traced = torch.jit.trace(call.function, call.inputs(4))
    assert ("softmax_xent::" in str(traced.graph)) == call.name.startswith("loss_and_grad")
    call.assert_same(traced, 4)
    call.assert_same(traced, 7)


@needs_jit_trace
def test_a_jit_trace_of_the_module_can_be_saved(on):
    call, file = Call("cross_entropy", on(0).device), io.BytesIO()
    torch.jit.save(torch.jit.trace(sx.CrossEntropyLoss(), call.inputs()), file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    call.assert_same(lambda *inputs: (loaded(*inputs),), 7)


@pytest.mark.parametrize("settings", [{}, {"tracing_mode": "symbolic"}], ids=["real", "symbolic"])
def test_make_fx_of_forward_and_backward(call, settings):
    graph = make_fx(lambda *inputs: step(call.function, *inputs), **settings)(*call.inputs())
    inputs = call.inputs()
    assert_close(graph(*(t.detach() for t in inputs)), step(call.function, *inputs))


def test_make_fx_before_dispatch(call):
    call.assert_same(make_fx(call.function, pre_dispatch=True)(*call.inputs()))


def test_checkpoint(differentiable):
    differentiable.assert_same(partial(checkpoint, differentiable.function, use_reentrant=False))


@pytest.mark.parametrize("saves", ["gemms", "everything"])
def test_selective_checkpoint(differentiable, saves):
    gemms = torch.ops.aten.mm, torch.ops.aten.addmm

    def policy(context, operator, *arguments, **keywords):
        is_saved = saves == "everything" or operator.overloadpacket in gemms
        return CheckpointPolicy.MUST_SAVE if is_saved else CheckpointPolicy.PREFER_RECOMPUTE

    def squared(*inputs):  # whose backward needs the results computed again
        return [result * result for result in differentiable.function(*inputs)]

    contexts = partial(create_selective_checkpoint_contexts, policy)
    inputs = differentiable.inputs()
    actual = step(partial(checkpoint, squared, use_reentrant=False, context_fn=contexts), *inputs)
    assert_close(actual, step(squared, *inputs))


def test_compiled_autograd_after_an_eager_forward(differentiable):
    inputs = differentiable.inputs()
    leaves = [t for t in inputs if t.requires_grad]
    expected = torch.autograd.grad(total(differentiable.function(*inputs)), leaves)
    for _ in range(2):
        scalar = total(differentiable.function(*inputs))
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            assert_close(torch.autograd.grad(scalar, leaves), expected)


def test_a_tensor_subclass(call):
    def on_subclass(first, *others):
        return [plain(result) for result in call.function(first.as_subclass(Subclass), *others)]

    call.assert_same(on_subclass)


def test_lazily_negated_views(call):
    """`imag` of a conjugate is a view whose memory holds the negated values."""

    def negated(t):
        view = torch.complex(t, -t).conj().imag if t.is_floating_point() else t
        assert view.is_neg() == t.is_floating_point()
        return view

    call.assert_same(lambda *inputs: call.function(*map(negated, inputs)))


def test_an_upstream_of_zeros_without_memory(with_true_derivative):
    first, *others = with_true_derivative.inputs()
    result = with_true_derivative.function(first, *others)[0]
    zeros = torch._efficientzerotensor(result.shape, dtype=result.dtype, device=result.device)
    assert not torch.autograd.grad(result, first, zeros)[0].any()


@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_tensors_without_values(call, kind):
    inputs = call.inputs()
    expected = [(t.shape, t.dtype) for t in step(call.function, *inputs)]
    if kind == "meta":
        results = step(call.function, *(t.to("meta") for t in inputs))
    else:
        with FakeTensorMode() as mode:
            results = step(call.function, *map(mode.from_tensor, inputs))
    assert [(t.shape, t.dtype) for t in results] == expected


def eager_and_exported(call):
    first, *others = inputs = call.inputs()
    functions = call.function, exported(call.function, *inputs)
    return first, [of_first(function, others) for function in functions]


def test_vmap(call):
    first, functions = eager_and_exported(call)
    batch = torch.stack([first, 2 * first]).detach()
    expected = tuple(map(torch.stack, zip(*map(functions[0], batch), strict=True)))
    # An operator that writes to its argument has no rule for a batch.
    for function in functions[:1] if call.name in WITHOUT_AUTOGRAD else functions:
        if call.name == "softmax_output" and function is not functions[0]:
            continue  # torch.func cannot enter an autograd.Function from within an operator
        assert_close(torch.func.vmap(function)(batch), expected)


def test_a_vectorized_jacobian(differentiable):
    first, functions = eager_and_exported(differentiable)
    expected = jacobian(functions[0], first)
    for function in functions:
        assert_close(jacobian(function, first, vectorize=True), expected)


def test_func_jacobians_and_forward_mode(with_true_derivative):
    first, functions = eager_and_exported(with_true_derivative)
    expected, first = jacobian(functions[0], first), first.detach()
    for function in functions:
        assert_close(torch.func.jacrev(function)(first), expected)
        assert_close(torch.func.jacfwd(function)(first), expected)
        with forward_ad.dual_level():
            result = function(forward_ad.make_dual(first, first))[0]
            tangent = forward_ad.unpack_dual(result).tangent
        assert_close(tangent, (expected[0] * first).sum((-2, -1)))


def test_first_and_second_derivatives(with_true_derivative):
    first, functions = eager_and_exported(with_true_derivative)
    for function in functions:
        assert torch.autograd.gradcheck(function, first)
        assert torch.autograd.gradgradcheck(function, first)


def test_opcheck_on_the_operators_that_a_trace_records(call):
    graph = make_fx(lambda *inputs: step(call.function, *inputs))(*call.inputs())
    checked = []

    class Checker(torch.fx.Interpreter):
        def call_function(self, operator, arguments, keywords):
            if getattr(operator, "namespace", None) == "softmax_xent":
                torch.library.opcheck(operator, arguments, keywords)
                checked.append(operator)
            return super().call_function(operator, arguments, keywords)

    Checker(graph).run(*(t.detach() for t in call.inputs()))
    assert bool(checked) == call.has_kernels


def on_dtensors(device):
    mesh = init_device_mesh(device, (torch.distributed.get_world_size(),))
    names = CALLS.keys() - {"softmax_output"}  # which refuses them
    if torch.__version__ < "2.11":  # whose DTensors lack the logsigmoid that this loss calls
        names.remove("pointwise_loss")
    for name in sorted(names):
        call = Call(name, device)

        def function(*inputs, call=call):
            results = call.function(*(DTensor.from_local(t, mesh, [Replicate()]) for t in inputs))
            return [result.full_tensor() for result in results]

        torch.manual_seed(0)
        call.assert_same(function)


def test_dtensors(ranks):
    ranks.run(on_dtensors, "cpu")
