"""A user's loss in plain torch operations."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from softmax_xent._runtime.rows import MEAN, accumulator, reduce
from softmax_xent._user_loss.graph import CONDITIONS, OPERATIONS, ROUNDINGS, Graph, Node, parse
from softmax_xent._user_loss.options import Options


def _softplus(input: Tensor) -> Tensor:
    return functional.softplus(input, threshold=40)  # from there on, it is x even in float64


def _rounded(input: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds to `dtype` and back. Flipping the bits twice makes inductor keep the casts."""
    bits = input.detach().to(dtype).view(torch.int16 if dtype.itemsize == 2 else torch.int32)
    return bits.bitwise_not().bitwise_not().view(dtype).to(input.dtype)


_IN_TORCH: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in OPERATIONS if hasattr(torch, name)},
    **{name: functools.partial(_rounded, dtype=getattr(torch, name[3:])) for name in ROUNDINGS},
    "softplus": _softplus,
}
_WITHOUT_GRADIENT = *CONDITIONS, *ROUNDINGS, "detach", "sign"
_WITH_FINITE_SLOPES = "where", "neg", "abs", "add", "sub"


def user_loss(options: Options, tensors: Sequence[Any]) -> Tensor:
    graph, (*_, weight, normalizer) = parse(options.graph), tensors
    dtype = accumulator(tensors[0].dtype)
    operands = [tensor.to(dtype) for tensor in tensors[: graph.operand_count]]
    return reduced(_evaluate(graph, operands, options.keywords), weight, normalizer, options)


def reduced(losses: Tensor, weight: Tensor | None, normalizer: Any, options: Options) -> Tensor:
    if weight is not None:
        losses = losses * weight.to(losses.dtype)
    if options.reduction == MEAN and normalizer is None:
        return losses.mean().to(options.loss_dtype)
    return reduce(losses, normalizer, normalizer, options.reduction).to(options.loss_dtype)


def _evaluate(graph: Graph, operands: Sequence[Tensor], keywords: Sequence[Any]) -> Tensor:
    """Evaluates the graph in torch, with the kernel's gradient.

    torch multiplies a zero gradient by the slope of a branch that was not taken, which may be
    infinite or NaN. So here each operation passes a gradient on only at the elements that use its
    result. A first pass finds the conditions that decide that.
    """
    one = torch.ones((), dtype=operands[0].dtype, device=operands[0].device)
    numbers = {i: (one * x).to(one.dtype) for i, x in graph.evaluate_numbers(keywords).items()}
    conditions = [node.inputs[0] for node in graph.nodes if node.operation == "where"]
    detached = [operand.detach() for operand in operands]
    masks = _masks(graph, _values(graph, max([-1, *conditions]), detached, numbers, {}))
    result = _values(graph, graph.result, operands, numbers, masks)[-1]
    # An operand that no gradient reaches gets zeros, and the result gets its shape.
    for index, operand in enumerate(operands):
        if index not in masks:
            result = torch.where(one > 0, result, operand)
    return result.clone() if graph.result < len(operands) else result


def _values(
    graph: Graph,
    last: int,
    operands: Sequence[Tensor],
    numbers: dict[int, Tensor],
    masks: dict[int, Tensor | None],
) -> list[Tensor]:
    values = list(operands[: last + 1])
    for index in range(len(operands), last + 1):
        node, mask = graph.nodes[index], masks.get(index)
        if index in numbers:
            values.append(numbers[index])
            continue
        inputs = {each: values[each] for each in node.inputs}
        if node.operation == "sign":  # sign's zero gradient could meet an infinite slope too
            inputs = {each: value.detach() for each, value in inputs.items()}
        elif mask is not None and not _has_finite_slopes(graph, node):
            for each in [each for each in inputs if each not in numbers]:
                inputs[each] = torch.where(mask, values[each], values[each].detach())
        values.append(_IN_TORCH[node.operation](*[inputs[each] for each in node.inputs]))
    return values


def _masks(graph: Graph, conditions: Sequence[Tensor]) -> dict[int, Tensor | None]:
    """For each node that a gradient reaches, returns the elements where it does, or None if all."""
    masks: dict[int, Tensor | None] = {graph.result: None}
    for index in range(graph.result, -1, -1):
        node = graph.nodes[index]
        if index not in masks or node.operation in _WITHOUT_GRADIENT:
            continue
        mask = masks[index]
        reached = [(each, mask) for each in node.inputs]
        if node.operation == "where":
            condition = conditions[node.inputs[0]]
            branches = zip(node.inputs[1:], (condition, ~condition), strict=True)
            reached = [(each, own if mask is None else own & mask) for each, own in branches]
        for each, own in reached:
            if each in masks and (earlier := masks[each]) is not own:
                own = None if own is None or earlier is None else own | earlier
            if each not in graph.numbers:
                masks[each] = own
    return masks


def _has_finite_slopes(graph: Graph, node: Node) -> bool:
    if node.operation == "mul":
        factors = [graph.nodes[each] for each in node.inputs]
        return any([f.operation == "constant" and math.isfinite(f.arguments[0]) for f in factors])
    return node.operation in _WITH_FINITE_SLOPES or node.operation in _WITHOUT_GRADIENT
