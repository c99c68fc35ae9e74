"""torch's functions that a pointwise loss may use, in terms of the graph's few operations.

Each keeps torch's derivative at its corners. Whatever selects between values becomes `where`.
"""

import functools
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch

# The graph has these under torch's own names.
_UNARY = (
    "neg", "abs", "sign", "detach", "exp", "expm1", "log", "log1p", "sqrt", "tanh", "erf",
    "sigmoid", "logical_not",
)  # fmt: skip
_BINARY = "add", "sub", "mul", "div", "lt", "le", "eq", "logical_and", "logical_or", "logical_xor"
# On bools, bitwise operations are the logical ones. dtypes.py refuses them on integers.
_BITWISE = {f"bitwise_{name}": f"logical_{name}" for name in ("and", "or", "xor", "not")}


def _clamp_passes_gradient_at_bounds() -> bool:
    """Whether this torch's `clamp` passes the gradient at its bounds. 2.13's does. 2.16's gives 0
    at a number, and splits it with a tensor.

    This calls the autograd node directly, since running the engine would start its threads.
    """
    with torch.inference_mode(False):
        node: Any = torch.zeros((), device="cpu", requires_grad=True).clamp(min=0).grad_fn
        return bool(node(torch.ones((), device="cpu")))


_PASSES_AT_BOUNDS = _clamp_passes_gradient_at_bounds()


class Lowering:
    """Each public method but `find` is a function of torch's, with torch's names for arguments."""

    def __init__(self, record: Callable[..., Any]) -> None:
        self._record = record

    def find(self, name: str) -> Callable[..., Any]:
        name = _BITWISE.get(name, name)
        if name in _UNARY:
            return functools.partial(self._unary, name)
        return functools.partial(self._binary, name) if name in _BINARY else getattr(self, name)

    def _unary(self, name: str, /, input: Any) -> Any:
        return self._record(name, input)

    def _binary(self, name: str, /, input: Any, other: Any) -> Any:
        return self._record(name, input, other)

    def gt(self, input: Any, other: Any) -> Any:
        return self._record("lt", other, input)

    def ge(self, input: Any, other: Any) -> Any:
        return self._record("le", other, input)

    def ne(self, input: Any, other: Any) -> Any:
        return ~self._record("eq", input, other)

    def where(self, condition: Any, input: Any, other: Any) -> Any:
        return self._record("where", condition, input, other)

    def pow(self, input: Any, exponent: Any) -> Any:
        """Expands the common exponents, since a general power costs fifty multiplications."""
        if isinstance(exponent, Real) and exponent in (0.5, 1, 2, 3, 4, -0.5, -1, -2):
            power = self._record("sqrt", input) if exponent in (0.5, -0.5) else input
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
        return self.where(input <= 0, 0, input)

    def clamp(self, input: Any, min: Any = None, max: Any = None) -> Any:
        if min is None and max is None:
            raise RuntimeError("clamp needs at least one of min and max")
        if min is None or max is None:
            return self.clamp_max(input, max) if min is None else self.clamp_min(input, min)
        if not any(getattr(bound, "is_tensor", False) for bound in (min, max)):
            return self.clamp_max(self.clamp_min(input, min), max)
        # Where the bounds are equal or crossed, torch's derivative follows rules of its own.
        if _PASSES_AT_BOUNDS:
            min = self.where(min == max, self._record("detach", min), min)
        crossed = self._at_most(self._at_least(input, min), max)
        return self.where(min < max, self.clamp_max(self.clamp_min(input, min), max), crossed)

    def clamp_min(self, input: Any, min: Any) -> Any:
        if _PASSES_AT_BOUNDS:
            return self._at_least(input, min)
        if getattr(min, "is_tensor", False):
            return self.maximum(input, min)
        return self.where(self._or_nan(input <= min, min), min, input)

    def clamp_max(self, input: Any, max: Any) -> Any:
        if _PASSES_AT_BOUNDS:
            return self._at_most(input, max)
        if getattr(max, "is_tensor", False):
            return self.minimum(input, max)
        return self.where(self._or_nan(input >= max, max), max, input)

    def maximum(self, input: Any, other: Any) -> Any:
        return self._share_ties(input, other, self._at_least(input, other))

    def minimum(self, input: Any, other: Any) -> Any:
        return self._share_ties(input, other, self._at_most(input, other))

    def logsigmoid(self, input: Any) -> Any:
        return -self._record("softplus", -input)

    def softplus(self, input: Any, beta: Any = 1, threshold: Any = 20) -> Any:
        if isinstance(beta, Real) and beta == 1:
            return self.where(input > threshold, input, self._record("softplus", input))
        scaled = input * beta
        return self.where(scaled > threshold, input, self._record("softplus", scaled) / beta)

    def _at_least(self, input: Any, min: Any) -> Any:
        return self.where(self._or_nan(input < min, min), min, input)

    def _at_most(self, input: Any, max: Any) -> Any:
        return self.where(self._or_nan(input > max, max), max, input)

    def _or_nan(self, condition: Any, bound: Any) -> Any:
        """Extends `condition` to a NaN bound, which torch's result takes."""
        is_nan = bound != bound
        return condition if isinstance(bound, Real) and not is_nan else condition | is_nan

    def _share_ties(self, input: Any, other: Any, otherwise: Any) -> Any:
        return self.where(input == other, 0.5 * input + 0.5 * other, otherwise)


_METHODS = (name for name in vars(Lowering) if not name.startswith("_") and name != "find")
NAMES = frozenset({*_UNARY, *_BINARY, *_BITWISE, *_METHODS, "positive"})
