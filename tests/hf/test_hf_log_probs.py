"""`hf.log_probs` and `hf.distillation_loss`, against a model's own logits."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional

from softmax_xent import hf

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
import accelerate
from tiny_models import MODELS, VOCABULARY, batch, make, pair, with_lora

pytestmark = pytest.mark.filterwarnings("error:.*softmax_xent")
CAUSAL = ["llama", "gpt2", "granite", "cohere", "gemma2", "bert"]
UNSHIFTED = ["t5", "bart", "masked_bert", "masked_modernbert"]


def padded(side, where="cpu"):
    tokens = batch(where)["input_ids"]
    mask = torch.arange(7, device=where) < torch.tensor([[7], [4], [2]], device=where)
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": tokens * mask, "attention_mask": mask.long()}


def one_at_a_time(model, tokens, labels, sequences):
    """`sequences` numbers each row's sequences, with −1 for padding."""
    logits = torch.zeros(*tokens.shape, VOCABULARY, dtype=torch.float64, device=tokens.device)
    counted = torch.full_like(labels, -100)
    for row, numbers in enumerate(sequences):
        for number in numbers[numbers >= 0].unique():
            places = (numbers == number).nonzero()[:, 0]
            alone = model(input_ids=tokens[row, places][None]).logits[0, -len(places) :]
            logits[row, places[1:]] = alone[:-1].double()
            counted[row, places[1:]] = labels[row, places[1:]]
    return logits[:, 1:], counted[:, 1:]


def own_logits(model, inputs, shifts):
    """Returns them in float64, and their labels."""
    labels = inputs.get("labels")
    if labels is None:
        labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    mask = inputs.get("attention_mask")
    if shifts and mask is not None and not mask[:, 0].all():
        return one_at_a_time(model, inputs["input_ids"], labels, mask.cumsum(1).sign() - 1)
    logits = model(**inputs).logits.double()[:, -labels.shape[1] :]
    return (logits[:, :-1], labels[:, 1:]) if shifts else (logits, labels)


def own_log_probs(model, inputs, shifts=True, temperature=1.0):
    logits, labels = own_logits(model, inputs, shifts)
    losses = functional.cross_entropy(
        logits.transpose(1, 2) / temperature, labels, reduction="none"
    )
    return -losses


def assert_alike(actual, expected, model, tolerance=1e-4):
    """Compares the values, and the gradients under an upstream one that differs by position."""
    assert (actual.shape, actual.dtype) == (expected.shape, torch.float32)
    upstream = torch.rand_like(actual)
    leaves = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def gradients(result):
        return torch.autograd.grad((result * upstream).sum(), leaves, materialize_grads=True)

    ours, theirs = (
        torch.cat([grad.flatten() for grad in gradients(result)]) for result in (actual, expected)
    )
    assert (actual - expected).norm() <= tolerance * expected.norm()
    assert (ours - theirs).norm() <= tolerance * theirs.norm()


def description(model):
    return [
        (type(m), [*vars(m)], len(m._forward_hooks), len(m._forward_pre_hooks))
        for m in model.modules()
    ]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", CAUSAL)
def test_a_causal_models_own_numbers(where, name, side, made_logits):
    inputs = padded(side, where)
    for model in pair(name, where):
        before = description(model)
        actual = hf.log_probs(model, temperature=0.7, **inputs)
        assert (actual.shape, made_logits, description(model)) == ((3, 6), [], before)
        assert_alike(actual, own_log_probs(hf.unpatch(model), inputs, True, 0.7), model)
        made_logits.clear()


@pytest.mark.parametrize("name", UNSHIFTED)
def test_other_models_labels_are_not_shifted(where, name, made_logits):
    inputs = batch(where) | {"return_dict": name != "bart"}
    for model in pair(name, where):
        actual = hf.log_probs(model, **inputs)
        assert not made_logits
        expected = own_log_probs(hf.unpatch(model), inputs | {"return_dict": True}, False)
        assert_alike(actual, expected, model)
        made_logits.clear()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_stats_without_gradients(where, mode, made_logits):
    model, inputs = pair("gemma2", where)[1].eval(), batch(where)
    with mode():
        _, stats = hf.log_probs(model, return_stats=True, **inputs)
        assert not made_logits
        logits, labels = own_logits(model, inputs, True)
    entropy = torch.distributions.Categorical(logits=logits).entropy()
    torch.testing.assert_close(stats.entropy, entropy.where(labels >= 0, 0).float())
    assert torch.equal(stats.argmax, logits.argmax(-1).where(labels >= 0, -1))


def with_prompt(model):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return peft.get_peft_model(model, config)


class Tempered(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **inputs):
        return transformers.modeling_outputs.CausalLMOutput(logits=self.model(**inputs).logits / 3)


def with_hook(model):
    def halve(module, inputs, output):
        output.logits = output.logits / 2

    model.register_forward_hook(halve)
    return model


