"""Random chains of operations and grad modes on the logits: a patched model differs from an
unpatched one only in `logits` being None."""

import contextlib
import copy
import random
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils import checkpoint as checkpointing
from torch.utils.checkpoint import checkpoint

from softmax_xent import hf

transformers = pytest.importorskip("transformers")
from tiny_models import VOCABULARY, batch, make

pytestmark = [
    pytest.mark.filterwarnings("error:softmax_xent"),
    pytest.mark.filterwarnings("ignore:This .* made its logits"),
    pytest.mark.filterwarnings("ignore:softmax_xent has no effect.* a loss of its own"),
    pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad"),
]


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
        return (z.flatten(0, 1) @ torch.eye(VOCABULARY).to(z)).sin().view(z.shape)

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
    "biased": lambda z: z + torch.linspace(0, 1, VOCABULARY, device=z.device),
    "added_to_itself": lambda z: z + z * 0.5,
    "as_one_sequence": lambda z: z.reshape(1, -1, VOCABULARY),
    "viewed_in_rows": lambda z: z.view(-1, VOCABULARY).view(z.shape),
    "shifted": lambda z: z[:, : max(z.shape[1] - 1, 1)],
    "every_other": lambda z: z[..., ::2, :],
    "masked": lambda z: z[mask_for(z)].view(1, -1, VOCABULARY),
}
OTHERS = {
    "sine": torch.sin,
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
LOSSES = ["loss", "own_loss"]
HEADS = ["plain", "tied", "biased", "frozen"]
ACTIONS = ["hook", "retain_grad", "argmax", "term", "keep", "checkpointed_loss"]


def draw_chain(seed):
    """(name, mode, which of the tensors so far, counted from the newest) for each link."""
    generator = random.Random(seed)

    def link(*pools):
        mode = generator.choice([*MODES] + ["grad"] * 9)
        return generator.choice([*generator.choice(pools)]), mode, generator.choice([0, 0, 0, 1, 2])

    def links(most, *pools):
        return [link(*pools) for _ in range(generator.randint(0, most))]

    # Half of the chains reach the loss without a use that makes the logits.
    before = links(3, NOTED) + links(3 * (seed % 2), NOTED, OTHERS, OTHERS, ACTIONS)
    return [*before, (generator.choice(LOSSES), "grad", 0), *links(4, NOTED, OTHERS, ACTIONS)]


class Chained(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels, chain):
        # With contiguous states and a bias, torch's logits are a view, whose hooks an edit drops.
        hidden = self.model.embed_tokens(input_ids.T).transpose(0, 1)
        tensors, terms = [self.lm_head(hidden)], []
        self.seen, self.kept, self.retained = {}, [], []
        for place, (name, mode, back) in enumerate(chain):
            z = tensors[max(len(tensors) - 1 - back, 0)]
            with MODES[mode]():
                own = labels.flatten()[-z.shape[:-1].numel() :].view(z.shape[:-1])
                if name == "loss":
                    terms.append(self.loss_function(z, own, VOCABULARY))
                    logits = z
                elif name == "own_loss":
                    terms.append(functional.cross_entropy(z.flatten(0, 1), own.flatten()))
                    logits = z
                elif name == "checkpointed_loss":
                    call = self.loss_function, z, own, VOCABULARY
                    terms.append(checkpoint(*call, use_reentrant=False))
                elif name == "hook" and z.requires_grad:
                    _ = z.grad_fn  # or torch crashes on a view that has been edited
                    z.register_hook(partial(self.clamp, self.seen, place))
                elif name == "retain_grad" and z.requires_grad:
                    z.retain_grad()
                    self.retained.append(z)
                elif name == "keep":
                    self.kept.append(z)
                elif name == "argmax":
                    self.seen[place] = [z.argmax(-1)]
                elif name == "term":
                    terms.append(z.cos().mean())
                elif name not in ACTIONS:
                    tensors.append((NOTED | OTHERS)[name](z))
        if chain[-1][0] in OTHERS:
            terms.append(tensors[-1].sin().mean())
        return transformers.modeling_outputs.CausalLMOutput(sum(terms), logits)

    @staticmethod
    def clamp(seen, place, grad):
        """Not linear, so it must see the whole gradient at once."""
        seen.setdefault(place, []).append(grad)
        return grad.clamp(max=1e-3)


def outcome(model, inputs, chain):
    model = copy.deepcopy(model)
    output = model(**inputs, chain=chain)
    if output.logits is not None and output.logits.requires_grad:
        output.logits.retain_grad()
    if output.loss.requires_grad:
        output.loss.backward()
    grads = {name: parameter.grad for name, parameter in model.named_parameters()}
    with torch.no_grad():
        model.lm_head.weight.zero_()  # as an optimizer may
    kept = [z + 0 for z in model.kept] + [z.grad for z in model.retained]
    return output.logits, (output.loss, grads, model.seen, kept)


def is_documented_refusal(error, chain):
    """The loss on real logits saves them, so autograd refuses an edit after it."""
    names = [name for name, *_ in chain]
    loss = min(place for place, name in enumerate(names) if name.endswith("loss"))
    before = chain[: min(place for place, name in enumerate(names) if name in LOSSES)]
    were_made = any(name not in NOTED or mode != "grad" for name, mode, _ in before)
    were_made |= sum(name in ("tanh", "capped") for name, *_ in before) > 1
    edits = {"in_place", "assigned", "edited_through_a_view", "function_in_place"}
    return were_made and edits & set(names[loss:]) and "inplace" in str(error)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("head", HEADS)
def test_random_chains(where, head):
    settings = {"num_hidden_layers": 0, "tie_word_embeddings": head == "tied", "pad_token_id": None}
    theirs = Chained(make("LlamaForCausalLM", settings).config)
    if head == "biased":
        theirs.lm_head = torch.nn.Linear(16, VOCABULARY)
    theirs.to(where).requires_grad_(head != "frozen").loss_type = "ForCausalLM"
    ours, inputs, compared, skipped = hf.patch(copy.deepcopy(theirs)), batch(where), 0, 0
    first_seed = 1000 * HEADS.index(head)
    for seed in range(first_seed, first_seed + 400):
        chain = draw_chain(seed)
        try:
            expected_logits, expected = outcome(theirs, inputs, chain)
        except RuntimeError:  # such as an edit of what backward needs
            continue
        try:
            logits, actual = outcome(ours, inputs, chain)
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=True)
            if logits is not None:
                assert type(logits) is torch.Tensor
                assert logits.requires_grad == expected_logits.requires_grad
                torch.testing.assert_close(logits, expected_logits)
                if logits.requires_grad:
                    torch.testing.assert_close(logits.grad, expected_logits.grad)
        except Exception as error:
            if is_documented_refusal(error, chain):
                continue
            raise AssertionError(f"seed {seed}: {chain}") from error
        compared, skipped = compared + 1, skipped + (logits is None)
    assert compared > 300
    assert skipped > 30


@pytest.mark.skipif(torch.__version__ < "2.16", reason="older ones cannot add a gradient of None")
@pytest.mark.parametrize("later", [[], ["keep"], ["retain_grad"], ["term"]], ids=str)
def test_compiled_autograd_with_logits_made_after_the_loss_or_never(later):
    theirs = Chained(make("LlamaForCausalLM", {"num_hidden_layers": 0}).config)
    theirs.loss_type = "ForCausalLM"
    inputs, chain, grads = batch(), [(name, "grad", 0) for name in ("loss", *later)], []
    for model in hf.patch(copy.deepcopy(theirs)), theirs:
        torch.compiler.reset()
        loss = model(**inputs, chain=chain).loss
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            loss.backward()
        grads.append([model.lm_head.weight.grad, model.model.embed_tokens.weight.grad])
    torch.testing.assert_close(*grads)
