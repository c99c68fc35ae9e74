"""Finds the graph for each call of a user's function, and keeps it for the next."""

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from softmax_xent._user_loss import dtypes, tracing
from softmax_xent._user_loss.graph import MAX_KEYWORDS, parse
from softmax_xent._user_loss.recording import NeedsTorch, Recording, record
from softmax_xent._user_loss.spelling import Refused

# The dtype of each tensor, and whether it is 0-d. Then each keyword's name and `dtypes.class_of`.
Signature = tuple[tuple[tuple[torch.dtype, bool], ...], tuple[tuple[str, Any], ...]]

_FLAGS = {"True": True, "False": False}
_IN_PYTHON = {
    "div": "truediv",
    "bitwise_and": "and_",
    "bitwise_or": "or_",
    "bitwise_xor": "xor",
    "bitwise_not": "invert",
}


class Program(NamedTuple):
    graph: str
    numbers: tuple[float, ...]  # the keywords that follow the function's own
    why_in_torch: str = ""  # if there is no graph


class _Entry(NamedTuple):
    graph: str
    constants: tuple[Any, ...]
    slots: tuple[int, ...]  # the constants that have changed, and so are passed at run time


class Programs:
    def __init__(self, function: Callable[..., Tensor], name: str) -> None:
        self._function, self._name = function, name
        self._entries: dict[object, _Entry] = {}

    def find(self, signature: Signature) -> Program:
        try:
            return self._find(signature)
        except NeedsTorch as cause:
            return Program("", (), str(cause))
        except Refused as cause:
            raise TypeError(f"the pointwise loss {self._name} {cause}") from None

    def check_numbers_seen(self, signature: Signature, seen: Sequence[float]) -> None:
        """Raises if the compiler saw other numbers than a plain call does. It applies an assignment
        only after its graph, so a plain call may read an older value."""
        plain = self._record_with_samples(signature)
        if plain is not None and any(n == n and n not in plain.constants for n in seen):
            raise TypeError(
                f"the pointwise loss {self._name} reads a number that the compiled code has just "
                "changed; pass that number as a keyword"
            )

    def _find(self, signature: Signature) -> Program:
        tensors, keywords = signature
        flags = {name: _FLAGS[own] for name, own in keywords if own in _FLAGS}
        kinds: dict[str, type]
        kinds = {name: int if own else float for name, own in keywords if own not in _FLAGS}
        has_grad = torch.is_grad_enabled()
        with torch.inference_mode(False):  # which also turns gradients on
            recording = record(self._function, len(tensors), flags, kinds)
        constants = recording.constants
        key = signature, has_grad, *recording[:2], tuple(map(dtypes.class_of, constants))
        entry = self._entries.get(key)
        if entry is None:
            self._check_branches(signature, recording)
            entry = self._entries[key] = _trace(recording, signature, ())
        elif constants != entry.constants and (changed := _changed(entry, constants)):
            slots = (*entry.slots, *changed)[: MAX_KEYWORDS - len(kinds)]
            entry = self._entries[key] = _trace(recording, signature, slots)
        return Program(entry.graph, tuple([float(constants[place]) for place in entry.slots]))

    def _check_branches(self, signature: Signature, recording: Recording) -> None:
        """Raises unless the function does the same with real numbers and the caller's grad mode."""
        plain = self._record_with_samples(signature)
        samples = [n for n in _samples(signature).values() if type(n) is not bool]
        tensors = len(signature[0])
        if plain and _on_tensors(plain, tensors, []) != _on_tensors(recording, tensors, samples):
            raise NeedsTorch("branches on the type of a keyword, or on the grad mode")

    def _record_with_samples(self, signature: Signature) -> Recording | None:
        """Returns None if the undecorated function raises, as for `torch.exp` of a number."""
        has_grad = torch.is_grad_enabled()
        with contextlib.suppress(Exception), torch.inference_mode(False):
            torch.set_grad_enabled(has_grad)
            return record(self._function, len(signature[0]), _samples(signature), {})
        return None


def _changed(entry: _Entry, constants: tuple[Any, ...]) -> list[int]:
    pairs = enumerate(zip(entry.constants, constants, strict=True))
    return [place for place, (a, b) in pairs if place not in entry.slots and repr(a) != repr(b)]


def _trace(recording: Recording, signature: Signature, slots: tuple[int, ...]) -> _Entry:
    tensors = [dtypes.of_tensor(*each) for each in signature[0]]
    keywords = [dtypes.of_number(own) for _, own in signature[1] if own not in _FLAGS]
    graph = tracing.trace(recording, tensors, keywords, slots)
    parse(graph).check_numbers()
    return _Entry(graph, recording.constants, slots)


def _on_tensors(recording: Recording, tensors: int, numbers: list[Any]) -> list[object]:
    """Describes the steps that take a tensor, for these values of the keywords."""
    values, constants = [Tensor] * tensors + numbers, iter(recording.constants)
    described: list[object] = []
    for name, places, *_ in recording.steps:
        given = [next(constants) if place is None else values[place] for place in places]
        if Tensor not in given:
            values.append(getattr(operator, _IN_PYTHON.get(name, f"__{name}__"))(*given))
            continue
        values.append(Tensor)
        # Python may swap a comparison whose left side is a number.
        described.append((name in dtypes.COMPARISONS or name, sorted(map(repr, given))))
    return described


def _samples(signature: Signature) -> dict[str, Any]:
    """Values for the keywords, which are unlikely to divide by 0."""
    return {
        name: _FLAGS[own] if own in _FLAGS else 7 + place if own else 0.37 + place / 16
        for place, (name, own) in enumerate(signature[1])
    }


class _GuardingNumbers(TorchFunctionMode):
    """Computes nothing, and has the compiler guard on each number that meets a tensor."""

    def __init__(self, placeholder: Tensor) -> None:
        super().__init__()
        self.placeholder = placeholder
        self.seen: list[float] = []

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        from torch.fx.experimental.symbolic_shapes import guard_scalar  # slow to import

        given = [*arguments, *(keywords or {}).values()]
        if not any([isinstance(each, Tensor) for each in given]):
            return function(*arguments, **(keywords or {}))
        for each in given:
            if isinstance(each, (int, float)) and not isinstance(each, bool):
                self.seen.append(guard_scalar(each))
        return self.placeholder


def guard_on_what_it_reads(
    function: Callable[..., Tensor], signature: Signature, placeholder: Tensor
) -> tuple[float, ...]:
    """Lets the compiler trace the function, so that it compiles again if that reads another value.
    Returns the numbers that the function used."""
    mode = _GuardingNumbers(placeholder)
    with mode:
        function(*[placeholder] * len(signature[0]), **_samples(signature))
    return tuple(mode.seen)