WRAPPERS = {
    "lora": lambda model: with_lora(model, ["q_proj", "lm_head"]),
    "saved_head": lambda model: with_lora(model, ["q_proj"], modules_to_save=["lm_head"]),
    "prompt": with_prompt,
    "own": Tempered,
    "hook": with_hook,
    "data_parallel": lambda model: torch.nn.DataParallel(model),
    "accelerate": lambda model: accelerate.Accelerator(mixed_precision="bf16", cpu=True).prepare(
        model
    ),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapped_model(wrapper, made_logits):
    where = "cuda" if wrapper == "data_parallel" and torch.cuda.is_available() else "cpu"
    model, inputs = WRAPPERS[wrapper](make(*MODELS["gemma2"]).to(where)), padded("right", where)
    before = description(model)
    actual = hf.log_probs(model, **inputs)
    assert (made_logits, description(model)) == ([], before)
    tolerance = 0.05 if wrapper == "accelerate" else 1e-4
    assert_alike(actual, own_log_probs(model, inputs), model, tolerance)


@pytest.mark.parametrize("what", ["model", "patched_model", "function"])
def test_one_compiled_graph(where, what):
    (patched, plain), inputs = pair("gemma2", where), padded("left", where)
    model = plain if what == "model" else patched
    counter = CompileCounterWithBackend("aot_eager")
    settings = {"backend": counter, "fullgraph": True}
    if what == "function":
        function = torch.compile(lambda: hf.log_probs(model, **inputs), **settings)
    else:
        compiled = torch.compile(model, **settings)
        function = lambda: hf.log_probs(compiled, **inputs)  # noqa: E731
    results = [function() for _ in range(3)]
    assert counter.frame_count == 1
    assert "linear_log_probs" in counter.graphs[0].code
    assert_alike(results[-1], own_log_probs(hf.unpatch(model), inputs), model)


def test_a_head_that_allows_no_fusion_is_reported():
    model, inputs = make(*MODELS["llama"]), batch()
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits.sin())
    with pytest.warns(UserWarning, match="In softmax_xent.hf.log_probs, .* its head has a hook"):
        actual = hf.log_probs(model, **inputs)
    assert_alike(actual, own_log_probs(model, inputs), model)


def test_another_thread_may_use_the_model_meanwhile():
    model, inputs, seen = make(*MODELS["llama"]), batch(), []
    before, expected = description(model), own_log_probs(model, inputs)

    def interrupt(*_):
        hook.remove()
        with ThreadPoolExecutor() as pool:
            seen.append(pool.submit(model, **inputs).result().logits)
            seen.append(pool.submit(hf.log_probs, model, **inputs).result())

    hook = model.model.register_forward_hook(interrupt)
    assert_alike(hf.log_probs(model, **inputs), expected, model)
    assert type(seen[0]) is torch.Tensor
    torch.testing.assert_close(seen[1], expected.float())
    assert description(model) == before


@pytest.mark.parametrize(
    ("name", "inputs", "error", "message"),
    [
        ("t5", {"labels": None}, ValueError, "labels are needed with an encoder-decoder"),
        ("llama", {"labels": [[1]]}, ValueError, "labels must be a tensor .* not list"),
        ("llama", {"labels": torch.ones(3, 9).long()}, ValueError, r"\[3, 9\], but the logits"),
        ("llama", {"labels": None, "attention_mask": torch.ones(3, 1, 7, 7)}, ValueError, "mask"),
        ("llama", {"labels": torch.full((3, 7), 99)}, IndexError, "99"),
        ("llama", {"labels": torch.ones(3, 6).long()}, ValueError, "Pass unshifted labels"),
        ("t5", {"decoder_input_ids": torch.ones(3, 8).long()}, ValueError, "decoder_input_ids"),
        ("llama", {"mask": torch.ones(3, 7)}, TypeError, "mask would go to the model"),
        ("llama", {"reduction": "sum"}, TypeError, "reduction would go"),
        ("llama", {"shift_labels": torch.ones(3, 7)}, TypeError, "shift_labels would go"),
        ("llama", {"num_items_in_batch": 5}, TypeError, "num_items_in_batch .* normalizer"),
        ("llama", {"softcap": 30.0}, TypeError, "softcap is no input of this LlamaForCausalLM"),
        ("llama", {"attn_mask": torch.ones(3, 7)}, TypeError, "attn_mask is no input"),
        ("llama", {"temperature": 0}, ValueError, "temperature must be positive"),
        ("llama", {"memory_limit": 0.5}, TypeError, "memory_limit must be"),
    ],
)
def test_bad_arguments_leave_the_model_as_it_was(name, inputs, error, message):
    model = pair(name)[1]
    before = description(model)
    with pytest.raises(error, match=message):
        hf.log_probs(model, **batch() | inputs)
    assert description(model) == before


def test_a_model_without_a_head():
    with pytest.raises(TypeError, match="without logits"):
        hf.log_probs(make("LlamaModel", {}), **padded("left"))


