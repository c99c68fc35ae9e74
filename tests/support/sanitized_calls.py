"""Calls every kernel shape at odd sizes and offsets, for `make sanitize` to watch."""

import contextlib
import itertools
from unittest import mock

import torch
from linear_oracle import cut_into, layer, on_own_gemm
from log_probs_oracle import ids_for
from oracle import FLOATS, labels_for, peaked, probabilities_for
from plans import DIVERGENCE_PLANS, PLANS, SOFTMAX_PLANS
from user_losses import huber, of_four

import softmax_xent
from softmax_xent import _C, check_labels, cross_entropy, linear_cross_entropy, loss_and_grad
from softmax_xent._linear.tiles import Tiles

SHAPES = [(1, 1), (67, 19), (5, 1027), (3, 2056), (2, 9001), (2, 19, 37), (2, 40, 64), (5, 70, 3)]
KINDS = ["labels", "smoothed", "smoothed_weighted", "soft", "soft_float32", "probabilities"]
EXTRAS = [{}, {}, {"z_loss": 0.01}, {"softcap": 30.0}, {"return_stats": True}]
HUBER, OF_FOUR = map(softmax_xent.pointwise_loss, (huber, of_four))


def on_gpu(values, offset=0):
    """Ends where its allocation does. The elements before it are never written."""
    memory = torch.empty(offset + values.numel(), dtype=values.dtype, device="cuda")
    return memory[offset:].view(values.shape).copy_(values)


def run_every_pass(plan, shape, dtype, kind, offset, extras):
    """Returns the kernel that ran, or None if the plan does not suit the problem."""
    _C.force_plan(**plan)
    values = peaked(shape, dtype)
    options = {
        "label_smoothing": 0.1 * ("smoothed" in kind),
        "from_logits": kind != "probabilities",
    }
    if "weighted" in kind:
        options["weight"] = on_gpu(torch.rand(shape[1]), offset)
    target = labels_for(values)
    if "soft" in kind:
        target = probabilities_for(values, dtype=torch.float32 if "32" in kind else dtype)
    input = on_gpu(values if options["from_logits"] else values.softmax(1), offset).requires_grad_()
    target = on_gpu(target, offset).requires_grad_(kind == "soft")
    leaves = [tensor for tensor in (input, target) if tensor.requires_grad]
    if extras and options["from_logits"]:
        weights = on_gpu(torch.rand(shape[:1] + shape[2:]), offset).requires_grad_()
        options |= extras | {"sample_weight": weights}
        leaves.append(weights)
    with_stats = options.pop("return_stats", False)

    results = [*loss_and_grad(input, target, **options)]
    kernel = _C.last_plan().split()[0].removeprefix("kernel=")
    if plan.get("kernel", kernel) != kernel:
        return None
    # The third guess is right, and the fourth wrong.
    for reduction, upstream in [("none", 1), ("mean", 1), ("mean", 1), ("mean", 2)]:
        loss = cross_entropy(input, target, reduction=reduction, return_stats=with_stats, **options)
        if with_stats:
            loss, stats = loss
            results += vars(stats).values()
            loss = loss + stats.entropy.sum() if upstream == 2 else loss
        results += [loss, *torch.autograd.grad(loss, leaves, torch.full_like(loss, upstream))]
    with torch.no_grad():
        results.append(cross_entropy(input, target, **options))
    results += loss_and_grad(input, target, out=on_gpu(values, 1), accumulate=True, **options)
    results += loss_and_grad(input, target, out=input, **options)
    for result in results:
        result.cpu()  # initcheck reports what no kernel wrote
    return kernel


def run_with_gradient(function, input, *arguments, **options):
    result = function(input.requires_grad_(), *arguments, **options)
    result, *others = result if isinstance(result, tuple) else (result,)
    for tensor in (result, *others, *torch.autograd.grad(result, input, torch.ones_like(result))):
        tensor.cpu()


def run_softmaxes(plan, shape, dtype, offset):
    _C.force_plan(**plan)
    input = on_gpu(peaked(shape, dtype), offset)
    for function in (softmax_xent.softmax, softmax_xent.log_softmax, softmax_xent.logsumexp):
        run_with_gradient(function, input, 1)
    paddle_form, labels = softmax_xent.compat.softmax_with_cross_entropy, labels_for(peaked(shape))
    run_with_gradient(paddle_form, input, on_gpu(labels), return_softmax=True, axis=1)


