"""Runs TRL's DPOTrainer twice from one seed: on its own kernels, and on ours.

The model learns to prefer the sentences of Python's help topics to the same words in another order.
"""

import argparse
import random
import sys
import tempfile
from pydoc_data.topics import topics
from typing import Any

import datasets
import torch
import transformers
import trl

import softmax_xent.trl

LARGEST_GAP = 1e-2  # between the curves, as a share of the first loss
PROMPT_WORDS, ANSWER_WORDS = 8, 16


def preferences(count: int) -> Any:
    words, generator = " ".join(topics.values()).split(), random.Random(0)
    rows = []
    for start in generator.sample(range(len(words) - PROMPT_WORDS - ANSWER_WORDS), count):
        answer = words[start + PROMPT_WORDS :][:ANSWER_WORDS]
        rows.append(
            {
                "prompt": " ".join(words[start : start + PROMPT_WORDS]),
                "chosen": " " + " ".join(answer),
                "rejected": " " + " ".join(generator.sample(answer, len(answer))),
            }
        )
    return datasets.Dataset.from_list(rows)


def train(settings: argparse.Namespace, folder: str) -> list[dict[str, float]]:
    """Returns what the trainer has logged at each step."""
    config = trl.DPOConfig(
        folder, max_steps=settings.steps, per_device_train_batch_size=4, learning_rate=1e-5,
        use_cpu=settings.device == "cpu", bf16=False, logging_steps=1, save_strategy="no",
        report_to=[], disable_tqdm=True,
    )  # fmt: skip
    trainer = trl.DPOTrainer(
        settings.model, args=config, train_dataset=preferences(4 * settings.steps)
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return [log for log in trainer.state.log_history if "loss" in log]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=10)
    settings = parser.parse_args()
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        on_trls = train(settings, folder)
        softmax_xent.trl.enable()  # the one line
        on_ours = train(settings, folder)

    print("step   TRL's loss   our loss   TRL's margin   our margin")
    for step, pair in enumerate(zip(on_trls, on_ours, strict=True)):
        theirs, ours = (log["loss"] for log in pair)
        margins = [log["rewards/margins"] for log in pair]
        print(f"{step:4} {theirs:12.5f} {ours:10.5f} {margins[0]:14.5f} {margins[1]:12.5f}")
    curves = torch.tensor([[log["loss"] for log in logs] for logs in (on_trls, on_ours)])
    gap = float((curves[1] - curves[0]).abs().max() / curves[0, 0])
    print(f"The curves are at most {gap:.4%} of the first loss apart.")
    if not gap <= LARGEST_GAP:
        sys.exit(f"That is more than {LARGEST_GAP:.0%}.")


if __name__ == "__main__":
    main()
