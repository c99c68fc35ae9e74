"""Runs a loss on deferred logits as its linear form. Each function returns None if it cannot."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from softmax_xent._cross_entropy.functional import cross_entropy
from softmax_xent._cross_entropy.linear_functional import linear_cross_entropy
from softmax_xent._deferred.source import LazySource
from softmax_xent._deferred.tensor import Deferred, formula_of
from softmax_xent._log_probs.functional import linear_log_probs, log_probs
from softmax_xent._runtime import torch_private
from softmax_xent._runtime.checks import under_autocast
from softmax_xent._runtime.rows import accumulator
from softmax_xent._stats import RowStats

Options = dict[str, Any]
UNFUSED = "the loss could not be fused with the head"


def options_of_torchs_call(weight: Tensor | None = None, **options: Any) -> Options:
    """Takes what `F.cross_entropy` passes to `__torch_function__` after its target."""
    legacy = options.pop("size_average", None), options.pop("reduce", None)
    if legacy != (None, None):
        options["reduction"] = torch_private.reduction_of_legacy_flags(*legacy)
    return options | {"weight": weight}


def fused_cross_entropy(logits: Any, target: Any, options: Options, of_head: Options) -> Any:
    """`options` are keywords of `cross_entropy`, and `of_head` those of the linear form alone."""
    options = {name: value for name, value in options.items() if name != "inplace_backward"}
    dim = options.pop("dim", None)
    if not options.pop("from_logits", True) or not isinstance(target, Tensor):
        return None
    if not _can_fuse(logits, 1 if dim is None else dim, [target, *options.values()], options):
        return None
    dtype = logits.dtype
    if target.is_floating_point():
        if target.shape != logits.shape or options.pop("ignore_index", -100) >= 0:
            return None
        for other in target, options.get("weight"):
            dtype = dtype if other is None else torch.promote_types(dtype, other.dtype)
        target = target.movedim(logits.state.class_axis, -1)
        target = target[..., : options.get("num_classes")]
    dtype = accumulator(dtype) if under_autocast(logits.device.type) else dtype
    options["loss_dtype"] = options.get("loss_dtype") or dtype
    return _run(logits, target, (cross_entropy, linear_cross_entropy), options, of_head)


def fused_log_probs(logits: Any, target: Any, options: Options, of_head: Options) -> Any:
    options = {name: value for name, value in options.items() if name != "inplace_backward"}
    if not _can_fuse(logits, options.pop("dim"), [target, *options.values()], options):
        return None
    has_ids = options["append_rest"] or options["support"] is not None
    has_ids = has_ids or getattr(target, "ndim", 0) == logits.dim()
    is_narrowed = accumulator(logits.dtype) != accumulator(logits.state.formula.dtype)
    if is_narrowed or (has_ids and logits.state.class_axis != -1):
        return None
    return _run(logits, target, (log_probs, linear_log_probs), options, of_head)


def _can_fuse(logits: Any, dim: object, others: Sequence[object], options: Options) -> bool:
    """Returns False for bad arguments too, so that the function on logits raises for them."""
    if type(dim) is not int or not isinstance(logits, Deferred):
        return False
    tensors = [other for other in others if isinstance(other, Tensor)]
    if any(isinstance(tensor, Deferred) or tensor.requires_grad for tensor in tensors):
        return False
    if (formula := formula_of(logits, dim)) is None:
        return False
    classes, weight = options.get("num_classes"), options.get("weight")
    if classes is not None and not (type(classes) is int and 0 <= classes <= logits.shape[dim]):
        return False
    counted = logits.shape[dim] if classes is None else classes
    if weight is not None and getattr(weight, "shape", None) != (counted,):
        return False
    scale, cap = options.get("logit_scale", 1.0), options.get("softcap")
    if not isinstance(scale, (int, float)) or not 0 < scale < torch.inf:
        return False
    return cap is None or formula.cap is None  # a linear form has one cap


def _run(
    logits: Deferred,
    target: Tensor,
    functions: tuple[Callable[..., Any], Callable[..., Any]],
    options: Options,
    of_head: Options,
) -> Any:
    """Runs the linear form. `functions` is the pair of the function on logits and that form."""
    source, state = logits.source, logits.state
    formula = state.formula.times(options.get("logit_scale", 1.0))
    hidden, weight, bias = formula.layer()
    classes, cap = options.get("num_classes"), options.get("softcap")
    of_formula = {
        "linear_bias": bias,
        "logit_scale": formula.scale,
        "softcap": formula.cap if cap is None else cap,
        "num_classes": formula.classes if classes is None else classes,
    }
    with formula.autocast():
        result = functions[1](hidden, weight, target, **(options | of_head | of_formula))
    source.taken_by_loss.append(state.head_call)
    if not isinstance(source, LazySource) or not torch.is_grad_enabled():
        return result
    floats = _floats_in(result)
    call = functools.partial(functions[0], dim=-1), options | {"target": target}
    copies = _ThroughRealLogits.apply(source.status, state, call, state.plain, *floats)
    if isinstance(result, Tensor):
        return copies[0]
    return copies[0], RowStats(copies[1], copies[2], result[1].argmax)


def _floats_in(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    return [result[0], result[1].logsumexp, result[1].entropy]


class _ThroughRealLogits(torch.autograd.Function):
    """Sends the loss's gradient through the logits, if something made them after the loss ran.

    The model may have put a hook on them, or its caller may ask for their gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, status: Any, state: Any, call: Any, logits: Tensor, *results: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.status, ctx.class_axis, ctx.dtype = status, state.class_axis, logits.dtype
        (ctx.function, keywords), (operands, ctx.formula) = call, state.formula.split()
        ctx.names = [name for name, value in keywords.items() if isinstance(value, Tensor)]
        ctx.numbers = {name: value for name, value in keywords.items() if name not in ctx.names}
        ctx.save_for_backward(*(keywords[name] for name in ctx.names), *operands)
        ctx.set_materialize_grads(False)
        return tuple(result.clone() for result in results)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor | None) -> tuple[Tensor | None, ...]:
        if not ctx.status.is_real or all(upstream is None for upstream in upstreams):
            return None, None, None, None, *upstreams
        saved, create_graph = ctx.saved_tensors, torch.is_grad_enabled()
        with torch.enable_grad():
            # Compute the logits again, since the model may have edited its copy after the loss.
            logits = ctx.formula.with_tensors(saved[len(ctx.names) :]).logits(ctx.dtype)
            tensors = dict(zip(ctx.names, saved, strict=False))
            results = _floats_in(ctx.function(logits, **tensors, **ctx.numbers))
        used = [pair for pair in zip(results, upstreams, strict=True) if pair[1] is not None]
        outputs, given = zip(*used, strict=True)
        (grad,) = torch.autograd.grad(outputs, logits, given, create_graph=create_graph)
        return None, None, None, grad.movedim(-1, ctx.class_axis), *[None] * len(upstreams)
