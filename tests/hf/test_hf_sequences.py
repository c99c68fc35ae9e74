"""Each sequence of a padded or packed batch is scored as if it were alone."""

import pytest
import torch
from torch.nn import functional

from softmax_xent import hf

transformers = pytest.importorskip("transformers")
pytest.importorskip("peft")
from test_hf_log_probs import assert_alike, one_at_a_time, with_prompt
from tiny_models import MODELS, VOCABULARY, make

from softmax_xent._transformers.sequences import MODEL_TYPES_THAT_PACK, is_known_to_pack

pytestmark = pytest.mark.filterwarnings("error:.*softmax_xent")

# Each row numbers its sequences, with −1 for padding.
LAYOUTS = {
    "left": [[-1, -1, -1, 0, 0, 0, 0], [0, 0, 0, 0, 0, 0, 0], [-1, -1, -1, -1, -1, -1, 0]],
    "both_sides": [[-1, -1, 0, 0, 0, -1, -1], [-1, 0, 0, 0, 0, 0, 0]],
    "holes": [[0, 0, -1, -1, 0, 0, -1], [-1, 0, -1, 0, 0, 0, 0]],
    "packed": [[0, 0, 0, 1, 2, 2, 2], [0, 0, 1, 1, 1, 1, 1]],
    "packed_and_padded": [[-1, 0, 0, 0, 1, 1, 1], [0, 0, 1, 1, 1, -1, -1]],
}
BUILDERS = {
    "llama": lambda: make(*MODELS["llama"]),
    "gpt2": lambda: make(*MODELS["gpt2"]),  # which counts positions from the start of the row
    "bloom": lambda: make("BloomForCausalLM", {}),  # which takes no position_ids
    "mamba": lambda: make("MambaForCausalLM", {"state_size": 4}),  # which has no attention
    "prompt": lambda: with_prompt(make(*MODELS["llama"])),
}


def batch_of(layout, where="cpu"):
    sequences = torch.tensor(LAYOUTS[layout], device=where)
    inputs = {"input_ids": torch.randint(3, VOCABULARY, sequences.shape, device=where)}
    if (sequences < 0).any():
        inputs["attention_mask"] = (sequences >= 0).long()
    if sequences.max() > 0:
        inputs["position_ids"] = (sequences[:, None] == sequences[..., None]).tril(-1).sum(-1)
    return inputs, sequences


def expected_of(model, inputs, sequences, temperature=1.0):
    logits, labels = one_at_a_time(model, inputs["input_ids"], inputs["input_ids"], sequences)
    logits = logits / torch.as_tensor(temperature)[..., None]
    return -functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_log_probs(where, layout, name, made_logits):
    model, (inputs, sequences) = BUILDERS[name]().to(where), batch_of(layout, where)
    temperature = 0.5 + torch.rand(len(sequences), 6, device=where)
    actual = hf.log_probs(model, temperature=temperature, **inputs)
    labels = inputs["input_ids"].masked_fill(sequences < 0, -100)
    labelled = hf.log_probs(model, temperature=temperature, labels=labels, **inputs)
    assert not made_logits
    assert torch.equal(labelled, actual)
    assert_alike(actual, expected_of(model, inputs, sequences, temperature), model)


@pytest.mark.parametrize("layout", ["both_sides", "packed_and_padded"])
@pytest.mark.parametrize("makes_logits", [False, True])
def test_distillation(layout, makes_logits, recwarn):
    """The student takes the packed batch as it is, and the teacher cannot."""
    student, teacher, (inputs, sequences) = (
        BUILDERS["gpt2"](),
        BUILDERS["bloom"](),
        batch_of(layout),
    )
    if makes_logits:
        teacher.lm_head.register_forward_hook(lambda *_: None)
    tokens = inputs["input_ids"]
    (own, labels), (taught, _) = (
        one_at_a_time(model, tokens, tokens, sequences) for model in (student, teacher)
    )
    logs = [logits[labels >= 0].log_softmax(-1) for logits in (own, taught.detach())]
    expected = functional.kl_div(*logs, reduction="batchmean", log_target=True)
    assert_alike(hf.distillation_loss(student, teacher, **inputs), expected, student)
    assert any("made its logits" in str(each.message) for each in recwarn) == makes_logits


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("model_type", sorted(MODEL_TYPES_THAT_PACK))
def test_the_models_that_take_a_packed_batch_as_it_is(model_type, attention):
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[model_type]]
    if attention == "sdpa" and not model_class._supports_sdpa:
        pytest.skip("it has no such attention")
    experts = {"num_experts": 2, "num_local_experts": 2, "num_experts_per_tok": 1}
    settings = {"num_key_value_heads": 1, "head_dim": 8, "attn_implementation": attention}
    model = make(model_class.__name__, settings | experts | {"num_hidden_layers": 2}).eval()
    (inputs, sequences), shapes = batch_of("packed_and_padded"), []
    hook = model.get_input_embeddings().register_forward_pre_hook(
        lambda _, arguments: shapes.append(arguments[0].shape)
    )
    actual = hf.log_probs(model, **inputs)
    hook.remove()
    is_too_old = model_type == "qwen2_moe" and transformers.__version__.startswith("4.")
    assert (shapes == [sequences.shape]) != is_too_old
    assert_alike(actual, expected_of(model, inputs, sequences), model)


