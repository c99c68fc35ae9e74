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


def only_warning_of(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
    (message,) = (str(w.message) for w in caught if "softmax_xent" in str(w.message))
    return message


def own_loss(outputs, labels, num_items_in_batch):
    return functional.cross_entropy(outputs.logits.flatten(0, 1), labels.flatten())


@pytest.mark.parametrize("way", ["label_smoothing_factor", "compute_loss_func", "lora"])
def test_a_trainer_that_keeps_the_labels_is_reported_once(way, tmp_path):
    model = pair(z_loss=0.1)[0]
    smoothing = 0.0 if way == "compute_loss_func" else 0.1
    trainer = transformers.Trainer(
        with_lora(model, ["q_proj"]) if way == "lora" else model,
        transformers.TrainingArguments(
            **training_options(tmp_path), label_smoothing_factor=smoothing
        ),
        train_dataset=rows_of(batch()),
        compute_loss_func=None if smoothing else own_loss,
    )
    message = only_warning_of(trainer.train)
    assert "without the patch's label_smoothing and z_loss" in message
    assert "give label_smoothing to hf.patch in place of label_smoothing_factor" in message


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
    message = only_warning_of(lambda: hf.patch(wrapper))
    assert "takes only model.language, of several" in message
    assert "model.tower (BertModel), model.language (LlamaForCausalLM)." in message
    assert model(**batch()).logits is None
    assert "skipped" in hf.explain(wrapper)
    hf.unpatch(wrapper)
    assert model(**batch()).logits is not None


def test_a_wrapper_with_two_language_models_says_which_it_took():
    wrapper = torch.nn.ModuleDict({name: make(*MODELS["llama"]) for name in ("teacher", "student")})
    assert "model.teacher, which may be the wrong one" in only_warning_of(lambda: hf.patch(wrapper))
    with pytest.raises(
        ValueError, match=r"must hold one language model, not model.teacher .* model.student"
    ):
        hf.log_probs(wrapper, **batch())
