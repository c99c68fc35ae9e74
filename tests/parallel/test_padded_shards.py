"""Sharded classes with padding, and the input's unreduced gradient, on real processes."""

import itertools
import math
from functools import partial

import pytest
import torch
from linear_oracle import cut_into, layer, on_own_gemm
from log_probs_oracle import ids_for
from oracle import peaked
from torch import distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn import functional

import softmax_xent as sx
from softmax_xent import distributed

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
HELD = 24  # over all ranks
# The padding ends the last slice, fills it, or reaches into the one before.
COUNTS = 23, 16, 12, 5


def gradients(result, leaves):
    result = result.to_local() if isinstance(result, DTensor) else result
    return [result, *torch.autograd.grad((result * result.detach().cos()).sum(), leaves)]


def with_nans(tensor, dim, classes):
    tensor = tensor.detach().clone()
    tensor.narrow(dim, classes, HELD - classes).fill_(math.nan)
    return tensor.requires_grad_()


def calls(classes, rows):
    """Yields the name of a function on logits, its target and its options."""
    ids, labels = ids_for(peaked((rows, classes)), 3), torch.arange(rows) % classes
    weight = torch.rand(classes, dtype=torch.float64)
    yield "cross_entropy", labels, {"label_smoothing": 0.1, "weight": weight}
    yield "cross_entropy", torch.rand(rows, HELD, dtype=torch.float64), {"reduction": "none"}
    yield "log_probs", ids, {}
    yield "log_probs", ids, {"append_rest": True}
    yield "log_probs", labels, {"support": ids}


def _sharded(device):
    each = HELD // dist.get_world_size()
    own = slice(dist.get_rank() * each, (dist.get_rank() + 1) * each)
    for classes, has_offset in itertools.product(COUNTS, [False, True]):
        where = {"num_classes": classes, "class_offset": own.start if has_offset else None}
        with torch.device(device):
            input, weight, bias, _ = layer((7,), 8, HELD, torch.float64)
            logits = with_nans(input @ weight.T, 1, classes)
            weight, bias, drawn = with_nans(weight, 0, classes), bias, [*calls(classes, 7)]
        for name, target, options in drawn:
            part = target[:, own] if target.is_floating_point() else target
            whole = getattr(sx, name)(logits, target, num_classes=classes, **options)
            expected, grad = gradients(whole, [logits])
            leaf = logits.detach()[:, own].requires_grad_()
            result = getattr(distributed, name)(leaf, part, **where, **options)
            torch.testing.assert_close(gradients(result, [leaf]), [expected, grad[:, own]])

            name, options = f"linear_{name}", options | {"num_classes": classes}
            whole = getattr(sx, name)(input, weight, target, linear_bias=bias, **options)
            *expected, of_weight, of_bias = gradients(whole, [input, weight, bias])
            head = [t.detach()[own].requires_grad_() for t in (weight, bias)]
            result = getattr(distributed, name)(
                input, head[0], part, linear_bias=head[1], **options | where
            )
            expected += [of_weight[own], of_bias[own]]
            torch.testing.assert_close(gradients(result, [input, *head]), expected)


@pytest.mark.parametrize("where", DEVICES)
def test_a_slice_may_reach_past_num_classes(ranks, where):
    ranks.run(_sharded, where)


def _dtensors(device):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    spread = partial(distribute_tensor, device_mesh=mesh, src_data_rank=None)
    for classes, held, dim in itertools.product(COUNTS, [HELD, HELD - 1], [0, 1]):
        input, weight, _, _ = layer((6,), 8, HELD, torch.float64)
        weight = with_nans(weight, 0, classes).detach()[:held].requires_grad_()
        logits = (input @ weight.T).detach().requires_grad_()
        for name, target, options in calls(classes, 6):
            target = target[:, :held] if target.is_floating_point() else target
            options = options | {"num_classes": classes}
            for function, tensors, placements in [
                (getattr(sx, name), [logits], [Shard(dim)]),
                (getattr(sx, f"linear_{name}"), [input, weight], [Replicate(), Shard(0)]),
            ]:
                expected = function(*tensors, target, **options)
                parts = [
                    spread(t.detach(), placements=[p]).requires_grad_()
                    for t, p in zip(tensors, placements, strict=True)
                ]
                result = function(*parts, target, **options).full_tensor()
                ours = gradients(result, parts)
                ours[1:] = [grad.full_tensor() for grad in ours[1:]]
                torch.testing.assert_close(ours, gradients(expected, tensors))


def test_dtensors(ranks):
    ranks.run(_dtensors, "cpu")


def _no_gather(device):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    input, weight, _, labels = layer((6,), 8, HELD)
    head = distribute_tensor(weight.detach(), mesh, [Shard(0)], src_data_rank=None).requires_grad_()
    counts = []
    for classes in None, 17:
        with CommDebugMode() as mode:
            loss = sx.linear_cross_entropy(input, head, labels.clamp(max=16), num_classes=classes)
            (grad,) = torch.autograd.grad(loss.to_local(), head)
        assert grad.placements == (Shard(0),)
        counts.append(dict(mode.get_comm_counts()))
    assert counts[0] == counts[1]


def test_padding_costs_a_dtensor_no_collective(ranks):
    ranks.run(_no_gather, "cpu")


def _unreduced(device):
    each = HELD // dist.get_world_size()
    own = slice(dist.get_rank() * each, (dist.get_rank() + 1) * each)
    for dtype, cut in (torch.float64, (None, None)), (torch.bfloat16, (3, 5)):
        with torch.device(device):
            input, weight, _, labels = layer((7,), 8, HELD, dtype)
            ids = ids_for(peaked((7, HELD)), 3)
        for name, options in [
            ("linear_cross_entropy", {}),
            ("linear_log_probs", {}),
            ("linear_log_probs", {"support": ids}),
        ]:
            wide = [t.detach().double().requires_grad_() for t in (input, weight)]
            logits = functional.linear(*wide)
            on_logits = getattr(sx, name.removeprefix("linear_"))(logits, labels, **options)
            expected = torch.autograd.grad(on_logits.sum(), logits)[0][:, own] @ wide[1][own]
            options |= {"num_classes": HELD, "reduce_input_grad": False}
            with cut_into(*cut), on_own_gemm(device == "cpu" or sx._C.runs_gemm(0)):
                result = getattr(distributed, name)(input, weight[own], labels, **options)
                (grad,) = torch.autograd.grad(result.sum(), input)
            assert (grad - expected).norm() <= (1e-2 if cut[0] else 1e-12) * expected.norm()


@pytest.mark.parametrize("where", DEVICES)
def test_each_rank_may_keep_its_own_part_of_the_inputs_gradient(ranks, where):
    ranks.run(_unreduced, where)


def _disagreements(device):
    (input, weight, _, labels), is_first = layer((7,), 8, 12), dist.get_rank() == 0
    call = partial(distributed.linear_cross_entropy, input, weight, labels, num_classes=12)
    with pytest.raises(ValueError, match="must agree on reduce_input_grad"):
        call(reduce_input_grad=is_first)
    if not is_first:
        weight.main_grad = torch.zeros_like(weight)
    with pytest.raises(ValueError, match="a parameter with a main_grad"):
        call(accumulate_main_grad=True)


def test_a_fault_on_one_rank_raises_on_all(ranks):
    ranks.run(_disagreements, "cpu")
