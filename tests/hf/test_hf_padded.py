"""Transformers models with padded heads, and heads that `fuse` serves."""

import copy

import pytest
import torch
from torch.nn import functional

import softmax_xent as sx
from softmax_xent import hf

transformers = pytest.importorskip("transformers")
import small_models
from tiny_models import MODELS, VOCABULARY, assert_trains_alike, batch, make, pair

pytestmark = pytest.mark.filterwarnings("error:.*softmax_xent", "error:.*made its logits")


class Slicing(transformers.LlamaForCausalLM):
    """It drops its head's padding, as Inkling does with `unpadded_vocab_size`."""

    def forward(self, input_ids, labels=None, **_):
        logits = self.lm_head(self.model(input_ids).last_hidden_state)[..., :VOCABULARY]
        loss = None if labels is None else self.loss_function(logits, labels, VOCABULARY)
        return transformers.modeling_outputs.CausalLMOutput(loss, logits)


def padded(padding, kind=transformers.LlamaForCausalLM):
    name, settings = MODELS["llama"]
    model = kind(make(name, settings | {"vocab_size": VOCABULARY + padding}).config)
    model.loss_type = "ForCausalLM"
    model.lm_head.weight.data[VOCABULARY:] = 100
    return model


def assert_same_gradients(model, ours, theirs):
    outcomes = [
        (loss, *torch.autograd.grad(loss, [*model.parameters()])) for loss in (ours, theirs)
    ]
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-5)


def test_a_model_that_slices_its_logits_skips_them(where):
    theirs, inputs = padded(3, Slicing).to(where), batch(where)
    assert assert_trains_alike(hf.patch(copy.deepcopy(theirs)), theirs, inputs).logits is None
    logits, labels = theirs(**inputs).logits[:, :-1], inputs["labels"][:, 1:]
    expected = -functional.cross_entropy(logits.mT, labels, reduction="none")
    assert_same_gradients(theirs, hf.log_probs(theirs, **inputs).sin().sum(), expected.sin().sum())
    assert hf.top_log_probs(theirs, 5, **inputs).indices.max() < VOCABULARY


@pytest.mark.skipif(not hasattr(transformers, "InklingForCausalLM"), reason="needs Inkling")
def test_inkling_with_an_unpadded_size():
    theirs, inputs = small_models.build("InklingForCausalLM")
    theirs.config.unpadded_vocab_size = size = theirs.config.vocab_size - 3
    inputs["labels"] = inputs["labels"].clamp(max=size - 1)
    assert theirs(**inputs).logits.shape[-1] == size
    assert assert_trains_alike(hf.patch(copy.deepcopy(theirs)), theirs, inputs).logits is None


@pytest.mark.parametrize("kinds", ["", "student", "teacher", "student teacher"])
def test_distillation_between_heads_that_are_padded_differently(where, kinds):
    student, teacher = (
        (padded(padding, Slicing) if name in kinds else padded(padding)).to(where)
        for name, padding in (("student", 3), ("teacher", 11))
    )
    inputs = batch(where)
    logits = [
        model(inputs["input_ids"]).logits[:, :-1, :VOCABULARY] for model in (student, teacher)
    ]
    expected = sx.distillation_loss(*logits, mask=inputs["labels"][:, 1:] >= 0)
    if kinds == "student teacher":
        torch.testing.assert_close(hf.distillation_loss(student, teacher, **inputs), expected)
    else:
        with pytest.raises(ValueError, match="If one head is only padded, pass num_classes"):
            hf.distillation_loss(student, teacher, **inputs)
    loss = hf.distillation_loss(student, teacher, num_classes=VOCABULARY, **inputs)
    assert_same_gradients(student, loss, expected)
    with pytest.raises(ValueError, match="num_classes is 65, but the teacher has"):
        hf.distillation_loss(student, teacher, num_classes=65, **inputs)


@pytest.mark.parametrize("name", ["gemma2", "t5"])
def test_fuse_serves_a_transformers_model_too(name):
    ours, theirs = pair(name)
    with pytest.raises(ValueError, match=r"already fused by hf\.patch"):
        sx.fuse(ours.lm_head)
    head, inputs = sx.fuse(hf.unpatch(ours).lm_head), batch()
    assert_trains_alike(ours, theirs, inputs)
    assert "skipped" in sx.explain(head)
    torch.testing.assert_close(*(hf.log_probs(model, **inputs) for model in (ours, theirs)))
    with pytest.raises(ValueError, match=r"call softmax_xent\.unfuse on it first"):
        hf.patch(ours)


def test_a_head_that_is_fused_after_a_patch_without_skipping_keeps_its_z_loss():
    (ours, theirs), inputs = pair(skip_logits=False), batch()
    sx.fuse(ours.lm_head, z_loss=0.1)
    with pytest.warns(UserWarning, match="the model returned them"):
        loss = ours(**inputs).loss
    torch.testing.assert_close(loss, hf.patch(theirs, z_loss=0.1)(**inputs).loss)
