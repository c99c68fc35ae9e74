"""The decorator `pointwise_loss`, and the callable that it returns."""

import functools
import inspect
import itertools
import operator
import sys
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from softmax_xent import _C
from softmax_xent._pointwise.checks import check_weight
from softmax_xent._runtime import checks
from softmax_xent._runtime.rows import accumulator
from softmax_xent._runtime.torch_private import constant_when_compiled
from softmax_xent._user_loss import dtypes, reference, source
from softmax_xent._user_loss.checks import check_arguments
from softmax_xent._user_loss.graph import MAX_KEYWORDS, parse
from softmax_xent._user_loss.op import user_loss_op
from softmax_xent._user_loss.options import Options
from softmax_xent._user_loss.programs import Programs, Signature, guard_on_what_it_reads

_OWN_KEYWORDS = "weight", "reduction", "normalizer", "loss_dtype"
_REQUIRED = inspect.Parameter.empty

# The compiler passes only constants to code that it does not trace, so a loss is found by key.
_losses: "weakref.WeakValueDictionary[str, PointwiseLoss]" = weakref.WeakValueDictionary()
_keys = map(str, itertools.count())


def pointwise_loss(function: Callable[..., Tensor]) -> "PointwiseLoss":
    """Turns a function of element-wise torch operations into a loss that takes one pass on a GPU.

    Each call traces the function, with the tensors' dtypes. A GPU compiles each new graph once. A
    function that the kernel could not compute as written runs in torch, with one warning.

    Args:
        function: It takes one to four tensors, which broadcast, and up to eight keyword-only
            numbers or bools, which may change with each call.

    Returns:
        A callable with the function's arguments, and with the keywords `weight`, `reduction`,
        `normalizer` and `loss_dtype`. Its method `source()` returns the generated C++.

    Raises:
        TypeError: The function has other parameters. At the first call, also if it does anything
            but the allowed operations, such as a reduction or a branch on a value.
    """
    return PointwiseLoss(function)


class PointwiseLoss:
    __name__: str
    __qualname__: str

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.__name__ = self.__qualname__ = type(function).__name__  # if it has no name of its own
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._tensor_names, self._defaults = _read_parameters(function, self.__name__)
        self._programs = Programs(function, self.__name__)
        self._graph = ""  # of the latest call
        self._warned: set[str] = set()
        self._key = next(_keys)
        _losses[self._key] = self

    def __call__(
        self,
        /,
        *tensors: Tensor,
        weight: Tensor | None = None,
        reduction: str = "mean",
        normalizer: float | Tensor | None = None,
        loss_dtype: torch.dtype | None = None,
        **keywords: Any,
    ) -> Tensor:
        """Computes the function for each element, and reduces it.

        Args:
            tensors: The function's. The first holds floats, and the others may also hold integers
                or bools. Each gets a gradient if it requires one.
            weight: A factor on each element's loss. It must broadcast to the tensors' shape.
            reduction: "mean", "sum" or "none".
            normalizer: Replaces the mean's denominator.
            loss_dtype: The dtype of the result. By default it is the second tensor's if that holds
                floats, and else the first's; under autocast it is at least float32.
            keywords: The function's numbers.

        Returns:
            A scalar, or a tensor in the tensors' shape if `reduction` is "none".
        """
        code = checks.as_reduction(reduction)
        given, values = self._bind(tensors, keywords)
        operands, dtype = check_arguments(
            self._tensor_names, given, code, normalizer is not None, loss_dtype
        )
        if weight is not None:
            weight = check_weight("weight", weight, operands[0])
        if normalizer is not None:
            normalizer = checks.check_number("normalizer", normalizer, operands[0])
        numbers = [checks.as_constant(name, n) for name, n in values.items() if type(n) is not bool]
        signature = _signature([(tensor.dtype, tensor.dim() == 0) for tensor in given], values)
        graph, more_numbers = _program_of(self._key, signature)
        options = Options(graph, code, dtype, (*numbers, *more_numbers))
        if not graph:
            losses = self._function(*given, **values).to(accumulator(operands[0].dtype))
            return reference.reduced(
                losses.expand_as(operands[0]).clone(), weight, normalizer, options
            )
        if torch.compiler.is_dynamo_compiling():
            seen = guard_on_what_it_reads(self._function, signature, operands[0].new_empty(0))
            _check_numbers_seen(self._key, signature, seen)
        absent = [None] * (_C.MAX_OPERANDS - len(operands))
        return user_loss_op(options, *operands, *absent, weight, normalizer)[0]

    def source(self) -> str:
        """Returns the C++ functor of the latest call, or else that for float32 tensors."""
        values = {name: 1.0 if n is _REQUIRED else n for name, n in self._defaults.items()}
        signature = _signature([(torch.float32, False)] * len(self._tensor_names), values)
        if not self._graph and not _program_of(self._key, signature)[0]:
            raise TypeError(f"the pointwise loss {self.__name__} runs in torch, and has no source")
        return source.functor(parse(self._graph))

    def __repr__(self) -> str:
        return f"<pointwise loss {self.__qualname__}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickles by name where the decorator has replaced the function in its module."""
        find = operator.attrgetter(self.__qualname__)
        try:
            has_the_name = find(sys.modules.get(self.__module__)) is self
        except AttributeError:
            has_the_name = False
        return self.__qualname__ if has_the_name else (pointwise_loss, (self._function,))

    def _bind(
        self, tensors: tuple[Tensor, ...], keywords: dict[str, Any]
    ) -> tuple[list[Tensor], dict[str, Any]]:
        """Returns the tensors and the numbers, in the order of the function's parameters."""
        if len(tensors) > len(self._tensor_names):
            raise TypeError(
                f"{self.__name__}() takes {len(self._tensor_names)} tensors, but got "
                f"{len(tensors)} positional arguments; pass the others by keyword"
            )
        by_keyword = self._tensor_names[len(tensors) :]
        for name in keywords:
            if name not in self._defaults and name not in by_keyword:
                raise TypeError(f"{self.__name__}() got an unexpected or repeated argument, {name}")
        values = {**self._defaults, **keywords}
        for name in *by_keyword, *self._defaults:
            if values.get(name, _REQUIRED) is _REQUIRED:
                raise TypeError(f"{self.__name__}() is missing its argument {name}")
        numbers = {name: values[name] for name in self._defaults}
        return [*tensors, *[values[name] for name in by_keyword]], numbers


