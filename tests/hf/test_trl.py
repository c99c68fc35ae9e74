"""`softmax_xent.trl`, against TRL's own functions and within its real trainers."""

import contextlib
import functools
import inspect
from unittest import mock

import pytest
import torch
from linear_oracle import error, noting_fp8
from meter import Meter

import softmax_xent

trl = pytest.importorskip("trl")
import datasets
import peft
import transformers
from tiny_models import MODELS, VOCABULARY, make, tokenizer, training_options
from trl.kernels import ChunkedLogProbFunction
from trl.kernels.chunked_divergence import ChunkedDivergenceFunction
from trl.trainer import distillation_trainer, utils

pytestmark = pytest.mark.filterwarnings("error:softmax_xent")
THEIR_DIVERGENCE = distillation_trainer._chunked_divergence_loss
EVERY_OUTPUT = "log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"


@pytest.fixture(autouse=True)
def _disabled_afterwards():
    yield
    softmax_xent.trl.disable()


@pytest.fixture(autouse=True)
def _entropies_that_tie_stay_tied(monkeypatch):
    """Samples of one prompt have the same first entropy, which may be the quantile. Ours differ in
    the last bit, since the target's term is added apart."""
    above = trl.GRPOTrainer.get_high_entropy_mask
    monkeypatch.setattr(
        trl.GRPOTrainer,
        "get_high_entropy_mask",
        lambda self, entropies, *others: above(self, entropies.round(decimals=3), *others),
    )


@contextlib.contextmanager
def without_trls_kernels():
    with (
        mock.patch.object(ChunkedLogProbFunction, "forward", side_effect=AssertionError),
        mock.patch.object(ChunkedDivergenceFunction, "forward", side_effect=AssertionError),
    ):
        yield


def words(count):
    return " ".join(map(str, torch.randint(3, VOCABULARY, (count,)).tolist()))


def reward(completion_ids, **_):
    return [sum(ids) / 100 for ids in completion_ids]


SAMPLING = {"num_generations": 2, "max_completion_length": 5, "temperature": 0.8, "beta": 0.1}
# The trainer's name, the columns of its data beside the prompt, and its settings.
TRAINERS = {
    "sft": ("SFT", ["completion"], {}),
    "dpo": ("DPO", ["chosen", "rejected"], {}),
    "weighted_dpo": ("DPO", ["chosen", "rejected"], {"use_weighting": True}),
    "kto": ("KTO", ["completion", "label"], {}),
    "grpo": ("GRPO", [], SAMPLING),
    "grpo_with_entropy": (
        "GRPO",
        [],
        SAMPLING | {"entropy_coef": 0.1, "top_entropy_quantile": 0.5},
    ),
    "rloo": ("RLOO", [], SAMPLING),
    "distillation": ("Distillation", [], {"max_completion_length": 5, "beta": 0.3}),
}


def train(name, model_folder, where, output, lora=False, **options):
    """Returns what the trainer has logged, and the change of the parameters."""
    prefix, columns, settings = TRAINERS[name]
    transformers.set_seed(0)
    data = [
        {"prompt": words(2 + row % 3)}
        | {key: row % 2 == 0 if key == "label" else " " + words(2 + row % 4) for key in columns}
        for row in range(8)
    ]
    settings = training_options(output) | settings | options
    settings |= {"use_cpu": where == "cpu", "logging_steps": 1, "per_device_train_batch_size": 4}
    more = {"reward_funcs": reward} if prefix in ("GRPO", "RLOO") else {}
    if prefix == "Distillation":
        more["teacher_model"] = make(
            "GraniteForCausalLM", MODELS["granite"][1] | {"hidden_size": 24}
        )
    if lora:
        more["peft_config"] = peft.LoraConfig(
            r=2, target_modules=["q_proj"], init_lora_weights=False
        )
    trainer = getattr(trl, f"{prefix}Trainer")(
        str(model_folder), args=getattr(trl, f"{prefix}Config")(**{"bf16": False} | settings),
        train_dataset=datasets.Dataset.from_list(data), processing_class=tokenizer(), **more,
    )  # fmt: skip
    start = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()
    trainer.train()
    logs = [
        {key: value for key, value in log.items() if "time" not in key and "second" not in key}
        for log in trainer.state.log_history
    ]
    return logs, torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach() - start


