"""Whatever a patched model does between its head and its loss, the gradient is right."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from softmax_xent import hf

transformers = pytest.importorskip("transformers")
from tiny_models import VOCABULARY, assert_trains_alike, batch, make  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:softmax_xent")


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits * 2

    @staticmethod
    def backward(ctx, upstream):
        return upstream * 2


def edited_after_a_step(head, hidden):
    logits = head(hidden)
    scaled = logits * 2
    logits[..., 5] = -3
    return scaled + logits.contiguous()


def read_without_gradient(head, hidden):
    logits = head(hidden) / 2
    with torch.no_grad():
        offset = (logits * 3).amax()
    return logits - offset * logits.sin()


def hidden_edited_later(head, hidden):
    hidden = hidden * 1
    head.weight.requires_grad_(False)
    logits = head(hidden)
    hidden.zero_()
    return logits


NOTED = {
    "scaled_and_capped": lambda head, x: (2 * (head(x).float() / 3).tanh()).contiguous().mul(1.5),
    "metadata": lambda head, x: (
        (z := head(x)).to(torch.float32) * (z.size(0) + z.ndim + z.shape[1])
    ),
    "hidden_edited_later": hidden_edited_later,
}
OTHER_USES = {
    "negative_scale": lambda head, x: head(x) * -2,
    "tensor_scale": lambda head, x: head(x) * head.weight[0, 0],
    "two_caps": lambda head, x: 3 * head(x).tanh().tanh(),
    "floor_divide": lambda head, x: (z := head(x)) + z.div(2, rounding_mode="floor"),
    "dividend": lambda head, x: (1 / head(x)).tanh(),
    "in_a_list": lambda head, x: torch.stack([head(x), head(x * 2)]).mean(0),
    "in_place": lambda head, x: head(x).mul_(2),
    "edited_after_a_step": edited_after_a_step,
    "read_without_gradient": read_without_gradient,
    "own_function": lambda head, x: Doubled.apply(head(x) / 3),
    "checkpointed": lambda head, x: checkpoint(head, x, use_reentrant=False),
}


class Unusual(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        logits = self.to_logits(self.lm_head, self.model(input_ids).last_hidden_state)
        loss = self.loss_function(logits, labels, VOCABULARY)
        return transformers.modeling_outputs.CausalLMOutput(loss, logits, self.extra(logits))


def unusual_pair(to_logits, extra=lambda logits: None):
    model = Unusual(
        make("LlamaForCausalLM", {"tie_word_embeddings": True, "pad_token_id": None}).config
    )
    model.to_logits, model.extra, model.loss_type = to_logits, extra, "ForCausalLM"
    return hf.patch(copy.deepcopy(model)), model


@pytest.mark.parametrize("use", NOTED | OTHER_USES)
def test_an_unknown_model_costs_memory_and_never_correctness(use):
    ours, theirs = unusual_pair((NOTED | OTHER_USES)[use])
    inputs = batch()
    logits = assert_trains_alike(ours, theirs, inputs).logits
    if use in NOTED:
        assert logits is None
    else:
        assert type(logits) is torch.Tensor
        assert torch.equal(logits, theirs(**inputs).logits)


def test_deferred_logits_never_leave_the_model():
    ours, theirs = unusual_pair(NOTED["scaled_and_capped"], lambda logits: ([logits / 2],))
    inputs = batch()
    ((half,),) = assert_trains_alike(ours, theirs, inputs).hidden_states
    assert type(half) is torch.Tensor
    assert torch.equal(half, theirs(**inputs).logits / 2)
    with pytest.raises(IndexError):
        ours(inputs["input_ids"], inputs["labels"] + 200)
    assert type(ours.lm_head(torch.zeros(16))) is torch.Tensor


def broken_graph(head, hidden):
    logits = head(hidden) / 2
    torch._dynamo.graph_break()
    return logits.tanh()


@pytest.mark.parametrize("use", ["broken_graph", "metadata", "edited_after_a_step", "own_function"])
def test_an_unknown_model_when_compiled(use):
    torch.compiler.reset()
    ours, theirs = unusual_pair((NOTED | OTHER_USES).get(use, broken_graph))
    logits = assert_trains_alike(torch.compile(ours, backend="aot_eager"), theirs, batch()).logits
    assert logits is None or type(logits) is torch.Tensor