def own_divergence(student, teacher, inputs, shifts, beta, temperature):
    (logits, labels), (taught, _) = (own_logits(m, inputs, shifts) for m in (student, teacher))
    s, t = ((z / temperature).log_softmax(-1)[labels >= 0] for z in (logits, taught.detach()))

    def kl(p, q):
        return (p.exp() * (p - q)).sum(-1).mean()

    if beta in (0, 1):
        return kl(s, t) if beta else kl(t, s)
    mixture = (beta * t.exp() + (1 - beta) * s.exp()).log()
    return beta * kl(t, mixture) + (1 - beta) * kl(s, mixture)


@pytest.mark.parametrize(
    ("student", "teacher", "beta", "side"),
    [
        ("granite", "gemma2", 0.0, "left"),
        ("gemma2", "bert", 1.0, "right"),
        ("bert", "cohere", 0.3, "left"),
        ("t5", "bart", 0.5, None),
    ],
)
def test_distillation(where, student, teacher, beta, side, made_logits):
    student, teacher = (pair(name, where)[1] for name in (student, teacher))
    inputs = padded(side, where) if side else batch(where)
    before = description(student), description(teacher)
    actual = hf.distillation_loss(student, teacher, beta=beta, temperature=2.0, **inputs)
    assert not made_logits
    assert (description(student), description(teacher)) == before
    unused = torch.autograd.grad(actual, [*teacher.parameters()], None, True, allow_unused=True)
    assert all(grad is None for grad in unused)
    assert_alike(actual, own_divergence(student, teacher, inputs, bool(side), beta, 2.0), student)


@pytest.mark.parametrize("hooked", ["student", "teacher"])
def test_distillation_with_lora_a_wider_teacher_and_one_sides_logits(hooked):
    student = with_lora(make(*MODELS["llama"]), ["lm_head"])
    teacher, inputs = make("LlamaForCausalLM", {"hidden_size": 24}), batch()
    expected = own_divergence(student, teacher, inputs, True, 0.0, 1.0)
    count = (inputs["labels"][:, 1:] >= 0).sum()
    halved = hf.distillation_loss(student, teacher, normalizer=2 * count, **inputs)
    torch.testing.assert_close(halved, expected.float() / 2)
    head = (student if hooked == "student" else teacher).get_output_embeddings()
    head.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="made its logits"):
        assert_alike(hf.distillation_loss(student, teacher, **inputs), expected, student)


def test_a_model_may_teach_itself():
    model = make(*MODELS["gemma2"])
    assert hf.distillation_loss(model, model, **batch()) < 1e-7
    assert hf.distillation_loss(model, copy.deepcopy(model).bfloat16(), **batch()) < 1e-2


def test_teachers_that_do_not_fit():
    student = make(*MODELS["llama"])
    with pytest.raises(
        ValueError, match=f"teacher has 70 classes, but the student has {VOCABULARY}"
    ):
        hf.distillation_loss(student, make("LlamaForCausalLM", {"vocab_size": 70}), **batch())
    with pytest.raises(ValueError, match="only one of them predicts the next token"):
        hf.distillation_loss(student, pair("masked_bert")[1], **batch())
    with pytest.raises(TypeError, match="teacher must be or hold a transformers model"):
        hf.distillation_loss(student, torch.nn.Identity(), **batch())


def test_two_models_cannot_share_a_cache_or_an_encoders_outputs():
    llama, t5, inputs = pair("llama")[1], pair("t5")[1], batch()
    with pytest.raises(ValueError, match="past_key_values belongs to one model"):
        hf.distillation_loss(llama, llama, past_key_values=transformers.DynamicCache(), **inputs)
    with pytest.raises(ValueError, match="encoder_outputs belongs to one model"):
        hf.distillation_loss(t5, t5, encoder_outputs=t5.encoder(inputs["input_ids"]), **inputs)
    with pytest.raises(TypeError, match="mask would go to the model"):
        hf.distillation_loss(llama, llama, mask=inputs["labels"] > 9, **inputs)


def test_instructblip_on_t5_is_not_shifted():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.InstructBlipConfig(
        vision_config=sizes | {"intermediate_size": 8, "image_size": 8, "patch_size": 4},
        qformer_config=sizes | {"intermediate_size": 8, "vocab_size": VOCABULARY},
        text_config=pair("t5")[1].config.to_dict(), num_query_tokens=2, image_token_index=1,
    )  # fmt: skip
    model, inputs = transformers.InstructBlipForConditionalGeneration(config).eval(), batch()
    inputs["input_ids"][:, :2] = 1
    inputs |= {"pixel_values": torch.randn(3, 3, 8, 8), "qformer_input_ids": inputs["input_ids"]}
    assert_alike(hf.log_probs(model, **inputs), own_log_probs(model, inputs, False), model)


def test_xlnet_predicts_each_positions_own_token():
    config = transformers.XLNetConfig(vocab_size=VOCABULARY, d_model=16, n_layer=1, n_head=2)
    model, inputs = transformers.XLNetLMHeadModel(config).eval(), batch()
    assert_alike(hf.log_probs(model, **inputs), own_log_probs(model, inputs, False), model)
