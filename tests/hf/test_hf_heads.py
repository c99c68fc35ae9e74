"""Heads that PEFT has adapted, and skipping the logits outside training."""

import contextlib
import copy
import gc
import weakref
from unittest import mock

import pytest
import torch

from softmax_xent import hf
from softmax_xent._deferred import losses

transformers = pytest.importorskip("transformers")
pytest.importorskip("peft")
from tiny_models import assert_trains_alike, batch, pair, rows_of, training_options, with_lora

pytestmark = pytest.mark.filterwarnings("error:softmax_xent", "error:.*made its logits")
ADAPTERS = {
    "body": (["q_proj"], {}),
    "head": (["q_proj", "lm_head"], {"lora_alpha": 5}),
    "dropout": (["lm_head"], {"lora_dropout": 0.5}),
    "bias": (["lm_head"], {"lora_bias": True}),
    "saved_head": (["q_proj"], {"modules_to_save": ["lm_head"]}),
}


def adapted_pair(adapter, name="llama", where="cpu", patched="before"):
    (ours, theirs), (targets, settings) = pair(name, where), ADAPTERS[adapter]
    ours = with_lora(ours if patched == "before" else hf.unpatch(ours), targets, **settings)
    return ours if patched == "before" else hf.patch(ours), with_lora(theirs, targets, **settings)


@pytest.mark.parametrize("patched", ["before", "after"])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_an_adapted_model_skips_its_logits(where, adapter, name, patched, made_logits):
    ours, theirs = adapted_pair(adapter, name, where, patched)
    inputs = batch(where)
    ours(**inputs)
    assert not made_logits
    assert assert_trains_alike(ours, theirs, inputs).logits is None


@pytest.mark.parametrize("way", ["autocast", "float32_adapters"])
def test_lora_on_a_bfloat16_head(where, way):
    ours, theirs = pair(device=where)
    if way == "float32_adapters":  # which PEFT gives a bfloat16 model
        ours, theirs = ours.bfloat16(), theirs.bfloat16()
    ours, theirs = (with_lora(model, ["lm_head"]) for model in (ours, theirs))
    with torch.autocast(where, torch.bfloat16, way == "autocast"):
        assert assert_trains_alike(ours, theirs, batch(where), 0.02).logits is None


def test_an_update_too_small_for_a_merged_weight_still_counts(own_gemm):
    """Our own GEMM never rounds a logit, so the update shows in a bfloat16 model's loss."""
    model, inputs = with_lora(pair(device=own_gemm)[0].bfloat16(), ["lm_head"]), batch(own_gemm)
    update = model.get_output_embeddings().lora_B.default.weight
    with torch.no_grad():
        update.mul_(1e-3)
    with model.disable_adapter():
        before = model(**inputs).loss
    loss = model(**inputs).loss
    (slope,) = torch.autograd.grad(loss, update)
    torch.testing.assert_close(loss - before, (slope * update).sum(), rtol=0.1, atol=0)


@pytest.mark.parametrize("state", ["disabled", "merged", "two_adapters", "compiled"])
def test_the_states_of_lora(state):
    models = adapted_pair("head")
    with contextlib.ExitStack() as stack:
        for model in models:
            if state == "two_adapters":
                torch.manual_seed(1)
                model.add_adapter("other", copy.deepcopy(model.peft_config["default"]))
                model.base_model.set_adapter(["default", "other"])
            elif state == "merged":
                model.merge_adapter()
            elif state == "disabled":
                stack.enter_context(model.disable_adapter())
            model.get_input_embeddings().requires_grad_()
        ours, theirs = models
        if state == "compiled":
            ours(**batch())
            ours = torch.compile(ours, backend="aot_eager", fullgraph=True)
        assert assert_trains_alike(ours, theirs, batch()).logits is None


@pytest.mark.parametrize(
    ("dtype", "settings"), [(torch.float32, {"use_dora": True}), (torch.float16, {})]
)
def test_an_adapter_that_no_formula_fits_makes_the_logits(dtype, settings):
    models = [with_lora(model.to(dtype), ["lm_head"], **settings) for model in pair()]
    with pytest.warns(UserWarning, match="made its logits, since .* needed their values"):
        assert assert_trains_alike(*models, batch(), 2e-3).logits is not None


