"""Patched models that call `F.cross_entropy` themselves."""

import contextlib
import copy
import pickle

import pytest
import torch
from meter import Meter
from torch._dynamo.backends.common import aot_autograd
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from softmax_xent import hf

transformers = pytest.importorskip("transformers")
import check_models
from tiny_models import OWN_LOSS_MODELS, VOCABULARY, assert_trains_alike, batch, make, pair

pytestmark = pytest.mark.filterwarnings("error:softmax_xent", "error:.*made its logits")
OPTIONS = {"label_smoothing": 0.1, "z_loss": 0.01}


def with_options(logits, labels):
    logits, labels = logits.flatten(0, 1), labels.flatten()
    z_loss = 0.01 * logits.logsumexp(1)[labels >= 0].square().mean()
    return functional.cross_entropy(logits, labels, label_smoothing=0.1) + z_loss


@pytest.mark.parametrize("skip_logits", [False, True])
@pytest.mark.parametrize("name", OWN_LOSS_MODELS)
def test_loss_and_all_gradients(where, name, skip_logits, made_logits):
    ours, theirs = pair(name, where, skip_logits=skip_logits)
    assert (assert_trains_alike(ours, theirs, batch(where)).logits is None) == skip_logits
    assert len(made_logits) == 2 - skip_logits
    loss = assert_trains_alike(ours, theirs, batch(where) | {"return_dict": False})[0]
    assert "NllLoss" not in loss.grad_fn.next_functions[0][0].name()


@pytest.mark.parametrize("name", ["t5", "bart", "masked_bert"])
def test_the_loss_keeps_torchs_dtype(where, name):
    (ours, theirs), inputs = pair(name, where), batch(where)
    with torch.autocast(where, torch.bfloat16):
        outputs = [model(**inputs) for model in (ours, theirs)]
    outputs += [model.bfloat16()(**inputs) for model in (ours, theirs)]
    for actual, expected in outputs[:2], outputs[2:]:
        assert actual.logits is None
        torch.testing.assert_close(actual.loss, expected.loss, rtol=0.02, atol=0)


def hooked(model):
    model.get_output_embeddings().register_forward_hook(lambda module, inputs, logits: logits)
    return pytest.warns(UserWarning, match="its head has a hook")


WAYS = {
    "training": lambda model: contextlib.nullcontext(),
    "evaluation": lambda model: model.eval() and torch.no_grad(),
    "with_logits": lambda model: hf.patch(model, skip_logits=False, **OPTIONS) and torch.no_grad(),
    "always": lambda model: hf.patch(model, skip_logits="always", **OPTIONS) and torch.no_grad(),
    "hooked": hooked,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["t5", "bart", "masked_bert"])
def test_smoothing_and_z_loss_apply_wherever_the_logits_are(name, way):
    (ours, theirs), inputs = pair(name, **OPTIONS), batch()
    expected = with_options(theirs(**inputs).logits, inputs["labels"])
    with WAYS[way](ours):
        for _ in range(2):  # only the first call looks at every operation
            torch.testing.assert_close(ours(**inputs).loss, expected)


def test_options_apply_under_offloading_after_a_call_that_skipped():
    (ours, theirs), inputs = pair("masked_bert", **OPTIONS), batch()
    ours(**inputs)
    with torch.autograd.graph.save_on_cpu(), pytest.warns(UserWarning, match="saved-tensor"):
        loss = ours(**inputs).loss
    torch.testing.assert_close(loss, with_options(theirs(**inputs).logits, inputs["labels"]))


def test_ignored_positions_cost_the_head_nothing():
    settings = OWN_LOSS_MODELS["masked_bert"][1] | {"vocab_size": 20000, "num_hidden_layers": 0}
    model = hf.patch(make("BertForMaskedLM", settings))
    tokens, work = torch.randint(20000, (8, 100)), []
    for share in 1.0, 0.15:
        with Meter() as meter:
            labels = tokens.where(torch.rand(8, 100) < share, -100)
            model(tokens, labels=labels).loss.backward()
        work.append(meter.multiply_adds)
    assert work[1] < 0.2 * work[0]


