"""The decorator `pointwise_loss`, and the callable that it returns."""

import functools
import inspect
import itertools
import operator
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from softmax_xent import _C
from softmax_xent._pointwise.checks import check_weight
from softmax_xent._runtime import checks
from softmax_xent._runtime.torch_private import constant_when_compiled
from softmax_xent._user_loss import source, tracing
from softmax_xent._user_loss.checks import check_arguments
from softmax_xent._user_loss.graph import MAX_KEYWORDS, parse
from softmax_xent._user_loss.op import user_loss_op
from softmax_xent._user_loss.options import Options

_OWN_KEYWORDS = "weight", "reduction", "normalizer", "loss_dtype"
_REQUIRED = inspect.Parameter.empty

# The compiler can pass only a constant to code that it does not trace, so each loss has a key.
_losses: "weakref.WeakValueDictionary[str, PointwiseLoss]" = weakref.WeakValueDictionary()
_keys = map(str, itertools.count())


def pointwise_loss(function: Callable[..., Tensor]) -> "PointwiseLoss":
    """Turns a function of element-wise torch operations into a loss that takes one pass on a GPU.

    The function is traced at the first call, and compiled for each dtype at its first call on a
    GPU. Whatever it reads from outside its arguments keeps the value that it had then.

    Args:
        function: It takes one to four tensors, which broadcast, and up to eight keyword-only
            numbers, which may change with each call.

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
        self._graph: str | None = None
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
        graph, code = _graph_of(self._key), checks.as_reduction(reduction)
        given, numbers = self._bind(tensors, keywords)
        operands, dtype = check_arguments(
            self._tensor_names, given, code, normalizer is not None, loss_dtype
        )
        if weight is not None:
            weight = check_weight("weight", weight, operands[0])
        if normalizer is not None:
            normalizer = checks.check_number("normalizer", normalizer, operands[0])
        absent = [None] * (_C.MAX_OPERANDS - len(operands))
        options = Options(graph, code, dtype, numbers)
        return user_loss_op(options, *operands, *absent, weight, normalizer)[0]

    def source(self) -> str:
        """Returns the C++ functor that is compiled into the GPU's kernel."""
        return source.functor(parse(_graph_of(self._key)))

    def __repr__(self) -> str:
        return f"<pointwise loss {self.__qualname__}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A decorated function has lost its name to the loss, which is then stored by that name."""
        find = operator.attrgetter(self.__qualname__)
        try:
            has_the_name = find(sys.modules.get(self.__module__)) is self
        except AttributeError:
            has_the_name = False
        return self.__qualname__ if has_the_name else (pointwise_loss, (self._function,))

    def _bind(
        self, tensors: tuple[Tensor, ...], keywords: dict[str, Any]
    ) -> tuple[list[Tensor], tuple[float, ...]]:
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
        numbers = tuple([checks.as_constant(name, values[name]) for name in self._defaults])
        return [*tensors, *[values[name] for name in by_keyword]], numbers


@constant_when_compiled
def _graph_of(key: str) -> str:
    loss = _losses[key]
    if loss._graph is None:
        tensors, keywords = len(loss._tensor_names), list(loss._defaults)
        text = tracing.trace(loss._function, loss.__name__, tensors, keywords)
        parse(text).check_numbers()
        loss._graph = text
    return loss._graph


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