def test_unpatch_restores_every_layer_of_an_adapted_head():
    ours, theirs = adapted_pair("head")
    ours(**batch())
    assert not any(module._forward_pre_hooks for module in hf.unpatch(ours).modules())
    assert [*map(type, ours.modules())] == [*map(type, theirs.modules())]


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_whatever_matches_on_a_type_sees_the_head_as_it_was(name):
    (ours, theirs), inputs = pair(name), batch()
    ours(**inputs)
    assert [*map(type, ours.modules())][1:] == [*map(type, theirs.modules())][1:]
    quantize = getattr(pytest.importorskip("torch.ao.quantization"), "quantize_dynamic", None)
    if quantize is None:
        pytest.skip("this torch has no quantize_dynamic")
    ours, theirs = (quantize(model.eval(), {torch.nn.Linear}) for model in (ours, theirs))
    assert type(ours.lm_head) is type(theirs.lm_head) is not torch.nn.Linear
    torch.testing.assert_close(ours(**inputs)[:2], theirs(**inputs)[:2])


@pytest.mark.parametrize("skip_logits", [True, False])
def test_a_head_whose_weight_has_outgrown_its_attributes(skip_logits):
    ours, theirs = pair("t5", skip_logits=skip_logits, label_smoothing=0.1)
    inputs, weight = batch(), torch.randn(70, 16)
    for model in ours, theirs:
        model.lm_head.weight = torch.nn.Parameter(weight.clone())
    logits = theirs(**inputs).logits.transpose(1, 2)
    expected = torch.nn.functional.cross_entropy(logits, inputs["labels"], label_smoothing=0.1)
    output = ours(**inputs)
    assert (output.logits is None) == skip_logits
    torch.testing.assert_close(output.loss, expected)


USES = {
    "patch": lambda model: hf.patch(model)(**batch()).loss.backward(),
    "unpatch": lambda model: hf.explain(hf.unpatch(hf.patch(model))),
    "log_probs": lambda model: hf.log_probs(model, **batch()).sum().backward(),
    "distillation_loss": lambda model: hf.distillation_loss(model, model, **batch()).backward(),
}


@pytest.mark.parametrize("use", USES)
def test_del_frees_the_weights_without_the_collector(use):
    USES[use](pair()[1])  # whatever a first call imports
    model = pair()[1]
    weight = weakref.ref(model.lm_head.weight)
    gc.collect()
    gc.disable()
    try:
        USES[use](model)
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["gemma2", "bart"])
def test_always_skips_whenever_there_are_labels(where, name, mode, made_logits):
    ours, theirs = (model.eval() for model in pair(name, where, skip_logits="always"))
    inputs = batch(where)
    with mode():
        output = ours(**inputs)
        assert (output.logits, made_logits) == (None, [])
        torch.testing.assert_close(output.loss, theirs(**inputs).loss)
        assert type(ours(inputs["input_ids"]).logits) is torch.Tensor


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_logits_can_be_made_late_without_gradients(mode):
    with mode():  # under the second, the weights too are inference tensors
        ours, theirs = pair("gemma2", skip_logits="always")
        own_loss, inputs = ours.loss_function, batch()
        ours.loss_function = lambda z, *a, **k: own_loss(z, *a, **k) + 0 * z.amax()
        with pytest.warns(UserWarning, match="`amax` needed their values"):
            output = ours(**inputs)
        torch.testing.assert_close(output[:2], theirs(**inputs)[:2])


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_the_trainer_evaluates_with_no_logits(name, tmp_path, made_logits):
    losses, data = [], rows_of(batch())
    for model in pair(name, skip_logits="always"):
        assert not made_logits
        settings = transformers.TrainingArguments(**training_options(tmp_path))
        losses.append(transformers.Trainer(model, settings).evaluate(data)["eval_loss"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_the_memory_limit_reaches_the_linear_form(name):
    function = losses.linear_cross_entropy
    with mock.patch.object(losses, "linear_cross_entropy", wraps=function) as spy:
        assert_trains_alike(*pair(name, memory_limit=2**22), batch())
    assert spy.call_args.kwargs["memory_limit"] == 2**22
