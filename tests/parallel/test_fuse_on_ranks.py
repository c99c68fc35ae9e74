"""A fused head under DDP and both FSDPs, on real processes, against the same model without us."""

import copy
import warnings
from functools import partial

import pytest
import torch
from torch import distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import softmax_xent as sx
from benchmarks.nanogpt import GPT, loss_of

pytestmark = pytest.mark.parametrize("ranks", [2], indirect=True)
fsdp1 = partial(FullyShardedDataParallel, device_id=torch.device("cpu"))


def sharded(model, parts, **settings):
    settings["mesh"] = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in parts:
        fully_shard(part, **settings)
    return fully_shard(model, **settings)


def untied(model):
    model.head.weight = torch.nn.Parameter(model.head.weight.detach().clone())
    return model


def with_wrapped_head(model, **settings):
    model.head = fsdp1(untied(model).head, **settings)
    return fsdp1(model, **settings)


def compiled(model):
    return torch.compile(model, backend="aot_eager")


BFLOAT16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32)
WAYS = {
    "ddp": DistributedDataParallel,
    "ddp_compiled": lambda m: compiled(DistributedDataParallel(m)),
    "fsdp": lambda m: sharded(m, m.blocks),
    "fsdp_resharding": lambda m: sharded(m, m.blocks, reshard_after_forward=True),
    "fsdp_own_head": lambda m: sharded(untied(m), [m.head], reshard_after_forward=True),
    "fsdp_tied_group": lambda m: sharded(m, [[m.tokens, m.norm, m.head]]),
    "fsdp_bfloat16": lambda m: sharded(m, [], mp_policy=BFLOAT16),
    "fsdp_compiled": lambda m: compiled(sharded(m, m.blocks)),
    "fsdp1": fsdp1,
    "fsdp1_own_head": with_wrapped_head,
    "fsdp1_original_parameters": partial(with_wrapped_head, use_orig_params=True),
}
# These pass the model's output through an autograd.Function.
MAKING_WAYS = {
    "ddp_unused": partial(DistributedDataParallel, find_unused_parameters=True),
    "ddp_static": partial(DistributedDataParallel, static_graph=True),
}


def _trains_alike(device, way, use):
    torch.compiler.reset()
    skips = way in WAYS and use != "read"
    warnings.filterwarnings("error" if skips else "ignore", ".*softmax_xent")
    theirs, outcomes = GPT(61, 16, 1, 7), []
    ours = copy.deepcopy(theirs)
    head = sx.fuse(ours.head)
    for model in ours, theirs:
        model = (WAYS | MAKING_WAYS)[way](model)
        torch.manual_seed(dist.get_rank())
        optimizer, seen = torch.optim.SGD(model.parameters(), 0.1), []
        for number in range(4):
            tokens, targets = torch.randint(61, (2, 3, 7))
            if use == "inside":
                logits, loss = model(tokens, targets)
            else:
                loss = loss_of(logits := model(tokens), targets)
            loss.backward()
            seen += [loss[None], logits.detach().flatten()] if use == "read" else [loss[None]]
            if number % 2:
                optimizer.step()
                grads = [p.grad for p in model.parameters() if p.grad is not None]
                seen += [getattr(grad, "to_local", grad.clone)().flatten() for grad in grads]
                optimizer.zero_grad()
        outcomes.append(seen)
    for actual, expected in zip(*outcomes, strict=True):
        tolerance = 0.1 if "bfloat16" in way else 1e-4
        assert (actual - expected).norm() <= tolerance * expected.norm() + 1e-7
    assert not skips or "skipped its logits" in sx.explain(head)


@pytest.mark.parametrize("use", ["outside", "inside", "read"])
@pytest.mark.parametrize("way", WAYS | MAKING_WAYS)
def test_it_trains_as_the_plain_model_does(ranks, way, use):
    """With "read", the logits are first read after backward, when FSDP has freed the weight."""
    ranks.run(_trains_alike, "cpu", way, use)
