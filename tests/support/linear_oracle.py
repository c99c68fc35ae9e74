"""The linear form in torch's own operations, and ways to make ours cut its logits into tiles."""

import contextlib
import gc
import math
from functools import partial
from unittest import mock

import pytest
import torch
from meter import Meter
from torch.nn import functional

from softmax_xent import _C, linear_cross_entropy
from softmax_xent._cross_entropy import linear_small
from softmax_xent._linear import gemm_fp8, gemm_hopper, plan
from softmax_xent._linear import sizes as sizes_module
from softmax_xent._linear.gemm_hopper import HopperGemm
from softmax_xent._linear.tiling import Tiling

# The most rows and classes in a tile.
CUTS = {"whole": (None, None), "rows": (5, None), "classes": (None, 7), "both": (5, 7)}

# The root mean square error of a product of an e5m2 and an e4m3, and the share of its largest
# neighbour below which an e5m2 may be lost.
FP8_ROUNDING, FP8_RANGE = 0.06, 2.0**-28


def on_the_engine():
    """Without this, a small call has no tiles at all."""
    return mock.patch.object(linear_small, "serves", return_value=False)


@contextlib.contextmanager
def cut_into(rows, classes):
    def choose(sizes, kept, limit):
        sides = (kept, rows), (sizes.classes, classes)
        return Tiling(sizes, kept, *(max(min(all, most or all), 1) for all, most in sides))

    with (
        mock.patch.object(plan, "choose", choose),
        mock.patch.object(sizes_module, "WORTH_A_WAIT", 0),
        on_the_engine(),
    ):
        yield


@contextlib.contextmanager
def on_own_gemm(wanted=True):
    """Forces bfloat16 calls on or off our own GEMM. The CPU then runs its steps in plain loops."""
    with mock.patch.object(gemm_hopper, "runs_on", return_value=wanted), on_the_engine():
        yield


@contextlib.contextmanager
def noting_own_gemm():
    """Yields a list, which gets True for each call that takes our own GEMM and False for others."""
    answers, serves = [], HopperGemm.serves

    def note(*arguments):
        answers.append(serves(*arguments))
        return answers[-1]

    with mock.patch.object(HopperGemm, "serves", note):
        yield answers


def noting_fp8():
    """Gives a mock that counts the tiles whose gradient has a tail in FP8."""
    return mock.patch.object(_C, "tail_backward", wraps=_C.tail_backward)


def least_limit(*arguments, function=linear_cross_entropy, **options):
    """The least that the call takes, which is far below the one that its error offers."""
    with (
        mock.patch.object(plan, "check_limit", wraps=plan.check_limit) as spy,
        pytest.raises(ValueError, match="memory_limit is 0 bytes") as raised,
    ):
        function(*arguments, **options, memory_limit=0)
    if not spy.called:  # a support has no tiles, so its error offers the least
        return int(str(raised.value).split()[-1])
    return plan._least_limit(spy.call_args.args[0])


def layer(batch, hidden, classes, dtype=torch.float32, positions=()):
    """An input, a weight and a bias whose logits are about 3 × normal, and labels."""
    input, bias = torch.randn(*batch, hidden), torch.randn(classes, *positions)
    weight = torch.randn(classes, *positions, hidden) * 3 / hidden**0.5
    labels = torch.randint(classes, (*batch, *positions))
    labels.view(-1)[1::4] = -100
    return *(t.to(dtype).requires_grad_() for t in (input, weight, bias)), labels


def unfused(
    input, linear_weight, target, *, linear_bias=None, weight=None, reduction="mean",
    ignore_index=None, label_smoothing=0.0, sample_weight=1.0, normalizer=None, logit_scale=1.0,
    softcap=None, z_loss=0.0, return_stats=False, **_,
):  # fmt: skip
    """Returns the loss and any differentiable stats, in at least float32."""
    bias = None if linear_bias is None else linear_bias.flatten()
    z = functional.linear(input, linear_weight.flatten(0, -2), bias)
    z = z.to(torch.promote_types(z.dtype, torch.float32)) * logit_scale
    z = z if softcap is None else softcap * torch.tanh(z / softcap)
    dim, soft = input.dim() - 1, target.is_floating_point()
    z = z.unflatten(-1, linear_weight.shape[:-1]).movedim(dim, -1)
    flat_target = (
        target.movedim(dim, -1).to(z.dtype).reshape(-1, z.shape[-1])
        if soft
        else target.flatten().long()
    )
    weight = z.new_ones(z.shape[-1]) if weight is None else weight.to(z.dtype)
    ignore_index = -100 if ignore_index is None else ignore_index
    rows = functional.cross_entropy(
        z.reshape(-1, z.shape[-1]), flat_target, weight,
        ignore_index=ignore_index, reduction="none", label_smoothing=label_smoothing,
    ).view(z.shape[:-1])  # fmt: skip
    kept = torch.ones_like(rows, dtype=torch.bool) if soft else target != ignore_index
    logsumexp, entropy = z.logsumexp(-1) * kept, -(z.softmax(-1) * z.log_softmax(-1)).sum(-1) * kept
    loss = (rows + z_loss * logsumexp**2) * sample_weight
    if reduction != "none":
        count = normalizer or (rows.numel() if soft else weight[target[kept]].sum())
        loss = loss.sum() / (count if reduction == "mean" else 1)
    return (loss, logsumexp, entropy) if return_stats else (loss,)


