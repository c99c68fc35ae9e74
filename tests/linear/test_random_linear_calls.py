"""Random calls of the linear and post-training functions, with every output against float64.

`--random-seconds` makes each test go on to further seeds for that long, and `--random-seed` moves
them all. A failure names its seed, which `check_seed` repeats.
"""

import contextlib
import itertools
import time

import divergence_oracle
import log_probs_oracle
import oracle
import pytest
import torch
from linear_oracle import assert_rows_match, noting_fp8, noting_own_gemm, tail_of
from oracle import Exact, assert_matches, softmax_of
from random_calls import Draw, draw_call

import softmax_xent

STREAMS, CALLS_IN_EACH = 8, {"whole": 40, "subset": 20, "top": 10}


def logits_of(input, weight, bias, autocast, is_rounded=True):
    """Returns float64 logits, and the dtype in which the call multiplies."""
    dtype = torch.promote_types(input.dtype, weight.dtype)
    dtype = autocast if autocast and dtype != torch.float64 else dtype
    logits = input.detach().double() @ weight.detach().double().T
    logits += 0 if bias is None else bias.detach().double()
    return logits.to(dtype).double() if is_rounded else logits, dtype


def of_cross_entropy(logits, target, upstreams, options):
    """Like the next two, returns the results, the logits' gradient and those of other arguments."""
    names = "weight reduction label_smoothing sample_weight normalizer logit_scale softcap z_loss"
    given = {name: options[name] for name in names.split() if name in options} | {"dim": -1}
    of_stats = upstreams[1:] or None
    loss, grad = oracle.exact(
        logits, target, upstream=upstreams[0], stat_upstreams=of_stats, **given
    )
    log_p, _, logsumexp, entropy = softmax_of(
        logits, given.get("logit_scale", 1.0), given.get("softcap")
    )
    is_soft = target.is_floating_point()
    kept = torch.ones_like(logits[..., 0], dtype=torch.bool) if is_soft else target != -100
    stats = [Exact(*(part[..., 0] * kept for part in pair)) for pair in (logsumexp, [entropy] * 2)]

    weight = given.get("weight", logits.new_ones(logits.shape[-1])).detach().double()
    count = kept.sum() if is_soft else weight[target[kept]].sum()
    scale = upstreams[0].double() / (given.get("normalizer", count) if is_mean(given) else 1)
    bare = given | {"reduction": "none", "sample_weight": 1.0, "normalizer": None}
    rows = oracle.exact(logits, target, **bare)[0]
    others = {"sample_weight": Exact(rows.value * scale, rows.terms * scale.abs())}
    if is_soft:
        smoothing = given.get("label_smoothing", 0)
        surprisals = -log_p * (scale * given.get("sample_weight", 1)).detach()[..., None]
        of_target = surprisals * weight * (1 - smoothing)
        shares = target.detach() * (1 - smoothing) + smoothing / logits.shape[-1]
        of_weight = (surprisals * shares).flatten(0, -2)
        others["target"] = Exact(of_target, of_target.abs())
        others["weight"] = Exact(of_weight.sum(0), of_weight.abs().sum(0))
    return [loss, *stats], grad, others


def is_mean(options):
    return options.get("reduction", "mean") == "mean"


def of_log_probs(logits, target, upstreams, options):
    *results, grad, of_temperature = log_probs_oracle.exact(logits, target, upstreams, **options)
    return results, grad, {"temperature": of_temperature}


def of_divergence(logits, teacher, upstreams, options):
    def transformed(logits, prefix):
        scale, cap = options.get(f"{prefix}logit_scale", 1.0), options.get(f"{prefix}softcap")
        if cap is None:
            return logits * scale, scale
        return cap * (logits * scale / cap).tanh(), scale / (logits * scale / cap).cosh() ** 2

    (logits, slope), (teacher, _) = transformed(logits, ""), transformed(teacher, "teacher_")
    *results, grad = divergence_oracle.exact(logits, teacher, upstreams, **options)
    return results, Exact(grad.value * slope, grad.terms * slope), {}


