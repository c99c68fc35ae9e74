"""Operations and grad modes, of which the tests of deferred logits draw random chains."""

import contextlib
import copy
import random
from functools import partial

import torch
from torch.autograd import forward_ad
from torch.utils import checkpoint as checkpointing
from torch.utils.checkpoint import checkpoint

USED_CLASSES = 50  # no label is above, and no chain slices these away


def through_function(forward, backward=lambda ctx, upstream: upstream * 3):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Own", (torch.autograd.Function,), methods).apply


def saves(ctx, z):
    ctx.save_for_backward(z)
    return torch.ones(z.shape, dtype=z.dtype, device=z.device)


def edits(ctx, z):
    ctx.mark_dirty(z)
    return z.mul_(3)


def selectively_checkpointed(z):
    policy = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    contexts = partial(checkpointing.create_selective_checkpoint_contexts, policy)

    def function(z):
        return (z.flatten(0, 1) @ torch.eye(z.shape[-1]).to(z)).sin().view(z.shape)

    return checkpoint(function, z, use_reentrant=False, context_fn=contexts)


def tangent_of_sine(z):
    with forward_ad.dual_level():
        sine = forward_ad.unpack_dual(forward_ad.make_dual(z, torch.ones_like(z)).sin())
    return sine.primal if sine.tangent is None else sine.tangent  # inference mode has none


def assigned(z):
    z[..., 5] = -3
    return z


def edited_through_a_view(z):
    z[0].mul_(0.5)
    return z


def with_other_data(z):
    z.data = z.data * 2
    return z


def mask_for(z):
    return torch.arange(z.shape[:-1].numel(), device=z.device).view(z.shape[:-1]) % 3 != 1


class Subclass(torch.Tensor):
    pass


# Each takes logits, and returns a tensor of their shape.
NOTED = {
    "scaled": lambda z: z * 1.5,
    "scaled_from_the_left": lambda z: 0.5 * z,
    "divided": lambda z: z / 3,
    "tanh": torch.tanh,
    "capped": lambda z: (z / 2).tanh() * 2,
    "float": lambda z: z.float(),
    "contiguous": lambda z: z.contiguous(),
    "by_its_size": lambda z: z / (z.dim() + z.shape[0] + z.requires_grad),
    "biased": lambda z: z + torch.linspace(0, 1, z.shape[-1], device=z.device),
    "added_to_itself": lambda z: z + z * 0.5,
    "as_one_sequence": lambda z: z.reshape(1, -1, z.shape[-1]),
    "viewed_in_rows": lambda z: z.view(-1, z.shape[-1]).view(z.shape),
    "shifted": lambda z: z[:, : max(z.shape[1] - 1, 1)],
    "every_other": lambda z: z[..., ::2, :],
    "unpadded": lambda z: z[..., : max(z.shape[-1] - 2, USED_CLASSES)],
    "sequence_first": lambda z: z.transpose(0, 1),
    "masked": lambda z: z[mask_for(z)].view(1, -1, z.shape[-1]),
}
OTHERS = {
    "sine": torch.sin,
    "there_and_back": lambda z: z.permute(0, 2, 1).tanh().contiguous().mT,
    "centred": lambda z: z - z.amax(-1, keepdim=True),
    "detached": lambda z: z.detach(),
    "viewed": lambda z: z.flatten().view(z.shape),
    "stacked": lambda z: torch.stack([z, z * 2]).mean(0),
    "broadcast": lambda z: torch.broadcast_tensors(z, z[0])[0],
    "in_place": lambda z: z.mul_(2),
    "assigned": assigned,
    "edited_through_a_view": edited_through_a_view,
    "detached_in_place": lambda z: z.detach_(),
    "requires_grad": lambda z: z.requires_grad_(),
    "with_other_data": with_other_data,
    "as_tensor": lambda z: z.as_subclass(torch.Tensor),
    "as_subclass": lambda z: (z.as_subclass(Subclass) + z).as_subclass(torch.Tensor),
    "copied": lambda z: copy.copy(z).detach(),
    "from_a_list": lambda z: z.new_tensor(z.tolist()),
    "function": through_function(lambda ctx, z: z * 3),
    "function_as_is": through_function(lambda ctx, z: z),
    "function_contiguous": through_function(lambda ctx, z: z.contiguous()),
    "function_float": through_function(lambda ctx, z: z.float()),
    "function_broadcast": through_function(lambda ctx, z: torch.broadcast_tensors(z, z)[0]),
    "function_in_place": through_function(edits),
    "function_of_the_shape": through_function(lambda ctx, z: torch.ones(z.shape, device=z.device)),
    "function_that_saves": through_function(saves, lambda ctx, up: up * ctx.saved_tensors[0]),
    "checkpoint": partial(checkpoint, torch.sin, use_reentrant=False),
    "checkpoint_of_steps": partial(checkpoint, NOTED["capped"], use_reentrant=False),
    "reentrant_checkpoint": partial(checkpoint, torch.sin, use_reentrant=True),
    "selective_checkpoint": selectively_checkpointed,
    "vmap": torch.func.vmap(torch.sin),
    "func_grad": torch.func.grad(lambda z: z.sin().sum()),
    "func_grad_of_closure": lambda z: torch.func.grad(lambda x: (x * (z * 2)).sum())(
        torch.ones(z.shape, device=z.device)
    ),
    "tangent": tangent_of_sine,
}
MODES = {
    "grad": contextlib.nullcontext,
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "offloading": torch.autograd.graph.save_on_cpu,
}
HEADS = ["plain", "tied", "biased", "frozen"]
ACTIONS = ["hook", "retain_grad", "argmax", "term", "keep", "checkpointed_loss"]


def draw_chain(seed, losses):
    """(name, mode, which of the tensors so far, counted from the newest) for each link."""
    generator = random.Random(seed)

    def link(*pools):
        mode = generator.choice([*MODES] + ["grad"] * 9)
        return generator.choice([*generator.choice(pools)]), mode, generator.choice([0, 0, 0, 1, 2])

    def links(most, *pools):
        return [link(*pools) for _ in range(generator.randint(0, most))]

    # Half of the chains reach the loss without a use that makes the logits.
    before = links(3, NOTED) + links(3 * (seed % 2), NOTED, OTHERS, OTHERS, ACTIONS)
    return [*before, (generator.choice(losses), "grad", 0), *links(4, NOTED, OTHERS, ACTIONS)]
