"""softmax_xent.hf, against unpatched models."""

import copy
import inspect
import os
import pickle
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from linear_oracle import noting_own_gemm
from meter import Meter
from torch._dynamo.backends.common import aot_autograd
from torch.nn import functional

from softmax_xent import hf

transformers = pytest.importorskip("transformers")
from tiny_models import MODELS, VOCABULARY, assert_trains_alike, batch, make, pair, with_lora

pytestmark = pytest.mark.filterwarnings("error:softmax_xent")
needs_peft = pytest.mark.skipif(find_spec("peft") is None, reason="needs peft and accelerate")


@pytest.mark.parametrize("skip_logits", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_loss_and_all_gradients(where, name, skip_logits, made_logits):
    ours, theirs = pair(name, where, skip_logits=skip_logits)
    output = assert_trains_alike(ours, theirs, batch(where))
    assert (output.logits is None) == skip_logits
    assert len(made_logits) == 2 - skip_logits
    assert_trains_alike(ours, theirs, batch(where) | {"num_items_in_batch": torch.tensor(40)})


@pytest.mark.parametrize("name", ["llama", "gemma2", "bert"])
def test_a_patched_model_takes_our_own_gemm(own_gemm, name):
    ours, theirs = pair(name, own_gemm)
    with noting_own_gemm() as answers:
        with torch.autocast(own_gemm, torch.bfloat16):
            assert_trains_alike(ours, theirs, batch(own_gemm), 0.05)
        assert_trains_alike(ours.bfloat16(), theirs.bfloat16(), batch(own_gemm), 0.05)
    assert answers == [True, True]


@pytest.mark.parametrize("name", ["llama", "gemma2", "bert"])
def test_bfloat16_weights_and_autocast(where, name):
    ours, theirs = pair(name, where)
    with torch.autocast(where, torch.bfloat16):
        assert assert_trains_alike(ours, theirs, batch(where), 0.05).logits is None
    assert (
        assert_trains_alike(ours.bfloat16(), theirs.bfloat16(), batch(where), 0.05).logits is None
    )


@pytest.mark.parametrize("name", ["llama", "masked_modernbert"])
def test_the_loss_function_takes_what_the_default_does(where, name):
    ours, theirs = (model.loss_function for model in pair(name))
    logits, labels = torch.randn(3, 7, VOCABULARY).bfloat16().to(where), batch()["labels"]
    whole = logits, labels, VOCABULARY
    for arguments, keywords in [
        (whole, {}),
        ((), {"logits": logits, "labels": labels, "vocab_size": VOCABULARY, "unknown": 1}),
        ((*whole, 40), {}),
        ((logits, labels.abs() % 5, VOCABULARY, None, 3), {}),
        ((logits.flatten(), labels, VOCABULARY), {"shift_labels": labels.flip(0)}),
        (whole, {"num_items_in_batch": torch.tensor(40)}),
        (whole, {"num_items_in_batch": torch.tensor([[40]], device=where)}),
        ((logits, torch.full_like(labels, -100), VOCABULARY), {}),
    ]:
        losses = (function(*arguments, **keywords) for function in (ours, theirs))
        torch.testing.assert_close(*losses, equal_nan=True)


def test_no_float32_copy_of_the_logits(where):
    logits = torch.randn(4, 50, 4000).bfloat16().to(where).requires_grad_()
    loss_function, labels = pair()[0].loss_function, torch.randint(4000, (4, 50))
    with Meter() as meter:
        torch.autograd.grad(loss_function(logits, labels, 4000), logits)
    assert meter.peak < 1.1 * logits.nbytes


@pytest.mark.parametrize("skip_logits", [False, True])
def test_smoothing_and_z_loss(skip_logits):
    ours, theirs = pair("gemma2", skip_logits=skip_logits, label_smoothing=0.1, z_loss=0.01)
    inputs = batch()
    logits, labels = (
        theirs(**inputs).logits[:, :-1].flatten(0, 1),
        inputs["labels"][:, 1:].flatten(),
    )
    z_loss = 0.01 * logits.logsumexp(1)[labels >= 0].square().mean()
    expected = functional.cross_entropy(logits, labels, label_smoothing=0.1) + z_loss
    torch.testing.assert_close(ours(**inputs).loss, expected)


def test_evaluation_generation_and_calls_without_labels_are_unchanged(where):
    ours, theirs = pair("gemma2", where)
    inputs = batch(where)
    assert torch.equal(ours(inputs["input_ids"]).logits, theirs(inputs["input_ids"]).logits)
    outputs = [model.eval()(**inputs) for model in (ours, theirs)]
    assert type(outputs[0].logits) is torch.Tensor
    torch.testing.assert_close(*((output.loss, output.logits) for output in outputs))
    texts = (
        model.generate(inputs["input_ids"], max_new_tokens=4, do_sample=False)
        for model in (ours, theirs)
    )
    assert torch.equal(*texts)


def test_tuples_positional_labels_and_other_outputs():
    ours, theirs = pair()
    inputs = batch()
    assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)
    assert assert_trains_alike(ours, theirs, inputs | {"return_dict": False})[1] is None
    output = ours(
        inputs["input_ids"], None, None, None, None, inputs["labels"], output_hidden_states=True
    )
    assert output.logits is None
    assert output.keys() == theirs(**inputs, output_hidden_states=True).keys() - {"logits"}