def fused(*arguments, function=linear_cross_entropy, **options):
    if not options.get("return_stats"):
        return (function(*arguments, **options),)
    loss, stats = function(*arguments, **options)
    return loss, stats.logsumexp, stats.entropy


def leaves_of(arguments, options):
    return [t for t in (*arguments, *options.values()) if getattr(t, "requires_grad", False)]


def results_and_gradients(function, arguments, options, upstreams):
    results, leaves = function(*arguments, **options), leaves_of(arguments, options)
    upstreams = [u.to(result.dtype) for u, result in zip(upstreams, results, strict=False)]
    return *results, *torch.autograd.grad(results[: len(upstreams)], leaves, upstreams)


def in_float64(value):
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        return value
    return value.detach().double().requires_grad_(value.requires_grad)


def error(actual, expected):
    assert actual.shape == expected.shape
    return float(
        (actual.detach() - expected.detach()).norm() / expected.detach().norm().clamp(min=1e-300)
    )


def check_linear(
    *arguments,
    upstream=0.75,
    through_stats=True,
    autocast=None,
    function=linear_cross_entropy,
    oracle=unfused,
    **options,
):
    """Judges each result and gradient by its norm-wise error against float64.

    Half-precision logits round within the GEMM, so there the bar is unfused torch's error. Our own
    GEMM rounds no logit, but rounds a gradient up to three times, which is 3e-3.
    """
    wide = list(map(in_float64, arguments)), {k: in_float64(v) for k, v in options.items()}
    for operand in (
        *wide[0][:2],
        *wide[0][2:4] * (len(arguments) > 3),
        wide[1].get("linear_bias"),
        wide[1].get("teacher_bias"),
    ):
        if autocast is not None and operand is not None:
            operand.detach().copy_(operand.to(autocast))
    results = oracle(*wide[0], **wide[1])[: 3 if through_stats else 1]
    upstreams = [upstream * (1 + torch.rand(r.shape) * r.dim()).float() for r in results]
    expected = results_and_gradients(oracle, *wide, upstreams)
    dtype = autocast or arguments[0].dtype
    if function is linear_cross_entropy:
        options = {"loss_dtype": torch.promote_types(dtype, torch.float32)} | options
    with torch.autocast(arguments[0].device.type, autocast, enabled=autocast is not None):
        with noting_own_gemm() as was_own:
            ours = results_and_gradients(
                partial(fused, function=function), arguments, options, upstreams
            )
        theirs = results_and_gradients(oracle, arguments, options, upstreams)
    for place, (our, their, exact) in enumerate(zip(ours, theirs, expected, strict=True)):
        allowed = 1e-12 if our.dtype == torch.float64 else 1e-5
        if any(was_own) and place >= len(ours) - len(leaves_of(arguments, options)):
            allowed = max(3e-3, 1.1 * error(their, exact))
        elif dtype.itemsize == 2 and not (any(was_own) and our.itemsize > 2):
            allowed += 1.1 * error(their, exact)
        assert our.dtype == their.dtype
        assert error(our, exact) <= allowed, f"{place}: {error(our, exact)} > {allowed}"


def tail_of(exact, target, is_capped):
    """Bounds the entries of the logits' gradient that `fp8_backward` may round to 8 bits. It keeps
    the ids exact, and without a cap any other entry above 1/15 of the wrong classes' sum."""
    ids = target.long().reshape(*exact.terms.shape[:-1], -1)
    is_id = torch.zeros_like(exact.terms).scatter_add(-1, ids.clamp(min=0), (ids >= 0).double()) > 0
    tail = exact.terms.where(~is_id, 0)
    if ids.shape[-1] == 1 and not is_capped:
        tail = tail.minimum(tail.sum(-1, keepdim=True) / 15)
    return tail.copysign(exact.value)


