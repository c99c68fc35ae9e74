"""Log-probabilities over sharded classes, on real processes, against the unsharded result."""

import itertools

import pytest
import torch
from linear_oracle import cut_into, error, layer, on_own_gemm
from log_probs_oracle import check, ids_for, in_torch
from oracle import peaked
from test_distributed import own_slice
from test_dtensor import compare_with_whole, meshes, on_mesh
from torch import distributed as dist
from torch.distributed.tensor import Replicate, Shard

import softmax_xent as sx
from softmax_xent import distributed

LAYOUTS = ["chunks", "uneven", "one_empty"]


class SumOverRanks(torch.autograd.Function):
    """Gives every rank the gradient of all the ranks' slices."""

    @staticmethod
    def forward(ctx, whole):
        return whole.clone()

    @staticmethod
    def backward(ctx, grad):
        dist.all_reduce(grad := grad.contiguous().clone())
        return grad


def with_each_subset(count):
    """Yields how many ids a row has, and what gives the keywords for some logits."""
    yield None, lambda logits, dim=-1: {}
    yield count, lambda logits, dim=-1: {}
    yield count, lambda logits, dim=-1: {"append_rest": True}
    yield None, lambda logits, dim=-1: {"support": ids_for(logits, 6, dim)}


def on_logits(device):
    with torch.device(device):
        for layout, (count, subset), dim in itertools.product(
            LAYOUTS, with_each_subset(4), [0, -1]
        ):
            input = peaked((37, 37), torch.bfloat16 if dim else torch.float64)
            own, sharding = own_slice(37, layout)

            def function(whole, target, own=own, sharding=sharding, dim=dim, **options):
                part = SumOverRanks.apply(whole).movedim(dim, 0)[own].movedim(0, dim)
                return distributed.log_probs(part, target, dim=dim, **sharding, **options)

            options = {"dim": dim, "temperature": torch.rand(37) + 0.7, "softcap": 20.0}
            check(
                input, ids_for(input, count, dim), True, function, **options, **subset(input, dim)
            )
            check(input, ids_for(input, count, dim), False, function, dim=dim, **subset(input, dim))


def test_on_logits(ranks, planned_device):
    ranks.run(on_logits, planned_device)


def on_a_layer(device, dtype, own_gemm):
    with torch.device(device), on_own_gemm(own_gemm):
        cuts = (None, None), (5, 7)
        for layout, (count, subset), sides in itertools.product(LAYOUTS, with_each_subset(4), cuts):
            input, weight, bias, _ = layer((2, 9), 16, 37, dtype)
            logits = input.detach() @ weight.detach().T
            target, options = ids_for(logits, count), subset(logits)
            temperature = (torch.rand(9) + 0.7).requires_grad_()
            (own, sharding), leaves = own_slice(37, layout), (input, weight, bias, temperature)
            with cut_into(*sides):
                result, stats = distributed.linear_log_probs(
                    input, SumOverRanks.apply(weight)[own], target, temperature=temperature,
                    linear_bias=SumOverRanks.apply(bias)[own], return_stats=True, **sharding,
                    **options,
                )  # fmt: skip
                ours = [result, stats.logsumexp, stats.entropy]
                upstreams = [torch.randn_like(each) for each in ours]
                ours += torch.autograd.grad(ours, leaves, upstreams)
            wide = [leaf.detach().double().requires_grad_() for leaf in leaves]
            logits = wide[0] @ wide[1].T + wide[2]
            expected = [*in_torch(logits, target, temperature=wide[3], **options)]
            expected += torch.autograd.grad(expected, wide, [u.double() for u in upstreams])
            for actual, wanted in zip(ours, expected, strict=True):
                assert error(actual, wanted) < (4e-3 if actual.itemsize == 2 else 1e-5)


def test_on_a_layer(ranks, planned_device):
    ranks.run(on_a_layer, planned_device, torch.float32, False)


def test_on_our_own_gemm(ranks, own_gemm):
    ranks.run(on_a_layer, own_gemm, torch.bfloat16, True)


