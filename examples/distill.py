"""Trains a small GPT, and distils it into a smaller one twice from one seed: with torch's loss, and
with our linear form. Prints each way's final loss, step time and peak memory."""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

import softmax_xent
from examples import gpt

TEMPERATURE = 2.0
LAST_STEPS = 5  # the final loss is their mean


def with_torch(hidden: Tensor, head: Tensor, teacher: Tensor, teacher_head: Tensor) -> Tensor:
    student, target = (
        (functional.linear(*layer).flatten(0, 1).float() / TEMPERATURE).log_softmax(-1)
        for layer in ((hidden, head), (teacher, teacher_head))
    )
    return functional.kl_div(student, target, reduction="batchmean", log_target=True)


def with_our_loss(hidden: Tensor, head: Tensor, teacher: Tensor, teacher_head: Tensor) -> Tensor:
    return softmax_xent.linear_distillation_loss(
        hidden, head, teacher, teacher_head, temperature=TEMPERATURE
    )


WAYS = {"torch": with_torch, "linear_distillation_loss": with_our_loss}


def train_teacher(file: Path, text: list[int], settings: argparse.Namespace) -> gpt.Run:
    model = gpt.new_model(settings, settings.width, settings.layers)

    def loss_of(tokens: Tensor) -> Tensor:
        hidden = model(tokens[:, :-1])
        return softmax_xent.linear_cross_entropy(hidden, model.embedding, tokens[:, 1:])

    run = gpt.fit(model, loss_of, text, settings)
    torch.save(model.state_dict(), file)
    return run


def distil(way: str, file: Path, text: list[int], settings: argparse.Namespace) -> gpt.Run:
    """The student has half the teacher's width and half its layers, where that is possible."""
    teacher = gpt.new_model(settings, settings.width, settings.layers).requires_grad_(False)
    teacher.load_state_dict(torch.load(file))
    heads = max(settings.width // gpt.HEAD_WIDTH // 2, 1)
    student = gpt.new_model(settings, heads * gpt.HEAD_WIDTH, max(settings.layers // 2, 1))

    def loss_of(tokens: Tensor) -> Tensor:
        inputs = tokens[:, :-1]
        return WAYS[way](student(inputs), student.embedding, teacher(inputs), teacher.embedding)

    return gpt.fit(student, loss_of, text, settings)


def main() -> None:
    settings, text = gpt.parse_arguments(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        file, runs = Path(folder, "teacher.pt"), {}
        print(f"Training the teacher on {len(text)} tokens of text", file=sys.stderr)
        teacher = gpt.in_new_process(train_teacher, file, text, settings)
        print(f"The teacher's loss fell from {teacher.losses[0]:.3f} to {teacher.losses[-1]:.3f}.")
        for way in WAYS:
            print(f"Distilling with {way}", file=sys.stderr)
            runs[way] = gpt.in_new_process(distil, way, file, text, settings)

    curves = torch.tensor([run.losses for run in runs.values()])
    tokens = settings.batch * settings.context
    gpt.show("", list(runs))
    gpt.show("first loss", [f"{loss:.4f}" for loss in curves[:, 0]])
    gpt.show("final loss", [f"{loss:.4f}" for loss in curves[:, -LAST_STEPS:].mean(1)])
    gpt.show("ms a step", [f"{1e3 * tokens / run.tokens_per_second:.1f}" for run in runs.values()])
    gpt.show("peak MiB", [f"{run.peak_mib:,.0f}" for run in runs.values()])
    gpt.check_gap(curves)


if __name__ == "__main__":
    main()