def run_points(shape, dtype, offset):
    _C.force_plan(as_if_large=offset == 0)
    input, target = (on_gpu(torch.rand(shape).to(dtype), offset) for _ in range(2))
    options = {"pos_weight": on_gpu(torch.rand(shape[-1])), "ignore_index": 0}
    binary = softmax_xent.binary_cross_entropy_with_logits
    for reduction in ("none", "mean", "mean"):
        run_with_gradient(softmax_xent.hinge_loss, input, target, reduction)
        run_with_gradient(binary, input, target < 0.5, reduction=reduction, **options)
        run_with_gradient(softmax_xent.sigmoid_focal_loss, input, target, 0.25, 1.5, reduction)
        run_with_gradient(HUBER, input, target, delta=0.5, reduction=reduction)
    leaves = [tensor.detach().requires_grad_() for tensor in (input, target, target[..., :1])]
    loss = OF_FOUR(*leaves, target < 0.5, weight=options["pos_weight"])
    torch.stack([grad.sum() for grad in torch.autograd.grad(loss, leaves)]).cpu()


def run_slices(dtype, positions, soft, extras):
    _C.force_plan()
    input, weight = (on_gpu(peaked(shape, dtype)) for shape in [(5, 3), (2100, *positions, 3)])
    target = (probabilities_for if soft else labels_for)(peaked((5, 2100, *positions), dtype))
    with cut_into(3, 1027):
        loss = linear_cross_entropy(input, weight.requires_grad_(), on_gpu(target), **extras)
    loss = loss[0] + loss[1].entropy.sum() if extras.get("return_stats") else loss
    torch.autograd.grad(loss, weight)[0].cpu()


