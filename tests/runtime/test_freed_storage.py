"""A tensor whose storage is too small for it is an error that names it, and never a stray read."""

from functools import partial

import pytest
import torch
from compiling import exported
from torch.utils._pytree import tree_leaves

import softmax_xent as sx
from softmax_xent import compat

SHAPES = {"rows": (4, 8), "lone_row": (8,), "many_axes": (2, 8, 2, 1, 2, 1, 2, 2)}


@sx.pointwise_loss
def squared_error(x, t):
    return (x - t) ** 2


def cases(shape, dtype):
    """Each function, its tensors, and the names of those that its backward pass reads."""
    axis = min(len(shape) - 1, 1)
    logits, rows = torch.randn(shape, dtype=dtype), shape[:axis] + shape[axis + 1 :]
    labels, soft = torch.randint(8, rows), torch.rand(shape, dtype=dtype)
    pair = {"input": logits, "target": labels}
    extras = {
        "weight": torch.rand(8, dtype=dtype),
        "sample_weight": torch.rand(rows, dtype=dtype),
        "normalizer": torch.tensor(3, dtype=torch.int32),
    }
    layer = {
        "input": torch.randn(*rows, 3, dtype=dtype),
        "linear_weight": torch.randn(8, 3, dtype=dtype),
        "linear_bias": torch.randn(8, dtype=dtype),
        "target": labels,
    }
    temperature = {"temperature": torch.rand(rows, dtype=dtype) + 1}
    models = {name: layer[name] for name in ("input", "linear_weight")}
    models |= {"teacher_input": layer["input"] + 1, "teacher_weight": layer["linear_weight"] + 1}
    points = {"input": logits, "target": soft}
    weights = {"weight": soft.clone(), "pos_weight": torch.rand(shape[-1], dtype=dtype)}
    out = {"out": torch.empty_like(logits), "grad_scale": torch.tensor(2.0)}
    return {
        "plain": (sx.cross_entropy, pair, pair),
        "unreduced": (partial(sx.cross_entropy, reduction="none"), points, points),
        "options": (
            partial(sx.cross_entropy, return_stats=True),
            pair | extras,
            [*pair, "weight"],
        ),
        "loss_and_grad": (sx.loss_and_grad, pair | extras | out, []),
        "linear": (
            partial(sx.linear_cross_entropy, return_stats=True),
            layer | extras,
            ["input", "linear_weight", "linear_bias", "weight"],
        ),
        "log_probs": (partial(sx.log_probs, dim=axis), pair | temperature, pair),
        "ids": (
            partial(sx.log_probs, dim=axis),
            {"input": logits, "target": soft.long()},
            ["input"],
        ),
        "linear_log_probs": (sx.linear_log_probs, layer | temperature, ["input", "linear_weight"]),
        "distillation": (
            partial(sx.distillation_loss, dim=axis, reduction="none"),
            {"input": logits, "teacher": soft, "mask": labels >= 0},
            ["input", "teacher", "mask"],
        ),
        "linear_distillation": (sx.linear_distillation_loss, models, models),
        "softmax": (partial(sx.softmax, dim=axis), {"input": logits.movedim(0, -1)}, []),
        "log_softmax": (partial(sx.log_softmax, dim=0, dtype=torch.float32), {"input": logits}, []),
        "logsumexp": (
            partial(sx.logsumexp, dim=0),
            {"input": logits},
            ["input"] * (len(shape) < 8),
        ),
        "binary": (
            partial(sx.binary_cross_entropy_with_logits, reduction="none"),
            points | weights,
            points | weights,
        ),
        "hinge": (sx.hinge_loss, points, points),
        "focal": (sx.sigmoid_focal_loss, {"inputs": logits, "targets": soft}, []),
        "user": (squared_error, {"x": logits, "t": soft, "weight": soft + 1}, []),
        "paddle": (
            partial(compat.softmax_with_cross_entropy, return_softmax=True, axis=axis),
            {"logits": logits, "label": labels},
            ["logits", "label"] * (len(shape) < 8),
        ),
        "mxnet": (
            partial(compat.softmax_output, preserve_shape=True),
            {"data": logits, "label": torch.zeros(shape[:-1])},
            ["data"],
        ),
    }


def arguments(name, shape, dtype, strided=False):
    function, tensors, read = cases(shape, dtype)[name]
    return function, {key: with_gaps(t) if strided else t for key, t in tensors.items()}, read


def with_gaps(tensor):
    """The view ends where its storage does."""
    return torch.stack([tensor, tensor], -1)[..., 1]


FUNCTIONS = list(cases(SHAPES["rows"], torch.float32))
DIFFERENTIABLE = [name for name in FUNCTIONS if name != "loss_and_grad"]


def refused(name, tensor, keep=0):
    """Frees the tensor's storage, or with `keep=-1` only its last byte."""
    storage = tensor.untyped_storage()
    storage.resize_(keep % storage.nbytes())
    return pytest.raises(RuntimeError, match=rf"^{name} needs \d+ bytes of storage, but has")


def first_as_leaf(tensors):
    return next(iter(tensors.values())).requires_grad_()


