"""Every user's loss as one `Op`, whose options hold the graph. The operands have one shape."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from softmax_xent import _C
from softmax_xent._pointwise import passes
from softmax_xent._runtime import guess
from softmax_xent._runtime.kernels import GRADIENT_KEYWORDS
from softmax_xent._runtime.op import Forward, Gradients, Op, Tensors
from softmax_xent._runtime.rows import MEAN, NONE, SUM
from softmax_xent._user_loss import compiling, reference
from softmax_xent._user_loss.graph import MAX_KEYWORDS, parse
from softmax_xent._user_loss.options import SCHEMA, Options


class UserLoss(Op[Options]):
    name = "user_loss"
    tensor_schema = (
        "Tensor input, Tensor? target, Tensor? third, Tensor? fourth, Tensor? weight, "
        "Tensor? normalizer"
    )
    options_schema = SCHEMA
    kernel_gradients = _C.MAX_OPERANDS

    @staticmethod
    def make_options(graph: str, reduction: int, dtype: torch.dtype, *keywords: float) -> Options:
        return Options(graph, reduction, dtype, keywords)

    def flatten_options(self, options: Options) -> Sequence[Any]:
        unused = [0.0] * (MAX_KEYWORDS - len(options.keywords))
        return options.graph, options.reduction, options.loss_dtype, *options.keywords, *unused

    def has_kernels(self, input: Tensor) -> bool:
        if not input.is_cuda:
            return False
        return compiling.compiler_for(compiling.architecture_of(input.get_device())) is not None

    def forward(
        self, options: Options, tensors: Tensors, needs: Sequence[bool], may_keep: bool
    ) -> Forward:
        input, guessed = tensors[0], None
        if may_keep and options.reduction != NONE and not any(needs[1:]):
            guessed = guess.reserve(input)
        which_pass, grad = passes.forward_pass(guessed)
        state, results = passes.new_state(input), self.fake(options, tensors)
        fields = {"state": state, "normalizer": tensors[-1], "loss": results[0], "output": grad}
        # Forward uses the same kernel as backward will, so that the first step compiles only one.
        _run(options, which_pass, tensors[:4], tensors[4], _variables(needs) or (0,), fields)
        return results, state, guessed

    def backward(
        self,
        options: Options,
        tensors: Tensors,
        state: Any,
        saved: guess.Guess | None,
        needs: Sequence[bool],
        upstreams: Tensors,
    ) -> Gradients:
        (*operands, weight, _), (upstream,) = tensors, upstreams
        if options.reduction == NONE:
            weight, upstream = passes.fold_upstream(upstream, weight, operands[0]), None
            options = options._replace(reduction=SUM)
        variables = _variables(needs)
        which_pass, first = passes.backward_pass(saved, operands[variables[0]])
        # The kernel writes every gradient with the same strides.
        later = [torch.empty_like(first, dtype=operands[each].dtype) for each in variables[1:]]
        outputs = dict(zip(GRADIENT_KEYWORDS, [first, *later], strict=False))
        fields = {"state": state, "upstream": upstream, **outputs}
        _run(options, which_pass, operands, weight, variables, fields)
        grads = {variables[0]: first}
        for each, grad in zip(variables[1:], later, strict=True):
            grads[each] = _with_strides_of(operands[each], grad)
        return [grads.get(place) for place in range(len(tensors))]

    def fake(self, options: Options, tensors: Tensors) -> Sequence[Tensor]:
        return (passes.new_loss(tensors[0], options.reduction, options.loss_dtype),)

    def reference(self, options: Options, tensors: Tensors) -> Sequence[Tensor]:
        return (reference.user_loss(options, tensors),)

    def state_size(self, options: Options) -> int:
        return int(options.reduction == MEAN)  # the mean's factor


def _variables(needs: Sequence[bool]) -> tuple[int, ...]:
    return tuple(place for place in range(_C.MAX_OPERANDS) if needs[place])


def _with_strides_of(operand: Tensor, grad: Tensor) -> Tensor:
    """A compiled graph expects a gradient with the strides that `empty_like` gives."""
    if torch.empty_like(operand, device="meta").stride() == grad.stride():
        return grad
    return torch.empty_like(operand).copy_(grad)


def _run(
    options: Options,
    which_pass: int,
    operands: Tensors,
    weight: Tensor | None,
    variables: tuple[int, ...],
    fields: dict[str, Any],
) -> None:
    (input, target, third, fourth), graph = operands, parse(options.graph)
    values = graph.evaluate_numbers(options.keywords)
    settings = _C.Settings(
        function=_C.Function.USER,
        reduction=options.reduction,
        numbers=[values[index] for index in graph.kernel_numbers],
        user_kernels=compiling.kernels_for(
            options.graph, input.dtype, variables, input.get_device()
        ),
    )
    if 0 in input.stride():  # the kernel follows the input's strides, and would not coalesce
        input = input.contiguous()
    arrays = {"input": input, "target": input if target is None else target}
    arrays |= {"third": third, "fourth": fourth}
    weight = passes.broadcast(weight, input)
    passes.run(settings, which_pass, **arrays, weight=weight, **fields)


user_loss_op = UserLoss()
