"""Transformers models under DDP and FSDP2, on real processes, against the same without us."""

import copy
import warnings

import pytest
import torch
from torch import distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import softmax_xent
from softmax_xent import hf

pytest.importorskip("transformers")
pytest.importorskip("peft")
from tiny_models import batch, pair, with_lora

pytestmark = pytest.mark.parametrize("ranks", [2], indirect=True)


def sharded(model, parts, root=True, **settings):
    settings["mesh"] = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in parts:
        fully_shard(part, **settings)
    return fully_shard(model, **settings)


def tail_of(model):
    """The group that accelerate makes."""
    norm, head = model.get_decoder().norm, model.get_output_embeddings()
    embedding = model.get_input_embeddings()
    return [norm, embedding, head] if embedding.weight is head.weight else [norm, head]


def with_wrapped_head(model, **settings):
    settings["device_id"] = torch.device("cpu")
    model.lm_head = FullyShardedDataParallel(model.lm_head, **settings)
    return FullyShardedDataParallel(model, **settings)


BFLOAT16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.bfloat16)
WAYS = {
    "ddp": ("gemma2", DistributedDataParallel),
    "ddp_unused": ("t5", lambda m: DistributedDataParallel(m, find_unused_parameters=True)),
    "ddp_static": ("llama", lambda m: DistributedDataParallel(m, static_graph=True)),
    "fsdp": ("gemma2", lambda m: sharded(m, m.model.layers)),
    "fsdp_resharding": ("llama", lambda m: sharded(m, [], reshard_after_forward=True)),
    "fsdp_head": ("cohere", lambda m: sharded(m, [tail_of(m)], reshard_after_forward=True)),
    "fsdp_own_head": ("llama", lambda m: sharded(m, [m.lm_head], reshard_after_forward=True)),
    "fsdp_tied_tail": ("qwen", lambda m: sharded(m, [tail_of(m)], reshard_after_forward=False)),
    "fsdp_bfloat16": ("llama", lambda m: sharded(m, [tail_of(m)], mp_policy=BFLOAT16)),
    "fsdp_around_head": ("bert", lambda m: sharded(m, [[m.bert.embeddings, m.cls]])),
    "fsdp1_own_head": ("llama", with_wrapped_head),
    "fsdp1_original_parameters": ("llama", lambda m: with_wrapped_head(m, use_orig_params=True)),
    "fsdp_lora": ("llama", lambda m: sharded(m := with_lora(m, ["lm_head"]), [m.lm_head])),
}


def own_log_probs(model, inputs, shifts):
    logits, labels = model(**inputs).logits.float(), inputs["labels"]
    logits, labels = (logits[:, :-1], labels[:, 1:]) if shifts else (logits, labels)
    return -functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")


def assert_same_steps(models, losses, way):
    """Takes two steps, each with two forward passes, since FSDP2 frees the head between them."""
    outcomes = []
    for model, loss_of in zip(models, losses, strict=True):
        torch.manual_seed(dist.get_rank())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            loss = sum(loss_of(model, batch()) for _ in range(1 + way.startswith("fsdp")))
            loss.backward()
            optimizer.step()
        grads = [p.grad for p in model.parameters() if p.grad is not None]
        grads = [getattr(grad, "to_local", grad.clone)().flatten() for grad in grads]
        outcomes.append((loss, torch.cat(grads)))
    for actual, expected in zip(*outcomes, strict=True):
        assert (actual - expected).norm() <= (0.1 if "bfloat16" in way else 1e-4) * expected.norm()


def _patched(device, way, order):
    warnings.filterwarnings("error", ".*softmax_xent")
    name, wrap = WAYS[way]
    ours, theirs = pair(name)
    ours = wrap(ours) if order == "patch_first" else hf.patch(wrap(hf.unpatch(ours)))

    def skipping(model, inputs):
        output = model(**inputs)
        assert output.logits is None
        return output.loss

    assert_same_steps((ours, wrap(theirs)), (skipping, lambda m, inputs: m(**inputs).loss), way)
    assert hf.unpatch(ours)(**batch()).logits is not None


@pytest.mark.parametrize("order", ["patch_first", "patch_last"])
@pytest.mark.parametrize("way", WAYS)
def test_a_patched_model_skips_its_logits(ranks, way, order):
    ranks.run(_patched, "cpu", way, order)


def _log_probs(device, way):
    warnings.filterwarnings("error", ".*softmax_xent")
    name, wrap = WAYS[way]
    theirs = pair(name)[1]

    def ours(model, inputs):
        log_probs = hf.log_probs(model, **inputs)
        assert log_probs.dtype == torch.float32
        return log_probs.sin().mean()

    losses = ours, lambda model, inputs: own_log_probs(model, inputs, name != "t5").sin().mean()
    assert_same_steps((wrap(copy.deepcopy(theirs)), wrap(theirs)), losses, way)


@pytest.mark.parametrize("way", WAYS)
def test_log_probs(ranks, way):
    ranks.run(_log_probs, "cpu", way)


def _distillation(device, way):
    warnings.filterwarnings("error", ".*softmax_xent")
    name, wrap = WAYS[way]
    student, teacher = pair(name)[1], wrap(pair(name)[1])

    def in_torch(model, inputs):
        with torch.no_grad():
            target = teacher(**inputs).logits.log_softmax(-1)
        terms = functional.kl_div(
            model(**inputs).logits.log_softmax(-1), target, reduction="none", log_target=True
        )
        return terms.sum(-1)[:, :-1][inputs["labels"][:, 1:] >= 0].mean()

    losses = lambda model, inputs: hf.distillation_loss(model, teacher, **inputs), in_torch
    assert_same_steps((wrap(copy.deepcopy(student)), wrap(student)), losses, way)


@pytest.mark.parametrize("way", ["ddp", "fsdp_resharding", "fsdp_own_head"])
def test_distillation(ranks, way):
    ranks.run(_distillation, "cpu", way)


def _trls_divergence(device):
    from trl.trainer import distillation_trainer

    rank, size = dist.get_rank(), dist.get_world_size()
    hidden, teacher, mask = torch.randn(size, 5, 4), torch.randn(7, 4), torch.ones(size, 5)
    alone = torch.nn.Linear(4, 7)
    head = sharded(copy.deepcopy(alone), [])
    softmax_xent.trl.enable()
    for layer, rows in (alone, slice(None)), (head, slice(rank, rank + 1)):
        call = hidden[rows], hidden[rows], layer.weight, teacher, mask[rows], 0.5, None, layer.bias
        distillation_trainer._chunked_divergence_loss(*call)[0].backward()
    softmax_xent.trl.disable()
    for own, whole in zip(head.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(own.grad.full_tensor(), whole.grad)


def test_trls_divergence_averages_the_gradient_of_a_sharded_head(ranks):
    pytest.importorskip("trl")
    ranks.run(_trls_divergence, "cpu")
