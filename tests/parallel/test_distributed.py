"""Sharded classes, on real processes, against the unsharded float64 result."""

import contextlib
import itertools
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from linear_oracle import (
    CUTS,
    cut_into,
    error,
    fused,
    in_float64,
    layer,
    noting_own_gemm,
    on_own_gemm,
    results_and_gradients,
    unfused,
)
from oracle import (
    CONSTANTS,
    FLOATS,
    KINDS,
    Exact,
    G,
    X,
    assert_matches,
    assert_near,
    assert_stats_match,
    exact,
    labels_for,
    peaked,
    target_of,
)
from torch import distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn import functional

import softmax_xent
from softmax_xent import _C, distributed

COLLECTIVES = ["all_gather", "all_reduce"]


def own_slice(classes, layout):
    """Returns the classes of this rank, and the keywords that say so."""
    rank, size = dist.get_rank(), dist.get_world_size()
    each = -(-classes // size)
    if layout == "chunks" or size == 1:
        return slice(rank * each, (rank + 1) * each), {"num_classes": classes}
    # The last rank comes first. In "one_empty", rank 0 has no class.
    last = classes if layout == "one_empty" else classes - 1
    bounds = [0, *([classes // 5] * (size - 2)), last, classes]
    start, end = bounds[size - 1 - rank : size + 1 - rank]
    return slice(start, end), {"num_classes": classes, "class_offset": start}


@contextlib.contextmanager
def collectives():
    """Gives a function that lists the bytes which this rank has put into each, by kind."""
    with contextlib.ExitStack() as stack:
        spies = [
            stack.enter_context(mock.patch.object(dist, name, wraps=getattr(dist, name)))
            for name in COLLECTIVES
        ]
        yield lambda: [
            [call.args[place].nbytes for call in spy.call_args_list]
            for spy, place in zip(spies, (1, 0), strict=True)
        ]


def assert_same_on_all_ranks(tensor):
    first = tensor.detach().clone()
    dist.broadcast(first, 0)
    assert torch.equal(tensor, first)


def logits_form(device, layout):
    variants = zip(
        *map(itertools.cycle, (FLOATS + FLOATS[1:2], ["mean", "sum", "none", "mean"])), strict=False
    )
    shapes = [((9, 4099), 1), ((3, 5, 19), 2), ((2, 37, 11), 1), ((2,), 0)]
    for (shape, dim), kind, extras in itertools.product(
        shapes, KINDS, [{}, {"softcap": 30.0}, CONSTANTS]
    ):
        (dtype, reduction), with_stats = next(variants), extras is CONSTANTS
        with torch.device(device):
            input = peaked(shape, dtype)
            target, options = target_of(kind, input, dim)
            rows = torch.randn(3, *shape[:dim], *shape[dim + 1 :])
        options |= {"dim": dim, "reduction": reduction, **extras}
        options |= {"sample_weight": rows[0]} if with_stats else {}
        classes, where = own_slice(shape[dim], layout)
        own = (*[slice(None)] * dim, classes)
        leaf = input[own].requires_grad_()
        own_target = target[own] if target.is_floating_point() else target
        loss = distributed.cross_entropy(
            leaf, own_target, return_stats=with_stats, **where, **options
        )
        loss, stats = loss if with_stats else (loss, None)
        outputs, upstreams = [loss], [torch.full_like(loss, 0.75)]
        if with_stats:
            assert_stats_match(stats, input, target, **options)
            outputs += [stats.logsumexp, stats.entropy]
            upstreams += list(options.setdefault("stat_upstreams", rows[1:]))
        expected_loss, expected = exact(input, target, upstream=0.75, **options)
        assert_matches(loss, expected_loss, dtype)
        assert_same_on_all_ranks(loss)
        (grad,) = torch.autograd.grad(outputs, leaf, upstreams)
        assert_matches(grad, Exact(*(part[own] for part in expected)), dtype)


def gradients_of_the_other_arguments(device):
    classes, where = own_slice(11, "uneven")
    whole = [
        (torch.rand(shape, device=device).double() + 0.1).requires_grad_()
        for shape in [(4, 11), (4, 11), (11,), (4,)]
    ]
    own = [t.detach()[..., classes].requires_grad_() for t in whole[:2]] + whole[2:]
    for options in ({"label_smoothing": 0.1, **CONSTANTS}, {"from_logits": False, "normalizer": 3}):
        losses = [
            function(*leaves[:2], weight=leaves[2], sample_weight=leaves[3], **options, **more)
            for function, leaves, more in [
                (distributed.cross_entropy, own, where),
                (softmax_xent.cross_entropy, whole, {}),
            ]
        ]
        ours, theirs = map(torch.autograd.grad, losses, (own, whole))
        torch.testing.assert_close(
            (losses[0], *ours), (losses[1], *(g[:, classes] for g in theirs[:2]), *theirs[2:])
        )


def hard_rows(device):
    inf, (classes, where) = torch.inf, own_slice(3, "chunks")
    rows = [
        [20, 0, 0],
        [0, 0, 20],
        [1e8] * 3,
        [-inf, -inf, 0],
        [0, -inf, 0],
        [0, 0, torch.nan],
        [torch.nan] * 3,
    ]
    input, labels = (
        torch.tensor(rows, device=device),
        torch.tensor([0, 2, 1, 2, 1, 0, -100], device=device),
    )
    logits = input[:, classes].clone().requires_grad_().clone()
    options = {"reduction": "none", "inplace_backward": True, "return_stats": True}
    loss, stats = distributed.cross_entropy(logits, labels, **where, **options)
    (grad,) = torch.autograd.grad(loss.sum(), logits)
    expected_loss, expected = exact(input, labels, reduction="none")
    assert_matches(loss, expected_loss, input.dtype)
    assert_matches(grad, Exact(*(part[:, classes] for part in expected)), input.dtype)
    assert grad.data_ptr() == logits.data_ptr()
    assert stats.argmax[:5].tolist() == [0, 2, 0, 2, 0]
    assert distributed.cross_entropy(logits[:0], labels[:0], **where).isnan()


def linear_form(device, layout):
    kinds = [(dtype, False) for dtype in FLOATS]
    if device == "cpu" or _C.runs_gemm(0):
        kinds.append((torch.bfloat16, True))
    for sides, (dtype, own_gemm) in itertools.product(CUTS.values(), kinds):
        with torch.device(device):
            input, weight, bias, labels = layer((4, 16), 24, 45, dtype)
            if own_gemm and sides[0]:  # far from any guess at a row's max, and from other ranks'
                bias.detach()[:23] -= 120
            class_weight, soft = torch.rand(45) + 0.5, 3 * torch.rand(4, 16, 45)
            extras = {
                "sample_weight": torch.rand(16).requires_grad_(),
                "return_stats": True,
                **CONSTANTS,
            }
        classes, where = own_slice(45, layout)
        own_weight, own_bias = (t.detach()[classes].requires_grad_() for t in (weight, bias))
        for target, options in [
            (labels, {}),
            (
                labels,
                {"weight": class_weight, "label_smoothing": 0.1, "reduction": "none", **extras},
            ),
            (labels, {"weight": class_weight, "reduction": "none", **extras}),
            (labels, {"label_smoothing": 0.1, "return_stats": True}),
            (soft, {"weight": class_weight.clone().requires_grad_()}),
        ]:
            whole = (input, weight, target), {"linear_bias": bias, **options}
            wide = list(map(in_float64, whole[0])), {k: in_float64(v) for k, v in whole[1].items()}
            upstreams = [torch.full_like(result, 0.75) for result in unfused(*wide[0], **wide[1])]
            expected, theirs = (
                list(results_and_gradients(unfused, *call, upstreams)) for call in (wide, whole)
            )
            options = {
                "linear_bias": own_bias,
                **options,
                **where,
                "function": distributed.linear_cross_entropy,
            }
            options["loss_dtype"] = torch.promote_types(dtype, torch.float32)
            own = input, own_weight, target[..., classes] if target is soft else target
            with cut_into(*sides), on_own_gemm(own_gemm), noting_own_gemm() as was_own:
                ours = list(results_and_gradients(fused, own, options, upstreams))
            assert_same_on_all_ranks(ours[len(upstreams)])
            for place in len(upstreams) + 1, len(upstreams) + 2:
                gathered = torch.zeros_like(expected[place])
                gathered[classes] = ours[place]
                dist.all_reduce(gathered)
                ours[place] = gathered.to(dtype)
            for our, their, wanted in zip(ours, theirs, expected, strict=True):
                allowed = 1e-12 if our.dtype == torch.float64 else 1e-5
                allowed += 1.1 * error(their, wanted) * (dtype.itemsize == 2)
                if any(was_own):
                    allowed = max(allowed, 3e-3) if our.dtype == dtype else 1e-5
                assert error(our, wanted) <= allowed, (sides, dtype, our.shape, allowed)


def traffic(device):
    with torch.device(device):
        input, weight, _, labels = layer((16,), 8, 45, torch.bfloat16)
    (classes, where), labels = own_slice(45, "chunks"), labels.clamp(min=0)
    logits = functional.linear(input, weight[classes])
    options = {"label_smoothing": 0.1, "return_stats": True, **CONSTANTS, **where}
    with collectives() as sent:
        loss, stats = distributed.cross_entropy(logits, labels, **options)
        (loss + stats.entropy.sum()).backward()
        assert sent() == [[288, 16 * 36], []]
    with collectives() as sent, cut_into(5, 7):
        loss, _ = distributed.linear_cross_entropy(input, weight[classes], labels, **options)
        assert sent() == [[288, 16 * 36], []]
        loss.backward()
        assert sent() == [[288, 16 * 36], [16 * 8 * 4]]


def bad_label(device):
    input, eye = torch.tensor(X, device=device, requires_grad=True), torch.eye(3, device=device)
    (classes, where), mesh = (
        own_slice(3, "chunks"),
        init_device_mesh(device, (dist.get_world_size(),)),
    )
    calls = [
        lambda y, **o: distributed.cross_entropy(input[:, classes], y, **where, **o),
        lambda y, **o: distributed.linear_cross_entropy(input, eye[classes], y, **where, **o),
    ]
    if device == "cpu":  # gloo has few of DTensor's collectives on a GPU
        by_rows = distribute_tensor(input.detach(), mesh, [Shard(0)])
        calls.append(lambda y, **o: softmax_xent.cross_entropy(by_rows, y, **o).full_tensor())
    good, bad = torch.tensor([[2, 1], [2, 3]], device=device)
    for call, reduction in itertools.product(calls, ["none", "mean"]):

        def two_steps(call=call, reduction=reduction):
            loss = call(bad, reduction=reduction)
            assert_near(loss, [0.407606, torch.nan] if reduction == "none" else torch.nan)
            assert_near(call(good), 0.907606)
            return loss

        with pytest.warns(RuntimeWarning, match="Target 3 is out of bounds.*position 1") as seen:
            loss = two_steps()
        assert len(seen) == 1
        if loss.requires_grad:
            (grad,) = torch.autograd.grad(loss.sum(), input)
            assert_near(grad[:, classes], torch.tensor([G[0], [0] * 3])[:, classes])


def bad_arguments(device):
    size = dist.get_world_size()
    input, labels = (
        torch.zeros(2, 4, device=device, requires_grad=True),
        torch.zeros(2, device=device).long(),
    )
    whole = torch.zeros(2, 4 * size, device=device)
    for target, options, kind, message in [
        (labels, {"num_classes": 5 * size}, ValueError, "torch.chunk gives it 5"),
        (labels, {"class_offset": -1}, ValueError, "class_offset must not be negative"),
        (labels, {"class_offset": 1.0}, TypeError, "class_offset must be an int"),
        (labels, {"weight": whole[0, :4]}, RuntimeError, f"each of the {4 * size} classes"),
        (whole, {}, RuntimeError, "must hold only this rank's"),
    ]:
        options = {"num_classes": 4 * size} | options
        with pytest.raises(kind, match=message):
            distributed.cross_entropy(input, target, **options)
        with pytest.raises(kind, match=message):
            distributed.linear_cross_entropy(input, whole[:1, :4].expand(4, 4), target, **options)
    loss = distributed.cross_entropy(input, labels, num_classes=4 * size)
    with pytest.raises(NotImplementedError, match="no second"):
        torch.autograd.grad(loss, input, create_graph=True)


def fault_on_one_rank(device):
    """Every rank raises, and the group is fit for the next call."""
    size, is_last = dist.get_world_size(), dist.get_rank() == dist.get_world_size() - 1
    with torch.device(device):
        input, weight, _, labels = layer((6,), 3, 4)
        bad, ignored = (labels.index_fill(0, torch.tensor(2), label) for label in (99, -100))
        freed = labels.clone()
    freed.untyped_storage().resize_(0)
    sound = {"input": input, "target": labels, "num_classes": 4 * size}

    def on_logits(input, **options):
        return distributed.cross_entropy(functional.linear(input, weight), **options)

    def linear(input, **options):
        return distributed.linear_cross_entropy(input, weight, **options)

    on_the_last = [
        ({"target": bad}, r"target must be the same .* position 2 .*99\]"),
        ({"target": ignored}, r"target must be the same .* position 2 .*-100\]"),
        ({"target": labels[:5]}, "target has shape"),
        ({"target": freed}, "target needs 48 bytes"),
        ({"input": input[:5], "target": labels[:5]}, "agree on the number of rows"),
        ({"ignore_index": 1}, "agree on ignore_index"),
        ({"num_classes": 4 * size + 1, "class_offset": 4 * size - 4}, "agree on num_classes"),
        ({"class_offset": 1}, "slices overlap"),
        ({"softcap": -1.0}, "softcap must be positive"),
        ({"softcap": 30.0}, r"agree on softcap.* 30.0\]"),
        ({"logit_scale": 0.5}, "agree on logit_scale"),
        ({"label_smoothing": 0.1}, "agree on label_smoothing"),
        ({"z_loss": 0.1}, "agree on z_loss"),
        ({"reduction": "sum"}, "agree on reduction"),
        ({"return_stats": True}, "agree on return_stats"),
        ({"normalizer": 3}, "normalizer must be the same"),
        ({"weight": torch.ones(4 * size, device=device)}, "weight must be the same"),
        ({"sample_weight": torch.ones(6, device=device)}, "sample_weight must be the same"),
    ]
    only_linear = [
        ({"memory_limit": 1}, "memory_limit is 1 bytes"),
        ({"skip_ignored": False}, "agree on skip_ignored"),
        ({"input": input.detach()}, "agree on whether input needs a gradient"),
    ]
    for call, faults in (on_logits, on_the_last), (linear, on_the_last + only_linear):
        for changes, message in faults:
            with pytest.raises((ValueError, RuntimeError), match=message):
                call(**sound | (changes if is_last else {}))
        with pytest.raises(ValueError, match=r"holds 4 classes, .* gives it 5"):
            call(**sound | {"num_classes": 4 * size + 1})
        with pytest.raises(ValueError, match="the ranks hold only the slices"):
            call(**sound | {"num_classes": 99, "class_offset": 4 * dist.get_rank()})
        assert_same_on_all_ranks(call(**sound))

    if device == "cpu":  # gloo has few of DTensor's collectives on a GPU
        head = DTensor.from_local(weight, init_device_mesh(device, (size,)), [Shard(0)])
        with pytest.raises(ValueError, match="target must be the same"):
            softmax_xent.linear_cross_entropy(input, head, bad if is_last else labels)


def subgroup_within_a_compiled_function(device):
    group = dist.new_group([0, dist.get_world_size() - 1])
    if dist.get_rank(group) >= 0:
        input = peaked((5, 8)).to(device)
        labels, own = labels_for(input.cpu()).to(device), input.chunk(2, 1)[dist.get_rank(group)]
        function = torch.compile(
            lambda x: distributed.cross_entropy(x * 2, labels, num_classes=8, group=group),
            backend="aot_eager",
        )
        assert_matches(function(own), exact(input * 2, labels)[0], input.dtype)


CHECKS = [
    *itertools.product([logits_form, linear_form], ["chunks", "uneven", "one_empty"]),
    (gradients_of_the_other_arguments,),
    (hard_rows,),
    (traffic,),
    (bad_label,),
    (bad_arguments,),
    (fault_on_one_rank,),
    (subgroup_within_a_compiled_function,),
]


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("check", CHECKS, ids=lambda c: "-".join([c[0].__name__, *c[1:]]))
def test_on_every_rank(ranks, check, where):
    ranks.run(check[0], where, *check[1:])


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        distributed.cross_entropy(torch.zeros(3), torch.tensor(0), num_classes=3)


def test_the_torchrun_example():
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    command += ["--local-addr=127.0.0.1", "-m", "examples.vocabulary_parallel", "--device=cpu"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    first, *_, last = (
        line.split() for line in result.stdout.splitlines() if line.startswith("step")
    )
    assert float(last[3]) < float(first[3])