def test_a_hooked_head_makes_its_logits_and_a_new_one_does_not():
    ours, theirs = pair()
    for model in ours, theirs:
        model.lm_head.register_forward_hook(lambda module, arguments, logits: logits * 2)
    with pytest.warns(UserWarning, match="made its logits, since its head has a hook"):
        assert assert_trains_alike(ours, theirs, batch()).logits is not None
    for model in ours, theirs:
        torch.manual_seed(0)
        model.set_output_embeddings(torch.nn.Linear(16, VOCABULARY))
    assert assert_trains_alike(ours, theirs, batch()).logits is None


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_one_compiled_graph_without_the_logits(where, name):
    ours, theirs = pair(name, where)
    shapes = []

    def record(graph, _):
        shapes.extend(getattr(node.meta.get("val"), "shape", ()) for node in graph.graph.nodes)
        return torch._functorch.aot_autograd.make_boxed_func(graph.forward)

    backend = aot_autograd(fw_compiler=record)
    function = torch.compile(ours, backend=backend, fullgraph=True)
    assert assert_trains_alike(function, theirs, batch(where)).logits is None
    assert (21, 16) in shapes
    assert not {(3, 7, VOCABULARY), (21, VOCABULARY)} & set(shapes)


TRAINING = {
    "accumulation": {},
    "lora": {},
    "checkpointing": {"gradient_checkpointing": True},
    "compiled": {"torch_compile": True},
    "bfloat16": {"bf16": True},
}


@pytest.fixture
def tf32_off_afterwards():
    """On a GPU, Trainer and accelerate each turn it on for the whole process when they compile."""
    precision = torch.backends.fp32_precision
    yield
    torch.backends.fp32_precision = precision
    torch.backends.cuda.matmul.allow_tf32 = False


@needs_peft
@pytest.mark.parametrize("way", TRAINING)
@mock.patch.dict(os.environ)  # where Trainer leaves its choices
@pytest.mark.usefixtures("tf32_off_afterwards")
def test_through_the_trainer(where, way, tmp_path):
    batches = [batch() for _ in range(4)]
    data = [
        {name: rows[row] for name, rows in inputs.items()} for inputs in batches for row in range(3)
    ]
    outcomes, skipped = [], []
    ours, theirs = pair()
    for model in ours, theirs:
        own = TRAINING[way] if model is ours or way == "bfloat16" else {}
        settings = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=3, max_steps=2,
            optim="sgd", learning_rate=0.1, max_grad_norm=0, use_cpu=where == "cpu", report_to=[],
            save_strategy="no", disable_tqdm=True, **own,
        )  # fmt: skip

        class Trainer(transformers.Trainer):
            def compute_loss(self, model, inputs, return_outputs=False, **options):
                loss, output = super().compute_loss(model, inputs, True, **options)
                skipped.append(output.logits is None)
                return (loss, output) if return_outputs else loss

        trained = with_lora(model, ["q_proj"]) if way == "lora" else model
        start = torch.nn.utils.parameters_to_vector(trained.parameters()).detach()
        trainer = Trainer(trained, settings, train_dataset=data, eval_dataset=data[:2])
        loss = trainer.train().training_loss
        change = torch.nn.utils.parameters_to_vector(trained.parameters()).detach().cpu() - start
        outcomes.append([torch.tensor(loss), torch.tensor(trainer.evaluate()["eval_loss"]), change])
        transformers.trainer.AcceleratorState._reset_state(True)
    assert skipped == [True] * 6 + [False] * 8
    for actual, expected in zip(*outcomes, strict=True):
        assert (actual - expected).norm() <= (0.05 if way == "bfloat16" else 1e-4) * expected.norm()


def test_copies_pickles_and_replicas_run_their_own_weights():
    ours, theirs = pair("gemma2")
    copies = [copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))]
    torch.nn.init.zeros_(ours.lm_head.weight)
    for other in copies:
        assert assert_trains_alike(other, theirs, batch()).logits is None
    replica = ours._replicate_for_data_parallel()
    replica._modules = copies[0]._modules
    assert assert_trains_alike(replica, theirs, batch()).logits is None


def test_save_pretrained_keeps_no_trace(tmp_path):
    for name, model in zip(("ours", "theirs"), pair("qwen"), strict=True):
        model.save_pretrained(tmp_path / name)
    ours, theirs = (
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()}
        for name in ("ours", "theirs")
    )
    assert ours == theirs


def test_it_touches_one_instance_and_unpatch_restores_that():
    losses = dict(transformers.loss.loss_utils.LOSS_MAPPING)
    ours, theirs = pair()
    assert hf.patch(ours, z_loss=0.1) is ours
    assert losses == transformers.loss.loss_utils.LOSS_MAPPING
    assert theirs.loss_function is losses["ForCausalLM"]
    inputs = batch()
    ours(**inputs)
    for _ in range(2):
        assert hf.unpatch(ours) is ours
        for module, other in zip(ours.modules(), theirs.modules(), strict=True):
            assert (type(module), vars(module).keys()) == (type(other), vars(other).keys())
        assert ours(**inputs).loss == theirs(**inputs).loss


def test_unpatch_beneath_a_later_wrapper():
    ours, theirs = pair(z_loss=1.0)
    inner = ours.forward
    ours.forward = lambda **inputs: inner(**inputs)
    assert assert_trains_alike(hf.unpatch(ours), theirs, batch()).logits is not None


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model": torch.nn.Linear(2, 2)}, TypeError, "model must be or hold a transformers model"),
        ({"skip_logits": "yes"}, TypeError, "skip_logits must be a bool"),
        ({"label_smoothing": 2}, RuntimeError, "label_smoothing must be between"),
        ({"memory_limit": "1 GiB"}, TypeError, "memory_limit must be"),
        ({"z_loss": -1}, ValueError, "z_loss must be"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        hf.patch(**{"model": make(*MODELS["llama"])} | options)