def differentiable_results(function, tensors):
    return [result for result in tree_leaves(function(**tensors)) if result.requires_grad]


@pytest.mark.usefixtures("planned_device")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("strided", [False, True], ids=["contiguous", "strided"])
class TestEveryTensor:
    @pytest.mark.parametrize("name", FUNCTIONS)
    def test_in_forward(self, name, shape, dtype, strided):
        for argument in arguments(name, shape, dtype, strided)[1]:
            for keep, mode in (0, torch.enable_grad), (-1, torch.no_grad):
                function, tensors, _ = arguments(name, shape, dtype, strided)
                first_as_leaf(tensors)
                with refused(argument, tensors[argument], keep), mode():
                    function(**tensors)

    @pytest.mark.parametrize("name", DIFFERENTIABLE)
    @pytest.mark.parametrize("create_graph", [False, True])
    def test_in_backward(self, name, shape, dtype, strided, create_graph):
        for argument in arguments(name, shape, dtype, strided)[2]:
            if strided and argument == "input" and name in ("log_probs", "ids"):
                continue  # forward has copied it
            function, tensors, _ = arguments(name, shape, dtype, strided)
            leaf = first_as_leaf(tensors)
            total = sum(result.sum() for result in differentiable_results(function, tensors))
            with refused(argument, tensors[argument]):
                torch.autograd.grad(total, leaf, create_graph=create_graph)


@pytest.mark.usefixtures("planned_device")
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("name", [name for name in DIFFERENTIABLE if name not in ("mxnet", "user")])
def test_an_upstream_gradient(name, create_graph):
    function, tensors, _ = arguments(name, SHAPES["rows"], torch.float32)
    leaf = first_as_leaf(tensors)
    for result in differentiable_results(function, tensors):
        if name == "paddle" and result.shape != leaf.shape:
            continue  # torch's own unsqueeze comes first
        upstream = torch.ones_like(result)
        with refused("upstream", upstream):
            torch.autograd.grad(result, leaf, upstream, True, create_graph)


@pytest.mark.usefixtures("planned_device")
@pytest.mark.parametrize("create_graph", [False, True])
def test_the_result_that_softmax_has_saved(create_graph):
    input = torch.randn(4, 8, requires_grad=True)
    result = sx.softmax(input, 1)
    with refused("result", result):
        torch.autograd.grad(result, input, torch.ones(4, 8), create_graph=create_graph)


@pytest.mark.usefixtures("planned_device")
@pytest.mark.parametrize("name", ["log_probs", "linear_log_probs"])
@pytest.mark.parametrize("freed", ["input", "target", "temperature", "upstream"])
def test_what_the_gradient_of_a_temperature_reads(name, freed):
    function, tensors, _ = arguments(name, SHAPES["rows"], torch.float32)
    leaf = tensors["temperature"].requires_grad_()
    result, stats = function(**tensors, return_stats=True)
    tensors["upstream"] = torch.ones_like(result)
    with refused(freed, tensors[freed]):
        torch.autograd.grad([result, stats.entropy], leaf, [tensors["upstream"]] * 2)


@pytest.mark.parametrize("name", ["focal", "user"])
@pytest.mark.parametrize(("place", "called"), [(0, "input"), (1, "target")])
def test_backward_names_a_pointwise_operand_by_its_role(planned_device, name, place, called):
    if name == "user" and planned_device == "cpu":
        pytest.skip("its backward pass is torch's own")
    function, tensors, _ = arguments(name, SHAPES["rows"], torch.float32)
    leaf = first_as_leaf(tensors)
    total = function(**tensors).sum()
    with refused(called, list(tensors.values())[place]):
        torch.autograd.grad(total, leaf)


@pytest.mark.parametrize("name", ["plain", "linear", "softmax", "logsumexp", "binary"])
@pytest.mark.parametrize("way", ["exported", "compiled", "func"])
def test_beyond_eager_mode(on, name, way):
    function, tensors, _ = arguments(name, SHAPES["rows"], torch.float32)
    tensors = {key: on(tensor) for key, tensor in tensors.items()}

    def total(*values):
        return tree_leaves(function(**dict(zip(tensors, values, strict=True))))[0].sum()

    if way == "exported":
        run = exported(total, *tensors.values())
    else:
        run = torch.func.grad(total) if way == "func" else torch.compile(total, backend="aot_eager")
    run(*tensors.values())
    with refused("input", tensors["input"]):
        run(*tensors.values())


@pytest.mark.usefixtures("planned_device")
def test_views_that_end_where_their_storage_does_are_taken():
    input, labels = torch.randn(5, 9)[1:, 1:], torch.zeros(1, dtype=torch.long).expand(4)
    empty = torch.empty(3, 8)[3:]
    empty.untyped_storage().resize_(0)
    for weight in None, torch.rand(16)[1::2]:
        expected = torch.nn.functional.cross_entropy(input, labels, weight)
        torch.testing.assert_close(sx.cross_entropy(input, labels, weight), expected)
        torch.testing.assert_close(sx.loss_and_grad(input, labels, weight=weight)[0], expected)
        assert sx.loss_and_grad(empty, labels[:0], weight=weight, reduction="sum")[0] == 0