def cancelled_on_own_gemm(logits, grad, upstreams, options):
    """Our GEMM rounds an exponential before smoothing subtracts from it, or the entropy's gradient
    takes its log. The log's error must be small beside the row's mean entry."""
    if "label_smoothing" in options:
        return grad.terms
    if not upstreams[2:] or not upstreams[2].any():
        return 0
    temperature = torch.as_tensor(options.get("temperature", 1.0)).detach()[..., None]
    p = (logits * options.get("logit_scale", 1.0) / temperature).softmax(-1)
    top = logits.argmax(-1, keepdim=True)
    entries, p = grad.value.abs().scatter(-1, top, 0), p.scatter(-1, top, 0)
    return grad.terms.fmin(p * entries.sum(-1, keepdim=True) / p.sum(-1, keepdim=True))


def run(draw, call):
    """Returns the results, their upstream gradients, the gradients by name, and any argmax."""
    names = ["input", "linear_weight", "target"] if call.is_linear else ["input"]
    tensors = dict(zip(names, call.arguments, strict=False)) | call.options
    leaves = {name: t for name, t in tensors.items() if getattr(t, "requires_grad", False)}
    with call.context():
        result = getattr(softmax_xent, call.name)(*call.arguments, **call.options)
    results, argmax = [result], None
    if call.options["return_stats"]:
        results, argmax = [result[0], result[1].logsumexp, result[1].entropy], result[1].argmax

    spans_orders = torch.float16 not in (call.arguments[0].dtype, call.autocast)
    used = draw.choice([[0], [0], [0, 1, 2], [0, 2], [1], [2]]) if results[1:] else [0]
    upstreams = [
        draw.upstream(result, spans_orders) if place in used else torch.zeros_like(result)
        for place, result in enumerate(results)
    ]
    grads = {}
    if leaves:
        outputs, given = ([each[place] for place in used] for each in (results, upstreams))
        # With `fp8_backward` and an entropy's gradient, backward chooses a path again.
        with call.context() if "fp8_backward" in call.options else contextlib.nullcontext():
            found = torch.autograd.grad(outputs, [*leaves.values()], given, materialize_grads=True)
        grads = dict(zip(leaves, found, strict=True))
    assert all(grad.dtype == leaves[name].dtype for name, grad in grads.items())
    return [result.detach() for result in results], upstreams, grads, argmax


