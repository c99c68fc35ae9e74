"""The problems that are timed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


class Inputs(NamedTuple):
    logits: Tensor
    target: Tensor
    options: dict[str, Any]


def _labels(classes: int, shape: Sequence[int], ignored: float, device: str) -> Tensor:
    labels = torch.randint(classes, tuple(shape), device=device)
    return labels.masked_fill_(torch.rand(labels.shape, device=device) < ignored, -100)


@dataclass(frozen=True)
class Case:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    view: Callable[[Tensor], Tensor] | None = None  # turns what is allocated into the logits
    target_dtype: torch.dtype | None = None  # of probability targets
    ignored: float = 0.0
    weighted: bool = False
    smoothing: float = 0.0
    sample_weighted: bool = False
    extras: dict[str, Any] = field(default_factory=dict, hash=False)  # that torch's loss lacks
    reduction: str = "mean"
    inplace: bool = False
    gradient: bool = True
    upstreams: tuple[float, ...] = ()  # factors on the loss, taken in turn
    autocast: bool = False
    compiled: bool = False  # ours too

    def make_inputs(self, device: str) -> Inputs:
        torch.manual_seed(0)
        logits = torch.empty(self.shape, dtype=self.dtype, device=device).normal_(std=3)
        if self.view:
            logits = self.view(logits)
        classes = logits.shape[1]
        if self.target_dtype:
            target = torch.empty_like(logits, dtype=self.target_dtype).normal_(std=3).softmax(1)
        else:
            target = _labels(classes, logits.shape[:1] + logits.shape[2:], self.ignored, device)
        options: dict[str, Any] = {"reduction": self.reduction, **self.extras}
        if self.sample_weighted:
            options["sample_weight"] = torch.rand(target.shape, device=device) + 0.5
        if self.weighted:
            options["weight"] = torch.rand(classes, dtype=self.dtype, device=device) + 0.5
        if self.smoothing:
            options["label_smoothing"] = self.smoothing
        return Inputs(logits.requires_grad_(self.gradient), target, options)


@dataclass(frozen=True)
class LinearCase:
    name: str
    tokens: int
    hidden: int
    classes: int
    dtype: torch.dtype = BF16
    ignored: float = 0.0
    quack_chunk: int = 4096
    gradients: int = 2  # 2 for the input's and the weight's, 1 for a frozen head, 0 for none
    objective: str = "mean"  # or "policy", "policy+entropy" or "distill"
    ids: int = 1  # in each row, for a policy
    subset: str | None = None  # "rest" appends that; with "support", only the first id is a target
    teacher_hidden: int = 0  # these two are for "distill"
    beta: float = 0.0
    option: str | None = None  # "bias", "softcap", "z_loss", "smoothing" or "stats"
    autocast: bool = False  # the operands are float32, and autocast gives the GEMMs `dtype`
    loss_scale: float = 1.0
    outliers: tuple[int, ...] = ()  # the rows of the input that are ten times as large
    held_sms: int = 0  # by another kernel throughout, in a suite whose clock is "shared"
    limits_mib: tuple[int, ...] = ()  # each is timed as a `memory_limit` too
    fp8: bool = False  # ours is timed with `fp8_backward` too
    peaked: bool = False  # the logits are 4 × normal, and the labels are drawn from them
    one_label: bool = False  # every token has the same

    def make_inputs(self, device: str) -> tuple[Tensor, Tensor, Tensor]:
        """An input and a weight whose logits are about 3 × normal, and labels."""
        torch.manual_seed(0)
        dtype = FP32 if self.autocast else self.dtype
        input = torch.randn(self.tokens, self.hidden, dtype=dtype, device=device)
        input[list(self.outliers)] *= 10
        spread = 4 if self.peaked else 3
        weight = input.new_empty(self.classes, self.hidden).normal_(std=spread / self.hidden**0.5)
        labels = _labels(self.classes, [self.tokens], self.ignored, device)
        if self.peaked:
            shares = ((part @ weight.T).float().softmax(1) for part in input.split(1024))
            labels = torch.cat([each.multinomial(1)[:, 0] for each in shares])
        if self.one_label:
            labels.zero_()
        return (
            input.requires_grad_(self.gradients > 0),
            weight.requires_grad_(self.gradients > 1),
            labels,
        )


@dataclass(frozen=True)
class FunctionCase:
    """Of softmax and its kin, along axis 1, or of a pointwise loss."""

    name: str
    function: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    gradient: bool = True


@dataclass(frozen=True)
class LogProbsCase:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    gradient: bool = True
    entropy: bool = False  # which gets an upstream gradient too
    ids: int = 1
    append_rest: bool = False


@dataclass(frozen=True)
class DivergenceCase:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    beta: float
    teacher_dtype: torch.dtype | None = None  # unless it is the student's
    stats: bool = False  # which are only logged


@dataclass(frozen=True)
class TopKCase:
    name: str
    rows: int
    classes: int
    k: int
    hidden: int = 0  # 0 for logits
    dtype: torch.dtype = BF16
    append_rest: bool = False


class Suite(NamedTuple):
    title: str
    device: str
    clock: str  # a key of timing.CLOCKS, or "shared" for linear cases
    cases: Sequence[Case | LinearCase | FunctionCase | LogProbsCase | DivergenceCase | TopKCase]


def _channels_last(logits: Tensor) -> Tensor:
    return logits.contiguous(memory_format=torch.channels_last)


def _softmaxes(*like: Case) -> list[FunctionCase]:
    return [
        FunctionCase(f"{case.name}-{name}{suffix}", name, case.shape, case.dtype, gradient)
        for case in like
        for name in ("softmax", "log_softmax", "logsumexp")
        for suffix, gradient in (("-forward", False), ("", True))
    ]


def _log_probs(*like: Case) -> list[LogProbsCase]:
    return [
        LogProbsCase(f"{case.name}{kind}{suffix}", case.shape, case.dtype, gradient, entropy, ids)
        for case in like
        for suffix, gradient in (("-forward", False), ("", True))
        for kind, entropy, ids in (
            ("-1-id", False, 1),
            ("-entropy", True, 1),
            ("-64-ids", False, 64),
        )
    ]


def _flat_and_peaked(*like: LinearCase) -> list[LinearCase]:
    return [
        replace(case, name=case.name + "-peaked" * peaked, peaked=peaked, fp8=True, limits_mib=())
        for case in like
        for peaked in (False, True)
    ]


_BETAS = {"forward-kl": 0.0, "reverse-kl": 1.0, "jsd": 0.5}


def _divergences(shape: tuple[int, ...], dtype: torch.dtype) -> list[DivergenceCase]:
    return [DivergenceCase(name, shape, dtype, beta) for name, beta in _BETAS.items()]


def _pointwise(shape: tuple[int, ...], dtype: torch.dtype) -> list[FunctionCase]:
    return [
        FunctionCase("binary", "binary_cross_entropy_with_logits", shape, dtype),
        FunctionCase("hinge", "hinge_loss", shape, dtype),
        FunctionCase("focal", "sigmoid_focal_loss", shape, dtype),
        FunctionCase("huber", "huber", shape, dtype),
    ]


_LLAMA3 = Case("llama3", (8192, 128256), BF16)
_SCALED = {"logit_scale": 0.7, "z_loss": 1e-4}
_LLAMA3_8B = LinearCase("llama3-8b", 8192, 4096, 128256, quack_chunk=8192)  # 4096 fails
_GEMMA2_2B = LinearCase("gemma2-2b", 8192, 2304, 256000)
_LLAMA3_1B = LinearCase("llama3-1b", 16384, 2048, 128256)
_FROZEN = LinearCase("frozen-head", 16384, 1536, 151936, gradients=1)
_POLICY = replace(_FROZEN, name="policy", gradients=2, objective="policy", limits_mib=(6144,))
_DISTILL = LinearCase("", 8192, 1024, 151936, objective="distill", teacher_hidden=4096)
_DIVERGENCE_VARIANTS: dict[str, dict[str, Any]] = {
    "": {},
    "-stats": {"stats": True},
    "-fp16-teacher": {"teacher_dtype": FP16},
    "-fp32-teacher": {"teacher_dtype": FP32},
    "-llama2": {"shape": (16384, 32000)},
    "-gemma3": {"shape": (2048, 262144)},
}
_LIMITS = 6144, 256
_QWEN = LinearCase("qwen-0.5b", 16384, 896, 151936)
_GPT2 = LinearCase("gpt2", 16384, 768, 50257)
_GEMMA3_270M = LinearCase("gemma3-270m", 16384, 640, 262144)
_VOCABULARIES = [
    Case("llama2", (16384, 32000), BF16),
    Case("llama2-fp32", (8192, 32000), FP32),
    Case("gpt2", (16384, 50257), BF16),
    Case("gemma3", (4096, 262144), BF16),
]
_SQUARES = [Case("square", (512, 512), FP32), Case("square-bf16", (512, 512), BF16)]
_SHORT_ROWS = [Case("narrow", (512, 16), FP32), Case("attention", (131072, 512), BF16)]
_TINY = [
    Case("few-rows", (16, 151936), BF16),
    Case("imagenet", (1024, 1000), FP32, smoothing=0.1),
    Case("mnist", (100, 10), FP32),
]

SUITES = {
    "large": Suite("Large logits", "cuda", "events", [
        _LLAMA3,
        replace(_LLAMA3, name="llama3-scaled", upstreams=(0.125,)),
        replace(_LLAMA3, name="llama3-half-ignored", ignored=0.5),
        replace(_LLAMA3, name="llama3-eval", gradient=False),
        *_VOCABULARIES,
    ]),
    "shapes": Suite("Other shapes, as CUDA graph replays", "cuda", "graph", [
        Case("distill", (4096, 32000), BF16, target_dtype=BF16),
        Case("mixup", (4096, 32000), BF16, target_dtype=FP32),
        Case("mid-rows", (131072, 1000), BF16),
        Case("short-rows", (4194304, 10), FP32),
        Case("cityscapes", (8, 19, 512, 1024), FP32, weighted=True),
        Case("cityscapes-nhwc", (8, 19, 512, 1024), BF16, view=_channels_last),
        Case("ade20k", (16, 150, 256, 256), BF16),
        Case("narrow-inner", (65536, 128, 4), FP32),
        *_TINY,
    ]),
    "options": Suite("Options and views", "cuda", "events", [
        replace(_LLAMA3, name="llama3-weights", weighted=True),
        replace(_LLAMA3, name="llama3-smoothing", smoothing=0.1),
        replace(_LLAMA3, name="llama3-weights-smoothing", weighted=True, smoothing=0.1),
        replace(_LLAMA3, name="llama3-none", reduction="none"),
        replace(_LLAMA3, name="llama3-inplace", inplace=True),
        replace(_LLAMA3, name="llama3-changing-upstream", upstreams=(0.5, 0.25, 0.125)),
        replace(_LLAMA3, name="llama3-fp16-scaled", dtype=FP16, upstreams=(65536,), autocast=True),
        replace(_LLAMA3, name="llama3-compiled", compiled=True),
        Case("llama3-shifted", (4, 2049, 128256), BF16, view=lambda x: x[:, :-1].transpose(1, 2)),
        Case("gpt2-shifted", (16, 1025, 50257), BF16, view=lambda x: x[:, :-1].transpose(1, 2)),
        Case("gpt2-padded", (16384, 50304), BF16, view=lambda x: x[:, :50257]),
    ]),
    "extras": Suite("Options that torch's loss lacks", "cuda", "events", [
        replace(_LLAMA3, name="llama3-scale-z-weights", extras=_SCALED, sample_weighted=True),
        replace(_LLAMA3, name="llama3-z-smoothing", extras={"z_loss": 1e-4}, smoothing=0.1),
        replace(_LLAMA3, name="llama3-softcap", extras={"softcap": 30.0}),
        replace(_LLAMA3, name="llama3-stats", extras={"return_stats": True}),
        replace(
            _LLAMA3, name="llama3-everything", sample_weighted=True, smoothing=0.1,
            extras={"softcap": 30.0, "return_stats": True, **_SCALED},
        ),
    ]),
    "linear": Suite("Linear layer and loss", "cuda", "events", [
        replace(_LLAMA3_8B, limits_mib=_LIMITS),
        replace(_LLAMA3_8B, name="llama3-8b-half-ignored", ignored=0.5),
        replace(_GEMMA2_2B, limits_mib=_LIMITS),
        replace(_QWEN, limits_mib=_LIMITS),
        replace(_GPT2, limits_mib=_LIMITS),
        LinearCase("llama3-1b-long", 65536, 2048, 128256),
        LinearCase("qwen3-8b-short", 1024, 4096, 151936),
    ]),
    "linear-variants": Suite("Other dtypes and inputs of the linear form", "cuda", "events", [
        replace(_LLAMA3_1B, name="llama3-1b-fp16", dtype=FP16, loss_scale=65536),
        replace(_LLAMA3_1B, name="llama3-1b-smoothing", option="smoothing"),
        replace(_LLAMA3_1B, name="llama3-1b-autocast", autocast=True),
        LinearCase("clip", 32768, 768, 32768),
        LinearCase("recommender", 4096, 128, 1048576),
        replace(_LLAMA3_8B, name="llama3-8b-outliers", outliers=(3, 8000)),
    ]),
    "shared-gpu": Suite("The linear form beside another kernel", "cuda", "shared", [
        replace(_LLAMA3_8B, name="llama3-8b-alone", gradients=0),
        replace(_LLAMA3_8B, name="llama3-8b-16-sms-held", gradients=0, held_sms=16),
        replace(_LLAMA3_8B, name="llama3-8b-step-alone", fp8=True),
        replace(_LLAMA3_8B, name="llama3-8b-step-16-sms-held", fp8=True, held_sms=16),
    ]),
    "post-training": Suite("Linear layer and loss in post-training", "cuda", "events", [
        replace(_FROZEN, limits_mib=(256,)),
        replace(_FROZEN, name="no-gradient", gradients=0),
        _POLICY,
        replace(_FROZEN, name="policy-frozen-head", objective="policy"),
        replace(_POLICY, name="policy-entropy", objective="policy+entropy"),
        replace(_POLICY, name="policy-64-ids", ids=64),
        replace(_FROZEN, name="policy-frozen-head-64-ids", objective="policy", ids=64),
        replace(_POLICY, name="policy-64-ids-rest", ids=64, subset="rest", limits_mib=()),
        replace(
            _FROZEN, name="policy-frozen-head-64-ids-rest", objective="policy", ids=64,
            subset="rest",
        ),
        replace(_POLICY, name="policy-support-64", ids=64, subset="support", limits_mib=()),
    ]),
    "top-k": Suite("Top-k log-probabilities", "cuda", "events", [
        TopKCase("llama3-top-64", 8192, 128256, 64),
        TopKCase("llama3-top-64-rest", 8192, 128256, 64, append_rest=True),
        TopKCase("gpt2-top-8", 16384, 50257, 8),
        TopKCase("linear-top-8", 16384, 151936, 8, hidden=1536),
        TopKCase("linear-top-64", 16384, 151936, 64, hidden=1536),
        TopKCase("linear-top-64-fp16", 16384, 151936, 64, hidden=1536, dtype=FP16),
    ]),
    "fp8": Suite("The linear form with fp8_backward", "cuda", "events", [
        *_flat_and_peaked(_LLAMA3_8B, _GEMMA2_2B, _QWEN, _GPT2, _GEMMA3_270M, _POLICY, _FROZEN),
        replace(_GPT2, name="gpt2-long", tokens=65536, fp8=True),
        replace(_GPT2, name="gpt2-long-one-label", tokens=65536, fp8=True, one_label=True),
    ]),
    "log-probs": Suite("Log-probabilities", "cuda", "events", [
        *_log_probs(_LLAMA3, _VOCABULARIES[2]),
        LogProbsCase("llama3-64-ids-rest", _LLAMA3.shape, BF16, ids=64, append_rest=True),
    ]),
    "distillation": Suite("Divergences", "cuda", "events", [
        replace(case, name=case.name + suffix, **changes)
        for suffix, changes in _DIVERGENCE_VARIANTS.items()
        for case in _divergences((4096, 151936), BF16)
    ]),
    "linear-distillation": Suite("Divergences from hidden states", "cuda", "events", [
        *(replace(_DISTILL, name=f"linear-{name}", beta=beta) for name, beta in _BETAS.items()),
        replace(_DISTILL, name="linear-forward-kl-softcap", option="softcap"),
    ]),
    "linear-options": Suite("Options of the linear form", "cuda", "events", [
        replace(_GEMMA2_2B, name=f"gemma2-2b-{option or 'plain'}", option=option)
        for option in (None, "bias", "softcap", "z_loss", "stats")
    ]),
    "small-linear": Suite("Small and odd linear layers, host time included", "cuda", "host", [
        LinearCase("decode", 8, 4096, 128256),
        LinearCase("tiny", 256, 256, 4096),
        LinearCase("small-gpt", 8192, 1024, 50304),
        LinearCase("classifier", 131072, 512, 1001),
        LinearCase("odd-hidden", 8192, 1001, 32000),
    ]),
    "softmax": Suite("Softmax", "cuda", "events", _softmaxes(_LLAMA3, *_VOCABULARIES)),
    "small-softmax": Suite("Softmax, as graph replays", "cuda", "graph", _softmaxes(
        *_SQUARES, *_SHORT_ROWS
    )),
    "pointwise": Suite("Pointwise losses", "cuda", "events", _pointwise((16384, 8192), BF16)),
    "host": Suite("Tiny GPU calls, by the host's clock", "cuda", "host", [
        *_TINY, *_softmaxes(_SQUARES[0])
    ]),
    "cpu": Suite("CPU", "cpu", "host", [
        Case("llama2-fp32", (1024, 32000), FP32),
        Case("gpt2", (1024, 50257), BF16),
        Case("mid-rows", (4096, 1000), FP32),
        Case("short-rows", (1048576, 10), FP32),
        Case("cityscapes", (2, 19, 512, 1024), FP32),
        Case("mnist", (100, 10), FP32),
    ]),
    "cpu-family": Suite("Softmax and pointwise losses, on the CPU", "cpu", "host", [
        *_softmaxes(Case("llama2-fp32", (1024, 32000), FP32), *_SQUARES),
        *_pointwise((2048, 8192), BF16),
    ]),
    "cpu-log-probs": Suite("Log-probabilities, on the CPU", "cpu", "host", _log_probs(
        Case("llama2-fp32", (1024, 32000), FP32)
    )),
    "cpu-top-k": Suite("Top-k log-probabilities, on the CPU", "cpu", "host", [
        TopKCase("llama2-fp32-top-64", 1024, 32000, 64, dtype=FP32, append_rest=True),
        TopKCase("imagenet-top-5", 4096, 1000, 5, dtype=FP32),
    ]),
    "cpu-distillation": Suite("Divergences, on the CPU", "cpu", "host", _divergences(
        (1024, 32000), FP32
    )),
    "cpu-linear": Suite("Linear layer and loss, on the CPU", "cpu", "host", [
        LinearCase("small-gpt", 2048, 128, 50257, FP32, limits_mib=(256,)),
    ]),
}  # fmt: skip
