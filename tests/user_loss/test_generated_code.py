"""The generated functors, compiled for the host, against float64 autograd. It needs no GPU."""

import ctypes
import math
import subprocess

import pytest
import torch
from oracle import assert_matches, peaked
from user_losses import (
    ACTIVATIONS,
    BRANCHES,
    assert_like_autograd,
    each_operation,
    exact,
    pairs_at_corners_and_between,
    random_function,
)

from softmax_xent import pointwise_loss
from softmax_xent._user_loss import nvrtc
from softmax_xent._user_loss.graph import parse

# Each array has a row for each operand, or for the value and then each derivative.
DRIVER = """
#include "core/losses/user.h"

template <class Loss, class V>
void run(const V* operands, const V* numbers, V* results, int count) {
  for (int i = 0; i < count; ++i) {
    V point[Loss::kOperands];
    for (int k = 0; k < Loss::kOperands; ++k) point[k] = operands[k * count + i];
    const auto result = Loss::of(point, numbers);
    results[i] = result.loss;
    for (int k = 0; k < Loss::kSlopes; ++k) results[(k + 1) * count + i] = result.slopes[k];
  }
}
"""
ENTRY = """
namespace loss{number} {{
{functor}
extern "C" void run{number}({type}* operands, {type}* numbers, {type}* out, int count) {{
  run<xent::UserLoss<Functor, {variables}>>(operands, numbers, out, count);
}}
}}
"""


def compile_for_the_host(functions, dtype, folder):
    """Returns a function for each, from the stacked operands to the value and the derivatives."""
    losses, text = [pointwise_loss(function) for function in functions], DRIVER
    for number, loss in enumerate(losses):
        functor, type = loss.source(), "double" if dtype is torch.float64 else "float"
        variables = ", ".join(map(str, range(parse(loss._graph).operand_count)))
        text += ENTRY.format(number=number, functor=functor, type=type, variables=variables)
    flags = "-std=c++17", "-shared", "-fPIC", "-ffp-contract=off", f"-I{nvrtc.HEADERS_FOLDER}"
    command = "c++", *flags, "-x", "c++", "-", "-o", folder / "losses.so"
    subprocess.run(command, input=text, text=True, check=True)
    library = ctypes.CDLL(folder / "losses.so")

    def caller(number, graph):
        def call(operands, *keywords):
            values = graph.evaluate_numbers(keywords)
            numbers = torch.tensor([values[index] for index in graph.kernel_numbers], dtype=dtype)
            results = torch.empty(1 + len(operands), operands.shape[1], dtype=dtype)
            pointers = (ctypes.c_void_p(t.data_ptr()) for t in (operands, numbers, results))
            library[f"run{number}"](*pointers, operands.shape[1])
            return results

        return call

    return [caller(number, parse(loss._graph)) for number, loss in enumerate(losses)]


@pytest.mark.parametrize("kind", ["each_operation", "random"])
def test_values_and_derivatives(kind, tmp_path):
    functions = list(map(random_function, range(300))) if kind == "random" else each_operation()
    operands = pairs_at_corners_and_between()
    calls = compile_for_the_host(functions, torch.float64, tmp_path)
    for function, call in zip(functions, calls, strict=True):
        results = call(operands, 0.5)
        assert_like_autograd(results, function, operands, k=0.5)


def test_activations_in_float32(tmp_path):
    functions, torchs = zip(*ACTIVATIONS.values(), strict=True)
    input = peaked((1, 3000))
    calls = compile_for_the_host(functions, torch.float32, tmp_path)
    for call, oracle in zip(calls, torchs, strict=True):
        expected = exact(oracle, input, torch.tensor(1), reduction="none")
        for result, right in zip(call(input), expected, strict=True):
            assert_matches(result, right, torch.float32)


def test_branches_not_taken(tmp_path):
    calls = compile_for_the_host([row[0] for row in BRANCHES.values()], torch.float32, tmp_path)
    for call, (_, input, *expected) in zip(calls, BRANCHES.values(), strict=True):
        assert call(torch.tensor([input], dtype=torch.float32)).tolist() == expected


def test_constants_that_have_no_digits(tmp_path):
    def function(x):
        return torch.where(x > 0, -math.inf, torch.where(x < 0, math.nan, 1 / (x * -0.0)))

    (call,) = compile_for_the_host([function], torch.float32, tmp_path)
    input = torch.tensor([[1.0, -1, 0]])
    torch.testing.assert_close(call(input)[0], function(input[0]), equal_nan=True)
