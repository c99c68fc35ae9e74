"""Measures the linear form's errors in bfloat16 beside torch's, on distilgpt2's hidden states and
on the flat logits of an untrained head."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import softmax_xent
from benchmarks import report
from softmax_xent._linear import gemm_hopper
from softmax_xent._self_check import hardware

MODEL = "distilbert/distilgpt2"
ROWS, CLASSES = 16384, 16384  # the first classes are the most frequent tokens
HIDDEN = 768


def make_layer() -> list[Tensor]:
    """Returns hidden states on Python's help topics, a part of the head, and the next tokens."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model: Any = AutoModelForCausalLM.from_pretrained(MODEL)
    tokenizer, states, labels = AutoTokenizer.from_pretrained(MODEL), [], []
    for topic in dict.fromkeys(topics.values()):
        tokens = torch.tensor(tokenizer(" ".join(topic.split()), truncation=True).input_ids)
        with torch.no_grad():
            hidden = model.transformer(tokens[None, :-1]).last_hidden_state[0]
        states.append(hidden[tokens[1:] < CLASSES])
        labels.append(tokens[1:][tokens[1:] < CLASSES])
        if sum(map(len, labels)) >= ROWS:
            break
    head = model.lm_head.weight.detach()[:CLASSES]
    return [torch.cat(states)[:ROWS].bfloat16(), head.bfloat16(), torch.cat(labels)[:ROWS].clone()]


def make_flat_layer(device: str) -> list[Tensor]:
    """Returns normalised hidden states, a head as GPT-2 initialises it, and random labels."""
    torch.manual_seed(0)
    input, head = torch.randn(ROWS, HIDDEN), torch.randn(CLASSES, HIDDEN) * 0.02
    layer = input.bfloat16(), head.bfloat16(), torch.randint(CLASSES, (ROWS,))
    return [tensor.to(device) for tensor in layer]


def ours(input: Tensor, weight: Tensor, labels: Tensor, fp8_backward: bool = False) -> Tensor:
    return softmax_xent.linear_cross_entropy(
        input, weight, labels, reduction="none", loss_dtype=torch.float32, fp8_backward=fp8_backward
    )


def torchs(input: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    logits = functional.linear(input, weight)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return functional.cross_entropy(logits, labels, reduction="none")


def results(function: Callable[..., Tensor], *layer: Tensor) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in layer[:2]]
    losses = function(*leaves, layer[2])
    return [losses.detach(), *torch.autograd.grad(losses.mean(), leaves)]


def errors_of(input: Tensor, weight: Tensor, labels: Tensor) -> list[list[str]]:
    """Returns a table of each implementation's errors against float64."""
    exact, *exact_grads = results(torchs, input.double(), weight.double(), labels)
    functions: dict[str, Callable[..., Tensor]] = {"torch": torchs, "softmax_xent": ours}
    if gemm_hopper.runs_on(input.device):
        functions["with fp8_backward"] = partial(ours, fp8_backward=True)
    of_losses = "worst loss, relative", "worst loss, absolute"
    rows = [["", *of_losses, "input's gradient", "weight's", "its median row", "99th percentile"]]
    for name, function in functions.items():
        losses, *grads = results(function, input, weight, labels)
        errors = [((losses - exact) / exact).abs().max(), (losses - exact).abs().max()]
        errors += [(a - b).norm() / b.norm() for a, b in zip(grads, exact_grads, strict=True)]
        by_row = (grads[1] - exact_grads[1]).norm(dim=1) / exact_grads[1].norm(dim=1)
        errors += [by_row.quantile(share) for share in (0.5, 0.99)]
        rows.append([name, *(f"{error:.1e}" for error in errors)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    purpose = "a file that keeps the layer, so that the model is needed only once"
    parser.add_argument("--layer", type=Path, default=Path("build/distilgpt2.pt"), help=purpose)
    path = parser.parse_args().layer
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(make_layer(), path)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"{ROWS} rows and {CLASSES} classes: {hardware(device)}")
    layers = {"distilgpt2": torch.load(path, device), "flat logits": make_flat_layer(device)}
    for name, layer in layers.items():
        print(f"\n{name}\n\n{report.markdown(errors_of(*layer))}", end="")


if __name__ == "__main__":
    main()
