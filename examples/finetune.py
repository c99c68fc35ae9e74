"""Fine-tunes a transformers model on Python's help topics, patched and unpatched, from one seed."""

import argparse
import sys
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import softmax_xent.hf

LARGEST_GAP = 1e-3  # between the curves, as a share of the unpatched loss


def train(name: str, batches: Tensor, patched: bool) -> list[float]:
    model: torch.nn.Module = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.to(batches.device).train()
    if patched:
        softmax_xent.hf.patch(model)  # the one line
    torch.manual_seed(0)  # for the dropout
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    losses = []
    for tokens in batches:
        loss = model(input_ids=tokens, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=20)
    settings = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(settings.model)
    text = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False)["input_ids"])
    windows = text.unfold(0, 128, 128)
    torch.manual_seed(0)
    batches = windows[torch.randint(len(windows), (settings.steps, 4))].to(settings.device)

    curves = [train(settings.model, batches, patched) for patched in (False, True)]
    print("step  unpatched    patched")
    for step, (theirs, ours) in enumerate(zip(*curves, strict=True)):
        print(f"{step:4} {theirs:10.5f} {ours:10.5f}")
    gap = float((torch.tensor(curves[1]) / torch.tensor(curves[0]) - 1).abs().max())
    print(f"The curves are at most {gap:.4%} apart.")
    if not gap <= LARGEST_GAP:
        sys.exit(f"That is more than {LARGEST_GAP:.1%}.")


if __name__ == "__main__":
    main()