def _sizes_of_errors(name, left, left_sizes, right, input, weight, worst=1):
    """For each row of left·right, in units of the error of one rounded term. That error is at most
    `worst` units, which a nearly flat row reaches if its entries lie around a rounding's step."""
    sizes = (left_sizes.square() @ right.square().sum(1)).sqrt()
    sizes += sum((part @ right).norm(dim=1) for part in (left.clamp(min=0), left.clamp(max=0)))
    if name == "input":  # how a term rounds depends on its logit, so errors align along x
        along = (input @ weight.T).abs() / input.norm(dim=1, keepdim=True).clamp(min=1e-300)
        return sizes.maximum((left.abs() * along).sum(1) * worst / 2)
    if name == "linear_weight":  # and there along the weight, which takes 1/√H of each x
        return sizes.maximum(left_sizes @ input.norm(dim=1) / (2 * input.shape[1] ** 0.5))
    return sizes.maximum((left_sizes - left.abs()).sum(1) / 2)  # what has cancelled may be alike


def assert_rows_match(grads, exact, input, weight, dtype, cancelled=0, tail=None):
    """Judges the gradients in `grads` row by row, and norm-wise. `exact` is the logits' gradient.

    Each term of a sum is rounded to `dtype` a few times. Those errors add up as independent ones
    do, or at worst in step among the terms of one sign. The worst case of all would hide a lost
    token. `cancelled` is what was rounded in an entry beyond its value, and `tail` what was rounded
    to FP8.
    """
    rounded = exact.value.abs() + cancelled
    grad, terms, rounded = (part.reshape(-1, len(weight)) for part in (*exact, rounded))
    input, weight = input.detach().double().reshape(len(grad), -1), weight.detach().double()
    accumulated = 1e-13 if dtype == torch.float64 else 1e-5
    # A term is lost if it lies too far below its row's sum for the tile's dtype.
    share, least = (2.0**-36, 2.0**-86) if dtype == torch.float16 else (1e-30, 1e-37)
    least += (share if tail is None else FP8_RANGE) * terms.sum(1, keepdim=True)
    noise = accumulated * terms + least
    rights = {"input": weight, "linear_weight": input, "linear_bias": input.new_ones(len(input), 1)}
    for name in rights.keys() & grads.keys():
        right, as_left = rights[name], (lambda part: part) if name == "input" else torch.t
        info, operands = torch.finfo(grads[name].dtype), (right, input, weight)
        sizes = _sizes_of_errors(name, as_left(grad), as_left(rounded), *operands)
        rounding = max(torch.finfo(dtype).eps, info.eps) / 2 * sizes
        floor = as_left(noise) @ right.norm(dim=1) + info.tiny * info.eps * right.shape[1] ** 0.5
        if tail is not None:
            left = as_left(tail.reshape(grad.shape))
            rounding += FP8_ROUNDING * _sizes_of_errors(name, left, left.abs(), *operands, worst=2)
        if tail is not None and name == "linear_weight":  # its tokens share one range
            floor += FP8_RANGE * len(input) * (terms.amax(1) * input.norm(dim=1)).max()
        wanted = as_left(grad) @ right
        errors = (grads[name].double().reshape(wanted.shape) - wanted).norm(dim=1)
        shares = (errors / (2.5 * rounding + floor)).nan_to_num(torch.inf)
        assert shares.max() <= 1, f"row {shares.argmax()} of {name}: {shares.max():.3g} × allowed"
        share = errors.norm() / (1.25 * rounding + floor).norm().clamp(min=info.tiny)
        assert share <= 1, f"{name}, norm-wise: {share:.3g} × allowed"


def step(*arguments, **options):
    results, leaves = fused(*arguments, **options), leaves_of(arguments, options)
    if not leaves or not torch.is_grad_enabled():
        return []
    return torch.autograd.grad(sum(result.sum() for result in results), leaves)


def gemms(input, weight, *arguments, run=step, **options):
    """In units of the GEMM that makes all the logits."""
    with (
        Meter() as meter,
        mock.patch.object(gemm_hopper, "count_flops") as of_own_gemm,
        mock.patch.object(gemm_fp8, "count_flops", of_own_gemm),
    ):
        run(input, weight, *arguments, **options)
    own = sum(math.prod(call.args) for call in of_own_gemm.call_args_list)
    return (meter.multiply_adds + own) / (len(input) * weight.numel())


def workspace(*arguments, **options):
    """The peak, less the returned gradients and a float32 copy of the input's."""
    input = arguments[0]
    torch.use_deterministic_algorithms(False)  # it has indexing sort first
    if input.is_cuda:
        step(*arguments, **options)  # cuBLAS keeps a workspace of its own
        gc.collect()  # an earlier test's tensors, if freed meanwhile, would hide the step's
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        grads = step(*arguments, **options)
        peak = torch.cuda.max_memory_allocated() - before
    else:
        with Meter() as meter:
            grads = step(*arguments, **options)
        peak = meter.peak
    copy = 4 * input.numel() * (input.requires_grad and torch.is_grad_enabled())
    return peak - sum(grad.nbytes for grad in grads) - copy
