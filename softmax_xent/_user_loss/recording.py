"""Runs a user's function on placeholders, and notes each call of torch that it makes.

Nothing is computed, so this is quick enough to repeat at every call, which shows any change in what
the function reads from outside. The placeholders are plain tensors, and pass any test of a type.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, is_grad_enabled
from torch.overrides import TorchFunctionMode

from softmax_xent._runtime import torch_private
from softmax_xent._runtime.torch_private import is_forward_grad_enabled
from softmax_xent._user_loss.spelling import OPERATORS, Refused, parse_name, why_refused

_placeholders: list[Tensor] = []


class NeedsTorch(Exception):
    """Says what the function does that only torch's own operations get right."""


class Step(NamedTuple):
    """One call. The values are the function's arguments, and then the result of each step."""

    name: str
    places: tuple[int | None, ...]  # of its arguments among the values; None for the next constant
    keywords: tuple[str, ...]  # the names of its last arguments
    has_grad: bool


class Recording(NamedTuple):
    steps: tuple[Step, ...]
    result: int
    constants: tuple[Any, ...]


class Number:
    """Stands in for a keyword's number, and for whatever is computed from numbers alone."""

    __array_ufunc__ = None  # so that a NumPy number leaves an operator to us

    def __init__(self, recorder: "_Recorder", kind: type) -> None:
        self.recorder, self.kind = recorder, kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind  # for `isinstance`

    @classmethod
    def __torch_function__(cls, *call: Any, **keywords: Any) -> Any:
        return NotImplemented  # having this method makes torch pass the call to our mode

    def __bool__(self) -> NoReturn:
        raise Refused(why_refused("__bool__"))

    def __float__(self) -> NoReturn:
        raise Refused(why_refused("__float__"))

    __int__ = __index__ = __float__


def _define_operator(method: str) -> None:
    def operator(self: Number, *others: object) -> Any:
        return self.recorder.note(method, (self, *others), {}, on_numbers=True)

    setattr(Number, method, operator)


for _method in OPERATORS:
    _define_operator(_method)


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.constants: list[Any] = []
        self._values: list[Any] = []
        self._places: dict[int, int] = {}  # by a value's id
        self._aliases: dict[int, list[Tensor]] = {}  # tensors that share memory through `detach`
        self._made_without_grad: set[int] = set()

    def add(self, value: Any) -> Any:
        self._places[id(value)] = len(self._values)
        self._values.append(value)
        return value

    def add_tensor(self) -> Any:
        while len(_placeholders) <= len(self._values):
            with torch_private.without_modes(0):
                _placeholders.append(torch.empty(0))
        return self.add(_placeholders[len(self._values)])

    def place_of(self, value: object, use: str) -> int | None:
        place = self._places.get(id(value))
        if place is None and isinstance(value, Tensor):
            if id(value) in self._aliases:
                raise NeedsTorch("edits a tensor in place, and then reads a detached alias of it")
            raise Refused(use)
        return place

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords, name = keywords or {}, function.__name__
        given = arguments[0] if arguments and type(arguments[0]) in (list, tuple) else arguments
        for each in *given, *keywords.values():
            if id(each) in self._places or id(each) in self._aliases:
                if name == "__get__":
                    raise Refused(f"uses {function.__self__.__name__}, but may know only values")
                if function is Tensor.where:  # unlike torch.where, it takes the condition second
                    keywords = (
                        dict(zip(("input", "condition", "other"), arguments, strict=False))
                        | keywords
                    )
                    arguments = ()
                return self.note(name, arguments, keywords)
        with torch_private.without_torch_functions():  # a tracer must not record a grad mode
            return function(*arguments, **keywords)

    def note(
        self, spelled: str, arguments: Any, keywords: dict[str, Any], on_numbers: bool = False
    ) -> Any:
        if not is_forward_grad_enabled():
            raise NeedsTorch("has an autograd.Function or inference mode")
        name, is_reflected, is_in_place, use = parse_name(spelled)
        first: Any = arguments[0] if arguments else keywords.get("input")
        places = []
        if name == "positive":  # `+x` returns x itself
            return first
        for each in *(arguments[::-1] if is_reflected else arguments), *keywords.values():
            places.append(self.place_of(each, use))
            if places[-1] is None:
                self.constants.append(each)
        has_grad = is_grad_enabled()
        self.steps.append(Step(name, tuple(places), tuple(keywords), has_grad))
        if is_in_place or keywords.get("inplace"):
            return self._edit(first, has_grad)
        if on_numbers and not any(isinstance(each, Tensor) for each in arguments):
            return self.add(Number(self, float))
        result = self.add_tensor()
        if name == "detach":
            self._aliases[id(result)] = self._aliases.setdefault(id(first), [first])
            self._aliases[id(result)].append(result)
        if not has_grad:
            self._made_without_grad.add(id(result))
        return result

    def _edit(self, tensor: Any, has_grad: bool) -> Any:
        if not has_grad and id(tensor) not in self._made_without_grad:
            raise NeedsTorch("edits a tensor in place under no_grad")
        for alias in self._aliases.get(id(tensor), ()):
            self._places.pop(id(alias), None)
        return self.add(tensor)


def record(
    function: Callable[..., Any], tensors: int, keywords: dict[str, Any], kinds: dict[str, type]
) -> Recording:
    """The function gets `keywords` as they are, and a `Number` for each name in `kinds`."""
    recorder = _Recorder()
    operands: Sequence[Tensor] = [recorder.add_tensor() for _ in range(tensors)]
    numbers = {name: recorder.add(Number(recorder, kind)) for name, kind in kinds.items()}
    with recorder:
        result = function(*operands, **keywords, **numbers)
    place = recorder.place_of(result, "returns a captured tensor")
    if place is None:
        kind = type(result).__name__
        raise Refused(f"returns a {kind}, and not a tensor that follows from its arguments")
    return Recording(tuple(recorder.steps), place, tuple(recorder.constants))
