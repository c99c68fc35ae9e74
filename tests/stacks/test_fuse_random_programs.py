"""Random programs on a fused head's logits: each differs from the same one on plain logits only in
memory, or raises one of the documented errors."""

import copy
import random
from functools import partial

import pytest
import torch
from chains import ACTIONS, HEADS, MODES, NOTED, OTHERS, USED_CLASSES, draw_chain
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import softmax_xent as sx

pytestmark = [
    pytest.mark.filterwarnings("ignore:A head that softmax_xent has fused"),
    pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad"),
]
CLASSES, Z_LOSS = 61, 0.1


def flat_loss(z, labels, z_loss):
    return functional.cross_entropy(z.flatten(0, 1), labels.flatten()) + z_loss(z)


def with_stats(z, labels, z_loss):
    loss, stats = sx.cross_entropy(z, labels, dim=-1, logit_scale=0.7, return_stats=True)
    return loss + z_loss(z * 0.7) + (stats.entropy * stats.argmax).mean() / 100


# Each takes the logits, the labels, and a function for the z-loss that a fused head adds itself.
LOSSES = {
    "flat": flat_loss,
    "transposed": lambda z, y, z_loss: nn.CrossEntropyLoss()(z.transpose(1, 2), y) + z_loss(z),
    "soft": lambda z, y, z_loss: (
        z_loss(z) + functional.cross_entropy(z.mT, functional.one_hot(y, z.shape[-1]).mT.float())
    ),
    "ours": with_stats,
    "log_probs": lambda z, y, _: sx.log_probs(z, y, temperature=0.7).sin().mean(),
}


class Model(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embedding = nn.Embedding(CLASSES, 16)
        self.head = nn.Linear(16, CLASSES, bias=kind == "biased")
        if kind == "tied":
            self.head.weight = self.embedding.weight
        self.head.requires_grad_(kind != "frozen")

    def forward(self, tokens):
        # With contiguous states and a bias, torch's logits are a view, whose hooks an edit drops.
        return self.head(self.embedding(tokens.T).transpose(0, 1) / 2)


def clamp(seen, place, grad):
    """Not linear, so it must see the whole gradient at once."""
    seen.setdefault(place, []).append(grad)
    return grad.clamp(max=1e-3)


def outcome(model, tokens, chain, ending, z_loss):
    """`ending` says when the newest logits are read: before the step, after it, or never."""
    model = copy.deepcopy(model)
    tensors, terms, seen, retained = [model(tokens)], [], {}, []

    def penalty(z):
        return z_loss * z.logsumexp(-1).square().mean() if z_loss else 0

    for place, (name, mode, back) in enumerate(chain):
        z = tensors[max(len(tensors) - 1 - back, 0)]
        with MODES[mode]():
            labels = tokens.flatten()[-z.shape[:-1].numel() :].view(z.shape[:-1])
            if name in LOSSES:
                terms.append(LOSSES[name](z, labels, penalty))
            elif name == "checkpointed_loss":
                terms.append(checkpoint(flat_loss, z, labels, penalty, use_reentrant=False))
            elif name == "hook" and z.requires_grad:
                _ = z.grad_fn  # or torch crashes on a view that has been edited
                z.register_hook(partial(clamp, seen, place))
            elif name == "retain_grad" and z.requires_grad:
                z.retain_grad()
                retained.append(z)
            elif name == "argmax":
                seen[place] = [z.argmax(-1)]
            elif name == "term":
                terms.append(z.cos().mean())
            elif name not in ACTIONS:
                tensors.append((NOTED | OTHERS)[name](z))
    loss = sum(terms)
    if loss.requires_grad:
        loss.backward()
    explanation = sx.explain(model.head)
    read = [tensors[-1].detach().clone()] if ending == "before" else []
    model.head.weight.data.mul_(2)  # which no version counter sees
    read += [tensors[-1].detach().clone()] if ending == "after" else []
    grads = [tensor.grad for tensor in (*model.parameters(), *retained)]
    return explanation, (loss, grads, seen, read)


def is_documented(error, chain, ending):
    """Our losses on real logits save them, so autograd refuses an edit after one."""
    edits = {"in_place", "assigned", "edited_through_a_view", "function_in_place"}
    if "modified by an inplace" in str(error):
        return bool(edits & {name for name, *_ in chain})
    return ending == "after" and "before optimizer.step()" in str(error)


def spoils_what_a_loss_saved(chain, z_loss):
    """No version counter sees these edits, so plain logits get a wrong gradient from them."""
    names = [name for name, *_ in chain]
    saving = {*LOSSES, "checkpointed_loss"} if z_loss else {"ours", "log_probs"}
    first = min((place for place, name in enumerate(names) if name in saving), default=len(names))
    return bool({"with_other_data", "copied"} & set(names[first:]))


def loses_z_loss_unseen(chain):
    """A tensor that has left the graph is no longer the head's logits."""
    names = {"detached", "copied", "from_a_list", "function_of_the_shape", "detached_in_place"}
    return any(name in names or mode in ("no_grad", "inference") for name, mode, _ in chain)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("head", "z_loss"), [*((head, 0.0) for head in HEADS), ("tied", Z_LOSS)])
def test_random_programs(where, head, z_loss):
    theirs, tokens = Model(head).to(where), torch.randint(USED_CLASSES, (3, 7), device=where)
    ours, compared, skipped = copy.deepcopy(theirs), 0, 0
    sx.fuse(ours.head, z_loss=z_loss)
    first_seed = 1000 * HEADS.index(head)
    for seed in range(first_seed, first_seed + 500):
        chain = draw_chain(seed, [*LOSSES])
        ending = random.Random(seed).choice(["before", "after", "never"])
        if spoils_what_a_loss_saved(chain, z_loss) or (z_loss and loses_z_loss_unseen(chain)):
            continue
        try:
            _, expected = outcome(theirs, tokens, chain, ending, z_loss)
        except RuntimeError:  # such as an edit of what backward needs
            continue
        try:
            explanation, actual = outcome(ours, tokens, chain, ending, 0.0)
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=True)
        except Exception as error:
            if is_documented(error, chain, ending) or (z_loss and "the z_loss of" in str(error)):
                continue
            raise AssertionError(f"seed {seed}: {chain}, read {ending}") from error
        compared, skipped = compared + 1, skipped + ("skipped" in explanation)
    assert compared > (50 if z_loss else 300)
    assert skipped > 20
