"""What a user's loss may not do, and bad arguments: each error names its cause."""

import math

import numpy as np
import pytest
import torch
from compiling import compiled
from torch.nn import functional
from user_losses import huber

from softmax_xent import pointwise_loss

CAPTURED = torch.ones(3)
REFUSED = {
    "uses sum": lambda x, *, k: x.sum(),
    "uses mean": lambda x, *, k: torch.mean(x),
    "uses max": lambda x, *, k: torch.max(x, 0),
    "uses softmax": lambda x, *, k: functional.softmax(x, 0),
    "uses stack": lambda x, *, k: torch.stack([x, x]),
    "uses sin": lambda x, *, k: torch.sin(x),
    "uses float,": lambda x, *, k: (x > 0).float(),
    "uses sin,": lambda x, *, k: x.sin_(),
    "uses shape": lambda x, *, k: x / x.shape[0],
    "uses indexing": lambda x, *, k: x[0],
    "uses @": lambda x, *, k: x @ x,
    "uses %": lambda x, *, k: x % 2,
    "uses div in a way.*rounding_mode": lambda x, *, k: x.div(2, rounding_mode="floor"),
    "uses exp in a way.*out": lambda x, *, k: torch.exp(x, out=x),
    "uses where in a way": lambda x, *, k: torch.where(x > 0),
    "branches on a value": lambda x, *, k: x if x > 0 else -x,
    "branches on a value,": lambda x, *, k: x if k > 0 else -x,
    "as a Python number": lambda x, *, k: x * math.log(k),
    "captured tensor in mul": lambda x, *, k: CAPTURED * x,
    "captured tensor in maximum": lambda x, *, k: torch.maximum(x, torch.tensor(0.0)),
    "returns a captured tensor": lambda x, *, k: CAPTURED,
    "returns a tuple": lambda x, *, k: (x, x),
    "uses a complex": lambda x, *, k: x * 1j,
    "at most 16 numbers": lambda x, *, k: sum(x * (k + n) for n in range(17)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_an_operation_is_refused_at_each_call(planned_device, message):
    loss = pointwise_loss(REFUSED[message])
    for _ in range(2):
        with pytest.raises(TypeError, match=message):
            loss(torch.ones(3), k=2)


def test_a_refusal_shows_under_the_compiler_and_on_other_devices():
    loss = pointwise_loss(lambda x: x.sum())
    with pytest.raises(Exception, match="uses sum"):
        compiled(lambda x: loss(x))(torch.ones(3))
    with pytest.raises(TypeError, match="uses sum"):
        loss(torch.ones(3, device="meta"))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: 0, "1 to 4 tensors"),
        (lambda a, b, c, d, e: a, "1 to 4 tensors"),
        (lambda x, *, a, b, c, d, e, f, g, h, i: x, "at most 8 numbers"),
        (lambda x, delta=1.0: x, "delta=1.0.*after a \\*"),
        (lambda *tensors: 0, "\\*tensors"),
        (lambda x, weight: x, "no parameter weight"),
        (lambda x, *, reduction: x, "no parameter reduction"),
    ],
)
def test_a_signature_is_refused_at_once(function, message):
    with pytest.raises(TypeError, match=message):
        pointwise_loss(function)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"t": 1.0}, TypeError, "t must be a Tensor"),
        ({"t": torch.ones(2)}, RuntimeError, r"t has shape \[2\].* that of x, \[3\]"),
        ({"t": torch.ones(3, device="meta")}, RuntimeError, "t is on meta"),
        ({"t": torch.ones(3) * 1j}, RuntimeError, "t must hold floats"),
        ({"x": torch.arange(3)}, NotImplementedError, "x must be float16"),
        ({"delta": torch.tensor(1.0)}, TypeError, "delta must be a Python number"),
        ({"delta": "1"}, TypeError, "delta must be a number"),
        ({"beta": 1}, TypeError, "unexpected or repeated argument, beta"),
        ({"weight": torch.ones(2, 3)}, RuntimeError, "weight has shape"),
        ({"weight": torch.ones(3, requires_grad=True)}, RuntimeError, "weight gets no gradient"),
        ({"reduction": "max"}, ValueError, "reduction"),
        ({"reduction": "sum", "normalizer": 2}, ValueError, "normalizer"),
        ({"loss_dtype": torch.int32}, TypeError, "loss_dtype"),
    ],
)
def test_a_bad_argument_is_named(change, error, message):
    arguments = {"x": torch.ones(3), "t": torch.ones(3), "delta": 1}
    with pytest.raises(error, match=message):
        pointwise_loss(huber)(**arguments | change)


def test_missing_and_surplus_arguments():
    loss, x = pointwise_loss(huber), torch.ones(3)
    with pytest.raises(TypeError, match="missing its argument delta"):
        loss(x, x)
    with pytest.raises(TypeError, match="missing its argument t"):
        loss(x, delta=1)
    with pytest.raises(TypeError, match="takes 2 tensors, but got 3"):
        loss(x, x, 1.0)


@pytest.mark.parametrize("freed", ["x", "t", "weight"])
@pytest.mark.parametrize("shape", [(2, 3), (3,)])
def test_freed_storage_is_never_read(planned_device, freed, shape):
    tensors = {"x": torch.ones(2, 3), "t": torch.ones(shape), "weight": torch.ones(3)}
    tensors[freed].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"needs \d+ bytes of storage"):
        pointwise_loss(huber)(**tensors, delta=1)


def test_edits_in_place_and_numpy_numbers_mean_what_they_do_in_torch():
    def function(x):
        doubled = alias = np.float32(2) * x
        doubled += 1
        functional.relu(doubled, inplace=True)
        return alias

    x = torch.tensor([-3.0, 1])
    assert pointwise_loss(function)(x, reduction="none").tolist() == function(x).tolist() == [0, 3]


def test_nothing_of_the_users_text_reaches_the_source():
    def secret_name(secret_input, *, secret_number):
        """A secret docstring."""
        return secret_input * secret_number + 1.25

    source = pointwise_loss(secret_name).source()
    assert "secret" not in source
    assert "dual::mul" in source
    assert "1.25" in source


@pytest.mark.parametrize("graph", ["operand 0;sin 0;result 1", "operand 0;neg 0)//;result 1"])
def test_a_damaged_program_is_refused(graph):
    tensors, numbers = [torch.ones(3), *[None] * 5], [0.0] * 8
    with pytest.raises(ValueError, match=r"unknown operation, 'sin'|invalid literal"):
        torch.ops.softmax_xent.user_loss_forward([], *tensors, graph, 0, torch.float32, *numbers)
