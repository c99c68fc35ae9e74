"""Draws a call of a linear or post-training function from a seed.

The operands lie on a coarse grid, so their logits are exact in float32 in any order of summing. The
oracle can then round them just as torch's GEMM does, and need allow nothing for that. Where cuBLAS
may also round partial sums to 16 bits, the grid is so coarse that those are exact too.
"""

import contextlib
import math
import random
import warnings
from dataclasses import dataclass, field
from unittest import mock

import torch
from linear_oracle import cut_into, least_limit, on_own_gemm
from oracle import FLOATS

import softmax_xent
from softmax_xent import _C
from softmax_xent._linear import sizes as sizes_module

FUNCTIONS = (
    *["linear_cross_entropy", "linear_log_probs", "linear_distillation_loss"] * 3,
    "log_probs",
    "distillation_loss",
)
TOP_FUNCTIONS = "linear_top_log_probs", "linear_top_log_probs", "top_log_probs"
# The most logits, and the most multiply-adds. The CPU runs our GEMM in plain loops.
BUDGETS = {"cpu": (1 << 15, 1 << 19), "cuda": (1 << 24, 1 << 33)}


@dataclass
class Call:
    name: str
    device: str
    arguments: list = field(default_factory=list)
    options: dict = field(default_factory=dict)
    autocast: torch.dtype | None = None
    # Each entry returns a context that forces the call's path.
    paths: dict = field(default_factory=dict)

    @property
    def is_linear(self):
        return self.name.startswith("linear")

    @contextlib.contextmanager
    def context(self):
        with contextlib.ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "memory_limit is|fp8_backward is")
            stack.enter_context(torch.autocast(self.device, self.autocast, bool(self.autocast)))
            for path in self.paths.values():
                stack.enter_context(path())
            yield

    def __str__(self):
        def text(value):
            if not isinstance(value, torch.Tensor):
                return repr(value)
            grad = " with grad" * value.requires_grad
            return f"<{value.dtype} {list(value.shape)} by {list(value.stride())}{grad}>"

        parts = [*map(text, self.arguments), *(f"{k}={text(v)}" for k, v in self.options.items())]
        return f"{self.name}({', '.join(parts)}), autocast {self.autocast}, {list(self.paths)}"


