"""A traced function: a list of element-wise operations, each on the results of earlier ones.

Exported programs store a graph's text, so an operation's name and meaning never change. The text
of x·k is "operand 0;keyword 0;mul 0 1;result 2".
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from softmax_xent import _C
from softmax_xent._runtime import checks

MAX_KEYWORDS = 8

# An operand or a keyword has its place in the call as its argument, and a constant has its value.
LEAVES = "operand", "keyword", "constant"
# These return bools. Only the logical ones and the condition of `where` take bools.
CONDITIONS = "lt", "le", "eq", "logical_not", "logical_and", "logical_or", "logical_xor"
# These serve only comparisons, and have no gradient.
ROUNDINGS = "to_float16", "to_bfloat16", "to_float32"
# Each has a function of its name in csrc/core/dual.h.
OPERATIONS = (
    *CONDITIONS, "where", "detach", "sign", "neg", "abs", "add", "sub", "mul", "div", "pow", "exp",
    "expm1", "log", "log1p", "sqrt", "tanh", "erf", "sigmoid", "softplus", *ROUNDINGS,
)  # fmt: skip
# On numbers alone these run in Python, and so in float64, as they would in the user's function.
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "neg": operator.neg,
    "abs": operator.abs,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
}


class Node(NamedTuple):
    operation: str
    arguments: tuple[Any, ...]  # the indices of earlier nodes, unless it is a leaf

    @property
    def inputs(self) -> tuple[int, ...]:
        return () if self.operation in LEAVES else self.arguments


class Graph:
    """Parsing keeps only known operations and numbers, so no other text reaches a compiler."""

    def __init__(self, text: str) -> None:
        self.nodes = [_parse_node(line) for line in text.split(";")]
        self.result: int = self.nodes.pop().arguments[0]
        self.operand_count = sum([node.operation == "operand" for node in self.nodes])
        # The indices of the nodes that Python computes from keywords and constants.
        self.numbers: list[int] = []
        for index, node in enumerate(self.nodes):
            on_numbers = all([each in self.numbers for each in node.inputs])
            if on_numbers and node.operation in (*_ON_NUMBERS, "keyword", "constant"):
                self.numbers.append(index)

    def evaluate_numbers(self, keywords: Sequence[Any]) -> dict[int, Any]:
        """Returns the value of each of `numbers`."""
        values: dict[int, Any] = {}
        for index in self.numbers:
            operation, arguments = self.nodes[index]
            if operation in _ON_NUMBERS:
                values[index] = _ON_NUMBERS[operation](*[values[each] for each in arguments])
            else:
                values[index] = keywords[arguments[0]] if operation == "keyword" else arguments[0]
        return values

    @functools.cached_property
    def kernel_numbers(self) -> list[int]:
        """Returns the numbers that are passed to the kernel at run time. Constants are compiled
        into it."""
        others = (node for index, node in enumerate(self.nodes) if index not in self.numbers)
        used = {self.result, *(each for node in others for each in node.inputs)}
        return [i for i in self.numbers if i in used and self.nodes[i].operation != "constant"]

    def check_numbers(self) -> None:
        if len(self.kernel_numbers) > _C.MAX_NUMBERS:
            raise TypeError(
                f"a pointwise loss may apply at most {_C.MAX_NUMBERS} numbers that follow from its "
                f"keywords to its tensors, but this one applies {len(self.kernel_numbers)}"
            )


def to_text(nodes: Sequence[Node], result: int) -> str:
    lines = [*nodes, Node("result", (result,))]
    return ";".join(" ".join([name, *map(repr, arguments)]) for name, arguments in lines)


def _parse_node(line: str) -> Node:
    operation, *arguments = line.split(" ")
    if operation not in (*LEAVES, *OPERATIONS, "result"):
        raise ValueError(f"this program's pointwise loss has an unknown operation, {operation!r}")
    kind = float if operation == "constant" else int
    return Node(operation, tuple([kind(argument) for argument in arguments]))


parse = checks.cached(Graph)