def check_call(draw, call):
    with noting_own_gemm() as was_own, noting_fp8() as splits_tail:
        results, upstreams, grads, argmax = run(draw, call)
    arguments, options = call.arguments, call.options
    if call.is_linear:
        bias = options.get("linear_bias")
        is_rounded = not any(was_own) and "log_probs" not in call.name
        logits, dtype = logits_of(*arguments[:2], bias, call.autocast, is_rounded)
    else:
        logits, dtype = arguments[0].detach().double(), arguments[0].dtype
    wide = torch.promote_types(dtype, torch.float32)

    if "distillation" in call.name:
        teacher = arguments[-1]
        if call.is_linear:
            teacher = logits_of(*arguments[2:], options.get("teacher_bias"), call.autocast)[0]
        exact, grad, others = of_divergence(logits, teacher.to(wide).double(), upstreams, options)
        kept = options.get("mask", torch.ones_like(logits[..., 0], dtype=torch.bool))
    else:
        of_function = of_log_probs if "log_probs" in call.name else of_cross_entropy
        exact, grad, others = of_function(logits, arguments[-1], upstreams, options)
        kept = (arguments[-1] != -100).reshape(*logits.shape[:-1], -1).any(-1)

    # A capped logit is rounded, by an error that grows with the cap.
    cap = max(options.get("softcap", 0), options.get("teacher_softcap", 0))
    gain = 1 + cap / 8
    # The CPU's model of our GEMM rounds it in scalar code, and again in vector code.
    twice = cap / 100 * (any(was_own) and call.device == "cpu")
    rows_in_loss = kept.numel() if results[0].dim() == 0 else 1
    # Float32 exponentials below the normal range are 0, whatever multiplies them afterwards. The
    # gradients of an entropy and of a divergence multiply them by their log, which is 87 there.
    largest = max(upstream.abs().max().item() for upstream in upstreams)
    flushed = 1e-31 * (1 + largest) * (87 if upstreams[2:] or "distillation" in call.name else 1)
    # A float16 tile is scaled to a bound that does not know where a cap's slope is tiny, or which
    # of several ids has the row's probability.
    has_ids = "log_probs" in call.name and results[0].dim() == logits.dim()
    saturated = (
        largest * (dtype == torch.float16) * (1e-5 * ("softcap" in options) + 1e-6 * has_ids)
    )
    # The error of an exponential grows with its argument, and the oracle allows for one of 40.
    depth = (grad.terms / (largest or 1)).clamp(1e-38, 1).log().neg()
    grad = grad._replace(terms=grad.terms * (depth / 40).clamp(min=1))

    def widened(pair):
        return Exact(pair.value, gain * pair.terms + flushed)

    # The logsumexp follows the largest capped logit, whose error does not shrink with it.
    exact[1] = exact[1]._replace(terms=exact[1].terms + cap / 100)
    exact[0] = exact[0]._replace(terms=exact[0].terms + twice * (rows_in_loss - 1))
    for actual, expected in zip(results, map(widened, exact), strict=False):
        assert actual.dtype == wide
        assert_matches(actual, expected._replace(terms=expected.terms + twice), dtype)
    counted = log_probs_oracle.within_support(logits, arguments[-1], options.get("support"))
    assert argmax is None or torch.equal(argmax, counted.argmax(-1).where(kept, -1))
    for name in others.keys() & grads.keys():
        expected = widened(others[name])
        assert_matches(
            grads[name], expected._replace(terms=expected.terms + twice * largest), dtype
        )
    if call.is_linear:
        cancelled = cancelled_on_own_gemm(logits, grad, upstreams, options) if any(was_own) else 0
        takes_fp8 = splits_tail.called and not (upstreams[2:] and upstreams[2].any())
        ids, has_rest = arguments[-1], "append_rest" in options
        ids = ids.where(upstreams[0] != 0, -100) if has_ids and not has_rest else ids
        tail = tail_of(grad, ids, cap > 0) if takes_fp8 else None
        grad = widened(grad._replace(terms=grad.terms + saturated))
        assert_rows_match(grads, grad, *arguments[:2], dtype, cancelled, tail)
    elif grads.get("input") is not None:
        assert_matches(grads["input"], widened(grad), dtype)


def check_top(draw, call):
    (*operands, k), options = call.arguments, call.options
    with call.context():
        values, indices = getattr(softmax_xent, call.name)(*call.arguments, **options)
    logits, dtype = operands[0], operands[0].dtype
    if call.is_linear:
        logits, dtype = logits_of(*operands, options.get("linear_bias"), call.autocast, False)
    exact, exact_indices = log_probs_oracle.exact_top(logits, k, **options)
    assert torch.equal(indices, exact_indices)
    assert values.dtype == torch.promote_types(dtype, torch.float32)
    assert not values.requires_grad
    gain = 1 + options.get("softcap", 0) / 8  # as in `check_call`
    assert_matches(values, Exact(exact.value, gain * exact.terms + 1e-31), dtype)


def check_seed(seed, device, kind):
    with torch.device(device):
        draw = Draw(seed, device)
        call = draw_call(draw, kind)
        try:
            (check_top if kind == "top" else check_call)(draw, call)
        except Exception as error:
            raise AssertionError(f"{kind} seed {seed} on {device}: {call}") from error


@pytest.mark.parametrize("stream", range(STREAMS))
@pytest.mark.parametrize("kind", CALLS_IN_EACH)
def test_random_calls(planned_device, kind, stream, pytestconfig, record_property):
    end = time.monotonic() + pytestconfig.getoption("--random-seconds")
    first = pytestconfig.getoption("--random-seed") + stream
    for count, seed in enumerate(itertools.count(first, STREAMS)):
        if count >= CALLS_IN_EACH[kind] and time.monotonic() >= end:
            break
        check_seed(seed, planned_device, kind)
    record_property("calls", count)
