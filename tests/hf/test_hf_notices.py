"""Nothing passes the patch by in silence."""

import copy
import pickle
import warnings

import pytest
import torch
from torch.nn import functional

from softmax_xent import hf

transformers = pytest.importorskip("transformers")
pytest.importorskip("peft")
from tiny_models import (
    MODELS,
    VOCABULARY,
    assert_trains_alike,
    batch,
    make,
    pair,
    rows_of,
    training_options,
    with_lora,
)

pytestmark = pytest.mark.filterwarnings("error:.*softmax_xent")
LOST = "without the patch's label_smoothing and z_loss"


def only_warning_of(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
    (message,) = (str(w.message) for w in caught if "softmax_xent" in str(w.message))
    return message


def own_loss(outputs, labels, num_items_in_batch):
    return functional.cross_entropy(outputs.logits.flatten(0, 1), labels.flatten())


@pytest.mark.parametrize("way", ["label_smoothing_factor", "compute_loss_func", "lora"])
@pytest.mark.parametrize("z_loss", [0.0, 0.1])
def test_a_trainer_that_keeps_the_labels_is_reported(way, z_loss, tmp_path):
    model = pair(z_loss=z_loss)[0]
    smoothing = 0.0 if way == "compute_loss_func" else 0.1
    trainer = transformers.Trainer(
        with_lora(model, ["q_proj"]) if way == "lora" else model,
        transformers.TrainingArguments(
            **training_options(tmp_path), label_smoothing_factor=smoothing
        ),
        train_dataset=rows_of(batch()),
        compute_loss_func=None if smoothing else own_loss,
    )
    remedy = "give label_smoothing to hf.patch in place of label_smoothing_factor"
    if not z_loss:
        assert remedy in only_warning_of(trainer.train)
        return
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=f"{LOST}.*{remedy}"):
        trainer.train()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_step_without_the_options_raises_each_time(compiles):
    torch.compiler.reset()
    model, inputs = pair(label_smoothing=0.1)[0], batch()
    run = torch.compile(model, backend="aot_eager") if compiles else model
    tokens = inputs["input_ids"]
    for _ in range(2):
        model.loss_function(run(tokens).logits, tokens, VOCABULARY).backward()
        with torch.no_grad():
            model(**inputs)
        with pytest.raises(RuntimeError, match=LOST):
            run(tokens).logits.sum().backward()


@pytest.mark.parametrize("name", ["llama", "masked_bert"])
def test_a_compiled_step_without_labels_is_reported(name):
    torch.compiler.reset()
    model = torch.compile(pair(name)[0], backend="aot_eager", fullgraph=True)
    tokens = batch()["input_ids"]
    message = only_warning_of(lambda: [model(tokens).logits.sum().backward() for _ in range(2)])
    assert "called without labels" in message


@pytest.mark.parametrize(
    "copied", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_step_on_the_backbone_is_reported(copied):
    model, tokens = copied(pair()[0]), batch()["input_ids"]

    def steps():
        for _ in range(2):
            model.model(tokens).last_hidden_state.sum().backward()

    assert "softmax_xent.trl.enable()" in only_warning_of(steps)
    assert not hf.unpatch(hf.patch(model)).model._forward_hooks


def test_calls_that_are_no_such_step_are_not_reported():
    model, inputs = pair(z_loss=0.1)[0], batch()
    tokens = inputs["input_ids"]
    for _ in range(2):
        model(tokens)
        model.model(tokens)
        model.loss_function(model(tokens).logits, tokens, VOCABULARY).backward()
        (model(**inputs).loss + model(tokens).logits.mean()).backward()
        (model(tokens).logits.mean() + model(**inputs).loss + model(tokens).logits.std()).backward()
        for term in model(**inputs).loss, model(tokens).logits.mean(), model(tokens).logits.std():
            term.backward()
        hf.log_probs(model, input_ids=tokens).sum().backward()
    model.eval()(tokens).logits.sum().backward()
    assert not model.loss_function.warned


@pytest.mark.parametrize(
    ("class_name", "cause"),
    [("BertModel", "no output embeddings"), ("LlamaForSequenceClassification", "not the default")],
)
def test_a_model_that_would_not_use_the_loss_is_reported(class_name, cause):
    with pytest.warns(UserWarning, match=f"no effect on this {class_name}: .*{cause}"):
        hf.patch(make(class_name, {}))
    with pytest.raises(ValueError, match=f"z_loss cannot reach the loss.*{cause}"):
        hf.patch(make(class_name, {}), z_loss=0.1)


def test_a_forward_that_passes_the_loss_by_is_reported_once():
    class Own(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels):
            logits = super().forward(input_ids).logits
            return functional.nll_loss(logits.log_softmax(-1).transpose(1, 2), labels), logits

    theirs = Own(make(*MODELS["llama"]).config)
    ours = hf.patch(copy.deepcopy(theirs))
    with pytest.warns(UserWarning, match="did not call self.loss_function"):
        assert type(assert_trains_alike(ours, theirs, batch())[1]) is torch.Tensor
    ours(**batch())
    assert "`log_softmax` needed their values. It computed a loss of its own" in hf.explain(ours)
    for model in hf.patch(ours, z_loss=0.1), hf.patch(copy.deepcopy(theirs).eval(), z_loss=0.1):
        with pytest.raises(RuntimeError, match=LOST):
            model(**batch())


def test_explain_follows_the_last_call_with_labels():
    (model, other), inputs = pair(), batch()
    assert "not patched" in hf.explain(other)
    assert "no labels yet" in hf.explain(model)
    model(**inputs)
    model(inputs["input_ids"])
    skipped = "The last call of this LlamaForCausalLM with labels skipped its logits."
    assert hf.explain(model) == skipped
    model.eval()(**inputs)
    assert "made its logits, since it was in evaluation mode" in hf.explain(model)
    hf.patch(model, skip_logits=False)(**inputs)
    assert "skip_logits=False" in hf.explain(model)
    with torch.autograd.graph.save_on_cpu():
        hf.patch(model.train())
        message = only_warning_of(lambda: [model(**inputs) for _ in range(2)])
    assert "saved-tensor hooks" in message
    assert "saved-tensor hooks" in hf.explain(model)


def test_a_wrapper_with_one_language_model_gets_that_patched():
    tower, model = make("BertModel", {}), make(*MODELS["llama"])
    wrapper = torch.nn.ModuleDict({"tower": tower, "language": model, "again": model})
    hf.patch(wrapper)
    assert model(**batch()).logits is None
    assert "skipped" in hf.explain(wrapper)
    hf.unpatch(wrapper)
    assert model(**batch()).logits is not None


def test_a_wrapper_with_two_language_models_is_refused():
    wrapper = torch.nn.ModuleDict({name: make(*MODELS["llama"]) for name in ("teacher", "student")})
    message = r"must hold one language model, not model.teacher .* model.student"
    with pytest.raises(ValueError, match=message):
        hf.patch(wrapper)
    with pytest.raises(ValueError, match=message):
        hf.log_probs(wrapper, **batch())
    assert "not patched" in hf.explain(wrapper)
