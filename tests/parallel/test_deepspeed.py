"""Real DeepSpeed engines on two CPU processes, against the same without us."""

import copy
import os
import warnings
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from torch import distributed as dist
from torch.nn import functional

import softmax_xent as sx
from benchmarks.nanogpt import GPT, loss_of
from softmax_xent import hf

pytest.importorskip("transformers")
from tiny_models import batch, pair

pytestmark = [
    pytest.mark.parametrize("ranks", [2], indirect=True),
    pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed"),
]


def deepspeed_on_the_cpu():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(DS_ACCELERATOR="cpu", RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size)
    import deepspeed

    # Without this operator, which takes half a minute to compile, it uses gloo.
    deepspeed.comm.torch.build_shm_op = lambda: None
    return deepspeed


def config_for(stage):
    # By default ZeRO-3 would keep such small weights whole.
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    return {
        "train_micro_batch_size_per_gpu": 3, "gradient_accumulation_steps": 2,
        "zero_optimization": zero, "zero_allow_untested_optimizer": True, "gradient_clipping": 0.0,
    }  # fmt: skip


@mock.patch.object(functional, "linear", functional.linear)  # which ZeRO-3 replaces for good
def train(model, stage, loss_of_engine):
    """Returns the losses of three steps, and how the weights have moved."""
    deepspeed = deepspeed_on_the_cpu()

    def weights():
        with deepspeed.zero.GatheredParameters([*model.parameters()]):
            return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])

    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config_for(stage))[0]
    before, losses = weights(), []
    torch.manual_seed(dist.get_rank())
    for _ in range(6):
        losses.append(loss_of_engine(engine))
        engine.backward(losses[-1])
        engine.step()
    return torch.stack(losses).detach(), weights() - before


def assert_close(ours, theirs):
    for actual, expected in zip(ours, theirs, strict=True):
        assert 0 < (actual - expected).norm() + 1e-30 <= 1e-3 * expected.norm()


def own_log_probs(engine):
    inputs = batch()
    logits = engine(**inputs).logits[:, :-1].transpose(1, 2)
    return -functional.cross_entropy(logits, inputs["labels"][:, 1:], reduction="none")


def _hf(device, name, stage, use):
    warnings.filterwarnings("error", ".*softmax_xent")
    ours, theirs = pair(name)

    def skipping(engine):
        if use == "patch_last":
            hf.patch(engine)
        output = engine(**batch())
        assert output.logits is None
        return output.loss

    if use != "patch_first":
        hf.unpatch(ours)
    if use == "log_probs":
        losses = (
            lambda engine: hf.log_probs(engine, **batch()).sin().mean(),
            lambda engine: own_log_probs(engine).sin().mean(),
        )
    else:
        losses = skipping, lambda engine: engine(**batch()).loss
    assert_close(train(ours, stage, losses[0]), train(theirs, stage, losses[1]))


@pytest.mark.parametrize("use", ["patch_first", "patch_last", "log_probs"])
@pytest.mark.parametrize(
    ("name", "stage"), [("llama", 2), ("llama", 3), ("gemma2", 3), ("bert", 3)]
)
def test_a_transformers_model_skips_its_logits(ranks, name, stage, use):
    ranks.run(_hf, "cpu", name, stage, use)


class ReturningItsLoss(GPT):
    def forward(self, tokens, targets):
        return super().forward(tokens, targets)[1]


def _fused(device, stage, kind):
    """An engine hooks its model's outputs, and ZeRO-3 each module's, which makes the logits."""
    skips = stage == 2 and kind is ReturningItsLoss
    warnings.filterwarnings("error" if skips else "ignore", ".*softmax_xent")
    theirs = kind(61, 16, 1, 7)
    theirs.positions = torch.nn.Embedding(7, 16).requires_grad_(False)
    ours = copy.deepcopy(theirs)
    sx.fuse(ours.head)

    def loss(engine):
        tokens, targets = torch.randint(61, (2, 3, 7))
        return loss_of(engine(tokens), targets) if kind is GPT else engine(tokens, targets)

    assert_close(train(ours, stage, loss), train(theirs, stage, loss))
    assert ("skipped" in sx.explain(ours.head)) == skips


@pytest.mark.parametrize("kind", [GPT, ReturningItsLoss])
@pytest.mark.parametrize("stage", [2, 3])
def test_a_fused_head(ranks, stage, kind):
    ranks.run(_fused, "cpu", stage, kind)