def faults(device):
    own, sharding = own_slice(12, "chunks")
    logits, is_first = peaked((3, 12))[:, own], dist.get_rank() == 0
    with pytest.raises(ValueError, match="agree on the number of ids in each row"):
        distributed.log_probs(logits, torch.zeros(3, 2 + is_first, dtype=torch.int64), **sharding)
    labels = torch.zeros(3, dtype=torch.int64)
    with pytest.raises(ValueError, match="agree on whether temperature needs a gradient"):
        distributed.log_probs(
            logits, labels, temperature=torch.ones(3, requires_grad=is_first), **sharding
        )
    with pytest.raises(ValueError, match="temperature must be positive"):
        distributed.log_probs(logits, labels, temperature=float(is_first), **sharding)
    with pytest.raises(ValueError, match="temperature must be positive"):
        distributed.log_probs(
            logits, labels, temperature=torch.full((3,), float(is_first)), **sharding
        )
    for temperature in 1.0 + is_first, torch.tensor([1, 1 + is_first, 1.0]):
        with pytest.raises(
            ValueError, match=r"agree on .* temperature|temperature must be the same"
        ):
            distributed.log_probs(logits, labels, temperature=temperature, **sharding)
    with pytest.warns(RuntimeWarning, match="12"):
        result = distributed.log_probs(logits, torch.tensor([[0, 1], [2, 12], [3, 4]]), **sharding)
    assert result[:, 1].isnan().tolist() == [False, True, False]

    support = torch.tensor([[0, 1], [2, 12], [3, 4]])
    with pytest.raises(ValueError, match="agree on append_rest"):
        distributed.log_probs(logits, labels, append_rest=is_first, **sharding)
    with pytest.raises(ValueError, match="agree on whether there is a support"):
        distributed.log_probs(logits, labels, support=support if is_first else None, **sharding)
    for differing in support + is_first, support[:, : 1 + is_first]:
        with pytest.raises(ValueError, match="support must be the same on every rank"):
            distributed.log_probs(logits, labels, support=differing, **sharding)
    with pytest.warns(RuntimeWarning, match="12"):
        result = distributed.log_probs(logits, labels, support=support, **sharding)
    assert result.isnan().tolist() == [False, True, False]
    with pytest.warns(RuntimeWarning, match="12"):
        result = distributed.log_probs(logits, support, append_rest=True, **sharding)
    assert result.isnan().tolist() == [[False] * 3, [True] * 3, [False] * 3]


def test_a_fault_on_one_rank_leaves_none_waiting(ranks):
    ranks.run(faults, "cpu")


def on_dtensors(device):
    """The classes are split, or the batch, or both."""
    with torch.device(device):
        input, weight, _, _ = layer((5, 4), 6, 11, torch.float64)
        teacher = [tensor.detach() for tensor in layer((5, 4), 3, 11, torch.float64)[:2]]
        logits = (input @ weight.T).detach().requires_grad_()
        temperature, mask = torch.rand(4).double() + 0.5, torch.rand(5, 4) < 0.7
        targets = [
            (ids_for(logits, count), subset(logits)) for count, subset in with_each_subset(3)
        ]
    for mesh in meshes(device):
        for axes in [[2], [0], [1]] if mesh.ndim == 1 else [[0, 2]]:
            spread = on_mesh(logits, mesh, [Shard(axis) for axis in axes])
            head = (
                on_mesh(input, mesh, [Shard(axis) if axis < 2 else Replicate() for axis in axes]),
                on_mesh(weight, mesh, [Shard(0) if axis == 2 else Replicate() for axis in axes]),
            )
            for target, subset in targets:
                options = {"temperature": temperature, "return_stats": True, **subset}
                compare_with_whole(sx.log_probs, (spread, target), (logits, target), options)
                compare_with_whole(
                    sx.linear_log_probs, (*head, target), (input, weight, target), options
                )
            expected = sx.top_log_probs(logits, 3, temperature=temperature, append_rest=True)
            for top in (
                sx.top_log_probs(spread, 3, temperature=temperature, append_rest=True),
                sx.linear_top_log_probs(*head, 3, temperature=temperature, append_rest=True),
            ):
                torch.testing.assert_close([each.full_tensor() for each in top], [*expected])
            for options in (
                {},
                {"mask": mask, "beta": 0.5},
                {"reduction": "none", "return_stats": True},
            ):
                target = teacher[0] @ teacher[1].T
                compare_with_whole(
                    sx.distillation_loss, (spread, target), (logits, target), options
                )
                compare_with_whole(
                    sx.linear_distillation_loss,
                    (*head, *teacher),
                    (input, weight, *teacher),
                    options,
                )


def test_log_probs_and_divergences_of_dtensors(ranks):
    ranks.run(on_dtensors, "cpu")
