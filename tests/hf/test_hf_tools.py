"""A patched model within accelerate, TRL, torch's transforms and threads."""

import copy
import gc
import inspect
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from softmax_xent import hf

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")
from tiny_models import (
    MODELS,
    assert_trains_alike,
    batch,
    make,
    pair,
    rows_of,
    training_options,
)

pytestmark = pytest.mark.filterwarnings("error:softmax_xent")


def prepared(model):
    return accelerate.Accelerator(mixed_precision="bf16", cpu=True).prepare(model)


def trained(model, folder):
    settings = transformers.TrainingArguments(**training_options(folder), bf16=True)
    transformers.Trainer(model, settings, train_dataset=rows_of(batch())).train()
    return model


@pytest.mark.parametrize("unpatched", [False, True], ids=["patched", "unpatched"])
@pytest.mark.parametrize("way", ["patch_then_prepare", "prepare_then_patch", "trainer"])
def test_a_copy_trains_itself(way, unpatched, tmp_path):
    model = make(*MODELS["llama"])
    if way == "trainer":
        trained(hf.patch(model), tmp_path).zero_grad()
    else:
        prepared(hf.patch(model)) if way == "patch_then_prepare" else hf.patch(prepared(model))
    other = copy.deepcopy(hf.unpatch(model) if unpatched else model)
    output = other(**batch())
    output.loss.backward()
    assert (output.logits is None) != unpatched
    assert all(parameter.grad is None for parameter in model.parameters())
    assert all(parameter.grad is not None for parameter in other.parameters())


def test_accelerate_takes_its_wrapper_off_and_leaves_the_patch():
    ours, theirs = pair()
    accelerate.utils.extract_model_from_parallel(prepared(ours), keep_fp32_wrapper=False)
    for model in ours, pickle.loads(pickle.dumps(ours)):
        assert assert_trains_alike(model, theirs, batch()).logits is None


def test_forward_is_a_bound_method_of_a_class_with_the_same_name():
    ours, theirs = pair()
    assert inspect.ismethod(ours.forward)
    assert ours.forward.__self__ is ours
    assert isinstance(ours, type(theirs))
    assert str(type(ours)) == str(type(theirs))
    assert inspect.signature(type(ours).forward) == inspect.signature(type(theirs).forward)
    assert type(ours)(ours.config).train()(**batch()).logits is not None


@pytest.mark.parametrize("kind", ["method", "partial"])
def test_an_earlier_wrapper_runs_and_is_put_back(kind):
    theirs = make(*MODELS["llama"])
    ours = copy.deepcopy(theirs)
    for model in ours, theirs:
        if kind == "method":
            prepared(model)
        else:
            model.forward = partial(type(model).forward, model, num_items_in_batch=100)
    wrapper = ours.forward
    assert inspect.signature(hf.patch(ours).forward) == inspect.signature(wrapper)
    assert assert_trains_alike(ours, theirs, batch(), 0.05).logits is None
    assert hf.unpatch(ours).forward == wrapper


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    ours, theirs = pair()
    inputs = batch() | {"use_cache": False}
    exported = torch.export.export(ours, (), inputs, strict=strict).module()
    losses = [model(**inputs).loss for model in (exported, theirs)]
    heads = [model.lm_head.weight for model in (exported, theirs)]
    torch.testing.assert_close(*zip(losses, map(torch.autograd.grad, losses, heads), strict=True))


def by_forward_mode(loss, parameters):
    with forward_ad.dual_level():
        duals = {name: forward_ad.make_dual(t, t.sin()) for name, t in parameters.items()}
        return forward_ad.unpack_dual(loss(duals)).tangent


def by_vmap(loss, parameters):
    stacked = {name: torch.stack([t, t / 2]) for name, t in parameters.items()}
    return torch.func.vmap(loss)(stacked)


TRANSFORMS = {
    "grad": lambda loss, parameters: torch.func.grad(loss)(parameters),
    "jvp": lambda loss, parameters: torch.func.jvp(loss, (parameters,), (parameters,)),
    "vmap": by_vmap,
    "forward_mode": by_forward_mode,
    "make_fx": lambda loss, parameters: make_fx(lambda p: loss(p))(parameters)(parameters),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(transform):
    inputs = batch() | {"attention_mask": torch.ones(3, 1, 7, 7).tril().bool()}
    results = []
    for model in pair("gemma2"):

        def loss(parameters, model=model):
            return torch.func.functional_call(model, parameters, (), inputs).loss

        parameters = {name: t.detach() for name, t in model.named_parameters()}
        with sdpa_kernel(SDPBackend.MATH):
            results.append(TRANSFORMS[transform](loss, parameters))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.skipif(
    transformers.__version__.startswith("4."), reason="its Llama cannot run on the meta device"
)
def test_the_meta_device():
    model, inputs = pair(device="meta")[0], batch("meta")
    output = model(**inputs, attention_mask=torch.ones(3, 1, 7, 7, device="meta"))
    output.loss.backward()
    assert (output.loss.shape, output.loss.dtype) == ((), torch.float32)
    assert model.lm_head.weight.grad.is_meta


@pytest.mark.parametrize("other_thread", [False, True])
def test_a_call_within_another_ones_time_gets_its_own_logits(other_thread):
    (ours, theirs), inputs, seen = pair(), batch(), []

    def other_calls():
        seen.append(ours(inputs["input_ids"]).logits)
        seen.append(ours(**inputs).logits)
        seen.append(ours.lm_head(torch.ones(1, 16)))

    def interrupt(*_):
        hook.remove()
        if other_thread:
            with ThreadPoolExecutor() as pool:
                pool.submit(other_calls).result()
        else:
            other_calls()

    hook = ours.model.register_forward_hook(interrupt)
    assert assert_trains_alike(ours, theirs, inputs).logits is None
    assert [type(logits) for logits in seen[:2]] == [torch.Tensor, type(None)]
    assert type(seen[2]) is torch.Tensor or not other_thread
    assert torch.equal(seen[0], theirs(**inputs).logits)


@pytest.mark.parametrize("reads_logits", [False, True])
def test_nothing_waits_for_the_garbage_collector(reads_logits):
    model, logits = pair("gemma2")[0], []
    if reads_logits:
        own_loss = model.loss_function
        model.loss_function = lambda z, *a, **k: own_loss(z, *a, **k) + z.mean()
    model(**batch())  # first calls import things, and that leaves frames in cycles
    gc.collect()
    gc.disable()
    try:
        output = model(**batch())
        output.loss.backward()
        loss, logits = output.loss, [output.logits] * reads_logits
        storages = [weakref.ref(t.untyped_storage()) for t in (*model.parameters(), *logits)]
        del output, logits
        assert not reads_logits or storages[-1]() is None
        del model, loss
        assert not any(storage() is not None for storage in storages)
    finally:
        gc.enable()
