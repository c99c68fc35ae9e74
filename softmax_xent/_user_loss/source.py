"""Writes a graph as C++. Only the names of our operations and numbers go into it."""

import math
from collections.abc import Sequence

import torch

from softmax_xent._user_loss.graph import Graph

_TYPES = {
    torch.float16: "xent::Half",
    torch.bfloat16: "xent::BFloat16",
    torch.float32: "float",
    torch.float64: "double",
}

_FUNCTOR = """\
#include "core/losses/user.h"

struct Functor {{
  static constexpr int kOperands = {operands};
  static constexpr int kNumbers = {numbers};

  template <class V>
  static XENT_INLINE auto of(const xent::dual::Dual<V>* operands, const V* numbers) {{
    namespace dual = xent::dual;
{statements}
    return v{result};
  }}
}};
"""

# csrc/cuda/host/user_kernels.cu finds the kernels by these names.
_KERNELS = """
#include "cuda/kernels/pointwise.cuh"

using Loss = xent::UserLoss<Functor, {variables}>;

extern "C" __global__ void __launch_bounds__(xent::cuda::kPointThreads)
xent_points(const __grid_constant__ xent::cuda::Job job) {{
  xent::cuda::walk_points<{type}, Loss, false>(job);
}}

extern "C" __global__ void __launch_bounds__(xent::cuda::kPointThreads)
xent_plain_points(const __grid_constant__ xent::cuda::Job job) {{
  if constexpr (Loss::kOperands <= 2) xent::cuda::walk_points<{type}, Loss, true>(job);
}}
"""


def functor(graph: Graph) -> str:
    """Returns the graph as a C++ functor, which also compiles for the host."""
    statements = [
        f"    const auto v{index} = {expression};"
        for index in range(graph.result + 1)
        if (expression := _expression(graph, index))
    ]
    return _FUNCTOR.format(
        operands=graph.operand_count,
        numbers=len(graph.kernel_numbers),
        statements="\n".join(statements),
        result=graph.result,
    )


def kernels(graph: Graph, dtype: torch.dtype, variables: Sequence[int]) -> str:
    """The kernels take a first operand of `dtype`, and write the gradients of `variables`."""
    listed = ", ".join(map(str, variables))
    return functor(graph) + _KERNELS.format(variables=listed, type=_TYPES[dtype])


def _expression(graph: Graph, index: int) -> str | None:
    """Returns None for a number that only Python uses."""
    operation, arguments = graph.nodes[index]
    if operation == "operand":
        return f"operands[{arguments[0]}]"
    if operation == "constant":
        return f"dual::Dual<V>{{static_cast<V>({_literal(arguments[0])})}}"
    if index in graph.kernel_numbers:
        return f"dual::Dual<V>{{numbers[{graph.kernel_numbers.index(index)}]}}"
    if index in graph.numbers:
        return None
    return f"dual::{operation}({', '.join(f'v{each}' for each in arguments)})"


def _literal(value: float) -> str:
    if math.isnan(value):
        return "NAN"
    return repr(value).replace("inf", "INFINITY")