def run_own_gemm(rows, hidden, classes, sides, options):
    """Row 2 has a hopeless label, so the GEMM repeats some rows. Most rows share their label."""
    _C.force_plan(max_clusters=2)
    *leaves, labels = layer((rows,), hidden, classes, torch.bfloat16)
    leaves[0].detach()[2] *= 100
    labels[0], labels[rows // 4 :] = classes - 1, 5
    input, weight, bias = leaves = [on_gpu(leaf.detach()).requires_grad_() for leaf in leaves]
    options = options | {"linear_bias": bias, "skip_ignored": False}
    with cut_into(*sides):
        loss = linear_cross_entropy(input, weight, on_gpu(labels), **options)
    if options.get("return_stats"):
        loss = loss[0] if options.get("fp8_backward") else loss[0] + loss[1].entropy.sum()
    for grad in torch.autograd.grad(loss, leaves):
        assert grad.cpu().isfinite().all()


def run_linear_on_torchs_gemm():
    """Float16's scales, and the gradient of float32 logits in both 16-bit dtypes."""
    _C.force_plan()
    for dtype, sides in itertools.product(FLOATS[:2], [(None, None), (7, None), (7, 4000)]):
        *leaves, labels = layer((19,), 24, 6401, dtype)
        input, weight, bias = leaves = [on_gpu(t.detach(), 1).requires_grad_() for t in leaves]
        ids = on_gpu(ids_for(peaked((19, 6401)), 3))
        with on_own_gemm(False), cut_into(*sides):
            results = [
                linear_cross_entropy(input, weight, on_gpu(labels), linear_bias=bias),
                softmax_xent.linear_log_probs(input, weight, on_gpu(labels), skip_ignored=False),
                softmax_xent.linear_log_probs(input, weight, ids, linear_bias=bias),
            ]
            for grad in torch.autograd.grad(sum(result.sum() for result in results), leaves):
                grad.cpu()


def run_log_probs(shape, dtype, offset, ids, options):
    """The classes are on axis 1, which is the last in some shapes and not in others."""
    input = on_gpu(peaked(shape, dtype), offset)
    target = on_gpu(ids_for(peaked(shape), ids, 1))
    temperature = on_gpu(torch.rand(shape[:1] + shape[2:]) + 0.5) if ids else 0.7
    function = softmax_xent.log_probs
    run_with_gradient(
        lambda *pair: function(*pair, dim=1, temperature=temperature, **options), input, target
    )


def run_divergence(plan, shape, dtype, offset, beta, stats):
    _C.force_plan(**plan)
    input, teacher = on_gpu(peaked(shape, dtype), offset), on_gpu(peaked(shape, dtype), 3 * stats)
    mask = on_gpu(labels_for(peaked(shape)) >= 0)

    def loss(*pair):
        result = softmax_xent.distillation_loss(
            *pair, dim=1, beta=beta, mask=mask, return_stats=stats
        )
        return result[0] + result[1].entropy.sum() if stats else result

    run_with_gradient(loss, input, teacher)


def run_post_training():
    _C.force_plan()
    for number, shape in enumerate([*SHAPES, (3, 50_257)] * 2):
        options = {"softcap": 30.0} if number % 3 == 0 else {}
        run_log_probs(
            shape, FLOATS[number % 4], number % 3, [None, 5, 300][number // 2 % 3], options
        )
    plans = [plan for plan in DIVERGENCE_PLANS.values() if "kernel" in plan]
    for number, (plan, shape) in enumerate(itertools.product(plans, SHAPES[1:6:2])):
        plan = plan | {"lanes": 64, "threads": 64} if plan["lanes"] > 64 else plan
        beta = [0.0, 1.0, 0.5][number // 3 % 3]
        run_divergence(plan, shape, FLOATS[number % 4], number % 2, beta, number % 5 == 0)
    run_divergence(DIVERGENCE_PLANS["staged_held_pack"], (3, 2056), torch.bfloat16, 0, 0.5, False)
    for number, dtypes in enumerate(itertools.product(FLOATS[:3], repeat=2)):
        pair = [on_gpu(peaked((3, 2056), dtype), number % 2) for dtype in dtypes]
        options = {"beta": [0.0, 1.0, 0.5][number % 3], "return_stats": True}
        run_with_gradient(
            lambda *both, **own: softmax_xent.distillation_loss(*both, **own)[0], *pair, **options
        )
    _C.force_plan()
    for dtype, ids, softcap in [
        (torch.bfloat16, 5, None),
        (torch.bfloat16, None, 30.0),
        (torch.float16, 5, None),
    ]:
        input, weight = (on_gpu(leaf.detach()) for leaf in layer((19,), 16, 401, dtype)[:2])
        target = on_gpu(ids_for(peaked((19, 401)), ids))
        run_with_gradient(softmax_xent.linear_log_probs, input, weight, target, softcap=softcap)


def run_subsets_and_top_k():
    """The last two shapes fill a block's candidates, and a chunk of the sorted entries."""
    _C.force_plan()
    for shape in (1024, 201), (2, 25_001):  # one kernel for all, and segments dealt into sets
        softmax_xent.top_log_probs(on_gpu(peaked(shape, torch.bfloat16)), 3)[0].cpu()
    shapes = [(3, 5, 2), (9, 401, 7), (2, 1000, 64), (2, 3001, 1024), (150, 193, 3)]
    for number, (rows, classes, k) in enumerate(shapes * 2):
        dtype, offset = FLOATS[number % 4], number % 3
        options = {"softcap": 30.0} if number % 2 else {}
        logits, ids = peaked((rows, classes), dtype), on_gpu(ids_for(peaked((rows, classes)), 5))
        ids[:, 0] = 1
        softmax_xent.top_log_probs(on_gpu(logits, offset), k, append_rest=True, **options)[0].cpu()
        for subset in {"append_rest": True}, {"support": ids}:
            run_with_gradient(
                softmax_xent.log_probs, on_gpu(logits, offset), ids, **subset, **options
            )

        for own in dtype, torch.bfloat16:
            leaves = layer((rows,), [264, 13][number // 5], classes, own)[:3]
            input, weight, bias = (on_gpu(t.detach(), offset).requires_grad_() for t in leaves)
            options["linear_bias"] = bias
            softmax_xent.linear_top_log_probs(input, weight, k, **options)[0].cpu()
            for subset in {"append_rest": True}, {"support": ids}:
                result = softmax_xent.linear_log_probs(input, weight, ids, **subset, **options)
                torch.autograd.grad(result.sum(), (input, weight, bias))[1].cpu()


@contextlib.contextmanager
def only_our_kernels():
    """Leaves out cuBLAS, whose Hopper kernels crash racecheck. It also clears each tile, since
    initcheck does not see what TMA stores."""
    cut = Tiles.cut

    def zeros(*_, out, **__):
        return out.zero_()

    def cut_and_clear(*arguments):
        tile = cut(*arguments)
        if tile.matrix is not None:
            tile.matrix.zero_()
        return tile

    with (
        mock.patch.multiple(torch, mm=zeros, addmm=zeros),
        mock.patch.object(Tiles, "cut", cut_and_clear),
    ):
        yield


def run_every_epilogue():
    weighted = {"label_smoothing": 0.1, "weight": on_gpu(torch.rand(401))}
    stats = {"return_stats": True}
    for options in {}, {"softcap": 30.0}, {"label_smoothing": 0.1}, weighted, stats:
        print("gemm", *options, flush=True)
        run_own_gemm(261, 328, 401, (None, None), options)
    run_own_gemm(19, 5, 401, (10, None), {})
    run_own_gemm(19, 8, 401, (None, 200), stats)
    run_own_gemm(19, 8, 401, (None, None), stats | {"softcap": 30.0})


def run_fp8_backward():
    """The last two split the sums over classes and over tokens."""
    fp8 = {"fp8_backward": True}
    smoothed = {"label_smoothing": 0.1, "weight": on_gpu(torch.rand(401))}
    for options in {}, {"softcap": 30.0}, smoothed, {"return_stats": True}:
        print("fp8", *options, flush=True)
        run_own_gemm(261, 200, 401, (None, None), options | fp8)
    run_own_gemm(19, 5, 401, (10, 200), fp8)
    run_own_gemm(19, 8, 3001, (None, None), fp8)
    run_own_gemm(2100, 8, 70, (2050, None), fp8)
    input, weight = (on_gpu(t.detach()) for t in layer((19,), 16, 401, torch.bfloat16)[:2])
    ids = on_gpu(ids_for(peaked((19, 401)), 5))
    run_with_gradient(softmax_xent.linear_log_probs, input, weight, ids, **fp8)


def main():
    torch.manual_seed(0)
    if _C.runs_gemm(torch.cuda.current_device()):
        run_every_epilogue()
        run_fp8_backward()
    run_post_training()
    run_subsets_and_top_k()
    run_linear_on_torchs_gemm()
    # The lengths of the four have no common factor, so over all plans they meet in many ways.
    choices = FLOATS, [*KINDS, "labels"], [0, 1, 3], EXTRAS
    variants = zip(*map(itertools.cycle, choices), strict=False)
    kernels = set()
    for number, (name, plan) in enumerate(PLANS.items()):
        print(name, flush=True)
        if plan.get("cluster", 1) * plan.get("lanes", 1) > 1024:  # racecheck would take minutes
            plan = plan | {"lanes": 64, "threads": 64}
        for index, shape in enumerate(SHAPES):
            kernels.add(run_every_pass(plan, shape, *next(variants)))
            kernels.add(
                run_every_pass(
                    plan,
                    shape,
                    FLOATS[(number + index) % 4],
                    "labels",
                    0,
                    EXTRAS[(number + index) % 5],
                )
            )
            if (number + index) % 3 == 0:
                run_softmaxes(plan, shape, FLOATS[(number + index) % 4], index % 2)
    in_registers = [plan for name, plan in SOFTMAX_PLANS.items() if name not in PLANS]
    for number, (plan, classes) in enumerate(
        itertools.product(in_registers, [19, 40, 64, 101, 120])
    ):
        run_softmaxes(plan, (11, classes * plan["lanes"] // 8), FLOATS[number % 4], 0)
    for shape, dtype, offset in zip(SHAPES, FLOATS * 2, itertools.cycle([0, 1, 0])):
        run_points(shape, dtype, offset)
    # Several blocks that count labels, and the teams that whole vocabularies get.
    for shape, plan in [
        ((8200, 2), {"as_if_large": True}),
        ((1, 128_257), {"kernel": "staged", "cluster": 4}),
        ((1, 151_936), {}),
    ]:
        kernels.add(run_every_pass(plan, shape, torch.bfloat16, "labels", 0, {}))
    for number, (positions, extras) in enumerate(itertools.product([(), (2,)], EXTRAS)):
        run_slices(FLOATS[(number + 2) % 4], positions, number % 5 == 0, extras)
    loss_and_grad(on_gpu(peaked((8200, 2))), on_gpu(torch.full((8200,), 3)))
    try:
        check_labels()
    except IndexError:
        assert kernels == {plan.get("kernel") for plan in PLANS.values()}, kernels
    else:
        raise AssertionError("the labels out of range were not reported")


if __name__ == "__main__":
    with only_our_kernels():
        main()
