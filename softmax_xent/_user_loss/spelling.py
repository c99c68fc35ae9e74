"""The names under which torch and Python call the operations that a pointwise loss may use."""

import functools

from softmax_xent._user_loss.lowering import NAMES

_ARITHMETIC = "add", "sub", "mul", "truediv", "pow", "and", "or", "xor", "floordiv", "mod"
_OTHERS = "lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert"
# The methods of a Python number.
OPERATORS = [f"__{name}__" for name in (*_ARITHMETIC, *(f"r{n}" for n in _ARITHMETIC), *_OTHERS)]

_ALIASES = {
    "absolute": "abs", "negative": "neg", "subtract": "sub", "multiply": "mul", "divide": "div",
    "true_divide": "div", "less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge",
    "not_equal": "ne", "clip": "clamp", "log_sigmoid": "logsigmoid", "special_erf": "erf",
    "special_expit": "sigmoid", "special_expm1": "expm1", "special_log1p": "log1p",
    "truediv": "div", "pos": "positive", "and": "bitwise_and", "or": "bitwise_or",
    "xor": "bitwise_xor", "invert": "bitwise_not",
}  # fmt: skip
_SYMBOLS = {
    "floordiv": "//", "floor_divide": "//", "mod": "%", "remainder": "%", "matmul": "@",
    "getitem": "indexing", "setitem": "indexing",
}  # fmt: skip


class Refused(Exception):
    """Says what the function does that no pointwise loss may do."""


@functools.cache
def parse_name(spelled: str) -> tuple[str, bool, bool, str]:
    """Returns the operation's name in `Lowering`, whether its arguments are swapped, whether it is
    in place, and what to say if it is given a captured tensor."""
    name, prefix = spelled.strip("_"), ""
    if spelled.startswith("__") and name[0] in "ri" and name[1:] in (*_ARITHMETIC, "div"):
        prefix, name = name[0], name[1:]
    name = _ALIASES.get(name, name)
    if name not in NAMES or (spelled.startswith("_") and not spelled.startswith("__")):
        raise Refused(why_refused(spelled, name))
    is_in_place = prefix == "i" or (spelled.endswith("_") and not spelled.endswith("__"))
    use = f"uses a captured tensor in {name}; pass it as an argument, or use a Python number"
    return name, prefix == "r", is_in_place, use


def why_refused(spelled: str, name: str = "") -> str:
    if spelled == "__bool__":
        return (
            "branches on a value, with if, and, or, not, min or max; use torch.where, &, |, ~, "
            "torch.minimum or torch.maximum"
        )
    if spelled in ("__float__", "__int__", "__index__"):
        return (
            "takes a value as a Python number, with float, int or the math module; use torch's "
            "function, or pass the result as another keyword"
        )
    return f"uses {_SYMBOLS.get(name, name)}, which is not among the operations that it may use"
