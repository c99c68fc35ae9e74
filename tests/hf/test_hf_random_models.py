"""Random chains of operations and grad modes on the logits: a patched model differs from an
unpatched one only in `logits` being None."""

import copy
from functools import partial

import pytest
import torch
from chains import ACTIONS, HEADS, MODES, NOTED, OTHERS, USED_CLASSES, draw_chain
from torch.nn import functional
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


LOSSES = ["loss", "own_loss"]


class Chained(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels, chain):
        # With contiguous states and a bias, torch's logits are a view, whose hooks an edit drops.
        hidden = self.model.embed_tokens(input_ids.T).transpose(0, 1)
        tensors, terms = [self.lm_head(hidden)], []
        self.seen, self.kept, self.retained = {}, [], []
        for place, (name, mode, back) in enumerate(chain):
            z = tensors[max(len(tensors) - 1 - back, 0)]
            with MODES[mode]():
                own = (
                    labels.flatten()[-z.shape[:-1].numel() :]
                    .view(z.shape[:-1])
                    .clamp(max=USED_CLASSES - 1)
                )
                if name == "loss":
                    terms.append(self.loss_function(z, own, z.shape[-1]))
                    logits = z
                elif name == "own_loss":
                    terms.append(functional.cross_entropy(z.flatten(0, 1), own.flatten()))
                    logits = z
                elif name == "checkpointed_loss":
                    call = self.loss_function, z, own, z.shape[-1]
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
        chain = draw_chain(seed, LOSSES)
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
