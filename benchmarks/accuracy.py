"""Measures the linear form's errors in bfloat16 beside torch's, on distilgpt2's hidden states."""

import argparse
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import softmax_xent
from benchmarks import report
from softmax_xent._self_check import hardware

MODEL = "distilbert/distilgpt2"
ROWS, CLASSES = 512, 16384  # the first classes are the most frequent tokens


def make_layer() -> list[Tensor]:
    """Returns hidden states on Python's help topics, a part of the head, and the next tokens."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model: Any = AutoModelForCausalLM.from_pretrained(MODEL)
    text = " ".join(topics["assignment"].split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, truncation=True).input_ids)
    with torch.no_grad():
        hidden = model.transformer(tokens[None, :-1]).last_hidden_state[0]
    rows = (tokens[1:] < CLASSES).nonzero()[:ROWS, 0]
    head = model.lm_head.weight.detach()[:CLASSES]
    return [hidden[rows].bfloat16(), head.bfloat16(), tokens[1:][rows]]


def ours(input: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return softmax_xent.linear_cross_entropy(
        input, weight, labels, reduction="none", loss_dtype=torch.float32
    )


def torchs(input: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    logits = functional.linear(input, weight)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return functional.cross_entropy(logits, labels, reduction="none")


def results(function: Callable[..., Tensor], *layer: Tensor) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in layer[:2]]
    losses = function(*leaves, layer[2])
    return [losses.detach(), *torch.autograd.grad(losses.mean(), leaves)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    purpose = "a file that keeps the layer, so that the model is needed only once"
    parser.add_argument("--layer", type=Path, default=Path("build/distilgpt2.pt"), help=purpose)
    path = parser.parse_args().layer
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(make_layer(), path)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    input, weight, labels = torch.load(path, device)
    exact, *exact_grads = results(torchs, input.double(), weight.double(), labels)

    rows = [["", "worst loss, relative", "worst loss, absolute", "input's gradient", "weight's"]]
    for name, function in ("softmax_xent", ours), ("torch", torchs):
        losses, *grads = results(function, input, weight, labels)
        errors = [((losses - exact) / exact).abs().max(), (losses - exact).abs().max()]
        errors += [(a - b).norm() / b.norm() for a, b in zip(grads, exact_grads, strict=True)]
        rows.append([name, *(f"{error:.1e}" for error in errors)])
    print(f"{len(input)} rows and {len(weight)} classes: {hardware(device)}\n")
    print(report.markdown(rows))


if __name__ == "__main__":
    main()
