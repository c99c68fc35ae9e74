"""Whatever a patched model does between its head and its loss, the gradient is right."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from softmax_xent import hf

transformers = pytest.importorskip("transformers")
from tiny_models import VOCABULARY, assert_trains_alike, batch, make

pytestmark = pytest.mark.filterwarnings("error:softmax_xent", "ignore:This .* made its logits")


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits * 2

    @staticmethod
    def backward(ctx, upstream):
        return upstream * 2


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, method):
        return getattr(logits, method)()

    @staticmethod
    def backward(ctx, upstream):
        return -upstream, None


def read_in_inference_mode(head, hidden):
    logits = head(hidden)
    with torch.inference_mode():
        logits.argmax(-1)
    return logits


def read_on_another_stream(head, hidden):
    logits = head(hidden) / 2
    if logits.is_cuda:
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**7)
            logits.argmax(-1)
    return logits + 1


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


def bias_edited_later(head, hidden):
    bias = head.weight[:, 0] * 1
    logits = head(hidden) + bias
    bias.zero_()
    return logits


def edited_through_a_slice(head, hidden):
    logits = head(hidden)
    logits[:, 1:].view(3, 6, VOCABULARY)[1].mul_(3)
    return logits


NOTED = {
    "scaled_and_capped": lambda head, x: (2 * (head(x).float() / 3).tanh()).contiguous().mul(1.5),
    "metadata": lambda head, x: (
        (z := head(x)).to(torch.float32) * (z.size(0) + z.ndim + z.shape[1])
    ),
    "hidden_edited_later": hidden_edited_later,
    "biased": lambda head, x: head.weight[:, 0] + head(x) / 3 + head.weight[None, :, 1],
    "bias_edited_later": bias_edited_later,
    "two_heads": lambda head, x: (head(x) * 2 + head(x.sin()) / 3).tanh(),
    "rearranged": lambda head, x: head(x.repeat(2, 2, 1))[::2, 1::2].reshape(1, -1, VOCABULARY),
    "masked": lambda head, x: head(x.repeat(1, 2, 1))[
        (torch.arange(42) % 2 == 0).to(x.device).view(3, 14)
    ],
}
OTHER_USES = {
    "edited_through_a_slice": edited_through_a_slice,
    "bias_after_a_cap": lambda head, x: head(x).tanh() + head.weight[:, 0],
    "bias_of_each_row": lambda head, x: head(x) + x[..., :1],
    "scaled_bias": lambda head, x: head(x).add(head.weight[:, 0], alpha=2),
    "some_classes": lambda head, x: (z := head(x))[..., :].flip(0) + z[..., 1:2],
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
    "own_function_contiguous": lambda head, x: Reversed.apply(head(x), "contiguous"),
    "own_function_float": lambda head, x: Reversed.apply(head(x), "float"),
    "read_in_inference_mode": read_in_inference_mode,
    "read_on_another_stream": read_on_another_stream,
    "checkpointed_use": lambda head, x: checkpoint(torch.sin, head(x), use_reentrant=False),
    "as_subclass": lambda head, x: head(x).as_subclass(torch.Tensor),
    "compiled_use": lambda head, x: torch.compile(torch.sin, backend="aot_eager")(head(x)),
    "checkpointed": lambda head, x: checkpoint(head, x, use_reentrant=False),
}


class Unusual(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None):
        logits = self.to_logits(self.lm_head, self.model(input_ids).last_hidden_state)
        loss = self.loss_function(logits, labels, VOCABULARY)
        return transformers.modeling_outputs.CausalLMOutput(loss, logits, self.extra(logits))


def unusual_pair(to_logits, extra=lambda logits: None, where="cpu"):
    model = Unusual(
        make("LlamaForCausalLM", {"tie_word_embeddings": True, "pad_token_id": None}).config
    )
    model.to_logits, model.extra, model.loss_type = to_logits, extra, "ForCausalLM"
    return hf.patch(copy.deepcopy(model.to(where))), model


@pytest.mark.parametrize("use", NOTED | OTHER_USES)
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_an_unknown_model_costs_memory_and_never_correctness(where, use):
    ours, theirs = unusual_pair((NOTED | OTHER_USES)[use], where=where)
    inputs = batch(where)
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


@pytest.mark.parametrize("autocast", [False, True])
def test_logits_that_are_made_after_the_loss_get_its_gradient(autocast):
    outcomes = []
    for model in unusual_pair(NOTED["scaled_and_capped"], lambda logits: (logits.argmax(),)):
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16, autocast):
            loss, logits, _ = model(**batch()).values()
        head = model.lm_head.weight
        first = torch.autograd.grad(loss, (logits, head), create_graph=True)
        outcomes.append([*first, *torch.autograd.grad(first[0].square().sum(), head)])
    for actual, expected in zip(*outcomes, strict=True):
        assert (actual - expected).norm() <= (0.02 if autocast else 1e-5) * expected.norm()


def test_logits_that_the_model_keeps_are_those_of_that_step():
    kept, inputs = [], batch()
    for model in unusual_pair(NOTED["scaled_and_capped"], lambda logits: kept.append(logits)):
        model(**inputs)
        torch.nn.init.zeros_(model.lm_head.weight)
    assert torch.equal(*kept)


def test_a_weight_edited_before_the_logits_are_used_is_refused():
    def edits_its_weight(head, hidden):
        logits = head(hidden)
        torch.nn.init.zeros_(head.weight)
        return logits

    with pytest.raises(RuntimeError, match=r"weight was edited in place.*skip_logits=False"):
        unusual_pair(edits_its_weight)[0](**batch())


def test_a_head_of_another_dtype_raises_as_it_does_unpatched():
    for model in unusual_pair(lambda head, hidden: head(hidden.bfloat16())):
        with pytest.raises(RuntimeError, match="dtype"):
            model(**batch())


def test_an_output_keeps_what_was_added_to_it():
    class Adds(Unusual):
        def forward(self, input_ids, labels=None):
            output = super().forward(input_ids, labels)
            output["doubled"], output.note = output.loss * 2, "kept"
            return output

    model = unusual_pair(lambda head, hidden: head(hidden))[1]
    model.__class__ = Adds
    output = hf.patch(model)(**batch())
    assert (list(output), output.note, output.logits) == (["loss", "doubled"], "kept", None)


def broken_graph(head, hidden):
    logits = head(hidden) / 2
    torch._dynamo.graph_break()
    return logits.tanh()


def edited(logits):
    logits[..., 5] = -3
    return logits


def edited_before_a_break(head, hidden):
    logits = edited(head(hidden))
    torch._dynamo.graph_break()
    return logits


def edited_through_a_view(head, hidden):
    logits = head(hidden) / 2
    edited(logits.view(-1, VOCABULARY))
    return logits


WHEN_COMPILED = {
    **{
        use: (NOTED | OTHER_USES)[use]
        for use in ("metadata", "edited_after_a_step", "own_function")
    },
    "broken_graph": broken_graph,
    "edited": lambda head, x: edited(head(x)),
    "edited_term": lambda head, x: head(x) + edited(head(x.sin())),
    "edited_before_a_break": edited_before_a_break,
    "edited_through_a_view": edited_through_a_view,
    "edited_after_an_eager_head": lambda head, x: edited(torch.compiler.disable(head.__call__)(x)),
}


@pytest.mark.parametrize("use", WHEN_COMPILED)
def test_an_unknown_model_when_compiled(use):
    torch.compiler.reset()
    ours, theirs = unusual_pair(WHEN_COMPILED[use])
    logits = assert_trains_alike(torch.compile(ours, backend="aot_eager"), theirs, batch()).logits
    assert logits is None or type(logits) is torch.Tensor