def test_another_loss_of_the_model_is_left_alone():
    theirs = make("BertForPreTraining", OWN_LOSS_MODELS["masked_bert"][1])
    inputs = batch() | {"next_sentence_label": torch.tensor([0, 1, 1])}
    own = theirs(**inputs)
    expected = with_options(own.prediction_logits, inputs["labels"])
    expected += functional.cross_entropy(own.seq_relationship_logits, inputs["next_sentence_label"])
    for skip_logits in True, False:
        output = hf.patch(theirs, skip_logits=skip_logits, **OPTIONS)(**inputs)
        assert (output.prediction_logits is None) == skip_logits
        torch.testing.assert_close(output.loss, expected)


class Own(transformers.BertPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.embedding = torch.nn.Embedding(VOCABULARY, 16)
        self.lm_head = torch.nn.Linear(16, VOCABULARY)

    def get_output_embeddings(self):
        return self.lm_head

    def forward(self, input_ids, labels):
        logits = self.lm_head(self.embedding(input_ids))
        return self.own_loss(logits, labels), logits


def own_pair(own_loss, **options):
    theirs = Own(transformers.BertConfig())
    theirs.own_loss = own_loss
    return hf.patch(copy.deepcopy(theirs), **options), theirs


def flat(logits, labels, *arguments, **keywords):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), *arguments, **keywords)


ARGUMENTS = {
    "class_weights": lambda z, y: flat(z, y, torch.linspace(1, 2, VOCABULARY)),
    "unreduced": lambda z, y: flat(z, y, reduction="none") @ torch.linspace(1, 2, 21),
    "sum": lambda z, y: flat(z, y, reduction="sum", label_smoothing=0.2),
    "legacy_flags": lambda z, y: flat(z, y, size_average=False),
    "ignore_index": lambda z, y: flat(z, y.clamp(min=0), ignore_index=0),
    "shifted": lambda z, y: flat(z[..., :-1, :].contiguous(), y[:, 1:]),
    "classes_in_the_middle": lambda z, y: functional.cross_entropy(z.transpose(1, 2), y),
    "padded": lambda z, y: flat(z[..., :50], y.clamp(max=49)),
    "twice": lambda z, y: flat(z[:, 1:], y[:, 1:]) + flat(z[:, 2:] / 2, y[:, :-2]),
}


@pytest.mark.filterwarnings("ignore:size_average")
@pytest.mark.parametrize("name", ARGUMENTS)
def test_the_arguments_of_torchs_loss(name):
    assert assert_trains_alike(*own_pair(ARGUMENTS[name]), batch())[1] is None


UNFUSED = {
    "in_a_list": lambda z, y: flat(torch.stack([z])[0], y),
    "read_first": lambda z, y: flat(z + 0 * z.amax(), y),
}


@pytest.mark.parametrize("name", UNFUSED)
def test_options_apply_after_any_operation_on_the_logits(name):
    (ours, theirs), inputs = own_pair(UNFUSED[name], **OPTIONS), batch()
    with pytest.warns(UserWarning, match="made its logits, since `.*` needed"):
        losses = [ours(**inputs)[0] for _ in range(2)]
    expected = with_options(theirs(**inputs)[1], inputs["labels"])
    torch.testing.assert_close(losses, [expected] * 2)


def test_probability_targets():
    shares = torch.rand(21, VOCABULARY).softmax(1)
    models = own_pair(lambda z, y: functional.cross_entropy(z.flatten(0, 1), shares))
    assert assert_trains_alike(*models, batch())[1] is None


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_loss_stays_torchs_and_says_so(reentrant):
    def loss_of(logits, labels):
        return checkpoint(flat, logits, labels, use_reentrant=reentrant)

    models, inputs = own_pair(loss_of), batch()
    with pytest.warns(UserWarning, match="computed a loss of its own"):
        [model(**inputs)[0].backward() for model in models]
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in models))
    with pytest.raises(RuntimeError, match="without the patch's label_smoothing and z_loss"):
        own_pair(loss_of, **OPTIONS)[0](**inputs)


