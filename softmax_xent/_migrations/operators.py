"""The operators that programs exported with release 0.3.0 name.

Each passes its arguments on to today's, and its schema must never change.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from softmax_xent._C import Function
from softmax_xent._cross_entropy.linear_op import linear_op
from softmax_xent._cross_entropy.loss_and_grad import loss_and_grad_op
from softmax_xent._cross_entropy.op import cross_entropy_op
from softmax_xent._cross_entropy.options import Options
from softmax_xent._pointwise.op import pointwise_op
from softmax_xent._runtime.rows import NONE
from softmax_xent._softmax.op import logsumexp_op, softmax_op
from softmax_xent.compat._mxnet import softmax_output_op
from softmax_xent.compat._paddle import loss_and_softmax_op

_library = torch.library.Library("softmax_xent", "FRAGMENT")
NAMES: list[str] = []

_LOSS_TENSORS = "Tensor input, Tensor target, Tensor? weight, Tensor? normalizer"
_PLAIN_OPTIONS = (
    "SymInt dim, SymInt ignore_index, float smoothing, SymInt reduction, bool from_logits, "
    "ScalarType loss_dtype"
)
_OPTIONS = f"{_PLAIN_OPTIONS}, float logit_scale, float softcap, float z_loss, bool return_stats"
_LINEAR = (
    "Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor target, Tensor? weight, "
    "Tensor? sample_weight, Tensor? normalizer, SymInt needs, ScalarType dtype, "
    f"SymInt? memory_limit, {_OPTIONS}"
)
_POINTWISE_TENSORS = "Tensor input, Tensor target, Tensor? weight, Tensor? pos_weight"
_POINTWISE_OPTIONS = (
    "int function, int reduction, ScalarType loss_dtype, float margin, int? ignore_index"
)


def _operator(schema: str) -> Callable[[Callable[..., Any]], None]:
    """Defines a composite operator, which gets its autograd and its fake from what it calls."""
    name = _library.define(schema)
    NAMES.append(name)
    return lambda function: _library.impl(name, function, "CompositeImplicitAutograd")


@_operator(
    f"results({_LOSS_TENSORS}, Tensor? sample_weight, bool for_backward, {_OPTIONS}) -> Tensor[]"
)
def _(*arguments: Any) -> list[Tensor]:
    """Returns the loss, any stats, the state, and given a sample weight the losses without it."""
    (*tensors, sample_weight), fields = arguments[:5], arguments[6:]
    outputs: list[Tensor] = cross_entropy_op.forward_operator([], *tensors, sample_weight, *fields)
    if sample_weight is None:
        return outputs
    bare = Options(*fields)._replace(
        reduction=NONE, loss_dtype=sample_weight.dtype, return_stats=False
    )
    detached = (t if t is None else t.detach() for t in tensors[:3])
    return [*outputs, cross_entropy_op.forward_operator([], *detached, None, None, *bare[:10])[0]]


@_operator(
    "gradient(SymInt argument, Tensor input, Tensor target, Tensor? weight, Tensor? sample_weight, "
    "Tensor state, Tensor upstream, Tensor? of_logsumexp, Tensor? of_entropy, "
    f"{_OPTIONS}) -> Tensor"
)
def _(argument: int, *arguments: Any) -> Tensor | None:
    input, target, weight, sample_weight, state, *upstreams = arguments[:8]
    tensors, options = (input, target, weight, None, sample_weight), Options(*arguments[8:])
    needs = [place == argument for place in range(len(tensors))]
    return cross_entropy_op.run_backward_operator(options, tensors, state, needs, upstreams)[
        argument
    ]


@_operator(
    f"loss_and_grad({_LOSS_TENSORS}, Tensor(a4!) out, Tensor scale, bool accumulate, "
    f"{_PLAIN_OPTIONS}, float logit_scale=1., float softcap=0., float z_loss=0., "
    "Tensor? sample_weight=None) -> Tensor"
)
def _(*arguments: Any) -> Any:
    (*tensors, out, scale, accumulate), rest = arguments[:7], arguments[7:]
    sample_weight = rest[9] if len(rest) > 9 else None  # torch leaves defaults out
    options = Options(*rest[:9])[:10]
    return loss_and_grad_op.forward_operator(
        *tensors, sample_weight, scale, out, accumulate, *options
    )


@_operator(f"linear_results({_LINEAR}) -> Tensor[]")
def _(*arguments: Any) -> Any:
    return linear_op.forward_operator([], *arguments[:7], *arguments[8:])


@_operator(
    "linear_gradients(Tensor anchor, Tensor? upstream, Tensor? of_logsumexp, Tensor? of_entropy, "
    f"{_LINEAR}) -> Tensor[]"
)
def _(state: Tensor, *arguments: Any) -> list[Tensor]:
    upstreams, tensors, bits = arguments[:3], arguments[3:10], arguments[10]
    needs = [bool(bits >> place & 1) for place in range(len(tensors))]
    settings = linear_op.make_options(*arguments[11:])
    grads = linear_op.run_backward_operator(settings, tensors, state, needs, upstreams)
    return [grad for grad in grads if grad is not None]


@_operator("softmax(Tensor input, int dim, bool log) -> Tensor")
def _(*arguments: Any) -> Any:
    return softmax_op.forward_operator([], *arguments)[0]


@_operator("logsumexp(Tensor input, int dim, ScalarType dtype) -> Tensor")
def _(*arguments: Any) -> Any:
    return logsumexp_op.forward_operator([], *arguments)[0]


@_operator(
    "walk_softmax(Tensor input, Tensor(a!) output, int choices, Tensor? upstream=None) -> ()"
)
def _(input: Tensor, output: Tensor, choices: int, upstream: Tensor | None = None) -> None:
    """Only recorded backward passes call this. `choices` is `function | dim << 4`."""
    dim, function = divmod(choices, 16)
    call: Any = [input], None, [True], [upstream]
    if function == Function.LOGSUMEXP:
        grads: Any = logsumexp_op.run_backward_operator((dim, input.dtype), *call)
    else:
        grads = softmax_op.run_backward_operator(
            (dim, function == Function.LOG_SOFTMAX_BACKWARD), *call
        )
    output.copy_(grads[0])


@_operator(
    f"pointwise_loss({_POINTWISE_TENSORS}, bool for_backward, bool tracing, {_POINTWISE_OPTIONS}) "
    "-> (Tensor, Tensor)"
)
def _(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(pointwise_op.forward_operator([], *arguments[:4], *arguments[6:]))


@_operator(
    f"pointwise_gradient({_POINTWISE_TENSORS}, Tensor state, Tensor upstream, "
    f"{_POINTWISE_OPTIONS}) -> Tensor"
)
def _(*arguments: Any) -> Tensor | None:
    (*tensors, state, upstream), options = arguments[:6], pointwise_op.make_options(*arguments[6:])
    needs = True, False, False, False
    return pointwise_op.run_backward_operator(options, tensors, state, needs, [upstream])[0]


@_operator(
    "loss_and_softmax(Tensor logits, Tensor target, int axis, int ignore_index, ScalarType dtype) "
    "-> (Tensor, Tensor)"
)
def _(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(loss_and_softmax_op.forward_operator([], *arguments)[:2])


@_operator(
    "softmax_output(Tensor logits, Tensor target, Tensor scale, int ignore_index, "
    "float smoothing, bool out_grad) -> Tensor"
)
def _(*arguments: Any) -> Any:
    *first, smoothing, out_grad = arguments
    classes = first[0].shape[1]
    smooth_alpha = smoothing * (classes - 1) / max(classes, 1)
    return softmax_output_op.forward_operator([], *first, smooth_alpha, out_grad)[0]
