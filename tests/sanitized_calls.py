"""Calls every kernel shape at odd sizes and offsets, for `make sanitize` to watch."""

import itertools

import torch
from conftest import PLANS
from oracle import FLOATS, labels_for, peaked, probabilities_for

from softmax_xent import _C, check_labels, cross_entropy, loss_and_grad

SHAPES = [(1, 1), (67, 19), (5, 1027), (3, 2056), (2, 9001), (2, 19, 37), (2, 40, 64), (5, 70, 3)]
KINDS = ["labels", "smoothed", "smoothed_weighted", "soft", "soft_float32", "probabilities"]


def on_gpu(values, offset=0):
    """Ends where its allocation does. The elements before it are never written."""
    memory = torch.empty(offset + values.numel(), dtype=values.dtype, device="cuda")
    return memory[offset:].view(values.shape).copy_(values)


def run_every_pass(plan, shape, dtype, kind, offset):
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

    results = [*loss_and_grad(input, target, **options)]
    kernel = _C.last_plan().split()[0].removeprefix("kernel=")
    if plan.get("kernel", kernel) != kernel:
        return None
    # The third guess is right, and the fourth wrong.
    for reduction, upstream in [("none", 1), ("mean", 1), ("mean", 1), ("mean", 2)]:
        loss = cross_entropy(input, target, reduction=reduction, **options)
        results += [loss, *torch.autograd.grad(loss, leaves, torch.full_like(loss, upstream))]
    with torch.no_grad():
        results.append(cross_entropy(input, target, **options))
    results += loss_and_grad(input, target, out=on_gpu(values, 1), accumulate=True, **options)
    results += loss_and_grad(input, target, out=input, **options)
    for result in results:
        result.cpu()  # initcheck reports what no kernel wrote
    return kernel


def main():
    torch.manual_seed(0)
    # The lengths of the three have no common factor, so over all plans they meet in every way.
    variants = zip(*map(itertools.cycle, (FLOATS, [*KINDS, "labels"], [0, 1, 3])), strict=False)
    kernels = set()
    for number, (name, plan) in enumerate(PLANS.items()):
        print(name, flush=True)
        if plan.get("cluster", 1) * plan.get("lanes", 1) > 1024:  # racecheck would take minutes
            plan = plan | {"lanes": 64, "threads": 64}
        for index, shape in enumerate(SHAPES):
            kernels.add(run_every_pass(plan, shape, *next(variants)))
            kernels.add(run_every_pass(plan, shape, FLOATS[(number + index) % 4], "labels", 0))
    # Several blocks that count labels, and the teams that whole vocabularies get.
    for shape, plan in [
        ((8200, 2), {"as_if_large": True}),
        ((1, 128_257), {"kernel": "staged", "cluster": 4}),
        ((1, 151_936), {}),
    ]:
        kernels.add(run_every_pass(plan, shape, torch.bfloat16, "labels", 0))
    loss_and_grad(on_gpu(peaked((8200, 2))), on_gpu(torch.full((8200,), 3)))
    try:
        check_labels()
    except IndexError:
        assert kernels == {plan.get("kernel") for plan in PLANS.values()}, kernels
    else:
        raise AssertionError("the labels out of range were not reported")


if __name__ == "__main__":
    main()
