"""Calls a user's function on stand-ins for its arguments, and records what it does to them."""

import functools
import inspect
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, NoReturn

from torch import Tensor

from softmax_xent._user_loss.graph import CONDITIONS, Node, to_text
from softmax_xent._user_loss.lowering import Lowering


class Recorder:
    def __init__(self, function_name: str) -> None:
        self.nodes: list[Node] = []
        self._function_name = function_name
        self._indices: dict[str, int] = {}  # by the node's repr, which tells 0 from −0
        self._lowering = Lowering(self.record)

    def leaf(self, operation: str, argument: float) -> "Traced":
        return self._append(Node(operation, (argument,)), is_tensor=operation == "operand")

    def record(self, operation: str, *arguments: Any) -> "Traced":
        """Records one of the graph's own operations, and converts between bools and floats."""
        traced = [self._as_traced(argument, operation) for argument in arguments]
        conditions = len(traced) if operation.startswith("logical") else int(operation == "where")
        typed = [*map(self._as_bool, traced[:conditions]), *map(self.as_float, traced[conditions:])]
        node = Node(operation, tuple(each.index for each in typed))
        return self._append(node, any(each.is_tensor for each in traced))

    def call(self, name: str, *arguments: Any, **keywords: Any) -> "Traced":
        """Records one of torch's functions."""
        function = self._lowering.find(name)
        if function is None:
            self.refuse(f"uses {name}, which is not among the operations that it may use")
        for argument in *arguments, *keywords.values():
            if isinstance(argument, Tensor):
                self._as_traced(argument, name)
        if name in ("add", "sub", "mul") and all(map(self._is_bool, arguments)):
            self.refuse(f"uses {name} on two conditions; use & or |, or multiply one by 1.0 first")
        try:
            inspect.signature(function).bind(*arguments, **keywords)
        except TypeError as error:
            self.refuse(f"uses {name} in a way that it may not: {error}")
        result: Traced = function(*arguments, **keywords)
        # A copy, or an edit in place would reach an argument that is returned as it is.
        return Traced(self, result.index, result.is_tensor)

    def as_float(self, value: "Traced") -> "Traced":
        return self.record("where", value, 1, 0) if self._is_bool(value) else value

    def refuse(self, reason: str) -> NoReturn:
        raise TypeError(f"the pointwise loss {self._function_name} {reason}")

    def _append(self, node: Node, is_tensor: bool) -> "Traced":
        index = self._indices.setdefault(repr(node), len(self.nodes))
        if index == len(self.nodes):
            self.nodes.append(node)
        return Traced(self, index, is_tensor)

    def _as_traced(self, value: object, operation: str) -> "Traced":
        if isinstance(value, Traced) and value.recorder is self:
            return value
        if isinstance(value, (Tensor, Traced)):
            self.refuse(
                f"uses a captured tensor in {operation}; pass the tensor as an argument, or use "
                "a Python number"
            )
        if not isinstance(value, Real):
            self.refuse(f"uses a {type(value).__name__} in {operation}, where a number must stand")
        return self.leaf("constant", float(value))

    def _is_bool(self, value: object) -> bool:
        return isinstance(value, Traced) and self.nodes[value.index].operation in CONDITIONS

    def _as_bool(self, value: "Traced") -> "Traced":
        return value if self._is_bool(value) else self.call("ne", value, 0)


class Traced:
    """Stands in for a tensor or a keyword's number, and for whatever is computed from them."""

    __array_ufunc__ = None  # so that a NumPy number leaves an operator to us

    def __init__(self, recorder: Recorder, index: int, is_tensor: bool) -> None:
        self.recorder, self.index, self.is_tensor = recorder, index, is_tensor

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> "Traced":
        keywords = keywords or {}
        given = [*arguments, *keywords.values()]
        flat = (each for own in given for each in (own if type(own) in (list, tuple) else [own]))
        recorder = next(each.recorder for each in flat if isinstance(each, Traced))
        return recorder.call(function.__name__, *arguments, **keywords)

    def where(self, condition: object, other: object) -> "Traced":
        return self.recorder.call("where", condition, self, other)

    def __getattr__(self, name: str) -> Callable[..., "Traced"]:
        if name.startswith("_"):
            raise AttributeError(name)
        if not callable(getattr(Tensor, name, None)):
            self.recorder.refuse(f"uses {name}, but may know only an element's value")
        return functools.partial(self.recorder.call, name, self)

    def __bool__(self) -> NoReturn:
        self.recorder.refuse(
            "branches on a value, with if, and, or, not, min or max; use torch.where, &, |, ~, "
            "torch.minimum or torch.maximum"
        )

    def __float__(self) -> NoReturn:
        self.recorder.refuse(
            "takes a value as a Python number, with float, int or the math module; use torch's "
            "function, or pass the result as another keyword"
        )

    __int__ = __index__ = __float__


def _define_operator(method: str, name: str) -> None:
    def forward(self: Traced, *others: object) -> Traced:
        return self.recorder.call(name, self, *others)

    def reflected(self: Traced, other: object) -> Traced:
        return self.recorder.call(name, other, self)

    def in_place(self: Traced, other: object) -> Traced:
        result = forward(self, other)
        if not self.is_tensor:
            return result
        self.index = result.index  # as with a tensor, every name for it sees the edit
        return self

    for prefix, function in ("", forward), ("r", reflected), ("i", in_place):
        setattr(Traced, f"__{prefix}{method}__", function)


_OPERATORS = {
    "truediv": "div", "and": "logical_and", "or": "logical_or", "xor": "logical_xor",
    "invert": "logical_not", "pos": "positive",
    # These are refused, by name.
    "floordiv": "//", "mod": "%", "matmul": "@", "getitem": "indexing", "setitem": "indexing",
    "len": "len",
}  # fmt: skip
for _name in "add", "sub", "mul", "pow", "neg", "abs", "lt", "le", "gt", "ge", "eq", "ne":
    _OPERATORS[_name] = _name
for _method, _name in _OPERATORS.items():
    _define_operator(_method, _name)


def trace(function: Callable[..., Any], name: str, tensors: int, keywords: Sequence[str]) -> str:
    """Returns the text of the function's graph, or raises a TypeError that says what it may not
    do."""
    recorder = Recorder(name)
    operands = [recorder.leaf("operand", place) for place in range(tensors)]
    numbers = {each: recorder.leaf("keyword", place) for place, each in enumerate(keywords)}
    result = function(*operands, **numbers)
    if not isinstance(result, Traced) or result.recorder is not recorder:
        kind = "captured tensor" if isinstance(result, Tensor) else type(result).__name__
        recorder.refuse(f"returns a {kind}, and not a tensor that follows from its arguments")
    index = recorder.as_float(result).index
    return to_text(recorder.nodes, index)