def _signature(tensors: list[tuple[torch.dtype, bool]], values: dict[str, Any]) -> Signature:
    return tuple(tensors), tuple([(name, dtypes.class_of(n)) for name, n in values.items()])


@constant_when_compiled
def _program_of(key: str, signature: Signature) -> tuple[str, tuple[float, ...]]:
    """Returns the graph's text, and the numbers that follow the function's keywords. If the text is
    empty, the function runs in torch."""
    loss = _losses[key]
    graph, numbers, cause = loss._programs.find(signature)
    loss._graph = graph
    if cause and cause not in loss._warned:
        loss._warned.add(cause)
        warnings.warn(
            f"softmax_xent runs the pointwise loss {loss.__name__} as it is written, in torch "
            f"operations, which is slower. It {cause}.",
            stacklevel=3,
        )
    return graph, numbers


@constant_when_compiled
def _check_numbers_seen(key: str, signature: Signature, seen: tuple[float, ...]) -> None:
    _losses[key]._programs.check_numbers_seen(signature, seen)


def _read_parameters(
    function: Callable[..., Tensor], name: str
) -> tuple[tuple[str, ...], dict[str, Any]]:
    """Returns the names of the tensors, and the default of each number."""
    tensors, defaults, subject = [], {}, f"the pointwise loss {name}"
    for each in inspect.signature(function).parameters.values():
        if each.name in _OWN_KEYWORDS:
            raise TypeError(f"{subject} may have no parameter {each.name}, since its call has one")
        if each.kind is each.KEYWORD_ONLY:
            defaults[each.name] = each.default
        elif each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) or each.default is not _REQUIRED:
            raise TypeError(
                f"{subject} may not have the parameter {each}: name each tensor, with no default, "
                "and put the numbers after a *"
            )
        else:
            tensors.append(each.name)
    if not 1 <= len(tensors) <= _C.MAX_OPERANDS or len(defaults) > MAX_KEYWORDS:
        raise TypeError(
            f"{subject} must take 1 to {_C.MAX_OPERANDS} tensors and at most {MAX_KEYWORDS} "
            f"numbers, but takes {len(tensors)} and {len(defaults)}"
        )
    return tuple(tensors), defaults
