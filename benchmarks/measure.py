"""Checks our result on a case, then times every implementation on it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from benchmarks import contenders, timing
from benchmarks.cases import Case, Inputs, Suite
from benchmarks.contenders import Step


@dataclass
class Result:
    case: str
    shape: str
    floor_ms: float
    ms: dict[str, float] = field(default_factory=dict)
    extra_bytes: dict[str, int] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    floor: str = "copy"  # the least that any implementation must do

    @contextmanager
    def trying(self, name: str) -> Iterator[None]:
        """A peer's failure is a result, and ours an error."""
        try:
            yield
        except contenders.Unsupported:
            pass
        except Exception as error:
            if name.startswith(contenders.OURS):
                raise
            self.failures[name] = f"{type(error).__name__}: {str(error)[:200]}"
            print(f"{name} failed on {self.case}: {self.failures[name]}", file=sys.stderr)


def verify(case: Case, inputs: Inputs) -> None:
    """Compares the loss and every element of the gradient with torch's in float64."""
    logits, target, options = inputs
    (ours,) = contenders.installed()[contenders.OURS](case, inputs)
    steady = replace(case, upstreams=case.upstreams[:1])
    for _ in range(3):  # by the last, the upstream gradient has been guessed
        own = logits.detach().clone().requires_grad_() if case.inplace else logits
        step = contenders.training_step(ours, steady, inputs._replace(logits=own))
        loss, grad = step()

    weight = options["weight"].double() if case.weighted else None
    if case.reduction == "none":
        count = 1.0
    elif case.target_dtype:
        count = target.numel() / target.shape[1]
    else:
        kept = target[target >= 0]
        count = kept.numel() if weight is None else weight[kept].sum().item()
    scale = (case.upstreams[0] if case.upstreams else 1) / count

    losses = []
    batch = max(1, 2**26 // logits[0].numel())
    for start in range(0, len(logits), batch):
        part = slice(start, start + batch)
        wide = logits.detach()[part].double().requires_grad_()
        labels = target[part].double() if case.target_dtype else target[part]
        of_part: dict[str, Any] = options | {
            "weight": weight,
            "reduction": "none",
            "return_stats": False,
        }
        if case.sample_weighted:
            of_part["sample_weight"] = options["sample_weight"][part]
        rows = contenders.torch_loss(wide, labels, **of_part)
        losses.append(rows.detach())
        if grad is not None:
            (expected,) = torch.autograd.grad(rows.sum() * scale, wide)
            z = wide.detach() * options.get("logit_scale", 1)
            z = cap * torch.tanh(z / cap) if (cap := options.get("softcap")) else z
            assert_close(grad[part], expected, z.softmax(1) * scale)
    total = torch.cat(losses) if case.reduction == "none" else torch.cat(losses).sum() / count
    assert_close(loss.detach(), total, total)


def assert_close(actual: Tensor, expected: Tensor, terms: Tensor) -> None:
    info = torch.finfo(actual.dtype)
    allowed = info.eps * (expected.abs() + info.tiny) + 1e-5 * (2 * terms.abs() + expected.abs())
    if not ((actual - expected).abs() <= allowed).all():
        raise AssertionError("softmax_xent's result is wrong, so it was not timed")


def describe(tensor: Tensor) -> str:
    return "×".join(map(str, tensor.shape)) + " " + str(tensor.dtype).removeprefix("torch.")


def time_copy(suite: Suite, dense: Tensor) -> float:
    ms = timing.CLOCKS[suite.clock](dense.clone)
    # A graph's copy node is slower than a plain copy at some sizes.
    return min(ms, timing.by_events(dense.clone)) if suite.clock == "graph" else ms


def race(
    suite: Suite, result: Result, names: list[str], steps_of: Callable[[str], list[Step]]
) -> Result:
    """Of the steps that a name gives, the fastest counts."""
    clock, rivals = timing.CLOCKS[suite.clock], {}
    for name in names:
        with result.trying(name):
            timed = ((clock(step), step) for step in steps_of(name))
            result.ms[name], best = min(timed, key=lambda pair: pair[0])
            if suite.clock == "host":
                rivals[name] = best
            if suite.device == "cuda":
                result.extra_bytes[name] = timing.extra_memory(best)
    result.ms.update(zip(rivals, timing.by_host_in_turns(list(rivals.values())), strict=True))
    return result


def measure(suite: Suite, case: Case, names: list[str]) -> Result:
    def steps_of(name: str) -> list[Step]:
        # Liger waits for the GPU, which a capture forbids.
        if name not in contenders.installed() or (name == "Liger" and suite.clock == "graph"):
            raise contenders.Unsupported
        inputs = case.make_inputs(suite.device)  # some overwrite their logits
        losses = contenders.installed()[name](case, inputs)
        return [contenders.training_step(loss, case, inputs) for loss in losses]

    inputs = case.make_inputs(suite.device)
    verify(case, inputs)
    # Of a dense tensor, since torch's copy of a view is slower than the memory allows.
    dense = inputs.logits.detach().clone()
    result = Result(case.name, describe(dense), time_copy(suite, dense))
    del dense, inputs
    return race(suite, result, names, steps_of)
