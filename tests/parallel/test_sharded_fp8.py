"""`fp8_backward` over sharded classes, on real processes, against the unsharded result."""

import itertools

import log_probs_oracle
import oracle
import pytest
import torch
from linear_oracle import assert_rows_match, cut_into, layer, noting_fp8, on_own_gemm, tail_of
from test_distributed import own_slice
from test_sharded_log_probs import LAYOUTS, SumOverRanks
from torch import distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from softmax_xent import distributed, linear_cross_entropy

BF16 = torch.bfloat16
ROWS, HIDDEN, CLASSES = 40, 24, 700
NAMES = "input", "linear_weight", "linear_bias"


def on_slices(device):
    with torch.device(device), on_own_gemm():
        for layout, sides in itertools.product(LAYOUTS, [(None, None), (25, 200)]):
            *leaves, labels = layer((ROWS,), HIDDEN, CLASSES, BF16)
            (input, weight, bias), (own, sharding) = leaves, own_slice(CLASSES, layout)
            logits = torch.addmm(*(t.detach().double() for t in (bias, input, weight.T)))
            loss = {"label_smoothing": 0.1, "weight": torch.rand(CLASSES), "reduction": "none"}
            ids = log_probs_oracle.ids_for(logits, 4)
            of_loss, of_ids = torch.randn(labels.shape), torch.randn(ids.shape)
            calls = [
                (
                    distributed.linear_cross_entropy,
                    labels,
                    of_loss,
                    loss | {"loss_dtype": torch.float32},
                ),
                (distributed.linear_log_probs, ids, of_ids, {}),
            ]
            exacts = [
                oracle.exact(logits, labels, upstream=of_loss, dim=-1, **loss)[1],
                log_probs_oracle.exact(logits, ids, [of_ids])[-2],
            ]
            for (function, target, upstream, options), exact in zip(calls, exacts, strict=True):
                with cut_into(*sides), noting_fp8() as tails:
                    result = function(
                        input, SumOverRanks.apply(weight)[own], target, fp8_backward=True,
                        linear_bias=SumOverRanks.apply(bias)[own], **options, **sharding,
                    )  # fmt: skip
                    grads = torch.autograd.grad(result, leaves, upstream)
                assert tails.called == (len(weight[own]) > 0)
                by_name, tail = dict(zip(NAMES, grads, strict=True)), tail_of(exact, target, False)
                assert_rows_match(by_name, exact, input, weight, BF16, tail=tail)


def test_on_slices(ranks, own_gemm):
    ranks.run(on_slices, own_gemm)


def on_a_dtensor(device):
    input, weight, _, labels = layer((ROWS,), HIDDEN, CLASSES, BF16)
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    leaves = [
        distribute_tensor(whole.detach(), mesh, [placement]).requires_grad_()
        for whole, placement in [(input, Replicate()), (weight, Shard(0))]
    ]
    with on_own_gemm(), noting_fp8() as tails:
        linear_cross_entropy(*leaves, labels, fp8_backward=True).backward()
    assert tails.called
    exact = oracle.exact(input.detach().double() @ weight.detach().double().T, labels, dim=-1)[1]
    grads = {name: leaf.grad.full_tensor() for name, leaf in zip(NAMES, leaves, strict=False)}
    assert_rows_match(grads, exact, input, weight, BF16, tail=tail_of(exact, labels, False))


def test_on_a_dtensor(ranks):
    ranks.run(on_a_dtensor, "cpu")


def ranks_that_differ(device):
    input, weight, _, labels = layer((4,), 8, 12, BF16)
    own, sharding = own_slice(12, "chunks")
    for function in distributed.linear_cross_entropy, distributed.linear_log_probs:
        with pytest.raises(ValueError, match="agree on fp8_backward"):
            function(input, weight[own], labels, fp8_backward=dist.get_rank() == 0, **sharding)


def test_the_ranks_must_agree(ranks):
    ranks.run(ranks_that_differ, "cpu")
