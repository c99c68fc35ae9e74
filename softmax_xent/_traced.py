"""Operators for torch.compile and torch.export, which cannot keep an autograd.Function.

Exported programs name these operators, so a schema may only gain arguments that have defaults.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from softmax_xent import _guess, _kernels, _one_pass, _reference, _storage, _unseen
from softmax_xent._kernels import Extras, Recipe, RowResults
from softmax_xent._operation import refuse_tangents
from softmax_xent._operator import Operator
from softmax_xent._options import MEAN, NONE, Options, row_shape

_TENSORS = "Tensor input, Tensor target, Tensor? weight, Tensor? normalizer"
_PLAIN_OPTIONS = (
    "SymInt dim, SymInt ignore_index, float smoothing, SymInt reduction, bool from_logits, "
    "ScalarType loss_dtype"
)
OPTIONS = f"{_PLAIN_OPTIONS}, float logit_scale, float softcap, float z_loss, bool return_stats"


def before_forward(input: Tensor) -> None:
    refuse_tangents()
    if input.is_cuda:
        _kernels.before_cuda_call()


def fake_results(logits: Tensor, options: Options) -> list[Tensor]:
    rows = row_shape(logits.shape, options.dim)
    loss = logits.new_empty(rows if options.reduction == NONE else (), dtype=options.loss_dtype)
    return [loss, *RowResults.empty(logits, rows, False, options.return_stats).stats]


def _compute_results(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    normalizer: Tensor | None,
    sample_weight: Tensor | None,
    for_backward: bool,
    *fields: Any,
) -> list[Tensor]:
    """The loss and any stats. Then, for backward, the state and any losses before their weights."""
    before_forward(input)
    options = Options(*fields)
    extras = _kernels.NO_EXTRAS
    if sample_weight is not None:
        extras = Extras.of_forward(input, sample_weight.contiguous(), options, True)
    elif options.return_stats:
        extras = Extras.of_forward(input, None, options, False)
    call = input, target, weight, normalizer, Recipe.of(input.shape, options), extras
    if not for_backward or options.reduction == NONE:
        loss, state = _kernels.forward(_kernels.LOSS, *call)
    elif _unseen.is_allowed(input) and (guess := _guess.reserve(input)):
        loss, state = _kernels.forward(_kernels.LOSS_AND_GUESS, *call, guess.grad)
        _unseen.tie(state, (guess, len(state)), _unseen.identity(input))
    else:
        loss, state = _kernels.forward(_kernels.LOSS_AND_GUESS, *call)
    bare_loss, stats = extras.results
    # The rest of the state is scratch. Only the mean has a factor.
    factor = state[: int(options.reduction == MEAN)]
    return [loss, *stats, factor] + ([] if bare_loss is None else [bare_loss])


def _fake_results(input: Tensor, *rest: Any) -> list[Tensor]:
    sample_weight, options = rest[3], Options(*rest[5:])
    factor = input.new_empty(int(options.reduction == MEAN), dtype=torch.float64)
    bare_loss = [] if sample_weight is None else [sample_weight.new_empty(sample_weight.shape)]
    return [*fake_results(input, options), factor, *bare_loss]


_results = Operator(
    f"results({_TENSORS}, Tensor? sample_weight, bool for_backward, {OPTIONS}) -> Tensor[]",
    _compute_results,
    _fake_results,
)


def results(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    normalizer: Tensor | None,
    sample_weight: Tensor | None,
    options: Options,
) -> Sequence[Tensor]:
    for_backward = input.requires_grad and torch.is_grad_enabled()
    outputs: list[Tensor] = _results(
        input, target, weight, normalizer, sample_weight, for_backward, *options
    )
    # Counted from the end, since torch 2.10 fails to trace a property of the options.
    return outputs[: -1 if sample_weight is None else -2]


def _compute_gradient(
    argument: int,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    sample_weight: Tensor | None,
    state: Tensor,
    upstream: Tensor,
    of_logsumexp: Tensor | None,
    of_entropy: Tensor | None,
    *fields: Any,
) -> Tensor:
    """With respect to the input, the target or the weight: `argument` 0, 1 or 2."""
    recipe, extras = Recipe.of(input.shape, Options(*fields)), _kernels.NO_EXTRAS
    if sample_weight is not None or recipe.options.return_stats:
        sample_weight = None if sample_weight is None else sample_weight.contiguous()
        extras = Extras.of_backward(sample_weight, of_logsumexp, of_entropy)
    if argument == _kernels.OF_LOGITS and (tied := _unseen.untie(state, _unseen.identity(input))):
        guess, length = tied
        which_pass = _kernels.GRADIENT if extras.has_upstreams else _kernels.GRADIENT_UNLESS_GUESSED
        call = input, target, weight, upstream, state.as_strided((length,), (1,)), recipe, extras
        return _kernels.backward(which_pass, *call, guess.grad)
    return _kernels.gradient(argument, input, target, weight, upstream, state, recipe, extras)


def _fake_gradient(
    argument: int, input: Tensor, target: Tensor, weight: Tensor, *rest: Any
) -> Tensor:
    return (
        weight.new_empty(weight.shape)
        if argument == 2
        else torch.empty_like((input, target)[argument])
    )


gradient = Operator(
    "gradient(SymInt argument, Tensor input, Tensor target, Tensor? weight, Tensor? sample_weight, "
    "Tensor state, Tensor upstream, Tensor? of_logsumexp, Tensor? of_entropy, "
    f"{OPTIONS}) -> Tensor",
    _compute_gradient,
    _fake_gradient,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.options = Options(*inputs[6:])
    for_backward = output[ctx.options.result_count :]
    ctx.mark_non_differentiable(*for_backward)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:5], *for_backward)


def _backward(ctx: Any, upstreams: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    tensors, (state, *bare_loss) = ctx.saved_tensors[:5], ctx.saved_tensors[5:]
    input, target, weight, _, sample_weight = tensors
    needs, options = ctx.needs_input_grad, ctx.options
    upstreams = upstreams[: options.result_count]
    rest = [None for _ in needs[5:]]
    if torch.is_grad_enabled():  # an exported program may be differentiated twice
        grads = _reference.gradients(
            partial(_reference.results, options=options), tensors, needs[:5], upstreams
        )
        return *grads, *rest

    upstream, of_logsumexp, of_entropy, *_ = *upstreams, None, None
    grad_sample_weight = None
    if upstream is None:
        upstream, options = state.new_zeros(()), options.without_denominator()
    elif needs[4]:
        scale = _kernels.row_scale(upstream, state, options)
        grad_sample_weight = _kernels.sample_weight_gradient(bare_loss[0], scale)
    call = input, target, weight, sample_weight, state, upstream, of_logsumexp, of_entropy, *options
    grads = [gradient(argument, *call) if needs[argument] else None for argument in range(3)]
    return *grads, None, grad_sample_weight, *rest


_results.register_autograd(_backward, _save)

# Programs exported by release 0.1.0 call this.
torch.library.define(
    "softmax_xent::loss",
    f"({_TENSORS}, {_PLAIN_OPTIONS}, bool for_backward=False) -> (Tensor, Tensor)",
)


@torch.library.impl("softmax_xent::loss", "CompositeImplicitAutograd")
def _(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(_results(*arguments[:4], None, any(arguments[10:]), *Options(*arguments[4:10])))


def _compute_loss_and_grad(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    normalizer: Tensor | None,
    out: Tensor,
    scale: Tensor,
    accumulate: bool,
    *rest: Any,
) -> Tensor:
    sample_weight = rest[9] if len(rest) > 9 else None  # torch leaves defaults out
    tensors = input, target, weight, normalizer, sample_weight
    return _one_pass.by_kernels(*tensors, Options(*rest[:9]), out, scale, accumulate)[0]


_loss_and_grad = Operator(
    f"loss_and_grad({_TENSORS}, Tensor(a4!) out, Tensor scale, bool accumulate, {_PLAIN_OPTIONS}, "
    "float logit_scale=1., float softcap=0., float z_loss=0., Tensor? sample_weight=None) "
    "-> Tensor",
    _compute_loss_and_grad,
    lambda input, *rest: fake_results(input, Options(*rest[6:15]))[0],
    mutates_args=("out",),
)


def one_pass(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    normalizer: Tensor | None,
    sample_weight: Tensor | None,
    options: Options,
    out: Tensor | None,
    scale: Tensor,
    accumulate: bool,
) -> tuple[Tensor, Tensor]:
    out = torch.empty_like(input) if out is None else out
    first = input, target, weight, normalizer, out, scale, accumulate
    return _loss_and_grad(*first, *options[:9], sample_weight), out


@torch.library.custom_op("softmax_xent::vetted_labels", mutates_args=())
def vetted_labels(labels: Tensor, classes: int, ignore_index: int) -> Tensor:
    """Reports a label out of range as a loss does. A compiler would drop it if it returned none."""
    _storage.check(target=labels)
    labels = labels.contiguous()
    logits = labels.new_empty((), dtype=torch.float32).expand(*labels.shape, classes)
    if labels.is_cuda:
        _kernels.before_cuda_call()
    options = Options(labels.dim(), ignore_index, 0.0, MEAN, True, logits.dtype)
    _kernels.count_labels(logits, labels, None, None, options)
    return labels.clone()


@vetted_labels.register_fake
def _(labels: Tensor, classes: int, ignore_index: int) -> Tensor:
    return labels.new_empty(labels.shape)


@vetted_labels.register_vmap
def _(info: Any, axes: tuple[int, ...], labels: Tensor, *rest: int) -> tuple[Tensor, int]:
    return vetted_labels(labels, *rest), axes[0]