@pytest.mark.parametrize("options", [{}, OPTIONS], ids=["plain", "options"])
def test_one_compiled_graph_without_the_logits(where, options):
    ours, theirs = (model.to(where) for model in own_pair(ARGUMENTS["shifted"], **options))
    inputs, graphs = batch(where), []

    def record(graph, _):
        graphs.append({getattr(n.meta.get("val"), "shape", ()) for n in graph.graph.nodes})
        return unchanged(graph, _)

    def unchanged(graph, _):
        return torch._functorch.aot_autograd.make_boxed_func(graph.forward)

    backend = aot_autograd(fw_compiler=record, bw_compiler=unchanged)
    function = torch.compile(ours, backend=backend, fullgraph=True)
    theirs = hf.patch(theirs, skip_logits=False, **options) if options else theirs
    for _ in range(2):
        assert assert_trains_alike(function, theirs, inputs)[1] is None
    (shapes,) = graphs
    assert not {(3, 7, VOCABULARY), (18, VOCABULARY)} & shapes
    assert "skipped its logits" in hf.explain(function)


@pytest.mark.parametrize("training", [True, False])
def test_options_apply_to_a_criterion_that_the_compiler_would_hide(where, training):
    (ours, theirs), inputs = pair("masked_bert", where, **OPTIONS), batch(where)
    with pytest.warns(
        UserWarning, match="runs this BertForMaskedLM uncompiled.* Compile its layers"
    ):
        loss = torch.compile(ours.train(training), backend="aot_eager")(**inputs).loss
    torch.testing.assert_close(loss, with_options(theirs(**inputs).logits, inputs["labels"]))


def test_without_options_such_a_model_stays_one_graph_and_says_what_to_do(where):
    ours, theirs = pair("masked_bert", where)
    function = torch.compile(ours, backend="aot_eager", fullgraph=True)
    with pytest.warns(UserWarning, match="no effect .* Compile its layers"):
        assert type(assert_trains_alike(function, theirs, batch(where)).logits) is torch.Tensor
    assert "torch.compile hid its loss" in hf.explain(ours)
    ours.base_model.compile(backend="aot_eager", fullgraph=True)
    assert assert_trains_alike(ours, theirs, batch(where)).logits is None


def test_a_pickle_keeps_the_options():
    (ours, theirs), inputs = pair("t5", memory_limit=2**30, **OPTIONS), batch()
    output = pickle.loads(pickle.dumps(ours))(**inputs)
    assert output.logits is None
    torch.testing.assert_close(output.loss, with_options(theirs(**inputs).logits, inputs["labels"]))


# One of each way from a head to a loss. `make check-models` runs all of them.
SAMPLE = {
    "WhisperForConditionalGeneration": check_models.SKIPS,
    "MBartForConditionalGeneration": check_models.SKIPS,
    "Florence2ForConditionalGeneration": check_models.SKIPS,
    "T5GemmaForConditionalGeneration": check_models.SKIPS,
    "DistilBertForMaskedLM": check_models.SKIPS,
    "XLMWithLMHeadModel": check_models.SKIPS,
    "Qwen2AudioForConditionalGeneration": check_models.SKIPS,
    "LlavaForConditionalGeneration": check_models.SKIPS,
    "OPTForCausalLM": check_models.SKIPS,
    "MobileBertForMaskedLM": check_models.WARNS,
    "ProphetNetForCausalLM": check_models.WARNS,
}


@pytest.mark.parametrize("class_name", SAMPLE)
def test_a_sample_of_all_language_models(class_name):
    _, outcome, detail = check_models.check(class_name)
    assert outcome == SAMPLE[class_name], detail
