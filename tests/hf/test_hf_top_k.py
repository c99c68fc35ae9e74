"""`hf.top_log_probs`, and `hf.log_probs` of several ids, against a model's own logits."""

import pytest
import torch
from log_probs_oracle import in_torch
from torch.nn import functional

from softmax_xent import hf

pytest.importorskip("transformers")
from test_hf_log_probs import assert_alike, own_logits, padded
from tiny_models import VOCABULARY, batch, pair

pytestmark = pytest.mark.filterwarnings("error:.*softmax_xent")


def unshifted(ids):
    return functional.pad(ids, (0, 0, 1, 0), value=-100)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ["llama", "gemma2", "granite"])
def test_a_causal_models_top_k_and_its_rest(where, name, side, made_logits):
    model, inputs = pair(name, where)[1], padded(side, where)
    top = hf.top_log_probs(model, 4, temperature=0.7, append_rest=True, **inputs)
    labels = unshifted(top.indices)
    again = hf.log_probs(model, labels=labels, temperature=0.7, append_rest=True, **inputs)
    assert not made_logits

    logits, counted = own_logits(model, inputs, shifts=True)
    indices = logits.topk(4).indices.where(counted[..., None] != -100, -100)
    expected = in_torch(logits, indices, temperature=0.7, append_rest=True)[0]
    assert torch.equal(top.indices, indices)
    assert not top.values.requires_grad
    torch.testing.assert_close(top.values, expected.float())
    assert_alike(again, expected, model)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_support(where, side, made_logits):
    model, inputs = pair("gemma2", where)[1], padded(side, where)
    support = torch.randint(VOCABULARY, (3, 7, 5), device=where)
    support[:, ::2, 3:] = -100
    result = hf.log_probs(model, support=support, **inputs)
    assert not made_logits
    logits, labels = own_logits(model, inputs, shifts=True)
    assert_alike(result, in_torch(logits, labels, support=support[:, 1:])[0], model)


def test_a_sequence_to_sequence_model(where):
    model, inputs = pair("t5", where)[1], batch(where)
    top = hf.top_log_probs(model, 3, **inputs)
    logits, labels = own_logits(model, inputs, shifts=False)
    assert torch.equal(top.indices, logits.topk(3).indices.where(labels[..., None] != -100, -100))

    inputs["labels"] = top.indices
    with pytest.raises(ValueError, match="pass decoder_input_ids"):
        hf.log_probs(model, **inputs)
    inputs["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(labels)
    torch.testing.assert_close(hf.log_probs(model, **inputs), top.values)


def test_a_model_whose_logits_must_be_made(where):
    model, inputs = pair("llama", where)[1], padded("right", where)
    model.lm_head.register_forward_hook(lambda module, arguments, logits: logits.sin())
    with pytest.warns(UserWarning, match=r"hf\.top_log_probs, this \w+ made its logits"):
        top = hf.top_log_probs(model, 2, **inputs)
    logits, labels = own_logits(model, inputs, shifts=True)
    expected = logits.log_softmax(-1).topk(2).values * (labels[..., None] != -100)
    torch.testing.assert_close(top.values, expected.float())


def test_ids_that_are_already_shifted_are_refused(where):
    model, inputs = pair("llama", where)[1], padded("right", where)
    indices = hf.top_log_probs(model, 2, **inputs).indices
    with pytest.raises(ValueError, match="Pass unshifted labels"):
        hf.log_probs(model, labels=indices, **inputs)
    with pytest.raises(ValueError, match=r"support must be a tensor of shape \[3, 7, K\]"):
        hf.log_probs(model, support=indices, **inputs)
    with pytest.raises(
        ValueError, match=r"labels must be a tensor of shape \(batch, length\), not"
    ):
        hf.distillation_loss(model, model, labels=unshifted(indices), **inputs)