class Draw(random.Random):
    def __init__(self, seed, device):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.device = device

    def chance(self, share):
        return self.random() < share

    def size(self, most):
        """Half of the sizes lie at or just past a multiple of 64."""
        size = int(most ** self.random() ** 0.6)
        if size > 64 and self.chance(0.5):
            size += self.choice([0, 1, 1, 3, 8, 8, -1]) - size % 64
        return max(min(size, most), 1)

    def sizes(self):
        """Returns the batch's shape, the hidden size and the classes."""
        logits, work = BUDGETS[self.device]
        if self.chance(0.5):
            tokens = self.size(min(logits, 100_000))
            classes = self.size(min(logits // tokens, 300_000))
        else:
            classes = self.size(min(logits, 300_000))
            tokens = self.size(min(logits // classes, 100_000))
        hidden = self.size(min(work // (tokens * classes), logits // max(tokens, classes), 4200))
        first = self.choice([2, 3])
        return (first, tokens // first) if tokens % first == 0 else (tokens,), hidden, classes

    def laid_out(self, tensor):
        """Returns the same values, perhaps with other strides or off their alignment."""
        kind = self.choice(["dense"] * 4 + ["transposed", "sliced", "stepped", "unaligned"])
        if kind == "dense" or tensor.dim() == 0:
            return tensor
        if kind == "transposed":
            return tensor.transpose(0, -1).contiguous().transpose(0, -1)
        if kind == "unaligned":
            return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
        axis = self.randrange(tensor.dim())
        doubled = torch.cat([tensor, tensor], axis).movedim(axis, 0)
        view = doubled[::2] if kind == "stepped" else doubled[: tensor.shape[axis]]
        return view.movedim(0, axis).copy_(tensor)

    def leaf(self, tensor, dtype, chance_of_grad):
        return self.laid_out(tensor.detach().to(dtype, copy=True)).requires_grad_(
            self.chance(chance_of_grad)
        )

    def layer(self, batch, hidden, classes, is_16_bit):
        """Returns hidden states, a weight, and a bias or None, in float64."""

        def on_grid(*shape):
            return (torch.randn(shape, dtype=torch.float64).clamp(-3.5, 3.5) * 16).round() / 16

        spread, has_bias = self.choice([0.02, 1, 3, 3, 5]), self.chance(0.4)
        input, weight = on_grid(*batch, hidden), on_grid(classes, hidden)
        # On an H100, cuBLAS splits a hidden size as small as 72.
        if is_16_bit and (has_bias or hidden > 64):
            # Four terms of up to 32 units and a bias of up to 128 fit in bfloat16's 8 bits.
            unit = 2.0 ** round(math.log2(spread / 18))
            places = torch.randint(hidden, (*batch, 4)).index_fill(-1, torch.tensor(0), hidden - 1)
            input = torch.zeros_like(input).scatter(-1, places, 1) * input.sign()
            weight = (weight * 9).round() * unit
            bias = ((on_grid(classes) * 9).round() + self.choice([0, -96])) * unit
            return input, weight, bias if has_bias else None
        if self.chance(0.4):  # as in a trained model
            direction = on_grid(hidden) * (torch.arange(hidden) < 32)
            input, weight = input + direction, weight - direction
        weight *= 2.0 ** round(math.log2(spread / hidden**0.5))
        offset = self.choice([0, -32]) * (spread >= 1)
        bias = (on_grid(classes) * 4).round() / 4 * (spread >= 1) + offset
        return input, weight, bias if has_bias else None

    def ids(self, logits, count=None):
        """Some follow the softmax, and some are ignored. The last token has the last class."""
        shape, classes = (*logits.shape[:-1], count or 1), logits.shape[-1]
        likely = (logits - torch.rand_like(logits).log().neg().log()).argmax(-1, keepdim=True)
        ids = torch.randint(classes, shape).where(torch.rand(shape) < 0.5, likely)
        ids.masked_fill_(torch.rand(shape) < self.choice([0, 0, 0.01, 0.5]), -100)
        ids.view(-1)[-1] = classes - 1
        ids = ids.to(self.choice([torch.int64, torch.int64, torch.int32]))
        return self.laid_out(ids if count else ids[..., 0])

    def some(self, **choices):
        """Each option is given in a third of the calls."""
        return {name: self.choice(own) for name, own in choices.items() if self.chance(1 / 3)}

    def transform(self, prefix=""):
        return self.some(**{f"{prefix}logit_scale": [0.5, 1.3], f"{prefix}softcap": [5.0, 30.0]})

    def reduction(self):
        reduction = self.choice(["mean", "sum", "none"])
        return {"reduction": reduction} | (self.some(normalizer=[7]) if reduction == "mean" else {})

    def upstream(self, result, spans_orders):
        if result.dim() == 0:
            return torch.full_like(result, self.choice([1, 0.75, -0.003, 4]))
        values = torch.randn_like(result) * (torch.rand_like(result) >= self.choice([0, 0, 0.5, 1]))
        if spans_orders and self.chance(0.3):
            values *= 10 ** (12 * torch.rand_like(result) - 6)
        return self.laid_out(values)


def _cross_entropy(draw, call, logits, wide):
    is_soft, options = draw.chance(0.2), call.options
    if is_soft:
        shares = (3 * torch.randn_like(logits)).softmax(-1) * (torch.rand_like(logits) < 0.8)
        call.arguments.append(draw.leaf(shares, wide, 0.3))
    else:
        call.arguments.append(draw.ids(logits))
    options |= draw.transform() | draw.reduction() | {"loss_dtype": wide}
    options |= draw.some(label_smoothing=[0.1], z_loss=[1e-4, 0.01])
    if draw.chance(0.25):
        options["weight"] = draw.leaf(torch.rand(logits.shape[-1]) + 0.25, wide, 0.3 * is_soft)
    if draw.chance(0.25):
        options["sample_weight"] = draw.leaf(torch.randn(logits.shape[:-1]), wide, 0.5)


def _log_probs(draw, call, logits, wide):
    call.arguments.append(draw.ids(logits, draw.choice([None, None, 1, 3, 17])))
    per_row = draw.leaf(torch.rand(logits.shape[:-1]) + 0.5, wide, 0.5)
    call.options |= draw.transform() | draw.some(temperature=[0.7, 2.0, per_row])


def _subset(draw, call, logits, wide):
    _log_probs(draw, call, logits, wide)
    if draw.chance(0.6):
        call.options["append_rest"] = True
    else:
        call.options["support"] = draw.ids(logits, draw.choice([1, 5, 40]))


def _top(draw, call, logits, wide):
    classes, per_row = logits.shape[-1], draw.leaf(torch.rand(logits.shape[:-1]) + 0.5, wide, 0.5)
    del call.options["return_stats"]
    call.options |= draw.transform() | draw.some(temperature=[0.7, per_row], append_rest=[True])
    call.options |= draw.some(num_classes=[draw.randint(1, classes)])
    call.arguments.append(draw.size(min(call.options.get("num_classes", classes), 1024)))


def _divergence(draw, call, logits, wide):
    batch, classes = logits.shape[:-1], logits.shape[-1]
    dtype = call.arguments[0].dtype if draw.chance(0.7) else draw.choice(FLOATS)
    is_16_bit = call.is_linear and (dtype.itemsize == 2 or call.autocast)
    *teacher, bias = draw.layer(batch, draw.size(64), classes, is_16_bit)
    if call.is_linear:
        call.arguments += [draw.leaf(each, dtype, 0) for each in teacher]
        call.options |= {} if bias is None else {"teacher_bias": draw.leaf(bias, dtype, 0)}
        call.options |= draw.transform() | draw.transform("teacher_")
    else:
        noise = teacher[0] @ teacher[1].T
        call.arguments.append(draw.leaf(draw.choice([noise, logits + noise / 8]), dtype, 0))
    call.options |= draw.reduction() | draw.some(temperature=[0.7, 2.0])
    call.options["beta"] = draw.choice([0.0, 0.0, 1.0, 1.0, 0.5, 0.1, 0.01, 0.999])
    if draw.chance(0.4):
        mask = torch.rand(batch) < 0.7
        mask.view(-1)[-1] = True
        call.options["mask"] = draw.laid_out(mask)


def _choose_path(draw, call, logits):
    tokens, classes = logits.shape[:-1].numel(), logits.shape[-1]
    is_top = call.name in TOP_FUNCTIONS
    call.options |= {} if is_top else draw.some(skip_ignored=[False])
    if draw.chance(0.5):
        call.paths["skips at any size"] = lambda: mock.patch.object(sizes_module, "WORTH_A_WAIT", 0)
    if "distillation" not in call.name and not is_top and draw.chance(0.4):
        call.options["fp8_backward"] = True
    if draw.chance(0.6) or "fp8_backward" in call.options:
        is_own = draw.chance(0.6) or "fp8_backward" in call.options
        is_own = is_own and (call.device == "cpu" or _C.runs_gemm(0))
        call.paths[f"own GEMM {is_own}"] = lambda: on_own_gemm(is_own)
    if draw.chance(0.3):
        rows = draw.choice([None, -(-tokens // draw.randint(2, 5))])
        width = draw.choice([None, -(-classes // draw.randint(2, 5))])
        width = None if "distillation" in call.name or is_top else width
        call.paths[f"tiles of {rows} by {width}"] = lambda: cut_into(rows, width)
    elif draw.chance(0.4):
        function = getattr(softmax_xent, call.name)
        with call.context():
            least = least_limit(*call.arguments, function=function, **call.options)
        whole = 4 * (logits.numel() + call.arguments[0].numel() + call.arguments[1].numel())
        call.options["memory_limit"] = least + int(whole * 8 ** draw.uniform(-1, 0.5))


def draw_call(draw, kind="whole"):
    """The other kinds are "subset", for a support or the rest, and "top"."""
    names = {"whole": FUNCTIONS, "top": TOP_FUNCTIONS}
    names["subset"] = [name for name in FUNCTIONS if "log_probs" in name]
    call = Call(draw.choice(names[kind]), draw.device)
    dtype = draw.choice([*FLOATS, torch.float16, *[torch.bfloat16] * 4])
    input, weight, bias = draw.layer(*draw.sizes(), call.is_linear and dtype.itemsize == 2)
    logits = input @ weight.T + (0 if bias is None else bias)
    if call.is_linear:
        of_input = of_weight = dtype
        if dtype.itemsize == 2 and draw.chance(0.25):
            of_input, of_weight = draw.choice([dtype, torch.float32]), torch.float32
            call.autocast = draw.choice([dtype, dtype, None])
        call.arguments += [draw.leaf(input, of_input, 0.85), draw.leaf(weight, of_weight, 0.7)]
        call.options |= {} if bias is None else {"linear_bias": draw.leaf(bias, of_weight, 0.7)}
    else:
        call.arguments.append(draw.leaf(logits, dtype, 0.9))
    call.options["return_stats"] = draw.chance(0.4)
    wide = torch.promote_types(dtype, torch.float32)
    if kind != "whole":
        (_top if kind == "top" else _subset)(draw, call, logits, wide)
    elif "cross_entropy" in call.name:
        _cross_entropy(draw, call, logits, wide)
    else:
        (_log_probs if "log_probs" in call.name else _divergence)(draw, call, logits, wide)
    if call.is_linear:
        _choose_path(draw, call, logits)
    return call
