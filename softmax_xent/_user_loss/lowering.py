"""torch's functions that a pointwise loss may use, in terms of the graph's few operations.

Each keeps torch's derivative at its corners. Whatever selects between values becomes `where`.
"""

import functools
from collections.abc import Callable
from numbers import Real
from typing import Any

# The graph has these under torch's own names.
_UNARY = (
    "neg", "abs", "sign", "detach", "exp", "expm1", "log", "log1p", "sqrt", "tanh", "erf",
    "sigmoid", "logical_not",
)  # fmt: skip
_BINARY = "add", "sub", "mul", "div", "lt", "le", "eq", "logical_and", "logical_or", "logical_xor"
_ALIASES = {
    "absolute": "abs", "negative": "neg", "subtract": "sub", "multiply": "mul", "divide": "div",
    "true_divide": "div", "less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge",
    "not_equal": "ne", "clip": "clamp", "log_sigmoid": "logsigmoid", "special_erf": "erf",
    "special_expit": "sigmoid", "special_expm1": "expm1", "special_log1p": "log1p",
}  # fmt: skip


class Lowering:
    """Each public method but `find` is a function of torch's, with torch's names for arguments."""

    def __init__(self, record: Callable[..., Any]) -> None:
        self._record = record

    def find(self, name: str) -> Callable[..., Any] | None:
        name = _ALIASES.get(name, name)
        if name in _UNARY:
            return functools.partial(self._unary, name)
        if name in _BINARY:
            return functools.partial(self._binary, name)
        return None if name.startswith("_") or name == "find" else getattr(self, name, None)

    def _unary(self, name: str, /, input: Any) -> Any:
        return self._record(name, input)

    def _binary(self, name: str, /, input: Any, other: Any) -> Any:
        return self._record(name, input, other)

    def positive(self, input: Any) -> Any:
        return input

    def gt(self, input: Any, other: Any) -> Any:
        return self._record("lt", other, input)

    def ge(self, input: Any, other: Any) -> Any:
        return self._record("le", other, input)

    def ne(self, input: Any, other: Any) -> Any:
        return ~self._record("eq", input, other)

    def where(self, condition: Any, input: Any, other: Any) -> Any:
        return self._record("where", condition, input, other)

    def pow(self, input: Any, exponent: Any) -> Any:
        """A general power costs as much as fifty products."""
        if isinstance(exponent, Real) and exponent in (0.5, 1, 2, 3, 4, -0.5, -1, -2):
            power = input.sqrt() if exponent in (0.5, -0.5) else input
            for _ in range(1, int(abs(float(exponent)))):
                power = self._record("mul", power, input)
            return 1 / power if exponent < 0 else power
        return self._record("pow", input, exponent)

    def square(self, input: Any) -> Any:
        return self.pow(input, 2)

    def reciprocal(self, input: Any) -> Any:
        return self.pow(input, -1)

    def rsqrt(self, input: Any) -> Any:
        return self.pow(input, -0.5)

    def relu(self, input: Any, inplace: bool = False) -> Any:
        result = self.where(input <= 0, 0, input)
        if inplace:
            input.index = result.index
        return result

    def clamp(self, input: Any, min: Any = None, max: Any = None) -> Any:
        """At a bound, the gradient goes to the input."""
        if min is None and max is None:
            raise RuntimeError("clamp needs at least one of min and max")
        if max is not None and getattr(min, "is_tensor", False):
            min = self.where(min == max, min.detach(), min)  # torch gives neither bound a gradient
        input = input if min is None else self.clamp_min(input, min)
        return input if max is None else self.clamp_max(input, max)

    def clamp_min(self, input: Any, min: Any) -> Any:
        return self.where(self._or_nan(input < min, min), min, input)

    def clamp_max(self, input: Any, max: Any) -> Any:
        return self.where(self._or_nan(input > max, max), max, input)

    def maximum(self, input: Any, other: Any) -> Any:
        return self._share_ties(input, other, self.clamp_min(input, other))

    def minimum(self, input: Any, other: Any) -> Any:
        return self._share_ties(input, other, self.clamp_max(input, other))

    def logsigmoid(self, input: Any) -> Any:
        return -self._record("softplus", -input)

    def softplus(self, input: Any, beta: Any = 1, threshold: Any = 20) -> Any:
        if isinstance(beta, Real) and beta == 1:
            return self.where(input > threshold, input, self._record("softplus", input))
        scaled = input * beta
        return self.where(scaled > threshold, input, self._record("softplus", scaled) / beta)

    def _or_nan(self, condition: Any, bound: Any) -> Any:
        """A bound that is NaN wins."""
        is_nan = bound != bound
        return condition if is_nan is False else condition | is_nan

    def _share_ties(self, input: Any, other: Any, otherwise: Any) -> Any:
        return self.where(input == other, 0.5 * input + 0.5 * other, otherwise)