@pytest.mark.parametrize(
    ("name", "model", "options"),
    [
        *((name, "qwen", {}) for name in TRAINERS),
        ("dpo", "gemma2", {}),  # its mean logit is after a cap
        ("kto", "cohere", {"lora": True}),
        ("sft", "granite", {"bf16": True}),
    ],
)
def test_a_trainer_logs_the_same_numbers_and_takes_the_same_steps(
    where, name, model, options, tmp_path
):
    make(*MODELS[model]).save_pretrained(tmp_path / "model")
    run = functools.partial(train, name, tmp_path / "model", where, tmp_path, **options)
    expected_logs, expected_change = run()
    softmax_xent.trl.enable()
    with without_trls_kernels():
        logs, change = run()
    tolerance = 0.05 if options.get("bf16") else 1e-3
    assert len(logs) == 3
    for log, expected in zip(logs, expected_logs, strict=True):
        assert log == pytest.approx(expected, rel=tolerance, abs=tolerance / 100)
    assert (change - expected_change).norm() < tolerance * expected_change.norm()


@pytest.mark.filterwarnings("error:fp8_backward")
@pytest.mark.parametrize("name", ["sft", "dpo", "grpo"])
def test_fp8_backward_reaches_a_trainer_until_the_next_enable(own_gemm, name, tmp_path):
    make(*MODELS["qwen"]).save_pretrained(tmp_path / "model")
    changes = []
    for fp8_backward in True, False:
        with torch.device("cpu"), noting_fp8() as tails:
            softmax_xent.trl.enable(fp8_backward=fp8_backward)
            options = {"bf16": True, "max_steps": 1}
            changes.append(train(name, tmp_path / "model", own_gemm, tmp_path, **options)[1])
        assert tails.called == fp8_backward
    assert error(*changes) < 0.05


@pytest.mark.parametrize(
    ("enabled", "options", "message"),
    [
        (False, {}, r"softmax_xent.trl.enable\(\)"),
        (True, {"z_loss": 0.1}, "without the patch's label_smoothing and z_loss"),
        (True, {}, None),
    ],
)
@pytest.mark.parametrize("lora", [False, True])
def test_a_patched_model_says_when_trl_passes_it_by(enabled, options, message, lora, tmp_path):
    data = datasets.Dataset.from_dict({"input_ids": torch.randint(3, 60, (4, 7)).tolist()})
    model = softmax_xent.hf.patch(make(*MODELS["llama"]), **options)
    if enabled:
        softmax_xent.trl.enable()
    trainer = trl.SFTTrainer(
        model, trl.SFTConfig(**training_options(tmp_path), bf16=True), train_dataset=data,
        processing_class=tokenizer(), peft_config=peft.LoraConfig(r=2) if lora else None,
    )  # fmt: skip
    if options:
        with pytest.raises(RuntimeError, match=message):
            trainer.train()
        return
    with (
        pytest.warns(UserWarning, match=message) if message else contextlib.nullcontext() as caught
    ):
        trainer.train()
    assert sum("softmax_xent" in str(warning.message) for warning in caught or ()) == bool(message)


def layer(where, rows=9, width=12, dtype=torch.float32):
    shapes = (rows, width), (VOCABULARY, width), (VOCABULARY,)
    return [torch.randn(shape, device=where).to(dtype).requires_grad_() for shape in shapes]


