"""Turns a recording of a user's function into a graph, for tensors of given dtypes."""

import inspect
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch

from softmax_xent._user_loss import dtypes
from softmax_xent._user_loss.dtypes import Kind
from softmax_xent._user_loss.graph import CONDITIONS, Node, to_text
from softmax_xent._user_loss.lowering import Lowering
from softmax_xent._user_loss.recording import Recording, Step
from softmax_xent._user_loss.spelling import Refused

# Each value of the function: a node or a constant, and its kind unless it is None or a string.
_Value = tuple[Any, Kind | None]


class Traced:
    """A node of the graph, with the operators that `Lowering` is written in."""

    def __init__(self, builder: "_Builder", index: int, is_tensor: bool) -> None:
        self.builder, self.index, self.is_tensor = builder, index, is_tensor


def _define_operator(method: str, name: str) -> None:
    def forward(self: Traced, *others: object) -> Any:
        return self.builder.lowering.find(name)(self, *others)

    setattr(Traced, f"__{method}__", forward)
    setattr(Traced, f"__r{method}__", lambda self, other: self.builder.record(name, other, self))


_OPERATORS = {"truediv": "div", "and": "logical_and", "or": "logical_or", "invert": "logical_not"}
for _method in *_OPERATORS, "add", "mul", "neg", *dtypes.COMPARISONS:
    _define_operator(_method, _OPERATORS.get(_method, _method))


class _Builder:
    def __init__(self, is_float64: bool) -> None:
        self.nodes: list[Node] = []
        self.lowering = Lowering(self.record)
        self._indices: dict[str, int] = {}  # by the node's repr, which tells 0 from −0
        self._narrower = torch.float16, torch.bfloat16, *[torch.float32] * is_float64

    def leaf(self, operation: str, argument: float, is_tensor: bool = False) -> Traced:
        return self._append(Node(operation, (argument,)), is_tensor)

    def record(self, operation: str, *arguments: Any) -> Traced:
        """Records one of the graph's own operations, and converts between bools and floats."""
        traced = [self._as_traced(argument, operation) for argument in arguments]
        conditions = len(traced) if operation.startswith("logical") else int(operation == "where")
        typed = [*map(self._as_bool, traced[:conditions]), *map(self.as_float, traced[conditions:])]
        node = Node(operation, tuple(each.index for each in typed))
        return self._append(node, any(each.is_tensor for each in traced))

    def call(self, step: Step, given: Sequence[_Value]) -> _Value:
        """Records one of torch's functions."""
        function, count = self.lowering.find(step.name), len(given) - len(step.keywords)
        keywords = dict(zip(step.keywords, given[count:], strict=True))
        try:
            bound = inspect.signature(function).bind(*given[:count], **keywords).arguments
        except TypeError as error:
            raise Refused(f"uses {step.name} in a way that it may not: {error}") from None
        arguments = {name: value for name, (value, _) in bound.items()}
        kinds = [kind for name, (_, kind) in bound.items() if kind and name != "inplace"]
        if step.name in dtypes.COMPARISONS and len(kinds) == 2:
            rounded = map(self._rounded, arguments.values(), dtypes.to_round(step.name, kinds))
            arguments = dict(zip(arguments, rounded, strict=True))
        result, kind = function(**arguments), dtypes.of_result(step.name, kinds)
        if kind.dtype is torch.bool:
            return self._as_bool(result), kind
        is_detached = not step.has_grad and result.is_tensor
        return self.record("detach", result) if is_detached else result, kind

    def as_float(self, value: Traced) -> Traced:
        return self.record("where", value, 1, 0) if self._is_bool(value) else value

    def _rounded(self, value: Any, dtype: torch.dtype | None) -> Any:
        is_exact = isinstance(value, Real) and value in range(-256, 257)
        if is_exact or dtype not in self._narrower:
            return value
        return self.record(f"to_{str(dtype).removeprefix('torch.')}", value)

    def _append(self, node: Node, is_tensor: bool) -> Traced:
        index = self._indices.setdefault(repr(node), len(self.nodes))
        if index == len(self.nodes):
            self.nodes.append(node)
        return Traced(self, index, is_tensor)

    def _as_traced(self, value: object, operation: str) -> Traced:
        if isinstance(value, Traced):
            return value
        if not isinstance(value, Real):
            raise Refused(
                f"uses a {type(value).__name__} in {operation}, where a number must stand"
            )
        return self.leaf("constant", float(value))

    def _is_bool(self, value: Traced) -> bool:
        return self.nodes[value.index].operation in CONDITIONS

    def _as_bool(self, value: Traced) -> Traced:
        if self._is_bool(value):
            return value
        return self.record("logical_not", self.record("eq", value, 0))


def trace(
    recording: Recording, tensors: Sequence[Kind], keywords: Sequence[Kind], slots: Sequence[int]
) -> str:
    """Returns the text of the graph. The constants at the places `slots` become more keywords."""
    is_wide = [kind.dtype is torch.float64 and kind.rank == dtypes.TENSOR for kind in tensors]
    builder = _Builder(tensors[0].dtype is torch.float64 or any(is_wide))
    values: list[_Value] = [
        *((builder.leaf("operand", place, True), kind) for place, kind in enumerate(tensors)),
        *((builder.leaf("keyword", place), kind) for place, kind in enumerate(keywords)),
    ]

    def constant(place: int, value: Any) -> _Value:
        kind = dtypes.of_number(dtypes.class_of(value)) if isinstance(value, Real) else None
        if place in slots:
            return builder.leaf("keyword", len(keywords) + slots.index(place)), kind
        return value, kind

    constants = (constant(*pair) for pair in enumerate(recording.constants))
    for step in recording.steps:
        given = [next(constants) if place is None else values[place] for place in step.places]
        values.append(builder.call(step, given))
    return to_text(builder.nodes, builder.as_float(values[recording.result][0]).index)
