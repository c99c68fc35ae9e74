"""One keyword takes `fp8_backward` to a model's head. tests/linear judges its arithmetic."""

import copy
import pickle

import pytest
import torch
from linear_oracle import error, noting_fp8

from softmax_xent import hf

pytest.importorskip("transformers")
from tiny_models import batch, pair

pytestmark = [pytest.mark.usefixtures("own_gemm"), pytest.mark.filterwarnings("error:fp8_backward")]


def outcome(model, function):
    """Returns the result, all the gradients in one vector, and whether FP8 ran."""
    with noting_fp8() as tails:
        with torch.autocast(model.device.type, torch.bfloat16):
            result = function(model)
        grads = torch.autograd.grad(result.sum(), [*model.parameters()], materialize_grads=True)
    return result, torch.cat([grad.flatten() for grad in grads]), tails.called


def assert_only_the_gradients_differ(ours, usual):
    assert (ours[2], usual[2]) == (True, False)
    torch.testing.assert_close(ours[0], usual[0], rtol=1e-6, atol=0)
    assert error(ours[1], usual[1]) < 0.03


@pytest.mark.parametrize("name", ["llama", "qwen", "gemma2", "bart"])
def test_a_patched_model_and_its_copies(own_gemm, name):
    (patched, other), inputs = pair(name, own_gemm, fp8_backward=True), batch(own_gemm)

    def loss(model):
        return model(**inputs).loss

    usual = outcome(hf.patch(other), loss)
    for model in patched, copy.deepcopy(patched), pickle.loads(pickle.dumps(patched)):
        assert_only_the_gradients_differ(outcome(model, loss), usual)
    assert not outcome(hf.patch(patched), loss)[2]


def test_a_models_log_probs(own_gemm):
    (_, model), inputs = pair("llama", own_gemm), batch(own_gemm)
    ours = outcome(model, lambda model: hf.log_probs(model, fp8_backward=True, **inputs))
    usual = outcome(model, lambda model: hf.log_probs(model, **inputs))
    assert torch.equal(ours[0], usual[0])
    assert_only_the_gradients_differ(ours, usual)


def test_a_patch_that_keeps_the_logits_says_that_it_passes_it_by():
    with pytest.warns(UserWarning, match="fp8_backward is passed by.*skip_logits is False"):
        pair(fp8_backward=True, skip_logits=False)


def test_the_keyword_must_be_a_bool():
    _, model = pair()
    for function in hf.patch, hf.log_probs:
        with pytest.raises(TypeError, match="fp8_backward"):
            function(model, fp8_backward=1, **batch() if function is hf.log_probs else {})