def assert_same_results(ours, theirs, leaves, tolerance=1e-4):
    outcomes = []
    for results in ours, theirs:
        torch.manual_seed(0)
        terms = [
            (t * torch.rand_like(t)).sum() for t in results if t is not None and t.requires_grad
        ]
        outcomes.append([*results, *torch.autograd.grad(sum(terms), leaves)])
    torch.testing.assert_close(*outcomes, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("cap", [None, 4.0])
@pytest.mark.parametrize("ids", ["none", "support", "scores", "both", "scores_outside"])
def test_every_output_and_gradient_of_the_log_probabilities(where, ids, cap):
    leaves, targets = layer(where), torch.randint(VOCABULARY, (9,), device=where)
    support = torch.randint(VOCABULARY, (9, 6), device=where)
    support[:, 2], support[:, 3], support[::2, 4:] = targets, support[:, 0], -1
    support[0] = torch.tensor([-1, -1, targets[0], -1, -1, -1])
    lists = (
        support if ids in ("support", "both") else None,
        support[:, 1:] if ids in ("scores", "both") else None,
    )
    if ids == "scores_outside":
        lists = support[:, :3], support[:, 1:]
    arguments = *leaves, targets, 0.7, 16, cap, 1.3, EVERY_OUTPUT, *lists
    softmax_xent.trl.enable()
    ours = utils._ChunkedLogProbFunction.apply(*arguments)
    assert_same_results(ours, ChunkedLogProbFunction.apply(*arguments), leaves)


@pytest.mark.parametrize("rows", [0, 9])
def test_float32_hidden_states_on_a_bfloat16_head(where, rows):
    (hidden, _, _), (_, weight, bias) = layer(where, rows), layer(where, dtype=torch.bfloat16)
    targets = torch.randint(VOCABULARY, (rows,), device=where)
    arguments = (
        hidden,
        weight,
        bias,
        targets,
        1.0,
        16,
        None,
        1.0,
        ("log_probs", "mean_logits"),
        None,
        None,
    )
    softmax_xent.trl.enable()
    ours = utils._ChunkedLogProbFunction.apply(*arguments)
    assert_same_results(ours, ChunkedLogProbFunction.apply(*arguments), [hidden])


@pytest.mark.parametrize(("beta", "share", "count"), [(0, 0.7, None), (1, 0.7, 20), (0.4, 0, None)])
def test_the_divergence(where, beta, share, count):
    student, teacher = layer(where, 12), layer(where, 12, 5)
    arguments = (
        student[0].view(3, 4, -1), teacher[0].view(3, 4, -1), student[1], teacher[1],
        (torch.rand(3, 4, device=where) < share).long(), beta, count, student[2], teacher[2],
        0.8, 1.2, None, 5.0, 1.5,
    )  # fmt: skip
    softmax_xent.trl.enable()
    with Meter() as meter:
        ours = distillation_trainer._chunked_divergence_loss(*arguments)
        torch.autograd.grad(ours[0], student, retain_graph=True)
    assert meter.multiply_adds <= 12 * 64 * (3 * 16 + 8)  # four GEMMs, with their padding
    assert_same_results(ours, THEIR_DIVERGENCE(*arguments), student)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_default_peak_is_no_higher_than_trls_and_a_limit_may_raise_it(where, is_frozen):
    rows, classes, chunk = (8192, 151_936, 32768) if where == "cuda" else (1024, 16_000, 4096)
    dtype, size = (torch.bfloat16, 512) if where == "cuda" else (torch.float32, 64)
    hidden, weight = (torch.randn(count, size, device=where).to(dtype) for count in (rows, classes))
    leaves = [hidden.requires_grad_(), weight.requires_grad_()][: 2 - is_frozen]
    weight.requires_grad_(not is_frozen)
    targets, peaks, held = torch.randint(classes, (rows,), device=where), [], []
    for options in None, {}, {"memory_limit": 1 << 31}:
        if options is not None:
            softmax_xent.trl.enable(**options)
        with Meter() as meter:
            results = utils._ChunkedLogProbFunction.apply(
                hidden, weight, None, targets, 1.0, chunk, None, 1.0, ("log_probs", "entropy")
            )
            held.append(meter.bytes)
            torch.autograd.grad(results[0].sum(), leaves)
        peaks.append(meter.peak)
        del results
    assert held[1] < 4 * hidden.numel() + 100 * rows  # DPO runs its reference model meanwhile
    assert peaks[1] <= peaks[0]
    assert peaks[2] > 2 * peaks[1]


def test_a_call_that_we_cannot_serve_goes_to_trl_with_one_warning():
    arguments = *layer("cpu"), torch.zeros(9).long(), 1.0, 16, None, -2.0, EVERY_OUTPUT, None, None
    softmax_xent.trl.enable()
    with pytest.warns(UserWarning, match="TRL's own function, since logit_scale is -2.0"):
        utils._ChunkedLogProbFunction.apply(*arguments)
    ours = utils._ChunkedLogProbFunction.apply(*arguments)
    torch.testing.assert_close(ours, ChunkedLogProbFunction.apply(*arguments), rtol=0, atol=0)


@pytest.mark.skipif(
    "vocab_size" not in inspect.signature(THEIR_DIVERGENCE).parameters, reason="needs TRL 1.21"
)
def test_a_padded_head(where):
    leaves, teacher, size = layer(where, 12), layer(where, 12, 5), VOCABULARY - 5
    targets, mask = torch.randint(size, (12,), device=where), torch.ones(1, 12, device=where)
    softmax_xent.trl.enable()
    scoring = *leaves, targets, 0.7, 16, None, 1.0, EVERY_OUTPUT, None, None, size
    distilling = (
        leaves[0][None],
        teacher[0][None],
        leaves[1],
        teacher[1],
        mask,
        0.5,
        None,
        leaves[2],
    )
    with without_trls_kernels():
        scores = utils._ChunkedLogProbFunction.apply(*scoring)
        divergence = distillation_trainer._chunked_divergence_loss(*distilling, vocab_size=size)
    assert_same_results(scores, ChunkedLogProbFunction.apply(*scoring), leaves)
    assert_same_results(divergence, THEIR_DIVERGENCE(*distilling, vocab_size=size), leaves)


def test_a_keyword_of_a_later_trl_is_served_only_at_its_default(monkeypatch):
    signature = inspect.signature(THEIR_DIVERGENCE)
    added = inspect.Parameter("gain", inspect.Parameter.KEYWORD_ONLY, default=1.0)

    def later(*arguments, gain=1.0, **keywords):
        loss, *others = THEIR_DIVERGENCE(*arguments, **keywords)
        return gain * loss, *others

    later.__signature__ = signature.replace(parameters=[*signature.parameters.values(), added])
    monkeypatch.setattr(distillation_trainer, "_chunked_divergence_loss", later)
    (hidden, weight, _), (taught, teacher, _) = layer("cpu"), layer("cpu")
    arguments = hidden[None], taught[None], weight, teacher, torch.ones(1, 9), 0.5
    softmax_xent.trl.enable()
    with without_trls_kernels():
        loss = distillation_trainer._chunked_divergence_loss(*arguments, gain=1.0)[0]
    with pytest.warns(UserWarning, match="TRL's own function, since it sets gain"):
        doubled = distillation_trainer._chunked_divergence_loss(*arguments, gain=2.0)[0]
    softmax_xent.trl.disable()  # before monkeypatch restores TRL's function
    torch.testing.assert_close(doubled, 2 * loss)


def test_a_confident_target_keeps_its_score_within_a_support(where):
    hidden = torch.tensor([[18.0, 0, 20]], device=where, requires_grad=True)
    ids, weight = torch.tensor([[0, 1, -1]], device=where), torch.eye(3, device=where)
    softmax_xent.trl.enable()
    chosen, *_, scores = utils._ChunkedLogProbFunction.apply(
        hidden, weight, None, ids[:, 0], 1.0, 16, None, 1.0, ("log_probs",), ids, ids
    )
    tiny = 1.523e-8  # exp(−18)
    assert [chosen.item(), *scores[0].tolist()] == pytest.approx([-tiny, -tiny, -18, 0], 1e-4, 0)
    (grad,) = torch.autograd.grad(scores[0, 0], hidden)
    assert grad[0].tolist() == pytest.approx([tiny, -tiny, 0], 1e-4, 1e-14)


def places():
    return vars(utils).get("_ChunkedLogProbFunction"), distillation_trainer._chunked_divergence_loss


def test_disable_undoes_any_number_of_enables_and_no_random_number_is_drawn():
    before, state = places(), torch.get_rng_state()
    with torch.device("meta"), torch.autocast("cpu"):
        softmax_xent.trl.enable()
    softmax_xent.trl.enable()
    assert all(now is not then for now, then in zip(places(), before, strict=True))
    for _ in range(2):
        softmax_xent.trl.disable()
        assert places() == before
    assert torch.equal(state, torch.get_rng_state())


class WithAnotherParameter(ChunkedLogProbFunction):
    @staticmethod
    def forward(ctx, hidden, weight, bias, targets, temperature, top_k):
        raise NotImplementedError


@functools.wraps(THEIR_DIVERGENCE)
def times_temperature_squared(*arguments):
    loss, *others = THEIR_DIVERGENCE(*arguments)
    return loss * arguments[13] ** 2, *others


CHANGES = {
    "has no attribute": lambda patch: patch.delattr(utils, "_ChunkedLogProbFunction"),
    "top_k": lambda patch: patch.setattr(utils, "_ChunkedLogProbFunction", WithAnotherParameter),
    "has other values": lambda patch: patch.setattr(
        distillation_trainer, "_chunked_divergence_loss", times_temperature_squared
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_trl_that_differs_is_left_alone(change, monkeypatch):
    CHANGES[change](monkeypatch)
    before = places()
    with pytest.warns(UserWarning, match=f"changed nothing, since TRL .* differs .*{change}"):
        softmax_xent.trl.enable()
    assert places() == before