@pytest.mark.parametrize(
    ("model_type", "version", "packs"),
    [
        ("llama", "4.56.2", False),
        ("llama", "4.57.6", True),
        ("qwen2_moe", "4.57.6", False),  # its attention ignores restarts
        ("qwen2_moe", "5.0.0.dev0", True),
        ("mamba", "5.27.1", False),
    ],
)
def test_a_model_packs_only_from_the_version_in_which_that_was_seen(
    monkeypatch, model_type, version, packs
):
    monkeypatch.setattr("transformers.__version__", version)
    assert is_known_to_pack(model_type) == packs


@pytest.mark.parametrize("given", ["position_ids", "seq_idx", "cu_seq_lens_q"])
def test_the_flattening_collator(given):
    model, lengths = BUILDERS["llama"](), [3, 4, 2]
    collator = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )
    made = collator([{"input_ids": torch.randint(3, VOCABULARY, (n,)).tolist()} for n in lengths])
    expected = expected_of(model, made, made["seq_idx"])
    assert_alike(hf.log_probs(model, **made), expected, model)
    alone = hf.log_probs(model, input_ids=made["input_ids"], **{given: made[given]})
    torch.testing.assert_close(alone, expected.float())


def test_a_mask_of_the_users_own_is_kept():
    model, (inputs, sequences) = BUILDERS["llama"](), batch_of("packed")
    mask = (sequences[:, None] == sequences[..., None]).tril()[:, None]
    actual = hf.log_probs(model, labels=inputs["input_ids"], attention_mask=mask, **inputs)
    assert_alike(actual, expected_of(model, inputs, sequences), model)


def test_a_cache_is_filled_in_the_order_of_the_inputs():
    model, (inputs, sequences) = BUILDERS["llama"](), batch_of("left")
    ours, theirs = transformers.DynamicCache(), transformers.DynamicCache()
    actual = hf.log_probs(model, past_key_values=ours, **inputs)
    model(past_key_values=theirs, **inputs)
    assert torch.equal(ours.layers[0].keys, theirs.layers[0].keys)
    assert_alike(actual, expected_of(model, inputs, sequences), model)
    with pytest.raises(ValueError, match=r"packed batch.* cannot have a cache"):
        hf.log_probs(model, past_key_values=transformers.DynamicCache(), **batch_of("packed")[0])


def test_rows_of_their_own_say_what_they_cost():
    positions = torch.tensor([[*range(9), 0, 0, 0]])
    with pytest.warns(UserWarning, match="each packed sequence in a row of its own"):
        hf.log_probs(BUILDERS["bloom"](), input_ids=positions + 3, position_ids=positions)


def test_an_input_that_cannot_be_moved_is_refused():
    class WithGains(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask, gains):
            embedded = self.model.embed_tokens(input_ids) * gains[..., None]
            return super().forward(inputs_embeds=embedded, attention_mask=attention_mask)

    model, inputs = WithGains(BUILDERS["llama"]().config), batch_of("left")[0]
    inputs["gains"] = torch.rand(3, 7)
    with pytest.raises(ValueError, match="gains may have a value for each token"):
        hf.log_probs(model, **inputs)
    assert hf.log_probs(model, **{name: t.flip(1) for name, t in inputs.items()}).shape == (3, 6)
