"""Values and gradients against the installed TRL's own functions."""

import pytest
import torch
from linear_oracle import layer
from oracle import peaked

import softmax_xent

kernels = pytest.importorskip("trl.kernels")
utils = pytest.importorskip("trl.trainer.utils")


def assert_same(ours, theirs, leaves):
    upstreams = [torch.randn_like(result) for result in ours]
    outcomes = [[*each, *torch.autograd.grad(each, leaves, upstreams)] for each in (ours, theirs)]
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("ids", [(), (4,)], ids=["one_id", "four_ids"])
def test_selective_log_softmax(planned_device, ids):
    logits, target = peaked((2, 5, 300)).requires_grad_(), torch.randint(300, (2, 5, *ids))
    ours, stats = softmax_xent.log_probs(logits, target, temperature=0.7, return_stats=True)
    theirs = utils.selective_log_softmax(logits, target, temperature=0.7)
    assert_same([ours, stats.entropy], [theirs, utils.entropy_from_logits(logits / 0.7)], logits)


@pytest.mark.parametrize("softcap", [None, 8.0])
def test_chunked_log_probs(planned_device, softcap):
    *leaves, labels = layer((20,), 16, 300)
    input, weight, bias = leaves
    ours, stats = softmax_xent.linear_log_probs(
        input, weight, labels.clamp_(min=0), linear_bias=bias, temperature=0.7, softcap=softcap,
        logit_scale=1.25, return_stats=True,
    )  # fmt: skip
    call = *leaves, labels, 0.7, 128, softcap, 1.25, ("entropy",)
    assert_same([ours, stats.entropy], kernels.ChunkedLogProbFunction.apply(*call)[:2], leaves)


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_chunked_divergence(planned_device, beta):
    *leaves, _ = layer((20,), 16, 300)
    teacher = [tensor.detach() for tensor in layer((20,), 32, 300)[:3]]
    ours, stats = softmax_xent.linear_distillation_loss(
        *leaves[:2], *teacher[:2], linear_bias=leaves[2], teacher_bias=teacher[2], beta=beta,
        temperature=2.0, logit_scale=0.5, softcap=8.0, teacher_logit_scale=1.5,
        teacher_softcap=12.0, reduction="none", return_stats=True,
    )  # fmt: skip
    call = *leaves, *teacher, beta, 2.0, 0.5, 8.0, 1.5, 12.0
    theirs, entropy = pytest.importorskip(
        "trl.kernels.chunked_divergence"
    ).ChunkedDivergenceFunction.apply(*call)
    assert_same([ours], [theirs], leaves)
    torch.testing.assert_close(stats.entropy.detach(), entropy)


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_generalized_jsd_loss(planned_device, beta):
    trainer = pytest.importorskip("trl.experimental.gkd").GKDTrainer
    logits, teacher = peaked((2, 5, 300)).requires_grad_(), peaked((2, 5, 300))
    labels = torch.zeros(2, 5, dtype=torch.int64).index_fill(1, torch.tensor(1), -100)
    ours = softmax_xent.distillation_loss(
        logits, teacher, beta=beta, temperature=2.0, mask=labels >= 0
    )
    theirs = trainer.generalized_jsd_loss(logits, teacher, labels, beta, 2.0)
    assert_same([ours], [theirs], logits)
